//===- Library.h - The embedded math library ------------------------------===//
#ifndef WEFT_LIB_NVPTXGEN_LIBRARY_H
#define WEFT_LIB_NVPTXGEN_LIBRARY_H

#include "weft/Support/Error.h"
#include "llvm/IR/IRBuilder.h"

namespace weft {
/// Calls a function of Library.ll or libclc, which returns the type of its last
/// operand.
llvm::Value *callLibrary(llvm::IRBuilder<> &B, const Twine &Name,
                         llvm::ArrayRef<llvm::Value *> Operands);

/// Defines what callLibrary() has declared in \p M, as internal functions.
Error linkLibrary(llvm::Module &M);

/// Leaves \p F no attribute but that it only computes a value, and makes its
/// float arithmetic mean the same on every target.
void normalizeFunction(llvm::Function &F);
} // namespace weft

#endif // WEFT_LIB_NVPTXGEN_LIBRARY_H
