//===- FrameOfWholeRows.h - Blocks that hold whole rows -------------------===//
#ifndef WEFT_LIB_FUSION_FRAMEOFWHOLEROWS_H
#define WEFT_LIB_FUSION_FRAMEOFWHOLEROWS_H

#include "weft/Fusion/Frame.h"

namespace weft {
/// Completes \p Loops, which has its accesses and their order, around the sort
/// or scan \p Main.
///
/// A block holds the whole of each of those rows, so it can read any position
/// of it from shared memory. Sorts, scans, reductions and results may therefore
/// have inner axes of any short lengths, as long as they have the same rows.
Error frameWholeRows(const Fragment &F, ValueId Main, const Guards &Sizes,
                     Frame &Loops);
} // namespace weft

#endif // WEFT_LIB_FUSION_FRAMEOFWHOLEROWS_H
