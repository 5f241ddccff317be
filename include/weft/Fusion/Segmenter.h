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

/// Gives each reduction, output and expensive value a segment, with the cheap
/// values that it needs, and merges segments greedily by the bytes that this
/// saves. \p IsWindow marks the outputs that need no kernel.
Segmentation segment(const Graph &G, StrideLookup StridesOf,
                     llvm::function_ref<bool(ValueId)> IsWindow,
                     const Guards &Sizes, const Refusals &Refused,
                     bool FixedOrder, FrameCheck Check);
} // namespace weft

#endif // WEFT_FUSION_SEGMENTER_H
