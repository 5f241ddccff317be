//===- Workspace.h - Memory for the tensors between kernels ---------------===//
#ifndef WEFT_LIB_LOWER_WORKSPACE_H
#define WEFT_LIB_LOWER_WORKSPACE_H

#include "weft/KernelIR/LaunchPlan.h"
#include "weft/Support/Guards.h"
#include "llvm/ADT/DenseMap.h"

namespace weft::lower {
/// Places the workspace buffers of \p Calls. Each takes a slot that is free for
/// its lifetime and suits its size, and a slot is as large as its largest
/// buffer. \p WindowOn maps each window to the buffer that it lies in.
void packWorkspace(LaunchPlan &Calls,
                   const llvm::DenseMap<unsigned, unsigned> &WindowOn,
                   const Guards &Sizes);
} // namespace weft::lower

#endif // WEFT_LIB_LOWER_WORKSPACE_H
