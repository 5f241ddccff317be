//===- Compile.cpp - The pipeline -----------------------------------------===//
#include "Stages.h"
#include "weft/Fusion/Simplify.h"
#include "weft/NVPTXGen/Backend.h"
#include "weft/NVPTXGen/EmitKernel.h"
#include "llvm/IR/LLVMContext.h"
#include "llvm/IR/Module.h"

using namespace weft;

/// Takes in what a schedule block assumes and names, before any rewrite.
static Error readScheduleBlock(const Module &M, Guards &Sizes,
                               SimplifyOptions &Rewrites) {
  if (!M.Schedule)
    return Error::success();
  Rewrites.Scheduled.emplace();
  // Only a kernel command can set a library call apart.
  Rewrites.LibraryMatmul &= llvm::any_of(
      *M.Schedule, [](const Command &C) { return C.Name == "kernel"; });
  for (const Command &C : *M.Schedule)
    for (const Argument &A : C.Arguments) {
      if (C.Name == "assume" && A.Kind == Argument::Test)
        Sizes.assume(A.Holds);
      for (const Argument &Item :
           A.Kind == Argument::List ? ArrayRef(A.Items) : ArrayRef(A))
        Rewrites.Scheduled->insert(Item.Text);
    }
  for (const Command &C : *M.Schedule)
    for (const Argument &A : C.Arguments)
      if (A.Kind == Argument::Test &&
          (!Sizes.hint(A.Holds) || A.Holds.Value.overflowed()))
        return makeError(
            ErrorCode::InvalidSchedule,
            "the sizes do not meet the assumption " + A.Holds.str(), C.Where);
  return Error::success();
}

Expected<Compilation> Compilation::create(const Module &M, SymbolValues Values,
                                          const Target &T,
                                          const CompileOptions &Options) {
  return compile(M, Guards(std::move(Values)), T, Options);
}

Expected<Compilation> Compilation::compile(const Module &M, Guards Sizes,
                                           const Target &T,
                                           const CompileOptions &Options) {
  auto Fold = [](const Graph &G, const Guards &Known) {
    return G.mapExprs([&](const Expr &E) { return Known.fold(E); });
  };
  SimplifyOptions Rewrites{Options.Strict, Options.LibraryMatmul};
  if (Error Err = readScheduleBlock(M, Sizes, Rewrites))
    return Err;
  if (Error Err = assumeExtents(M.Function, Sizes))
    return Err;
  // Rewrites remove the empty tensors, so they must see which are.
  Graph G = simplify(Fold(M.Function, Sizes), Rewrites, Sizes);
  if (Error Err = assumeExtents(G, Sizes))
    return Err;

  Expected<AutoSchedule> Scheduled =
      M.Schedule ? applySchedule(G, *M.Schedule, Sizes, Options.AliasViews)
                 : scheduleAutomatically(G, Sizes, T, Options.AliasViews,
                                         Options.Candidate);
  if (!Scheduled)
    return Scheduled.takeError();
  // A size that the schedule fixes opens further rewrites.
  if (const Guards &Now = Scheduled->Result.sizes();
      Fold(G, Now).nodes() != G.nodes())
    return compile(M, Now, T, Options);

  Expected<Plan> Planned = makePlan(Scheduled->Result, T);
  if (!Planned)
    return M.Schedule ? Planned.takeError()
                      : makeError(ErrorCode::Internal,
                                  "the automatic schedule is refused: " +
                                      llvm::toString(Planned.takeError()));

  Compilation Result;
  Result.Done = std::make_shared<Stages>(
      T, Options, M, std::move(G), std::move(*Scheduled), std::move(*Planned));
  return Result;
}

const LaunchPlan &Compilation::launchPlan() const {
  return Done->Planned.Calls;
}

Expected<std::unique_ptr<llvm::Module>>
Compilation::buildKernel(unsigned Kernel, llvm::LLVMContext &Context) const {
  const KernelInfo &Info = launchPlan().Kernels[Kernel];
  std::unique_ptr<llvm::Module> M = createModule(Info.Name, Context);
  emitKernel(*M, Done->Planned.Kernels[Kernel], Info,
             Done->Simplified.CustomOps, Done->T, Done->Options.Strict);
  if (Error Err = finishModule(*M, Done->T))
    return Err;
  return M;
}

Expected<std::string> Compilation::emit(StringRef Stage) const {
  std::string Text;
  llvm::raw_string_ostream OS(Text);
  if (Stage == "graph") {
    OS << printModule({Done->Traced.Function});
  } else if (Stage == "idmodel") {
    Done->printIdModel(OS);
  } else if (Stage == "segments") {
    Done->printSegments(OS);
  } else if (Stage == "schedule") {
    OS << printModule({Done->Simplified, Done->Scheduled.Result.Commands});
  } else if (Stage == "dot") {
    Done->printDot(OS);
  } else if (Stage == "report") {
    Done->printReport(OS);
  } else if (Stage != "llvm" && Stage != "ptx") {
    return makeError(ErrorCode::InvalidArgument,
                     "unknown stage '" + Stage +
                         "'; there are graph, idmodel, segments, schedule, "
                         "llvm, ptx, dot and report");
  } else {
    for (unsigned Kernel = 0; Kernel < launchPlan().Kernels.size(); ++Kernel) {
      llvm::LLVMContext Context;
      Context.setDiscardValueNames(Stage == "ptx");
      Expected<std::unique_ptr<llvm::Module>> M = buildKernel(Kernel, Context);
      if (!M)
        return M.takeError();
      if (Stage == "llvm") {
        OS << **M;
        continue;
      }
      Expected<std::string> PTX = emitPTX(**M, Done->T);
      if (!PTX)
        return PTX.takeError();
      OS << *PTX;
    }
  }
  return Text;
}
