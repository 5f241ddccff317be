//===- Compile.cpp - The pipeline -----------------------------------------===//
#include "Stages.h"
#include "weft/Fusion/GraphRewriter.h"
#include "weft/KernelIR/Passes.h"
#include "weft/NVPTXGen/Backend.h"
#include "weft/NVPTXGen/Elementwise.h"
#include "weft/NVPTXGen/EmitKernel.h"
#include "weft/Support/Parallel.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/IR/LLVMContext.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/ScopedPrinter.h"
#include <set>
#include <unordered_set>

using namespace weft;

/// Takes in what a schedule block assumes and names, before any rewrite.
static Error readScheduleBlock(const Module &M, Guards &Sizes,
                               SimplifyOptions &Rewrites) {
  if (!M.Schedule)
    return Error::success();
  Rewrites.Scheduled.emplace();
  for (const Command &C : *M.Schedule)
    for (const Argument &A : C.Arguments) {
      if (C.Name == "assume" && A.Kind == Argument::Test)
        Sizes.assume(A.Holds);
      for (const Argument &Item : A.asList())
        Rewrites.Scheduled->insert(Item.Text);
    }
  for (const Command &C : *M.Schedule)
    for (const Argument &A : C.Arguments)
      if (A.Kind == Argument::Test &&
          (!Sizes.holds(A.Holds) || A.Holds.Value.overflowed()))
        return invalidSchedule(
            "the sizes do not meet the assumption " + A.Holds.str(), C.Where);
  return Error::success();
}

/// The emitter trusts a custom op's IR, so each use's types are tried first.
static Error checkCustomOps(const Graph &G) {
  std::set<std::tuple<uint64_t, DType, SmallVector<DType>>> Checked;
  for (const Node &N : G.nodes()) {
    if (N.Opcode != Op::Custom)
      continue;
    auto Types =
        llvm::map_to_vector(N.Operands, [&](ValueId V) { return G[V].Type; });
    if (Checked.emplace(N.Bits, N.Type, Types).second)
      if (Error Err = checkCustomOp(G.CustomOps[N.Bits], Types, N.Type))
        return Err;
  }
  return Error::success();
}

/// Adds the assumptions that every schedule needs: each extent of \p G is
/// positive, or folds to the constant 0, unless it is unconstrained. The error
/// names a negative extent.
static Error assumeExtents(const Graph &G, Guards &Sizes) {
  std::unordered_set<Expr, ExprHash> Seen;
  G.mapExprs([&](const Expr &E) {
    if (!E.isConstant() && Seen.insert(E).second)
      E.forEachSymbol([&](const Atom &A) {
        Sizes.test(Condition::less(0, Expr::symbol(A.Name)));
      });
    return E;
  });
  Seen.clear();
  for (const Node &N : G.nodes())
    for (const Expr &Written : N.Extents) {
      if (Written.isConstant() || !Seen.insert(Written).second)
        continue;
      Expr Extent = Sizes.fold(Written);
      int64_t Value = Sizes.value(Extent);
      if (Value < 0)
        return invalidArgument("the extent " + Written.str() +
                               " is negative at these sizes");
      if (Sizes.isUnconstrained(Extent))
        Sizes.assume(Condition::lessEqual(0, Extent));
      else if (Value)
        Sizes.assume(Condition::less(0, Extent));
      else
        Sizes.assumeZero(Extent);
    }
  return Error::success();
}

/// Replays a schedule block. \p S has its assumptions already.
static Expected<AutoSchedule> applySchedule(Schedule S,
                                            ArrayRef<Command> Commands) {
  for (const Command &C : Commands)
    if (Error Err = S.apply(C))
      return Err;
  return AutoSchedule{std::move(S)};
}

static Graph foldSizes(const Graph &G, const Guards &Sizes) {
  return G.mapExprs([&](const Expr &E) { return Sizes.fold(E); });
}

/// The names to which \p Commands give a kernel of their own, and no loops.
static llvm::StringSet<> findBareKernels(ArrayRef<Command> Commands) {
  llvm::StringSet<> Names;
  bool IsBare = true;
  for (const Command &C : llvm::reverse(Commands)) {
    if (C.Name == "kernel" && IsBare)
      for (const Argument &A : C.Arguments)
        if (A.asList().size() == 1 && A.Keyword != "recomputes")
          Names.insert(A.asList()[0].Text);
    IsBare = C.Name == "kernel" || (IsBare && C.Name == "assume");
  }
  return Names;
}

/// Marks the matmuls that a schedule block does not leave to the library, which
/// it does with a bare kernel.
static Graph markScheduledMatmuls(const Graph &Old, ArrayRef<Command> Commands,
                                  const SimplifyOptions &Rewrites,
                                  const Guards &Sizes) {
  llvm::StringSet<> Bare = findBareKernels(Commands);
  // A temporary's name is its position in the simplified graph, which depends
  // on who computes each matmul. It can be a matmul's if all are the library's.
  if (llvm::any_of(Bare.keys(),
                   [&](StringRef Name) { return !Old.Names.contains(Name); })) {
    Graph All = simplify(Old, Rewrites, Sizes);
    std::vector<std::string> Names = All.valueNames();
    for (const auto &[Name, V] : All.Names)
      if (Bare.contains(Name))
        Names[V] = Name;
    if (llvm::all_of(llvm::seq(All.size()), [&](ValueId V) {
          return All[V].Opcode != Op::Matmul || Bare.contains(Names[V]);
        }))
      return Old;
  }
  std::vector<bool> Library(Old.size());
  for (const auto &[Name, V] : Old.Names)
    Library[V] = Library[V] || Bare.contains(Name);
  GraphRewriter R(Old);
  return R.rewrite([&](ValueId V, Node N) {
    if (N.Opcode == Op::Matmul)
      N.Bits = !Library[V];
    return R.G.add(std::move(N));
  });
}

/// Gives the outputs that follow a matmul the layouts that they have if the
/// library computes all matmuls. Callers can then not tell who does.
static void fixLayoutsAfterMatmuls(Graph &G, const Guards &Sizes) {
  Schedule S(simplify(G, {.LibraryMatmul = true}, Sizes), Sizes,
             /*AliasViews=*/false);
  std::vector<bool> Follows = findDependents(
      G.nodes(), [&](ValueId V) { return G[V].Opcode == Op::Matmul; });
  for (auto [O, Kept] : llvm::zip_equal(G.Outputs, S.graph().Outputs))
    if (Follows[O.Value] && !O.Strides && !O.Updates && !isEmpty(G[O.Value]))
      O.Strides = denseStrides(G[O.Value].Extents, S.order(Kept.Value));
}

/// Decides who computes each matmul. \p Commands is the schedule block, if one
/// applies.
static Graph planMatmuls(Graph G, const std::vector<Command> *Commands,
                         const Guards &Sizes, const Target &T,
                         const SimplifyOptions &Rewrites) {
  if (llvm::none_of(G.nodes(),
                    [](const Node &N) { return N.Opcode == Op::Matmul; }))
    return G;
  if (!Commands || llvm::none_of(*Commands, [](const Command &C) {
        return C.Name == "set_allocation_order";
      }))
    fixLayoutsAfterMatmuls(G, Sizes);
  if (Commands)
    return markScheduledMatmuls(G, *Commands, Rewrites, Sizes);
  return assignMatmuls(
      G, Sizes, Rewrites.Strict,
      [&](ArrayRef<MatmulSize> Chain) {
        return Rewrites.FixedOrder
                   ? MatmulBy::Lanes
                   : chooseMatmul(Chain, T, Rewrites.LibraryMatmul,
                                  /*MayStage=*/!Sizes.hasOpenSymbols());
      },
      stagedChunk(T));
}

static Expected<AutoSchedule> search(const Graph &G, const Guards &Sizes,
                                     const Target &T,
                                     const CompileOptions &Options,
                                     Refusals &Refused) {
  return scheduleAutomatically(G, Sizes, T, Options.AliasViews,
                               Options.Candidate, Refused, {},
                               Options.BatchInvariant);
}

/// Leaves the simplified graph in \p G, and what it assumes in \p Sizes. Some
/// rewrites of reductions pay only in some programs, so those are scheduled
/// too, and the fastest form stands.
static Expected<AutoSchedule>
simplifyAndSchedule(Graph &G, const std::vector<Command> *Commands,
                    Guards &Sizes, const Target &T,
                    const CompileOptions &Options, SimplifyOptions Rewrites,
                    Refusals &Refused) {
  Graph Given = std::exchange(G, simplify(G, Rewrites, Sizes));
  if (Error Err = assumeExtents(G, Sizes))
    return Err;
  if (Commands)
    return applySchedule(Schedule(G, Sizes, Options.AliasViews), *Commands);
  Expected<AutoSchedule> Best = search(G, Sizes, T, Options, Refused);
  if (!Best || !Refused.empty() || Options.BatchInvariant ||
      Sizes.hasOpenSymbols())
    return Best;
  auto Try = [&](const Graph &From, int64_t Unrolled, double Margin) {
    SimplifyOptions With = Rewrites;
    With.UnrolledLength = Unrolled;
    Graph Form = simplify(From, With, Sizes);
    Refusals Ignored;
    std::optional<AutoSchedule> Other =
        llvm::expectedToOptional(search(Form, Sizes, T, Options, Ignored));
    if (!Other || Other->Micros * Margin >= Best->Micros)
      return false;
    *Best = std::move(*Other);
    G = std::move(Form);
    Rewrites = With;
    return true;
  };
  // The estimates miss some of the work that slices repeat, so a form with many
  // must win clearly.
  constexpr int64_t Shortest = 8, Short = 16;
  constexpr double ManySlicesMargin = 1.15;
  size_t Fewest = countShortReductions(G, Shortest),
         Most = countShortReductions(G, Short);
  if (Fewest)
    Try(Given, Shortest, /*Margin=*/1);
  if (Most > Fewest)
    Try(Given, Short, ManySlicesMargin);
  for (auto *Rewrite : {padReductions, splitReductions})
    if (std::optional<Graph> Form = Rewrite(Given);
        Form && Try(*Form, Rewrites.UnrolledLength, /*Margin=*/1))
      Given = std::move(*Form);
  return Best;
}

Expected<Compilation::Stages>
Compilation::Stages::run(const Module &M, Guards Sizes, const Target &T,
                         const CompileOptions &Options) {
  SimplifyOptions Rewrites{Options.Strict, Options.LibraryMatmul,
                           Options.BatchInvariant};
  if (Error Err = readScheduleBlock(M, Sizes, Rewrites))
    return Err;
  // A schedule block relies on its extents being positive, so code for open
  // sizes keeps only its assumptions.
  bool Automatic = !M.Schedule || Sizes.hasOpenSymbols();
  const std::vector<Command> *Commands = Automatic ? nullptr : &*M.Schedule;
  if (Automatic)
    Rewrites.Scheduled.reset();
  if (Error Err = assumeExtents(M.Function, Sizes))
    return Err;
  // Rewrites remove the empty tensors, so they must see which are.
  Graph G =
      planMatmuls(foldSizes(M.Function, Sizes), Commands, Sizes, T, Rewrites);
  if (Automatic)
    G = splitSorts(G, Sizes);
  Refusals Refused;
  Expected<AutoSchedule> Scheduled =
      simplifyAndSchedule(G, Commands, Sizes, T, Options, Rewrites, Refused);
  auto Blame = [&](const Kernel &K, Error Why) {
    auto Parts = llvm::map_to_vector<1>(K.Parts, std::mem_fn(&Part::Values));
    return Automatic ? Refused.add(Parts, std::move(Why)) : std::move(Why);
  };
  // Every valid graph compiles. A kernel that is refused is cut smaller, and
  // the report gives the refusal as the reason. The limits name values of G, so
  // all attempts schedule that same graph.
  for (;;) {
    // If the schedule has fixed a size, more rewrites may apply, so the
    // pipeline starts again.
    if (Scheduled &&
        foldSizes(G, Scheduled->Result.sizes()).nodes() != G.nodes())
      return run(M, Scheduled->Result.sizes(), T, Options);
    Expected<Plan> Planned =
        Scheduled
            ? lowerSchedule(Scheduled->Result, T, Options.BatchInvariant, Blame)
            : Scheduled.takeError();
    if (Planned) {
      std::vector<ir::Kernel> &Kernels = Planned->Kernels;
      if (Error Err = inParallel(Kernels.size(), [&](size_t I) {
            return ir::runPasses(Kernels[I]);
          }))
        return Err;
      return Stages{T,
                    Options,
                    M,
                    std::move(G),
                    std::move(*Scheduled),
                    std::move(*Planned)};
    }
    if (!Options.CutRefusedKernels || !Refused.takeProgress())
      return Planned.takeError();
    llvm::consumeError(Planned.takeError());
    Scheduled = search(G, Sizes, T, Options, Refused);
  }
}

/// The size for symbols without a value: the usual one, or less if a tensor
/// with many of them would then exceed any GPU.
static int64_t defaultSize(const Graph &G, const SymbolValues &Values) {
  constexpr int64_t MaxElements = int64_t(1) << 40;
  auto Elements = [&](int64_t Size) {
    Guards Sizes(Values, {}, Size);
    int64_t Most = 0;
    for (const Input &I : G.Inputs)
      Most = std::max(Most, Sizes.hint(product(G[I.Value].Extents)));
    for (const Output &O : G.Outputs)
      Most = std::max(Most, Sizes.hint(product(G[O.Value].Extents)));
    return Most;
  };
  int64_t Size = Guards::DefaultSize;
  while (Size > 2 && Elements(Size) > MaxElements)
    Size /= 2;
  return Size;
}

Expected<Compilation> Compilation::create(const Module &M, SymbolValues Values,
                                          const Target &T,
                                          const CompileOptions &Options,
                                          OpenSymbols Open) {
  if (Error Err = checkCustomOps(M.Function))
    return Err;
  int64_t Default = defaultSize(M.Function, Values);
  Guards Sizes(std::move(Values), std::move(Open), Default);
  Expected<Stages> Ran = Stages::run(M, std::move(Sizes), T, Options);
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
             Done->Simplified.CustomOps, Done->T, Done->Options.Strict,
             Done->Options.BatchInvariant);
  if (Error Err = finishModule(*M))
    return Err;
  return M;
}

Expected<std::string> Compilation::emit(StringRef Stage) const {
  if (Stage == "graph")
    return printModule({Done->Traced.Function});
  if (Stage == "schedule")
    return printModule({Done->Simplified, Done->Scheduled.Result.Commands});
  for (auto [Name, Print] : {std::pair("idmodel", &Stages::printIdModel),
                             {"segments", &Stages::printSegments},
                             {"loops", &Stages::printLoops},
                             {"plan", &Stages::printPlan},
                             {"dot", &Stages::printDot},
                             {"report", &Stages::printReport}})
    if (std::string Text; Stage == Name) {
      llvm::raw_string_ostream OS(Text);
      std::invoke(Print, *Done, OS);
      return Text;
    }
  if (Stage != "llvm" && Stage != "ptx")
    return invalidArgument("unknown stage '" + Stage +
                           "'; there are graph, idmodel, segments, schedule, "
                           "loops, plan, llvm, ptx, dot and report");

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
  return Stage == "ptx" ? concatenatePTX(Texts) : llvm::join(Texts, "");
}
