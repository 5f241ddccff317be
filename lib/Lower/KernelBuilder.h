//===- KernelBuilder.h - A kernel's shape and parameters ------------------===//
#ifndef WEFT_LIB_LOWER_KERNELBUILDER_H
#define WEFT_LIB_LOWER_KERNELBUILDER_H

#include "weft/Lower/Plan.h"
#include "weft/Schedule/Inlining.h"

namespace weft::lower {
/// Owns what the parts of one kernel share.
struct KernelBuilder {
  const Schedule &S;
  const Target &T;
  bool FixedOrder;
  ArrayRef<Buffer> Buffers;
  ArrayRef<unsigned> BufferOf; ///< For each value in memory.
  /// The buffers that only this kernel uses, numbered after the others.
  std::vector<Buffer> Scratch;
  ir::Kernel Code;
  std::vector<LaunchArgument> Arguments; ///< One for each parameter.
  /// For each TensorMap, its buffer and its other words.
  std::vector<std::pair<unsigned, Shape>> TensorMaps;
  Expr Grid;
  LaunchNotes Notes;
  /// What 32-bit indices need of the sizes.
  std::vector<Condition> NarrowIf;
  bool Prefetches = false;

  /// Fills in all of the above from \p Scheduled.
  Error build(Kernel &Scheduled);
  unsigned parameter(LaunchArgument Argument, bool Written = false);

private:
  Error disablePasses(const Part &P);
  Error growLaunch(Part &P, const LoopGraph &Loops);
  void addSizes();
  /// Widens the indices, unless \p E and its operands fit 32 bits at all
  /// points. An address may wrap, as it lies in its buffer wherever it is used.
  void fitIndices(const Expr &E, bool IsAddress = false);
};

/// Appends the steps of \p P to the kernel: Statements.cpp.
Error lowerPart(KernelBuilder &K, Part &P, const LoopGraph &Loops);
} // namespace weft::lower

#endif // WEFT_LIB_LOWER_KERNELBUILDER_H
