//===- PartialReductions.cpp - The commands rfactor and defer -------------===//
#include "CommandRunner.h"
#include "weft/IdModel/Dependence.h"

using namespace weft;

namespace {
/// A reduction's nest, divided between its two steps.
struct TwoNests {
  std::shared_ptr<Nest> Partial, Final;
  /// The reduced loops that are left become leading axes of the partial result.
  Shape LeftOver;
  SmallVector<AxisMap, 4> LeadingAxes;
};
} // namespace

static TwoNests divideNest(const Nest &Whole, const ReducedLoops &Reduced,
                           ArrayRef<bool> Chosen, unsigned &NextId) {
  TwoNests Two{std::make_shared<Nest>(Whole), std::make_shared<Nest>()};
  for (const Nest::Base &B : Whole.Bases)
    if (llvm::none_of(llvm::seq(Whole.Loops.size()), [&](size_t Axis) {
          return Reduced.IsReduced[Axis] &&
                 B.Value.mentions(Whole.Loops[Axis].variable());
        }))
      Two.Final->Bases.push_back(B);
  for (const Condition &Limit : Whole.Limits)
    if (!llvm::is_contained(Reduced.Mask, Limit))
      Two.Final->Limits.push_back(Limit);
  for (auto [Axis, Loop] : llvm::enumerate(Two.Partial->Loops)) {
    if (Reduced.IsReduced[Axis] && !Chosen[Axis]) {
      Nest::Base Extra{NextId++, Loop.Extent, Loop.variable()};
      Two.Final->Bases.push_back(Extra);
      Extra.Repeats = Loop.Coordinate;
      Two.Partial->Bases.push_back(Extra);
      Loop.Coordinate = Extra.variable();
      Two.LeftOver.push_back(Loop.Extent);
      Two.LeadingAxes.push_back({{Extra.Id}});
    }
    if (!Chosen[Axis])
      Two.Final->Loops.push_back(Loop);
  }
  if (Two.LeftOver.empty()) {
    Two.LeftOver.push_back(1);
    Two.LeadingAxes.emplace_back();
  }
  return Two;
}

/// Whether a reduced loop of T shifts a kept axis, as it does after `align`.
/// That is an error if the loop is among the \p Chosen.
bool CommandRunner::checkShifts(const ReducedLoops &Reduced,
                                ArrayRef<bool> Chosen) {
  const LoopDomain &Domain = part().domain(T);
  const AxisList &Axes = values()[T].Axes;
  bool Shifts = false;
  for (auto [D, I] : llvm::enumerate(Domain.index()))
    for (auto [Axis, Loop] : llvm::enumerate(Domain.loops()))
      if (Reduced.IsReduced[Axis] && !llvm::is_contained(Axes, int64_t(D)) &&
          Domain.inLoops(I).mentions(Loop.variable()))
        Shifts =
            check(!Chosen[Axis] && reachesAllResults(Domain, Axes, Reduced),
                  "axis " + Twine(Axis) + " of " + quoted() +
                      " mixes reduced and kept axes");
  return Shifts;
}

void CommandRunner::rfactor() {
  T = part().leader(T);
  Node N = values()[T];
  if (!check(N.Opcode == Op::Reduce && N.Offsets.empty(),
             quoted() + " is not a reduction, or is a partial one"))
    return;
  LoopDomain Domain = part().domain(T);
  ReducedLoops Reduced = findReducedLoops(Domain, N.Axes);
  SmallVector<bool> Chosen(Domain.loops().size());
  for (const Argument &A : items(1))
    if (unsigned Axis = axis(A, Chosen.size()); Failure.empty())
      Chosen[Axis] = check(
          Reduced.IsReduced[Axis] || Domain.loops()[Axis].Extent.max() <= 1,
          "axis " + Twine(Axis) + " of " + quoted() + " is not reduced");
  bool Shifts = checkShifts(Reduced, Chosen);
  std::string Name = resultName("_partial");
  if (!Failure.empty())
    return;

  TwoNests Two = divideNest(Domain.nest(), Reduced, Chosen, part().NextId);
  int64_t Leading = Two.LeftOver.size();
  Node First{Op::Reduce, N.Type, Two.LeftOver, N.Operands, N.Axes,
             {},         0,      N.Combine};
  First.Offsets.append(Two.LeftOver);
  First.Extents.append(values()[N.Operands[0]].Extents);
  SmallVector<AxisMap, 4> PartialAxes = Two.LeadingAxes;
  llvm::append_range(PartialAxes, Domain.axes());
  SmallVector<AxisMap, 4> FinalAxes = PartialAxes;
  for (int64_t &Axis : First.Axes) {
    Axis += Leading;
    First.Extents[Axis] = 1;
    FinalAxes[Axis] = {};
  }

  SmallVector<ValueId, 3> Components;
  for (ValueId Operand : N.Operands) {
    First.Type = computeType(values()[Operand].Type);
    First.Bits = Components.size();
    Components.push_back(insert(T, First, S.freshName(Name)));
  }
  ScheduledTensor &Partial = part().Tensors[Components[0]];
  Partial.adopt(LoopDomain(Two.Partial, PartialAxes));
  Partial.Instruction = std::exchange(tensor().Instruction, nullptr);
  Partial.Stages = tensor().Stages;
  // Loops that `align` has shifted depend on the loops that rfactor has
  // removed, so the final reduction starts from its default domain.
  if (Shifts)
    tensor().adopt(std::nullopt);
  else
    tensor().adopt(LoopDomain(Two.Final, FinalAxes));
  for (Node &Sibling : llvm::drop_begin(values().Nodes, T))
    if (areSiblings(Sibling, N)) {
      Sibling.Operands = Components;
      Sibling.Axes = axisRange(0, Leading);
    }
}

/// Stores the partial results of T, and has later kernels start from them.
void CommandRunner::storePartials(std::vector<bool> &Later) {
  Fragment &F = values();
  Node N = F[T];
  auto IsPartial = [&](ValueId V) {
    return F[V].Opcode == Op::Reduce && !F[V].Offsets.empty();
  };
  if (!check(N.Opcode == Op::Reduce && llvm::all_of(N.Operands, IsPartial) &&
                 F.Origin[T] != NoValue,
             quoted() +
                 " has had no rfactor, or is not a tensor of the function"))
    return;
  // Partial results lie one after another, each in the order of the loops.
  const LoopDomain &Domain = part().domain(N.Operands[0]);
  Shape Index = Domain.index();
  AxisList Order = axisRange(0, Index.size());
  auto Speed = [&](int64_t Axis) {
    int Fastest = -1;
    for (auto [I, L] : llvm::enumerate(Domain.loops()))
      if (Domain.inLoops(Index[Axis]).mentions(L.variable()))
        Fastest = I;
    return Fastest;
  };
  std::stable_sort(Order.begin() + N.Axes.size(), Order.end(),
                   [&](int64_t A, int64_t B) { return Speed(A) < Speed(B); });
  SmallVector<ValueId, 3> Stored;
  for (ValueId V : N.Operands) {
    Stored.push_back(
        F.Origin[V] = S.addValue(part().Tensors[V].Name,
                                 {Op::Input, F[V].Type, F[V].Extents}, Order));
    F.IsResult[V] = true;
  }
  for (ValueId V = 0; V < F.size(); ++V) {
    if (!areSiblings(F[V], N))
      continue;
    Later[V] = true;
    if (F.Origin[V] != NoValue) {
      S.Nodes[F.Origin[V]].Operands = Stored;
      S.Nodes[F.Origin[V]].Axes = N.Axes;
    }
  }
}

void CommandRunner::defer() {
  Fragment &F = values();
  std::vector<bool> Later(F.size());
  for (const Argument &A : items(0))
    if (T = local(A); Failure.empty() && !Later[T])
      storePartials(Later);
  if (!Failure.empty())
    return;
  Later = findDependents(F.Nodes, [&](ValueId V) -> bool { return Later[V]; });
  SmallVector<ValueId> Results;
  for (ValueId V = 0; V < F.size(); ++V)
    if (Later[V] && F.IsResult[V])
      S.StoredBy[F.Origin[V]] = -1;
    else if (F.IsResult[V])
      Results.push_back(V);
  Fragment Kept =
      extractFragment(F.Nodes, Results, [](ValueId) { return false; });
  std::vector<ScheduledTensor> Tensors;
  for (ValueId &V : Kept.Origin) {
    Tensors.push_back(part().Tensors[V]);
    Tensors.back().Domain = part().Tensors[part().leader(V)].Domain;
    V = F.Origin[V];
  }
  part().Values = std::move(Kept);
  part().Ids.reset();
  part().Tensors = std::move(Tensors);
}
