//===- PadReductions.cpp - Give similar reductions the same extents -------===//
#include "weft/Fusion/GraphRewriter.h"
#include <map>

using namespace weft;

using Lengths = SmallVector<int64_t>;
/// The axes of a reduction, and the extents of its operand with 0 on those.
using Likeness = std::pair<AxisList, Lengths>;

static std::optional<Likeness> likenessOf(const Graph &G, const Node &N) {
  if (N.Opcode != Op::Reduce || N.Operands.size() > 1 || normalizes(N.Combine))
    return std::nullopt;
  const Node &Terms = G[N.Operands[0]];
  if ((Terms.Opcode == Op::Mul && Terms.Bits) || isEmpty(Terms) ||
      !llvm::all_of(Terms.Extents, std::mem_fn(&Expr::isConstant)))
    return std::nullopt;
  Lengths Kept =
      llvm::map_to_vector(Terms.Extents, std::mem_fn(&Expr::constant));
  for (int64_t Axis : N.Axes)
    Kept[Axis] = 0;
  return Likeness{N.Axes, Kept};
}

std::optional<Graph> weft::padReductions(const Graph &Old) {
  // An axis grows by at most one part in this many.
  constexpr int64_t Parts = 8;
  GraphRewriter R(Old);
  std::map<Likeness, Shape> Longest;
  for (auto [V, N] : llvm::enumerate(Old.nodes()))
    if (std::optional<Likeness> Key =
            R.Uses[V] ? likenessOf(Old, N) : std::nullopt) {
      const Shape &Own = Old[N.Operands[0]].Extents;
      Shape &Most = Longest.try_emplace(*Key, Own).first->second;
      for (int64_t Axis : N.Axes)
        Most[Axis] = maximum(Most[Axis], Own[Axis]);
    }

  bool Changed = false;
  Graph Padded = R.rewrite([&](ValueId V, Node N) {
    std::optional<Likeness> Key = R.Uses[V] ? likenessOf(R.G, N) : std::nullopt;
    if (!Key)
      return R.G.add(std::move(N));
    Node Terms = R.G[N.Operands[0]];
    const Shape &Most = Longest[*Key];
    auto IsNear = [&](int64_t Axis) {
      int64_t Own = Terms.Extents[Axis].constant();
      return Most[Axis].constant() - Own <= Own / Parts;
    };
    if (Terms.Extents != Most && llvm::all_of(N.Axes, IsNear)) {
      DType State = computeType(Terms.Type);
      ValueId Identity = R.identity(N.Combine, State);
      N.Operands[0] = R.pad(R.cast(N.Operands[0], State), Identity, Most);
      Changed = true;
    }
    return R.G.add(std::move(N));
  });
  return Changed ? std::optional(std::move(Padded)) : std::nullopt;
}
