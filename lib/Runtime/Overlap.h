//===- Overlap.h - Whether a call's tensors share memory ------------------===//
#ifndef WEFT_LIB_RUNTIME_OVERLAP_H
#define WEFT_LIB_RUNTIME_OVERLAP_H

#include "Signature.h"

namespace weft {
/// Whether each axis steps over all that the axes inside it cover.
bool axesNest(const TensorRef &T);

/// Refuses a call in which a tensor that is written, or \p Workspace, shares a
/// byte with another or with itself. Tensors may interleave. Allocates nothing.
///
/// \p Aliases says for each output which input holds it, or -1.
Error checkOverlap(const Graph &G, const Signature &Names,
                   const Arguments &Args, ArrayRef<int64_t> Aliases,
                   ArrayRef<char> Workspace);
} // namespace weft

#endif // WEFT_LIB_RUNTIME_OVERLAP_H
