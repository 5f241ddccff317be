//===- SharedLayout.h - Offsets in a block's shared memory ----------------===//
#ifndef WEFT_LIB_LOWER_SHAREDLAYOUT_H
#define WEFT_LIB_LOWER_SHAREDLAYOUT_H

#include "weft/KernelIR/Kernel.h"

namespace weft::lower {
/// Lays out the shared arrays of one part. While its steps are being built, an
/// array's offset is a variable. The steps that mention that variable then give
/// the array's lifetime.
class SharedLayout {
public:
  /// The index of the first of \p Count new elements.
  Expr allocate(int64_t Count, DType Type, int64_t Alignment = 16);
  /// Has the kernel initialise an mbarrier at the allocated byte \p At.
  void addMBarrier(const Expr &At, unsigned Arrivals = 1) {
    MBarriers.push_back({At, Arrivals});
  }
  /// The end of the last array.
  int64_t bytes() const { return Bytes; }
  /// Replaces the variables in \p P by offsets. Handing memory from one array
  /// to another may take a barrier, so that happens only if they exceed \p
  /// Budget.
  void assign(ir::Part &P, int64_t Budget);

private:
  struct Array {
    int64_t Start, Size, Alignment;
    /// The outermost steps between which it lives. A loop is one such step.
    size_t First = SIZE_MAX, Last = 0;

    int64_t end() const { return Start + Size; }
    bool overlaps(const Array &Other) const {
      return Start < Other.end() && Other.Start < end();
    }
  };
  std::vector<Array> Arrays;
  SmallVector<std::pair<Expr, unsigned>> MBarriers;
  int64_t Bytes = 0;

  Array *arrayAt(const Atom &Variable);
  void findLifetimes(const ir::Part &P);
  void pack();
  void handOver(ir::Part &P) const;
};
} // namespace weft::lower

#endif // WEFT_LIB_LOWER_SHAREDLAYOUT_H
