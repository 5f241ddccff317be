//===- Crowded.h - A kernel that spills registers -------------------------===//
#ifndef WEFT_UNITTESTS_CUDA_CROWDED_H
#define WEFT_UNITTESTS_CUDA_CROWDED_H

#include "llvm/ADT/StringRef.h"

namespace weft {
/// Keeps 128 elements a thread, and asks for blocks that leave it 32 registers.
constexpr llvm::StringRef Crowded = R"(func crowded(x: f32[4, 32768]) {
  total = sum(x, 1, true)
  y = x * total
  return y
}
schedule {
  split(y, 1, 256); parallelize(y, 0, grid); parallelize(y, 1, unroll)
  parallelize(y, 2, thread); propagate(y); inline_most(); min_blocks(8)
})";
} // namespace weft

#endif // WEFT_UNITTESTS_CUDA_CROWDED_H
