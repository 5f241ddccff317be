//===- Hoist.h - Which steps can run earlier ------------------------------===//
#ifndef WEFT_LIB_KERNELIR_PASSES_HOIST_H
#define WEFT_LIB_KERNELIR_PASSES_HOIST_H

#include "weft/KernelIR/Kernel.h"
#include "llvm/ADT/BitVector.h"

namespace weft::ir {
/// The buffer that the global load \p S reads.
inline const Parameter &sourceOf(const Step &S, const Kernel &K) {
  return K.Parameters[S.as<Load>()->From.Buffer];
}

/// Which of \p Steps could run before all of them, and do not use \p Variable.
llvm::BitVector findMovable(const Part &P, const Kernel &K,
                            ArrayRef<StepId> Steps, const Expr &Variable = 0);
} // namespace weft::ir

#endif // WEFT_LIB_KERNELIR_PASSES_HOIST_H
