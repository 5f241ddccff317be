//===- weft/NVPTXGen/Backend.h - From LLVM IR to PTX ----------------------===//
#ifndef WEFT_NVPTXGEN_BACKEND_H
#define WEFT_NVPTXGEN_BACKEND_H

#include "weft/Target/Target.h"
#include <memory>

namespace weft {
/// An empty module with NVPTX's triple and data layout.
std::unique_ptr<llvm::Module> createModule(llvm::StringRef Name,
                                           llvm::LLVMContext &Context);

/// Links the math functions that \p M calls, verifies it and cleans it up.
Error finishModule(llvm::Module &M);

/// Runs the NVPTX backend, which changes \p M.
Expected<std::string> emitPTX(llvm::Module &M, const Target &T);

/// Makes one module of what emitPTX() gave for kernels of different names.
std::string concatenatePTX(llvm::ArrayRef<std::string> Modules);
} // namespace weft

#endif // WEFT_NVPTXGEN_BACKEND_H
