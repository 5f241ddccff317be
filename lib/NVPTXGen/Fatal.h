//===- Fatal.h - LLVM's fatal errors as values ----------------------------===//
#ifndef WEFT_LIB_NVPTXGEN_FATAL_H
#define WEFT_LIB_NVPTXGEN_FATAL_H

#include "weft/Support/Error.h"

namespace weft {
/// Runs \p Work and returns the first error that LLVM reports meanwhile, fatal
/// or to \p Context. A fatal one abandons \p Work's frames without running
/// their destructors, so this is a last resort rather than a way to validate.
Error catchLLVMErrors(llvm::LLVMContext &Context,
                      llvm::function_ref<void()> Work);
} // namespace weft

#endif // WEFT_LIB_NVPTXGEN_FATAL_H
