//===- weft/NVPTXGen/EmitKernel.h - From a plan to LLVM IR ----------------===//
#ifndef WEFT_NVPTXGEN_EMITKERNEL_H
#define WEFT_NVPTXGEN_EMITKERNEL_H

#include "weft/Lower/Plan.h"

namespace llvm {
class Module;
} // namespace llvm

namespace weft {
/// Adds to \p M the kernel that takes \p Code's steps. Neighbouring accesses
/// become the widest vectors that their addresses allow, and the global loads
/// between two barriers are issued before anything waits for one.
void emitKernel(llvm::Module &M, const KernelPlan &Code, const KernelInfo &Info,
                ArrayRef<CustomOp> CustomOps, const Target &T, bool Strict);
} // namespace weft

#endif // WEFT_NVPTXGEN_EMITKERNEL_H
