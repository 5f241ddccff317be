//===- FrameOfSorts.h - The frame of a fragment that sorts ----------------===//
#ifndef WEFT_LIB_FUSION_FRAMEOFSORTS_H
#define WEFT_LIB_FUSION_FRAMEOFSORTS_H

#include "weft/Fusion/Frame.h"

namespace weft {
/// The first sort of \p F, or NoValue.
inline ValueId findSort(const Fragment &F) {
  auto Found = std::ranges::find(F.Nodes, Op::Sort, &Node::Opcode);
  return Found == F.Nodes.end() ? NoValue : Found - F.Nodes.begin();
}

/// Completes \p Loops, which has its accesses and their order, for a fragment
/// with a sort.
///
/// A block holds the whole of each row that it sorts, so it can read any
/// position of it from shared memory. Sorts, scans, reductions and results may
/// therefore have inner axes of any short lengths, as long as they have the
/// same rows.
Error frameSorts(const Fragment &F, const Guards &Sizes, Frame &Loops);
} // namespace weft

#endif // WEFT_LIB_FUSION_FRAMEOFSORTS_H
