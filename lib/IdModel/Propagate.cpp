//===- Propagate.cpp - Replay a loop domain through IdModel ---------------===//
#include "weft/IdModel/LoopDomain.h"

using namespace weft;

Propagator::Propagator(const Fragment &F, const IdModel &Ids, ValueId From,
                       LoopDomain Domain, unsigned &NextId)
    : F(F), Ids(Ids), Source(std::move(Domain)), NextId(NextId) {
  Source.removeRepeats();
  Shape Root = rootShape(F.Nodes, From);
  size_t Extra = F[From].Opcode == Op::Reduce ? F[From].Offsets.size() : 0;
  for (size_t Axis = Extra; Axis < Root.size(); ++Axis) {
    FactorList Factors = Ids.factors(From, Axis);
    const AxisMap &Map = Source.axes()[Axis];
    bool Whole = Map.Step == 1 && Map.Offset == 0 &&
                 product(Source.extentsOf(Map)) == Root[Axis];
    Shape Extents = extentsOf(Ids, Factors);
    if (auto Runs = Whole ? Source.refine(Axis, Extents, NextId) : std::nullopt)
      for (auto [X, Run] : llvm::zip_equal(Factors, *Runs))
        FactorBases[X] = Run;
    else if (!Factors.empty())
      Resized[Factors] = Source.axes()[Axis];
  }

  // Resizes compose, so a slice and the pad that restores it map to the same
  // loops. Maps spread from readers to operands as far as they can, before any
  // spreads from an operand to a reader.
  auto Cross = [&](bool Forwards) {
    bool Changed = false;
    for (ValueId V = F.size(); V--;)
      for (const IdModel::Link &L : Ids.links(V)) {
        if (L.Kind != IdModel::Link::Resize)
          continue;
        FactorList Own = Ids.factors(V, L.Axes),
                   Other = Ids.factors(L.Source, L.OperandAxes);
        std::optional<AxisMap> Map = find(Forwards ? Other : Own);
        const FactorList &To = Forwards ? Own : Other;
        if (!Map || To.empty() || find(To) ||
            (Forwards && std::abs(L.Step) != 1))
          continue;
        Map->Offset = Forwards ? (Map->Offset - L.Offset) * L.Step
                               : Map->Offset * L.Step + L.Offset;
        Map->Step *= L.Step;
        Resized[To] = *Map;
        Changed = true;
      }
    return Changed;
  };
  while (Cross(false) || Cross(true))
    ;
}

std::optional<AxisMap> Propagator::find(const FactorList &Axis) const {
  AxisMap Map;
  for (Factor X : Axis) {
    auto Found = FactorBases.find(X);
    if (Found == FactorBases.end()) {
      auto Whole = Resized.find(Axis);
      return Whole == Resized.end() ? std::nullopt
                                    : std::optional(Whole->second);
    }
    Map.Bases.append(Found->second);
  }
  return Axis.empty() ? std::nullopt : std::optional(Map);
}

std::optional<LoopDomain> Propagator::domainFor(ValueId V) {
  const Node &N = F[V];
  if (N.Opcode == Op::Reduce && !N.Offsets.empty())
    return std::nullopt;
  Shape Root = rootShape(F.Nodes, V);
  SmallVector<AxisMap, 4> Axes(Root.size());
  SmallVector<unsigned> Used, Missing;
  for (unsigned Axis = 0; Axis < Root.size(); ++Axis) {
    std::optional<AxisMap> Map = find(Ids.factors(V, Axis));
    bool NeedsAll =
        F.IsResult[V] || (isCollective(N) && llvm::is_contained(N.Axes, Axis));
    if (Map && (!NeedsAll || Source.covers(*Map, Root[Axis])) &&
        llvm::none_of(Map->Bases, [&](unsigned Id) {
          return llvm::is_contained(Used, Id);
        })) {
      Used.append(Map->Bases);
      Axes[Axis] = *Map;
    } else if (Root[Axis] != 1) {
      Missing.push_back(Axis);
    }
  }
  if (Used.empty() && !Missing.empty())
    return std::nullopt;
  LoopDomain Result = Source.with(std::move(Axes));
  for (unsigned Axis : Missing)
    Result.addOwnLoop(Axis, Root[Axis], NextId);
  return Result;
}

SmallVector<std::pair<int64_t, int64_t>> Propagator::shortfall() const {
  SmallVector<std::pair<int64_t, int64_t>> Needed(Source.axes().size());
  for (ValueId V = 0; V < F.size(); ++V) {
    Shape Root = F.IsResult[V] ? rootShape(F.Nodes, V) : Shape();
    for (unsigned Axis = 0; Axis < Root.size(); ++Axis) {
      std::optional<AxisMap> Map = find(Ids.factors(V, Axis));
      if (!Map || Map->Step != 1)
        continue;
      Expr After = Root[Axis] - Map->Offset - product(Source.extentsOf(*Map));
      for (auto [Own, Ends] : llvm::zip_equal(Source.axes(), Needed))
        if (Own.Bases == Map->Bases && Map->Offset.isConstant() &&
            After.isConstant())
          Ends = {std::max(Ends.first, Map->Offset.constant()),
                  std::max(Ends.second, After.constant())};
    }
  }
  return Needed;
}
