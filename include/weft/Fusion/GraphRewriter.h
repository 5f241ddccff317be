//===- weft/Fusion/GraphRewriter.h - Build a graph from another -----------===//
#ifndef WEFT_FUSION_GRAPHREWRITER_H
#define WEFT_FUSION_GRAPHREWRITER_H

#include "weft/Fusion/Simplify.h"
#include "weft/IdModel/Fragment.h"

namespace weft {
/// The extents of \p Axes, in their order.
inline Shape extentsAlong(ArrayRef<Expr> Extents, ArrayRef<int64_t> Axes) {
  return llvm::map_to_vector<4>(Axes, [&](int64_t D) { return Extents[D]; });
}
/// \p Extents with 1 along \p Axes, as a reduction that keeps them has.
inline Shape collapse(Shape Extents, ArrayRef<int64_t> Axes) {
  for (int64_t Axis : Axes)
    Extents[Axis] = 1;
  return Extents;
}

/// One pass over the graph Old, which builds the graph G. The members that make
/// nodes take and return values of G, and check nothing.
struct GraphRewriter {
  explicit GraphRewriter(const Graph &Old) : Old(Old) {}
  virtual ~GraphRewriter() = default;

  const Graph &Old;
  Graph G = Old.withoutNodes();
  /// For each old value, its uses and the new value that has replaced it.
  std::vector<unsigned> Uses = countUses(Old);
  std::vector<ValueId> Map = std::vector<ValueId>(Old.size(), NoValue);

  /// Calls \p Replace with each old value in order, and with its node on the
  /// new operands. Returns the finished graph, which it takes out of G.
  Graph rewrite(llvm::function_ref<ValueId(ValueId, Node)> Replace) {
    for (ValueId V = 0; V < Old.size(); ++V) {
      Node N = Old[V];
      for (ValueId &Operand : N.Operands)
        Operand = Map[Operand];
      Map[V] = Replace(V, std::move(N));
    }
    G.renumber(Map);
    return std::move(G);
  }

  /// Adds an elementwise op, a view or a pad. A subclass may fold it instead.
  virtual ValueId make(Node N) { return G.add(std::move(N)); }

  ValueId map(Op Opcode, DType Type, SmallVector<ValueId, 3> Operands,
              uint64_t Bits = 0) {
    return make({Opcode, Type, G[Operands[0]].Extents, Operands, {}, {}, Bits});
  }
  /// Applies \p View to \p V instead of its own operand.
  ValueId applyView(Node View, ValueId V) {
    View.Type = G[V].Type;
    View.Operands = {V};
    return make(std::move(View));
  }
  ValueId cast(ValueId V, DType Type) { return map(Op::Cast, Type, {V}); }
  ValueId copy(ValueId V) { return map(Op::Copy, G[V].Type, {V}); }
  ValueId reshape(ValueId V, const Shape &Extents) {
    return make({Op::Reshape, G[V].Type, Extents, {V}});
  }
  ValueId broadcast(ValueId V, const Shape &Extents) {
    return make({Op::Broadcast, G[V].Type, Extents, {V}});
  }
  ValueId transpose(ValueId V, unsigned A, unsigned B) {
    Node N{
        Op::Permute, G[V].Type, G[V].Extents, {V}, axisRange(0, G[V].rank())};
    std::swap(N.Extents[A], N.Extents[B]);
    std::swap(N.Axes[A], N.Axes[B]);
    return make(std::move(N));
  }
  /// Puts \p Before elements in front along \p Axis, and all others behind.
  ValueId pad(ValueId V, ValueId Fill, const Shape &Extents, unsigned Axis = 0,
              int64_t Before = 0) {
    SmallVector<Expr, 0> Offsets(Extents.size());
    Offsets[Axis] = Before;
    return make({Op::Pad, G[V].Type, Extents, {V, Fill}, {}, Offsets});
  }

  ValueId constant(DType Type, const Shape &Extents = {}, uint64_t Bits = 0) {
    return G.add({Op::Constant, Type, Extents, {}, {}, {}, Bits});
  }
  /// A constant of the float type \p Type.
  ValueId number(double Value, DType Type, const Shape &Extents) {
    return constant(Type, Extents, encodeFloat(Value, Type));
  }
  /// One component of the neutral state of \p Combine.
  ValueId identity(Combiner Combine, DType Type, const Shape &Extents = {},
                   unsigned Component = 0) {
    return constant(Type, Extents, identityBits(Combine, Component, Type));
  }
  ValueId size(const Expr &Value) {
    return G.add({Op::Size, DType::I64, {}, {}, {}, {Value}});
  }
  ValueId iota(const Expr &Length) {
    return G.add({Op::Iota, DType::I64, {Length}});
  }
  ValueId reduce(Combiner Combine, DType Type, const Shape &Extents,
                 const SmallVector<ValueId, 3> &State, const AxisList &Axes,
                 unsigned Component = 0) {
    return G.add(
        {Op::Reduce, Type, Extents, State, Axes, {}, Component, Combine});
  }
  ValueId gather(ValueId V, ValueId Positions, const AxisList &Axes) {
    return G.add(
        {Op::Gather, G[V].Type, G[Positions].Extents, {V, Positions}, Axes});
  }
  /// A scatter whose \p Updates replace elements of \p Target.
  ValueId overwrite(ValueId Target, ValueId Updates, ValueId Positions,
                    const AxisList &Axes) {
    Node N{Op::Scatter,
           G[Target].Type,
           G[Target].Extents,
           {Target, Updates, Positions},
           Axes};
    N.Combine = Combiner::Replace;
    return G.add(std::move(N));
  }
};
} // namespace weft

#endif // WEFT_FUSION_GRAPHREWRITER_H
