//===- Simplifier.h - The state of the graph rewrites ---------------------===//
#ifndef WEFT_LIB_FUSION_SIMPLIFIER_H
#define WEFT_LIB_FUSION_SIMPLIFIER_H

#include "weft/Fusion/GraphRewriter.h"
#include "llvm/ADT/DenseSet.h"

namespace weft {
/// One pass of simplify(), which folds each node as it is made.
struct Simplifier : GraphRewriter {
  Simplifier(const Graph &Old, const SimplifyOptions &Options,
             const Guards &Sizes)
      : GraphRewriter(Old), Options(Options), Sizes(Sizes) {}
  const SimplifyOptions &Options;
  const Guards &Sizes;
  std::vector<bool> Named = std::vector<bool>(Old.size());
  llvm::DenseSet<ValueId> Pinned;
  /// What each flip of a scan has become, since many paths can lead to one.
  llvm::DenseMap<ValueId, ValueId> Flipped;

  /// The node behind \p V if it is an \p Opcode that may be bypassed.
  std::optional<Node> match(ValueId V, Op Opcode) const {
    return G[V].Opcode == Opcode && !Pinned.contains(V) ? std::optional(G[V])
                                                        : std::nullopt;
  }
  /// Broadcasts \p V, whose axes become \p Axes of \p Extents.
  ValueId spread(ValueId V, ArrayRef<int64_t> Axes, const Shape &Extents);
  /// The slices of \p V that have one element along each of \p Axes.
  SmallVector<ValueId> unstack(ValueId V, ArrayRef<int64_t> Axes);
  ValueId combine(Combiner Combine, ValueId A, ValueId B);

  ValueId make(Node N) override;
  bool flipsScan(const Node &Slice, ValueId V, unsigned Depth) const;
  std::optional<ValueId> foldView(Node N);
  std::optional<ValueId> foldElementwise(Node N);
  std::optional<ValueId> divideByProducts(const Node &N);
  std::optional<ValueId> foldConcatenate(Node N);
  std::optional<ValueId> foldReduce(Node N);
  ValueId unrollReduction(const Node &N);
  std::optional<ValueId> mergeMaxAndSum(const Node &N);
  std::optional<ValueId> splitScan(const Node &N);
  std::optional<ValueId> shortenScan(const Node &Slice, ValueId V);
  ValueId expandMatmul(const Node &N);
  std::optional<ValueId> pairProductWithSum(ValueId V);
  /// Pairing products with sums relies on use counts, so \p Pair is set only
  /// once nothing else changes.
  Graph run(bool Pair);

  // SimplifyIndexing.cpp
  std::optional<ValueId> gatherRoll(const Node &N);
  Node followRanges(Node N) const;
  std::optional<ValueId> foldScatter(ValueId V, const Node &N);
  ValueId selectUpdates(const Node &N, ArrayRef<int64_t> Free);
  ValueId scatterToCopies(Node N, ArrayRef<int64_t> Free, int64_t Copies);
  std::optional<ValueId> overwriteSlice(const Output &O, ValueId Content);
};
} // namespace weft

#endif // WEFT_LIB_FUSION_SIMPLIFIER_H
