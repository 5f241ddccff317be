//===- GuardEmptyReductions.cpp - Reductions over no elements -------------===//
#include "weft/Fusion/GraphRewriter.h"

using namespace weft;

/// Appends the identity to each reduced axis of \p N that may be empty.
static void padOperands(GraphRewriter &R, Node &N, const Guards &Sizes) {
  Shape Padded = R.G[N.Operands[0]].Extents;
  for (int64_t Axis : N.Axes)
    Padded[Axis] = Padded[Axis] + Sizes.mayBeEmpty(Padded[Axis]);
  if (Padded == R.G[N.Operands[0]].Extents)
    return;
  for (auto [Component, V] : llvm::enumerate(N.Operands)) {
    // A narrow type may lack the identity, as fp8 lacks infinity.
    DType Type = computeType(R.G[V].Type);
    if (Type != R.G[V].Type)
      V = R.cast(V, Type);
    V = R.pad(V, R.identity(N.Combine, Type, {}, Component), Padded);
  }
}

/// The library is not called for an empty sum, so zeros replace its result.
static ValueId zeroUnlessSummed(GraphRewriter &R, const Node &N,
                                const Expr &Length) {
  ValueId Product = R.G.add(N), Summed = R.cast(R.size(Length), DType::Bool);
  Summed = R.broadcast(R.reshape(Summed, Shape(N.rank(), 1)), N.Extents);
  return R.map(Op::Select, N.Type,
               {Summed, Product, R.constant(N.Type, N.Extents)});
}

Graph weft::guardEmptyReductions(const Graph &Old, const Guards &Sizes) {
  GraphRewriter R(Old);
  return R.rewrite([&](ValueId, Node N) {
    if (N.Opcode == Op::Reduce)
      padOperands(R, N, Sizes);
    if (N.Opcode == Op::Matmul)
      if (Expr Length = R.G[N.Operands[0]].Extents.back();
          Sizes.mayBeEmpty(Length))
        return zeroUnlessSummed(R, N, Length);
    return R.G.add(std::move(N));
  });
}
