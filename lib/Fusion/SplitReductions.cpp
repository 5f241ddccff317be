//===- SplitReductions.cpp - Reduce rows first, then the rest -------------===//
#include "weft/Fusion/GraphRewriter.h"

using namespace weft;

std::optional<Graph> weft::splitReductions(const Graph &Old) {
  // For each value, the reduction that it follows with no broadcast in between,
  // and one that runs over its rows: it has reduced the value, or has been
  // broadcast back over its own operand.
  std::vector<ValueId> Follows(Old.size(), NoValue), Rows = Follows;
  GraphRewriter R(Old);
  bool Changed = false;
  Graph Split = R.rewrite([&](ValueId V, Node N) {
    for (ValueId Operand : Old[V].Operands) {
      if (isElementwise(N.Opcode) || N.Opcode == Op::Reshape)
        Follows[V] = Follows[V] != NoValue ? Follows[V] : Follows[Operand];
      if (isElementwise(N.Opcode))
        Rows[V] = Rows[V] != NoValue ? Rows[V] : Rows[Operand];
      if (ValueId Source = Follows[Operand];
          N.Opcode == Op::Broadcast && Source != NoValue &&
          rootShape(Old.nodes(), Source) == N.Extents)
        Rows[V] = Source;
    }
    if (N.Opcode != Op::Reduce)
      return R.G.add(std::move(N));
    Follows[V] = V;
    ValueId Statistic = Rows[Old[V].Operands[0]];
    if (Statistic == NoValue && R.Uses[V])
      Rows[Old[V].Operands[0]] = V;
    if (!R.Uses[V] || Statistic == NoValue || N.Operands.size() > 1 ||
        Old[Statistic].Axes == N.Axes ||
        !std::ranges::includes(N.Axes, Old[Statistic].Axes))
      return R.G.add(std::move(N));

    const Node &Terms = Old[Old[V].Operands[0]];
    const AxisList &Axes = Old[Statistic].Axes;
    N.Operands[0] = R.reduce(N.Combine, computeType(Terms.Type),
                             collapse(Terms.Extents, Axes), N.Operands, Axes);
    Changed = true;
    return R.G.add(std::move(N));
  });
  return Changed ? std::optional(std::move(Split)) : std::nullopt;
}
