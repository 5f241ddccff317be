//===- weft/Support/Parallel.h - Tasks on threads of their own ------------===//
#ifndef WEFT_SUPPORT_PARALLEL_H
#define WEFT_SUPPORT_PARALLEL_H

#include "weft/Support/Error.h"

namespace weft {
/// Runs \p Task for 0 to \p Count - 1, and returns the error of the first that
/// fails. Tasks recurse as deeply as a kernel's formula, so none runs on the
/// host's thread, whose stack may be small. No thread outlives the call.
/// The threads that start share the tasks. If none does, no task runs and the
/// error is ErrorCode::OutOfMemory.
Error inParallel(size_t Count, llvm::function_ref<Error(size_t)> Task);
} // namespace weft

#endif // WEFT_SUPPORT_PARALLEL_H
