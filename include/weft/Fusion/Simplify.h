//===- weft/Fusion/Simplify.h - Graph rewrites ----------------------------===//
#ifndef WEFT_FUSION_SIMPLIFY_H
#define WEFT_FUSION_SIMPLIFY_H

#include "weft/Support/Guards.h"
#include "weft/Trace/Graph.h"
#include "llvm/ADT/StringSet.h"

namespace weft {
struct SimplifyOptions {
  bool Strict = false;
  bool LibraryMatmul = false;
  /// No rewrite may make the order of a sum depend on the other axes' sizes.
  bool FixedOrder = false;
  /// Reductions of up to this many elements become elementwise ops on slices.
  int64_t UnrolledLength = 0;
  /// Set if there is a schedule block: the names that it uses. Then these and
  /// all other named tensors survive, and no rewrite depends on sizes.
  std::optional<llvm::StringSet<>> Scheduled;
};

/// Removes dead, empty and redundant nodes, pairs products with their sums
/// and separates the buffers. Simplifying the result changes nothing.
Graph simplify(Graph G, const SimplifyOptions &Options, const Guards &Sizes);

/// The reductions that a SimplifyOptions::UnrolledLength of \p MaxLength would
/// rewrite.
size_t countShortReductions(const Graph &G, int64_t MaxLength);

/// Pads reductions whose extents differ a little, such as the sums of an
/// image's differences along each axis, so that they can share loops. Returns
/// nothing if \p G has no such reductions.
std::optional<Graph> padReductions(const Graph &G);

/// Where a reduction runs over the rows of an earlier one and over further
/// axes, as in a loss after a softmax, this reduces those rows first. The two
/// then share loops. Returns nothing if \p G has no such reduction.
std::optional<Graph> splitReductions(const Graph &G);

/// Adds copies, until every tensor that needs a buffer of its own has one:
///
/// - each output is a different value, and not an input;
/// - an output that updates an input is a copy of the new content, or a chain
///   of scatters on the input, each of which is the last use of its target;
/// - any other scatter's target is a copy or has no other use, so the two share
///   memory;
/// - a matmul's operand is a window that the library takes, or is free to be
///   laid out as one.
///
/// A scatter's Bits say that its target has other readers, which must run
/// first. If \p Scheduled, only a scatter that has them already may be such.
Graph separateBuffers(const Graph &G, bool Scheduled);

/// A loop nest does not run if one of its extents is 0, but a reduction or a
/// matmul over no elements still has a result. This rewrites each one that may
/// be empty so that it yields that result anyway.
Graph guardEmptyReductions(const Graph &G, const Guards &Sizes);

/// Rewrites each sort whose rows no block can hold into sorts of short rows and
/// other ops. The bounds that this and the sorts' blocks need of symbolic
/// lengths are added to \p Sizes.
Graph splitSorts(const Graph &G, Guards &Sizes);

/// The reduction of \p Of over \p Axes that \p V repeats along those axes, or
/// NoValue.
ValueId findStatistic(const Graph &G, ValueId V, Combiner Combine, ValueId Of,
                      const AxisList &Axes);

/// Until when each value's memory is needed, if the nodes ran in their order.
/// The node V takes a scatter's target at the time 2 * V, and then reads its
/// operands. Copies and broadcasts read theirs only when they are read.
std::vector<uint64_t> findLastUses(const Graph &G);
} // namespace weft

#endif // WEFT_FUSION_SIMPLIFY_H
