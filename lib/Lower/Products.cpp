//===- Products.cpp - Sums of products on the tensor cores ----------------===//
// The sum's own loops give each lane its four results. Its elements of the
// operands lie at other points of the same loops, and are found by index like
// any others.
#include "Collectives.h"

using namespace weft;
using namespace weft::lower;
using Tile = MatrixInstruction;

/// \p V, which is known to be exact in \p To, without the detour through the
/// type of the sums.
Value Collectives::narrow(Value V, DType To) {
  if (B.typeOf(V) == To)
    return V;
  ir::Step S = B.Result[V.Of];
  if (S.computes(Op::Cast) &&
      B.typeOf(V) == (isFloat(To) ? DType::F32 : DType::I32))
    return narrow(S.Operands[0], To);
  if (!B.Result.asPlainSelect(V))
    return B.cast(V, To);
  return B.select(
      S.as<ir::Select>()->When, [&] { return narrow(S.Operands[0], To); },
      [&] { return narrow(S.Operands[1], To); });
}

/// An operand of the product that \p V sums. It is 0 past the end of the depth,
/// as the other one may be anything there.
Value Collectives::tileElement(ValueId V, unsigned Operand, PointId At) {
  DType Type = P.Tensors[V].Instruction->Operands;
  IndexId Root = Points.ownIndex(V, /*Kept=*/false);
  return B.select(
      whereReal(V, At),
      [&] {
        IndexId Term = Points.operandOf(V, 0, Root);
        return narrow(Values.operand(F[V].Operands[0], Operand, Term, At),
                      Type);
      },
      [&] { return B.constant(Type, 0); });
}

/// Adds to \p Sums the product of the tiles at \p At, the first of four points.
State Collectives::multiplyTile(ValueId V, PointId At, const State &Sums) {
  constexpr int64_t Run = Tile::Right, Pair = Tile::Columns / Tile::ColumnLanes;
  Expr Row = Points[At].Loops.end()[-int(LoopGraph::RowLane)],
       Column = Points[At].Loops.end()[-int(LoopGraph::ColumnLane)];
  unsigned Left = Loops.Tensors[V].LeftOperand;
  ir::Step S{ir::Mma(), {Tile::Sums, {P.Tensors[V].Instruction->sums()}}};
  for (int64_t I : llvm::seq<int64_t>(Tile::Left))
    S.Operands.push_back(tileElement(
        V, Left,
        Points.moved(At, {Row, 0, I / Run, 0, Column * Run + I % Run})));
  for (int64_t I : llvm::seq(Run))
    S.Operands.push_back(tileElement(
        V, !Left,
        Points.moved(At, {0, Row / Pair, 0, Row % Pair, Column * Run + I})));
  S.Operands.append(Sums);
  return B.addResults(std::move(S));
}

void Collectives::multiply(Accumulation &A) {
  ValueId V = A.V;
  if (K.Code.Threads % Target::WarpSize)
    return B.fail(V, "uses a matrix instruction, but its block of " +
                         Twine(K.Code.Threads) + " ends in part of a warp");
  SmallVector<SmallVector<PointId>> Groups = groupPoints(V);
  auto Exists = [&](size_t Group) {
    return Points.ownElement(V, Groups[Group][0]).Exists.has_value();
  };
  SmallVector<State> Sums(Groups.size() / Tile::Sums);
  for (size_t Group = 0; Group < Groups.size(); ++Group)
    Sums[Group / Tile::Sums].append(
        carries(V) && Exists(Group) ? getCarried(V, Group) : identity(V));

  // Tiles take turns along the depth, so that each instruction has others to
  // overlap with and a shared operand is soon dead.
  for (size_t Step = 0; Step < Groups[0].size(); ++Step)
    for (auto [Which, Own] : llvm::enumerate(Sums))
      if (PointId At = Groups[Which * Tile::Sums][Step]; whereReal(V, At))
        Own = multiplyTile(V, At, Own);

  for (size_t Group :
       llvm::make_filter_range(llvm::seq(Groups.size()), Exists)) {
    A.Results.push_back({Groups[Group][0], A.States.size()});
    A.States.push_back({Sums[Group / Tile::Sums][Group % Tile::Sums]});
    if (carries(V))
      setCarried(V, Group, A.States.back());
  }
}
