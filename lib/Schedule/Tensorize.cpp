//===- Tensorize.cpp - Matrix instructions in a schedule ------------------===//
#include "CommandRunner.h"
#include "Inliner.h"
#include "weft/IdModel/Dependence.h"
#include "llvm/ADT/StringExtras.h"

using namespace weft;
using Tile = MatrixInstruction;

void CommandRunner::tensorize() {
  const Tile *Found = std::ranges::find(
      MatrixInstructions, StringRef(Arguments[1]->Text), &Tile::Name);
  ValueId Product = summedProduct(values().Nodes, T);
  check(Found != std::end(MatrixInstructions),
        "'instruction' must be one of " +
            llvm::join(llvm::map_range(MatrixInstructions,
                                       [](const Tile &I) { return I.Name; }),
                       ", "));
  check(Product != NoValue, quoted() + " is not the sum of a product");
  Shape Last = llvm::map_to_vector<4>(
      loops().take_back(3), [](const Nest::Loop &L) { return L.Extent; });
  if (!check(Last == Shape{Tile::Rows, Tile::Columns, Tile::Depth},
             "the last loops of " + quoted() + " have the extents " +
                 shapeText(Last) + ", and the instruction needs [16, 8, 16]"))
    return;

  transform([Where = C.Where](LoopDomain &D, unsigned &Id) {
    unsigned At = D.loops().size() - 3;
    D.split(At + 1, Tile::ColumnLanes, Tile::Columns / Tile::ColumnLanes, Id);
    D.split(At, Tile::Rows / Tile::RowLanes, Tile::RowLanes, Id);
    AxisList Order = axisRange(0, At + 5);
    std::rotate(&Order[At], &Order[At + 1], &Order[At + 3]);
    D.reorder(Order);
    for (LoopKind Kind : {LoopKind::Thread, LoopKind::Thread, LoopKind::Unroll,
                          LoopKind::Unroll, LoopKind::Serial})
      D.setKind(At++, Kind, Where);
  });
  tensor().History.reset();
  tensor().Instruction = Found;

  // The instruction takes the narrow values, so nothing after them has loops.
  part().Tensors[Product].Recomputed = true;
  for (ValueId V : values()[Product].Operands)
    for (; isView(values()[V].Opcode) || widensFloat(values().Nodes, V);
         V = values()[V].Operands[0])
      part().Tensors[V].Recomputed = true;
}

/// For each loop of \p V, whether it may move one of \p Factors. One that does
/// not can be left at 0, so a loop whose first iteration may be idle counts.
SmallVector<bool, 8> Inliner::loopsMoving(ValueId V,
                                          const FactorList &Factors) {
  const IdModel &Ids = P.ids();
  const LoopDomain &Domain = P.domain(V);
  Shape Moved;
  for (auto [Axis, Map, I] : llvm::enumerate(Domain.axes(), Domain.index())) {
    FactorList Own = Ids.factors(V, Axis);
    // In terms of the loops, an idle iteration would carry into other digits.
    Shape Digits = unflatten(
        I,
        llvm::map_to_vector(Own, [&](Factor X) { return Ids.extent(X); }));
    for (auto [X, Digit] : llvm::zip_equal(Own, Digits))
      if (llvm::is_contained(Factors, X) || Map.Offset != 0 || Map.Step != 1)
        Moved.push_back(Domain.inLoops(Digit));
  }
  return llvm::map_to_vector<8>(loops(V), [&](const Nest::Loop &L) {
    Expr Variable = L.variable();
    return llvm::any_of(Moved,
                        [&](const Expr &E) { return E.mentions(Variable); }) ||
           llvm::any_of(Domain.nest().Limits, [&](const Condition &Limit) {
             return Limit.Value.mentions(Variable) &&
                    !(Limit.Value.substitute(Variable, 0) - Limit.Value)
                         .isNonNegative();
           });
  });
}

void Inliner::findDistinctLoops(ValueId V) {
  const Node &N = F[V];
  if (N.Opcode != Op::Reduce || N.Combine != Combiner::MaxSumExp ||
      F[N.Operands[1]].Opcode == Op::Constant)
    return;
  VaryingFactors Varying(F.Nodes, P.ids());
  LoopGraph::Tensor &T = G.Tensors[V];
  for (unsigned Component = 0; Component < N.Operands.size(); ++Component) {
    T.Distinct.push_back(loopsMoving(V, Varying.ofComponent(V, Component)));
    for (auto [Distinct, Varies] : llvm::zip_equal(T.Distinct.back(), T.Varies))
      Distinct &= Varies;
  }
}

/// Later commands may have changed the loops and the operands.
Error Inliner::checkInstruction(ValueId V) {
  const Tile *Instruction = P.Tensors[V].Instruction;
  if (!Instruction)
    return Error::success();
  auto Refuse = [&](const Twine &Reason) {
    return refuseTensor(P, V,
                        "cannot use " + Instruction->Name + ": " + Reason);
  };
  ValueId Product = summedProduct(F.Nodes, V);
  if (Product == NoValue || !P.Tensors[Product].Recomputed)
    return Refuse("it is no longer the sum of a product");
  for (ValueId Operand : F[Product].Operands)
    if (F[Product].Type != DType::F32 ||
        !isExactIn(F.Nodes, Operand, Instruction->Operands))
      return Refuse("it needs an f32 product of " +
                    nameOf(Instruction->Operands) + " values");

  static constexpr std::pair<LoopKind, int64_t> Expected[] = {
      {LoopKind::Serial, Tile::Depth},
      {LoopKind::Unroll, Tile::Columns / Tile::ColumnLanes},
      {LoopKind::Unroll, Tile::Rows / Tile::RowLanes},
      {LoopKind::Thread, Tile::ColumnLanes},
      {LoopKind::Thread, Tile::RowLanes}};
  size_t End = loops(V).size();
  for (auto [I, Loop] : llvm::enumerate(Expected)) {
    if (I >= End || loops(V)[End - 1 - I].Kind != Loop.first ||
        loops(V)[End - 1 - I].Extent != Loop.second)
      return Refuse("its last five loops have changed since tensorize");
    if (G.Tensors[V].Reduced.IsReduced[End - 1 - I] != (I == 0))
      return Refuse(
          "of the instruction's loops, the last alone must be reduced");
  }

  const IdModel &Ids = P.ids();
  VaryingFactors Varying(F.Nodes, Ids);
  auto Ignores = [&](unsigned Side, unsigned Lanes, unsigned Unrolled) {
    ValueId Operand = F[Product].Operands[Side];
    SmallVector<bool, 8> Moves = loopsMoving(V, Varying[Operand]);
    return isSubset(Ids.factors(Operand), Ids.factors(V)) &&
           !Moves[End - Lanes] && !Moves[End - Unrolled];
  };
  for (unsigned Left : {0, 1})
    if (Ignores(Left, LoopGraph::ColumnLane, LoopGraph::Pair) &&
        Ignores(!Left, LoopGraph::RowLane, LoopGraph::Half)) {
      G.Tensors[V].LeftOperand = Left;
      return Error::success();
    }
  return Refuse("one operand must be a broadcast along the loop of 16, and the "
                "other along the loop of 8");
}
