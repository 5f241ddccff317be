//===- weft/Runtime/MatmulFallback.h - What the library refuses -----------===//
#ifndef WEFT_RUNTIME_MATMULFALLBACK_H
#define WEFT_RUNTIME_MATMULFALLBACK_H

#include "weft/Runtime/Function.h"
#include <mutex>

namespace weft {
/// Computes with generated kernels the matmuls that the library refuses. It
/// says so only once it has the addresses, in the middle of a call.
/// Thread-safe.
class MatmulFallback {
public:
  explicit MatmulFallback(std::shared_ptr<Context> Owner)
      : Owner(std::move(Owner)) {}

  /// Takes the stream and the allocator of the \p Outer call.
  Error run(Device &On, const Matmul &Problem, const CallOptions &Outer) const;

private:
  Function &functionFor(DType Type) const;

  std::shared_ptr<Context> Owner;
  mutable std::mutex Adding;
  mutable std::map<DType, Function> Functions;
};
} // namespace weft

#endif // WEFT_RUNTIME_MATMULFALLBACK_H
