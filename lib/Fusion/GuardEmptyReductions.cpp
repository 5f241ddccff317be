//===- GuardEmptyReductions.cpp - Reductions over no elements -------------===//
#include "weft/Fusion/Simplify.h"
#include "weft/IdModel/Fragment.h"

using namespace weft;

/// Appends the identity to each reduced axis of \p N that may be empty.
static void padOperands(Graph &G, Node &N, const Guards &Sizes) {
  Shape Padded = G[N.Operands[0]].Extents;
  for (int64_t Axis : N.Axes)
    Padded[Axis] = Padded[Axis] + Sizes.mayBeEmpty(Padded[Axis]);
  if (Padded == G[N.Operands[0]].Extents)
    return;
  for (auto [Component, V] : llvm::enumerate(N.Operands)) {
    // A narrow type may lack the identity, as fp8 lacks infinity.
    DType Type = computeType(G[V].Type);
    if (Type != G[V].Type)
      V = G.add({Op::Cast, Type, G[V].Extents, {V}});
    Node Identity{Op::Constant, Type};
    Identity.Bits = identityBits(N.Combine, Component, Type);
    Node Pad{Op::Pad, Type, Padded, {V, G.add(Identity)}};
    Pad.Offsets.resize(Padded.size());
    V = G.add(Pad);
  }
}

/// The library is not called for an empty sum, so zeros replace its result.
static ValueId zeroUnlessSummed(Graph &G, ValueId Product, const Expr &Length) {
  DType Type = G[Product].Type;
  Shape Extents = G[Product].Extents, Ones(Extents.size(), 1);
  ValueId Count = G.add({Op::Size, DType::I64, {}, {}, {}, {Length}});
  ValueId Summed = G.add({Op::Cast, DType::Bool, {}, {Count}});
  Summed = G.add({Op::Reshape, DType::Bool, Ones, {Summed}});
  Summed = G.add({Op::Broadcast, DType::Bool, Extents, {Summed}});
  ValueId Zeros = G.add({Op::Constant, Type, Extents});
  return G.add({Op::Select, Type, Extents, {Summed, Product, Zeros}});
}

Graph weft::guardEmptyReductions(const Graph &Old, const Guards &Sizes) {
  Graph G = Old.withoutNodes();
  std::vector<ValueId> Map;
  for (Node N : Old.nodes()) {
    for (ValueId &Operand : N.Operands)
      Operand = Map[Operand];
    if (N.Opcode == Op::Reduce)
      padOperands(G, N, Sizes);
    Map.push_back(G.add(N));
    if (N.Opcode == Op::Matmul)
      if (Expr Length = G[N.Operands[0]].Extents.back();
          Sizes.mayBeEmpty(Length))
        Map.back() = zeroUnlessSummed(G, Map.back(), Length);
  }
  G.renumber(Map);
  return G;
}
