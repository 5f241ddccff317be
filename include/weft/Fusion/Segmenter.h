//===- weft/Fusion/Segmenter.h - Cut a graph into kernels -----------------===//
#ifndef WEFT_FUSION_SEGMENTER_H
#define WEFT_FUSION_SEGMENTER_H

#include "weft/Fusion/Frame.h"
#include "weft/Fusion/KernelLimits.h"

namespace weft {
/// What one loop nest computes.
struct Segment {
  /// The values that it writes to memory.
  SmallVector<ValueId> Results;
  /// Segments of one level do not depend on each other.
  unsigned Level = 0;
};

/// Why a value passes through memory.
struct Cut {
  ValueId At;
  std::string Reason;
};

struct Segmentation {
  std::vector<Segment> Segments; ///< By level.
  std::vector<Cut> Cuts;
  /// Whether other segments read a result, rather than compute it again.
  std::vector<bool> IsRead;
};

/// Gives the fragments that a merged one would replace.
using PieceLookup = llvm::function_ref<std::vector<Fragment>()>;
/// Returns an error if a frame has no good schedule on the target.
using FrameCheck =
    llvm::function_ref<Error(const Fragment &, const Frame &, PieceLookup)>;

/// Everything that the segments of a graph depend on.
struct SegmentProblem {
  const Graph &G;
  StrideLookup StridesOf;
  /// Marks the outputs that need no kernel.
  llvm::function_ref<bool(ValueId)> IsWindow;
  const Guards &Sizes;
  const Refusals &Refused;
  bool FixedOrder;
  FrameCheck Check;

  double elements(ValueId V) const {
    return Sizes.extentHint(product(G[V].Extents));
  }
  double bytes(ValueId V) const { return elements(V) * sizeOf(G[V].Type); }
  /// The bytes of \p Source that are loaded to compute \p V.
  double bytesFor(ValueId V, ValueId Source) const {
    return std::min(elements(V), elements(Source)) * sizeOf(G[Source].Type);
  }
};

/// Gives each reduction, output and expensive value a segment, with the cheap
/// values that it needs, and merges segments greedily by the bytes that this
/// saves.
Segmentation segment(const SegmentProblem &P);
} // namespace weft

#endif // WEFT_FUSION_SEGMENTER_H
