//===- Math.h - Arithmetic on f32 and f64 ---------------------------------===//
#ifndef WEFT_LIB_NVPTXGEN_MATH_H
#define WEFT_LIB_NVPTXGEN_MATH_H

#include "weft/Trace/Ops.h"
#include "llvm/IR/IRBuilder.h"

namespace weft {
/// Emits \p Opcode on f32 or f64 operands. docs/numerics.md has the bounds.
llvm::Value *emitFloatOp(llvm::IRBuilder<> &B, Op Opcode,
                         llvm::ArrayRef<llvm::Value *> Operands, bool Strict);
} // namespace weft

#endif // WEFT_LIB_NVPTXGEN_MATH_H
