//===- Compile.cpp - The pipeline -----------------------------------------===//
#include "Stages.h"
#include "weft/Fusion/Simplify.h"
#include "weft/NVPTXGen/Backend.h"
#include "weft/NVPTXGen/Elementwise.h"
#include "weft/NVPTXGen/EmitKernel.h"
#include "weft/Trace/Parallel.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/IR/LLVMContext.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/ScopedPrinter.h"
#include <set>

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

/// The emitter trusts a custom op's IR, so each use's types are tried first.
static Error checkCustomOps(const Graph &G) {
  std::set<std::tuple<uint64_t, DType, SmallVector<DType>>> Checked;
  for (const Node &N : G.nodes()) {
    if (N.Opcode != Op::Custom)
      continue;
    SmallVector<DType> Types;
    for (ValueId Operand : N.Operands)
      Types.push_back(G[Operand].Type);
    if (Checked.emplace(N.Bits, N.Type, Types).second)
      if (Error Err = checkCustomOp(G.CustomOps[N.Bits], Types, N.Type))
        return Err;
  }
  return Error::success();
}

static Graph foldSizes(const Graph &G, const Guards &Sizes) {
  return G.mapExprs([&](const Expr &E) { return Sizes.fold(E); });
}

Expected<Compilation::Stages>
Compilation::Stages::run(const Module &M, Guards Sizes, const Target &T,
                         const CompileOptions &Options, StringRef Unfused) {
  SimplifyOptions Rewrites{Options.Strict, Options.LibraryMatmul};
  if (Error Err = readScheduleBlock(M, Sizes, Rewrites))
    return Err;
  if (Error Err = assumeExtents(M.Function, Sizes))
    return Err;
  // Rewrites remove the empty tensors, so they must see which are.
  Graph G = simplify(foldSizes(M.Function, Sizes), Rewrites, Sizes);
  if (Error Err = assumeExtents(G, Sizes))
    return Err;

  Expected<AutoSchedule> Scheduled =
      M.Schedule ? applySchedule(G, *M.Schedule, Sizes, Options.AliasViews)
                 : scheduleAutomatically(G, Sizes, T, Options.AliasViews,
                                         Options.Candidate, Unfused);
  if (!Scheduled)
    return Scheduled.takeError();
  // A size that the schedule fixes opens further rewrites.
  if (const Guards &Now = Scheduled->Result.sizes();
      foldSizes(G, Now).nodes() != G.nodes())
    return run(M, Now, T, Options, Unfused);

  Expected<Plan> Planned = makePlan(Scheduled->Result, T);
  if (!Planned)
    return llvm::handleErrors(
        Planned.takeError(), [&](std::unique_ptr<Diagnostic> D) -> Error {
          // A host that is short of threads says nothing about the schedule.
          if (M.Schedule || D->Code == ErrorCode::OutOfMemory)
            return Error(std::move(D));
          return makeError(ErrorCode::Internal,
                           "the automatic schedule is refused: " + D->Message);
        });
  return Stages{
      T, Options, M, std::move(G), std::move(*Scheduled), std::move(*Planned)};
}

Expected<Compilation> Compilation::create(const Module &M, SymbolValues Values,
                                          const Target &T,
                                          const CompileOptions &Options) {
  if (Error Err = checkCustomOps(M.Function))
    return Err;
  Guards Sizes(std::move(Values));
  std::string Failure;
  // Every valid graph compiles, if need be one anchor to a kernel. The report
  // then gives the failure as the reason for its cuts.
  Expected<Stages> Ran = llvm::handleExpected(
      Stages::run(M, Sizes, T, Options, ""),
      [&] { return Stages::run(M, Sizes, T, Options, Failure); },
      [&](std::unique_ptr<Diagnostic> D) {
        Failure = D->Message;
        return D->Code == ErrorCode::Internal ? Error::success()
                                              : Error(std::move(D));
      });
  if (!Ran)
    return Ran.takeError();
  Compilation Result;
  Result.Done = std::make_shared<Stages>(std::move(*Ran));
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
    std::vector<std::string> Texts(launchPlan().Kernels.size());
    auto Print = [&](size_t Kernel) -> Error {
      llvm::LLVMContext Context;
      Context.setDiscardValueNames(Stage == "ptx");
      Expected<std::unique_ptr<llvm::Module>> M = buildKernel(Kernel, Context);
      if (!M)
        return M.takeError();
      if (Stage == "ptx")
        return emitPTX(**M, Done->T).moveInto(Texts[Kernel]);
      Texts[Kernel] = llvm::to_string(**M);
      return Error::success();
    };
    if (Error Err = inParallel(Texts.size(), Print))
      return Err;
    return Stage == "ptx" ? joinPTX(Texts) : llvm::join(Texts, "");
  }
  return Text;
}
