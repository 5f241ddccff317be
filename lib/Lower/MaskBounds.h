//===- MaskBounds.h - The iterations that a mask leaves -------------------===//
#ifndef WEFT_LIB_LOWER_MASKBOUNDS_H
#define WEFT_LIB_LOWER_MASKBOUNDS_H

#include "Evaluator.h"

namespace weft::lower {
/// The first iteration of the outermost loop \p LoopClass that may change what
/// outlasts the loop, and the end of those. \p Inside are the tensors in the
/// loop. There is at least one iteration, and all threads of a block have the
/// same.
///
/// This is the first half of the pass `skip`. The second tests each iteration,
/// which serves any mask, but not tiles that are fetched ahead.
std::pair<Expr, Expr> boundByMasks(const AttemptContext &Context,
                                   Evaluator &Values, unsigned LoopClass,
                                   ArrayRef<ValueId> Inside);
} // namespace weft::lower

#endif // WEFT_LIB_LOWER_MASKBOUNDS_H
