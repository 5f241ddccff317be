//===- weft/Fusion/KernelLimits.h - How large a kernel may grow -----------===//
#ifndef WEFT_FUSION_KERNELLIMITS_H
#define WEFT_FUSION_KERNELLIMITS_H

#include "weft/IdModel/Fragment.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/DenseSet.h"

namespace weft {
/// Gives the strides of a value of the whole graph.
using StrideLookup = llvm::function_ref<Shape(ValueId)>;

/// Estimates, from above, the parameters of a kernel.
class ParameterCount {
public:
  /// Counts one tensor in memory.
  void add(ArrayRef<Expr> Extents, ArrayRef<Expr> Strides);
  /// Counts all that \p F reads and writes.
  void add(const Fragment &F, StrideLookup StridesOf);
  bool fit() const;

private:
  size_t Tensors = 0;
  llvm::SmallDenseSet<uint64_t> Sizes;
};

/// The kernels of an automatic schedule that could not be tiled or planned. The
/// next attempt cuts these smaller, and leaves all others as they were.
class Refusals {
public:
  struct Limit {
    size_t Nodes; ///< Of a fragment that computes the value.
    std::string Reason;
  };

  /// Limits the values of \p F to \p Nodes, and passes on \p Why as the
  /// internal error that it is.
  Error add(const Fragment &F, size_t Nodes, Error Why);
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
