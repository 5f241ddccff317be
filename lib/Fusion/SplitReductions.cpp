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

    Node Terms = R.G[N.Operands[0]];
    for (int64_t Axis : Old[Statistic].Axes)
      Terms.Extents[Axis] = 1;
    N.Operands[0] = R.reduce(N.Combine, computeType(Terms.Type), Terms.Extents,
                             N.Operands, Old[Statistic].Axes);
    Changed = true;
    return R.G.add(std::move(N));
  });
  return Changed ? std::optional(std::move(Split)) : std::nullopt;
}
