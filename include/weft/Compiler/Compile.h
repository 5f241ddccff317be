//===- weft/Compiler/Compile.h - The pipeline -----------------------------===//
#ifndef WEFT_COMPILER_COMPILE_H
#define WEFT_COMPILER_COMPILE_H

#include "weft/KernelIR/LaunchPlan.h"
#include "weft/Support/Guards.h"
#include "weft/Target/Target.h"
#include "weft/Trace/Module.h"

namespace weft {
struct CompileOptions {
  /// Library accuracy for every function, and no fma in sums of products.
  bool Strict = false;
  /// Matmuls become library calls rather than multiplies and sums.
  bool LibraryMatmul = false;
  /// An output that is a view of an input may share its memory.
  bool AliasViews = false;
  /// Takes each kernel's n-th best automatic schedule, or its last. The
  /// report's "candidates" says how many there are.
  unsigned Candidate = 0;
  /// If not, an automatic kernel that cannot be planned is an internal error.
  bool CutRefusedKernels = true;
};

/// A program that is scheduled and planned. Its members are thread-safe.
class Compilation {
public:
  /// Compiles \p M for the layouts that it declares, tuned for \p Sizes. The
  /// guards admit \p Sizes, unless a schedule block assumes otherwise. They say
  /// little or nothing of the \p Open symbols.
  static Expected<Compilation> create(const Module &M, SymbolValues Sizes,
                                      const Target &T,
                                      const CompileOptions &Options,
                                      OpenSymbols Open = {});

  const LaunchPlan &launchPlan() const;
  /// The finished IR of one kernel, ready for emitPTX() or the simulator.
  Expected<std::unique_ptr<llvm::Module>>
  buildKernel(unsigned Kernel, llvm::LLVMContext &Context) const;
  /// graph, idmodel, segments, schedule, loops, plan, llvm, ptx, dot or report.
  Expected<std::string> emit(StringRef Stage) const;

private:
  struct Stages;
  std::shared_ptr<const Stages> Done;
};
} // namespace weft

#endif // WEFT_COMPILER_COMPILE_H
