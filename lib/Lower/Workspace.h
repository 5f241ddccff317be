//===- Workspace.h - Memory for the tensors between kernels ---------------===//
#ifndef WEFT_LIB_LOWER_WORKSPACE_H
#define WEFT_LIB_LOWER_WORKSPACE_H

#include "weft/KernelIR/LaunchPlan.h"
#include "weft/Support/Guards.h"

namespace weft::lower {
/// Places the workspace buffers of \p Calls. Each takes a slot that is free for
/// its lifetime and suits its size, and a slot is as large as its largest
/// buffer.
/// \p Backing gives each buffer that it is a window on, or itself.
void packWorkspace(LaunchPlan &Calls, ArrayRef<unsigned> Backing,
                   const Guards &Sizes);
} // namespace weft::lower

#endif // WEFT_LIB_LOWER_WORKSPACE_H
