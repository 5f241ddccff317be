//===- Walk.h - Loops over the elements of host tensors -------------------===//
#ifndef WEFT_LIB_INTERPRETER_WALK_H
#define WEFT_LIB_INTERPRETER_WALK_H

#include "weft/Support/Expr.h"
#include "weft/Support/Parallel.h"
#include "llvm/Support/Threading.h"
#include <vector>

namespace weft::trace {
using Integers = SmallVector<int64_t, 4>;

inline int64_t countOf(ArrayRef<int64_t> Extents) {
  return llvm::product_of(Extents, uint64_t(1));
}

inline Integers rowMajorStrides(ArrayRef<int64_t> Extents) {
  Integers Strides(Extents.size());
  for (size_t D = 0; D < Extents.size(); ++D)
    Strides[D] = countOf(Extents.drop_front(D + 1));
  return Strides;
}

/// Steps through indices in row-major order, and through the offsets that some
/// strides give them.
class Walk {
public:
  Walk(ArrayRef<int64_t> Extents, ArrayRef<int64_t> Strides,
       int64_t Position = 0)
      : Index(Extents.size()), Extents(Extents), Strides(Strides) {
    for (size_t D = Extents.size(); Position && D--; Position /= Extents[D]) {
      Index[D] = Position % Extents[D];
      Offset += Index[D] * Strides[D];
    }
  }

  void next() {
    for (size_t D = Index.size(); D--;) {
      if (++Index[D] < Extents[D]) {
        Offset += Strides[D];
        return;
      }
      Offset -= (Index[D] - 1) * Strides[D];
      Index[D] = 0;
    }
  }

  Integers Index;
  int64_t Offset = 0;

private:
  ArrayRef<int64_t> Extents, Strides;
};

/// Calls \p Body for ranges that cover [0, Count), on all cores if that pays.
/// Each item stands for \p Weight elements.
inline void
inParallel(int64_t Count, int64_t Weight,
           llvm::function_ref<void(int64_t Begin, int64_t End)> Body) {
  constexpr double WorthThreads = 1 << 20;
  if (double(Count) * Weight < WorthThreads)
    return Body(0, Count);
  int64_t Each =
      Count / llvm::hardware_concurrency().compute_thread_count() + 1;
  auto Range = [&](int64_t Index) {
    Body(Index * Each, std::min((Index + 1) * Each, Count));
    return Error::success();
  };
  // These loops need little stack, so they can run here if no thread starts.
  if (errorToBool(weft::inParallel(llvm::divideCeil(Count, Each), Range)))
    Body(0, Count);
}
} // namespace weft::trace

#endif // WEFT_LIB_INTERPRETER_WALK_H
