//===- Stages.h - The results of each pass --------------------------------===//
#ifndef WEFT_LIB_COMPILER_STAGES_H
#define WEFT_LIB_COMPILER_STAGES_H

#include "weft/AutoSchedule/AutoSchedule.h"
#include "weft/Compiler/Compile.h"
#include "weft/Lower/Plan.h"

namespace weft {
struct Compilation::Stages {
  Target T;
  CompileOptions Options;
  Module Traced;
  Graph Simplified;
  AutoSchedule Scheduled;
  Plan Planned;

  /// The pipeline, from a traced function to a plan.
  static Expected<Stages> run(const Module &M, Guards Sizes, const Target &T,
                              const CompileOptions &Options);

  void printIdModel(llvm::raw_ostream &OS) const;
  void printSegments(llvm::raw_ostream &OS) const;
  void printLoops(llvm::raw_ostream &OS) const;
  void printPlan(llvm::raw_ostream &OS) const;
  void printDot(llvm::raw_ostream &OS) const;
  void printReport(llvm::raw_ostream &OS) const;
};
} // namespace weft

#endif // WEFT_LIB_COMPILER_STAGES_H
