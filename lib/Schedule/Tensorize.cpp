//===- Tensorize.cpp - Matrix instructions in a schedule ------------------===//
#include "CommandRunner.h"
#include "Inliner.h"
#include "weft/IdModel/Dependence.h"
#include "llvm/ADT/StringExtras.h"

using namespace weft;
using Tile = MatrixInstruction;

constexpr int64_t PairSize = Tile::Columns / Tile::ColumnLanes;
/// The kind and the extent of each LoopGraph::TileLoop, or 0 for any extent.
static constexpr std::pair<LoopKind, int64_t> TileLoops[] = {
    {LoopKind::Serial, 0},
    {LoopKind::Unroll, PairSize},
    {LoopKind::Unroll, Tile::Rows / Tile::RowLanes},
    {LoopKind::Thread, Tile::ColumnLanes},
    {LoopKind::Thread, Tile::RowLanes},
    {LoopKind::Unroll, 0},
    {LoopKind::Unroll, 0},
    {LoopKind::Thread, 4}};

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
  if (!Failure.empty())
    return;
  constexpr int64_t UsualStages = 4, MaxStages = 16, LongRun = 8;
  bool Staged = Found->isStaged();
  Expr Stages = Arguments[2] ? size(2) : UsualStages,
       Run = Arguments[3] ? size(3) : PairSize;
  check(Staged || !(Arguments[2] || Arguments[3]),
        Found->Name + " takes neither 'stages' nor 'run'");
  check(Stages.isConstant() && Stages.min() >= 1 && Stages.min() <= MaxStages,
        "'stages' must be from 1 to " + Twine(MaxStages));
  check(Run == PairSize || Run == LongRun, "'run' must be 2 or 8");
  Shape Last = llvm::map_to_vector<4>(
      loops().take_back(3), [](const Nest::Loop &L) { return L.Extent; });
  int64_t Columns = Tile::ColumnLanes * Run.constant();
  auto Repeats = [&](const Expr &Extent, int64_t Unit) {
    return Extent.isConstant() && Extent.constant() % Unit == 0 &&
           Extent.constant() <= (Staged ? Tile::MaxStaged : Unit);
  };
  int64_t Across = std::max(Columns, Found->columns());
  if (!check(Last.size() == 3 && Last[0] == Tile::Rows * Found->Warps &&
                 Repeats(Last[1], Across) && Repeats(Last[2], Found->depth()),
             "the last loops of " + quoted() + " have the extents " +
                 shapeText(Last) + ", and the instruction needs " +
                 (Staged
                      ? "64, a multiple of " + std::to_string(Across) +
                            " and a multiple of " +
                            std::to_string(Found->depth()) + ", each up to 256"
                      : "[16, 8, 16]")))
    return;

  transform([=, Where = C.Where](LoopDomain &D, unsigned &Id) {
    unsigned At = D.loops().size() - 3;
    if (Staged) {
      D.split(At + 1, Last[1] / Columns, Columns, Id);
      D.split(At + 2, Tile::ColumnLanes, Run, Id);
      D.split(At + 3, Run / PairSize, PairSize, Id);
      D.split(At, Found->Warps, Tile::Rows, Id);
    } else {
      D.split(At + 1, Tile::ColumnLanes, PairSize, Id);
    }
    D.split(At + Staged, Tile::Rows / Tile::RowLanes, Tile::RowLanes, Id);
    AxisList Order = axisRange(0, At);
    for (int64_t From :
         Staged ? AxisList{0, 3, 5, 2, 4, 1, 6, 7} : AxisList{1, 2, 0, 3, 4})
      Order.push_back(At + From);
    D.reorder(Order);
    for (unsigned Loop = 1; Loop <= Order.size() - At; ++Loop)
      D.setKind(Order.size() - Loop, TileLoops[Loop - 1].first, Where);
  });
  tensor().Stages = Stages.constant();
  tensor().History.reset();
  tensor().Instruction = Found;

  // The instruction takes the narrow values, so nothing after them has loops.
  part().Tensors[Product].Recomputed = true;
  for (ValueId V : values()[Product].Operands)
    for (; isView(values()[V].Opcode) || widens(values().Nodes, V);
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
    Shape Digits = unflatten(I, extentsOf(Ids, Own));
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
    if (F[Product].Type != Instruction->sums() ||
        !isExactIn(F.Nodes, Operand, Instruction->Operands))
      return Refuse("it needs an " + nameOf(Instruction->sums()) +
                    " product of " + nameOf(Instruction->Operands) + " values");

  bool Staged = Instruction->isStaged();
  size_t End = loops(V).size(),
         Count = Staged ? LoopGraph::Warps : LoopGraph::RowLane;
  auto Extent = [&](unsigned Loop) {
    return loops(V)[End - Loop].Extent.max();
  };
  auto IsUsual = [&](unsigned Loop) {
    auto [Kind, Usual] = TileLoops[Loop - 1];
    return loops(V)[End - Loop].Kind == Kind &&
           loops(V)[End - Loop].Extent == (Usual ? Usual : Extent(Loop));
  };
  int64_t Most = Staged ? Tile::MaxStaged : Tile::Depth;
  if (End < Count ||
      !llvm::all_of(llvm::seq<unsigned>(1, Count + 1), IsUsual) ||
      Extent(LoopGraph::Depth) % Instruction->depth() ||
      Extent(LoopGraph::Depth) > Most ||
      (Staged && ((Extent(LoopGraph::Pairs) != 1 &&
                   Extent(LoopGraph::Pairs) != Tile::ColumnLanes) ||
                  Tile::Columns * Extent(LoopGraph::Pairs) *
                      Extent(LoopGraph::Runs) % Instruction->columns() ||
                  Extent(LoopGraph::Runs) >
                      Most / Tile::Columns / Extent(LoopGraph::Pairs))))
    return Refuse("its last " + Twine(Staged ? "eight" : "five") +
                  " loops have changed since tensorize");
  for (size_t I = 0; I < Count; ++I) {
    if (G.Tensors[V].Reduced.IsReduced[End - 1 - I] != (I == 0) &&
        Extent(I + 1) > 1)
      return Refuse(
          "of the instruction's loops, the last alone must be reduced");
  }

  const IdModel &Ids = P.ids();
  VaryingFactors Varying(F.Nodes, Ids);
  auto Ignores = [&](unsigned Side, std::initializer_list<unsigned> Which) {
    ValueId Operand = F[Product].Operands[Side];
    SmallVector<bool, 8> Moves = loopsMoving(V, Varying[Operand]);
    return isSubset(Ids.factors(Operand), Ids.factors(V)) &&
           llvm::none_of(Which, [&](unsigned Loop) {
             return Loop <= Count && Moves[End - Loop];
           });
  };
  for (unsigned Left : {0, 1})
    if (Ignores(Left, {LoopGraph::ColumnLane, LoopGraph::Pair, LoopGraph::Pairs,
                       LoopGraph::Runs}) &&
        Ignores(!Left,
                {LoopGraph::RowLane, LoopGraph::Half, LoopGraph::Warps})) {
      G.Tensors[V].LeftOperand = Left;
      return Error::success();
    }
  return Refuse(
      "one operand must be a broadcast along the instruction's rows, and the "
      "other along its columns");
}
