//===- weft/NVPTXGen/EmitKernel.h - From kernel IR to LLVM IR -------------===//
#ifndef WEFT_NVPTXGEN_EMITKERNEL_H
#define WEFT_NVPTXGEN_EMITKERNEL_H

#include "weft/KernelIR/Kernel.h"
#include "weft/Target/Target.h"

namespace weft {
/// Adds to \p M the kernel that takes \p Code's steps, on which the passes have
/// run.
void emitKernel(llvm::Module &M, const ir::Kernel &Code, const KernelInfo &Info,
                ArrayRef<CustomOp> CustomOps, const Target &T, bool Strict);
} // namespace weft

#endif // WEFT_NVPTXGEN_EMITKERNEL_H
