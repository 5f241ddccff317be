//===- Math.h - Arithmetic on f32 and f64 ---------------------------------===//
#ifndef WEFT_LIB_NVPTXGEN_MATH_H
#define WEFT_LIB_NVPTXGEN_MATH_H

#include "weft/Trace/Ops.h"
#include "llvm/IR/IRBuilder.h"

namespace weft {
/// Emits \p Opcode on f32 or f64 operands, which hold values of \p Type. The
/// result is to be rounded to that. docs/numerics.md has the bounds.
llvm::Value *emitFloatOp(llvm::IRBuilder<> &B, Op Opcode, DType Type,
                         llvm::ArrayRef<llvm::Value *> Operands, bool Strict);

/// \p X / \p Y without a branch, for a divisor of moderate size. It is within
/// an ulp, and exact if the true quotient is a normal float.
llvm::Value *emitFaithfulQuotient(llvm::IRBuilder<> &B, llvm::Value *X,
                                  llvm::Value *Y);

/// \p X / \p Y in f32, within 3 ulp and without a branch.
llvm::Value *emitApproximateQuotient(llvm::IRBuilder<> &B, llvm::Value *X,
                                     llvm::Value *Y);

/// The short form of the f32 exponential, with 0 for subnormal results.
llvm::Value *emitFlushedExp(llvm::IRBuilder<> &B, llvm::Value *X);
} // namespace weft

#endif // WEFT_LIB_NVPTXGEN_MATH_H
