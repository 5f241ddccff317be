//===- Anchors.h - The values that segments are made of -------------------===//
#ifndef WEFT_LIB_FUSION_ANCHORS_H
#define WEFT_LIB_FUSION_ANCHORS_H

#include "weft/Fusion/Segmenter.h"

namespace weft {
/// A launch takes about as long as moving this many bytes.
constexpr double LaunchBytes = 4e6;

/// What the segmenter must know of one value.
struct Anchoring {
  bool IsAnchor = false; ///< It starts in a segment of its own.
  bool IsRead = false;   ///< Readers load it rather than compute it.
  bool MustStore = false;
  /// It is read only because it is smaller than what it is computed from.
  bool SavesLoads = false;
  ValueId Updates = NoValue; ///< The input that it overwrites.
  /// For an anchor: the anchors and inputs that it reads.
  SmallVector<ValueId, 2> Sources;
  /// The anchors that read it.
  SmallVector<ValueId, 2> Readers;
};

/// An anchor is a value that starts a segment: an output that is not a window,
/// a reduction, scan, scatter or matmul, or a value that is too expensive to
/// recompute. All other values are computed wherever they are read. So are
/// those in \p Reloaded, even if that takes more loads.
std::vector<Anchoring> findAnchors(const SegmentProblem &P,
                                   const llvm::DenseSet<ValueId> &Reloaded);
} // namespace weft

#endif // WEFT_LIB_FUSION_ANCHORS_H
