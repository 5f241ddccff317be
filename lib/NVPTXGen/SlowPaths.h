//===- SlowPaths.h - Branches around what is rarely needed ----------------===//
#ifndef WEFT_LIB_NVPTXGEN_SLOWPATHS_H
#define WEFT_LIB_NVPTXGEN_SLOWPATHS_H

#include "llvm/IR/IRBuilder.h"

namespace weft {
/// Selects \p Slow where \p Rare holds, and else \p Fast. \p Slow is pure
/// arithmetic, and must equal \p Fast where \p Rare does not hold.
llvm::Value *withSlowPath(llvm::IRBuilder<> &B, llvm::Value *Rare,
                          llvm::Value *Slow, llvm::Value *Fast);

/// Turns those selects into branches, which neighbouring elements share. It
/// must run before common subexpressions merge, which would leave shared parts
/// of slow values on the fast path.
void branchToSlowPaths(llvm::Function &F);
} // namespace weft

#endif // WEFT_LIB_NVPTXGEN_SLOWPATHS_H
