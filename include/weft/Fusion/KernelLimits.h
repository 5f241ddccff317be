//===- weft/Fusion/KernelLimits.h - How large a kernel may grow -----------===//
#ifndef WEFT_FUSION_KERNELLIMITS_H
#define WEFT_FUSION_KERNELLIMITS_H

#include "weft/IdModel/Fragment.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/DenseSet.h"

namespace weft {

/// Gives an upper bound on the number of a kernel's parameters.
class ParameterCount {
public:
  /// Counts one tensor in memory.
  void add(ArrayRef<Expr> Extents, ArrayRef<Expr> Strides);
  /// Counts all that \p F reads and writes.
  void add(const Fragment &F, StrideLookup StridesOf);
  bool fit() const;
  size_t tensors() const { return Tensors; }

private:
  size_t Tensors = 0;
  llvm::SmallDenseSet<uint64_t> Sizes;
};

/// The kernels of an automatic schedule that could not be tiled or planned. The
/// next attempt cuts these smaller, and leaves all others as they were.
class Refusals {
public:
  struct Limit {
    size_t Nodes; ///< The most nodes of a fragment that computes the value.
    std::string Reason;
  };

  /// Limits the values of a kernel's \p Parts, and returns \p Why as an
  /// internal error. Several parts each get a launch of their own, and one is
  /// halved.
  Error add(ArrayRef<Fragment> Parts, Error Why);
  bool empty() const { return Limits.empty(); }
  /// Whether \p F may use staged instructions. A kernel gives them up last,
  /// when nothing is left to cut.
  bool allowStages(const Fragment &F) const;
  const Limit *find(ValueId V) const {
    auto Found = Limits.find(V);
    return Found == Limits.end() ? nullptr : &Found->second;
  }
  /// Whether a limit has fallen since the last call, so that another attempt
  /// may end differently.
  bool takeProgress() { return std::exchange(Progress, false); }

private:
  llvm::DenseMap<ValueId, Limit> Limits;
  bool Progress = false;
};
} // namespace weft

#endif // WEFT_FUSION_KERNELLIMITS_H
