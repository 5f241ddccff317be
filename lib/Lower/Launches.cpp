//===- Launches.cpp - Buffers and launches --------------------------------===//
#include "KernelBuilder.h"
#include "Workspace.h"
#include "weft/Support/Parallel.h"
#include "llvm/ADT/StringExtras.h"

using namespace weft;
using namespace weft::lower;

/// Adds a buffer of these \p Extents that is a view of the buffer \p Base.
static unsigned addWindow(LaunchPlan &Calls, unsigned Base, const Window &W,
                          const Shape &Extents) {
  const Buffer &In = Calls.Buffers[Base];
  Calls.Buffers.push_back({In.Place, In.Index, W.Offset * sizeOf(In.Type),
                           In.Type, Extents, W.Strides});
  return Calls.Buffers.size() - 1;
}

/// Gives each value in memory its buffer, and each output its own.
static std::vector<unsigned> assignBuffers(const Schedule &S,
                                           LaunchPlan &Calls) {
  const Graph &G = S.graph();
  std::vector<unsigned> BufferOf(S.nodes().size(), ~0u);
  auto Add = [&](ValueId V, Buffer::PlaceTy Place, unsigned Index) {
    Calls.Buffers.push_back({Place, Index, 0, S.nodes()[V].Type,
                             S.nodes()[V].Extents, S.strides(V)});
    return BufferOf[V] = Calls.Buffers.size() - 1;
  };
  for (auto [I, In] : llvm::enumerate(G.Inputs))
    Add(In.Value, Buffer::Input, I);
  for (auto [I, Out] : llvm::enumerate(G.Outputs)) {
    if (S.isWindow(Out.Value)) {
      Window W = *asWindow(G, Out.Value);
      Calls.Outputs.push_back(
          addWindow(Calls, G[W.Base].Bits, W, G[Out.Value].Extents));
    } else {
      Calls.Outputs.push_back(Out.Updates ? BufferOf[Out.Value] = *Out.Updates
                                          : Add(Out.Value, Buffer::Output, I));
    }
  }
  for (ValueId V = S.nodes().size(); V--;)
    if (S.isStored(V) && BufferOf[V] == ~0u)
      BufferOf[V] =
          S.owner(V) == V ? Add(V, Buffer::Workspace, 0) : BufferOf[S.owner(V)];
  return BufferOf;
}

/// A name for profilers, the same for the same code in any program.
static std::string nameKernel(const ir::Kernel &Code, const Kernel &Scheduled) {
  uint64_t Hash = Code.Threads;
  for (const ir::Part &P : Code.Parts)
    for (const ir::Step &S : P.Steps)
      Hash = mixHash(Hash, S.hash());
  StringRef Kind = "map";
  for (const Node &N : Scheduled.Parts[0].Values.Nodes)
    if (isCollective(N))
      Kind = nameOf(N.Opcode);
  return ("weft_" + Kind + "_" + llvm::utohexstr(Hash >> 32, true, 8)).str();
}

namespace {
/// Adds the launches of a schedule to a plan, one after another.
struct LaunchBuilder {
  Schedule &S;
  const Target &T;
  bool FixedOrder;
  RefusalHandler OnRefusal;
  Guards Sizes = S.sizes();
  Plan Result;
  LaunchPlan &Calls = Result.Calls;
  std::vector<unsigned> BufferOf = assignBuffers(S, Calls);
  /// The buffers that BufferOf refers to. Launches add more to the plan.
  const std::vector<Buffer> ValueBuffers = Calls.Buffers;
  /// For a view that a matmul reads in place, the buffer that it lies in.
  llvm::DenseMap<unsigned, unsigned> WindowOn{};
  llvm::StringMap<unsigned> KernelNamed;
  /// For each input that the launches so far have updated, the part that did.
  llvm::DenseMap<unsigned, const Part *> Writers{};
  /// Whether a launch so far is sure to run. The first that does lets the next
  /// start only when all work before this call has ended.
  bool CallHasBegun = false;

  Error addMatmul(const Kernel &Scheduled, Launch &Next);
  bool isSettled(const LaunchArgument &A) const;
  ir::Handover chooseHandover(const ir::Kernel &Code,
                              const KernelBuilder *Successor) const;
  void addKernel(KernelBuilder &K, const Kernel &Scheduled, Launch &Next,
                 const KernelBuilder *Successor);
  Error checkOverwrites(const Kernel &Scheduled, const Launch &Next);
  Error addLaunches(llvm::MutableArrayRef<Kernel> Kernels);
  Expected<Plan> run();
};
} // namespace

Error LaunchBuilder::addMatmul(const Kernel &Scheduled, Launch &Next) {
  for (ValueId Operand : S.nodes()[Scheduled.Matmul].Operands) {
    unsigned Id = BufferOf[Operand];
    if (std::optional<Window> W = asMatrix(S.graph(), Operand)) {
      Id = addWindow(Calls, BufferOf[W->Base], *W, S.nodes()[Operand].Extents);
      WindowOn[Id] = BufferOf[W->Base];
    }
    if (!isMatrixLayout(Calls.Buffers[Id].Extents, Calls.Buffers[Id].Strides))
      return invalidSchedule("'" + S.name(Operand) +
                                 "' has a layout that a matmul cannot take",
                             Scheduled.Where);
    Next.Arguments.push_back({LaunchArgument::Address, Id});
  }
  Next.Arguments.push_back(
      {LaunchArgument::Address, BufferOf[Scheduled.Matmul]});
  return Error::success();
}

/// Whether \p A is an input that no launch of this call writes.
bool LaunchBuilder::isSettled(const LaunchArgument &A) const {
  return A.Kind == LaunchArgument::Address &&
         A.Index < S.graph().Inputs.size() &&
         !llvm::is_contained(Calls.Outputs, A.Index);
}

/// A \p Successor that streams settled buffers should start as soon as it may.
/// One that streams others gains nothing from that, and its blocks would crowd
/// the multiprocessors that are free first.
ir::Handover
LaunchBuilder::chooseHandover(const ir::Kernel &Code,
                              const KernelBuilder *Successor) const {
  bool Streams = Code.streams();
  if (Successor)
    for (auto [P, A] :
         llvm::zip_first(Successor->Code.Parameters, Successor->Arguments)) {
      if (P.Streamed && !isSettled(A))
        return ir::Handover::AtEnd;
      Streams |= P.Streamed;
    }
  return Streams && CallHasBegun ? ir::Handover::AtStart
                                 : ir::Handover::AfterWait;
}

void LaunchBuilder::addKernel(KernelBuilder &K, const Kernel &Scheduled,
                              Launch &Next, const KernelBuilder *Successor) {
  Next.Arguments = std::move(K.Arguments);
  for (LaunchArgument &A : Next.Arguments)
    if (A.Kind == LaunchArgument::Address && A.Index >= K.Buffers.size())
      A.Index += Calls.Buffers.size() - K.Buffers.size();
  llvm::append_range(Calls.Buffers, K.Scratch);
  Next.Grid = K.Grid;
  if (!K.Code.WideIndices)
    for (const Condition &C : K.NarrowIf)
      Sizes.assume(C);

  // Clusters that start while the previous kernel is ending are placed with
  // gaps between them. A persistent kernel needs all its clusters to run at
  // once, and one might then not fit, so it does not launch early.
  bool Early = T.EarlyLaunch && K.Code.runs(ir::Pass::EarlyLaunch) &&
               !(K.Code.Cluster > 1 && K.Prefetches);
  if (Early) {
    if (CallHasBegun && K.Code.streams())
      for (auto [P, A] : llvm::zip_first(K.Code.Parameters, Next.Arguments))
        P.Settled = isSettled(A);
    unsigned Blocks = K.Code.MinBlocks ? K.Code.MinBlocks : T.BlocksPerSM;
    K.Code.EarlyClusters =
        llvm::divideCeil(Blocks * T.Multiprocessors, K.Code.Cluster);
    K.Code.Next = chooseHandover(K.Code, Successor);
    K.Notes.Remarks.push_back(
        {ir::Pass::EarlyLaunch, "starts while the kernel before it ends"});
  }
  CallHasBegun |= Sizes.implies(Condition::less(0, Next.Grid));

  // Equal kernels are compiled once. Different kernels whose hashes collide get
  // different names.
  std::string Name = nameKernel(K.Code, Scheduled);
  while (KernelNamed.contains(Name) &&
         Result.Kernels[KernelNamed[Name]] != K.Code)
    Name += '_';
  auto [Entry, New] = KernelNamed.try_emplace(Name, Result.Kernels.size());
  Next.Kernel = Entry->second;
  if (New) {
    Calls.Kernels.push_back({Name, K.Code.Threads, K.Code.Cluster,
                             K.Code.SharedBytes, Early, K.Code.TensorMaps});
    Result.Kernels.push_back(std::move(K.Code));
  }
}

/// Only the part that overwrites an input may read it from then on.
Error LaunchBuilder::checkOverwrites(const Kernel &Scheduled,
                                     const Launch &Next) {
  const auto &Inputs = S.graph().Inputs;
  for (const Part &P : Scheduled.Parts)
    for (ValueId V = 0; V < P.Values.size(); ++V)
      if (P.Values.IsResult[V] && BufferOf[P.Values.Origin[V]] < Inputs.size())
        Writers[BufferOf[P.Values.Origin[V]]] = &P;

  for (const LaunchArgument &A : Next.Arguments) {
    unsigned Id = WindowOn.lookup_or(A.Index, A.Index);
    if (A.Kind != LaunchArgument::Address || !Writers.contains(Id))
      continue;
    auto ReadsOld = [&](const Part &P) {
      return &P != Writers.lookup(Id) &&
             llvm::any_of(llvm::seq(P.Values.size()), [&](ValueId V) {
               return P.Values[V].Opcode == Op::Input &&
                      P.Values.Origin[V] == Inputs[Id].Value;
             });
    };
    if (WindowOn.contains(A.Index) || llvm::any_of(Scheduled.Parts, ReadsOld))
      return invalidSchedule("'" + Inputs[Id].Name +
                                 "' is read here, but is overwritten by then",
                             Scheduled.Where);
  }
  return Error::success();
}

Error LaunchBuilder::addLaunches(llvm::MutableArrayRef<Kernel> Kernels) {
  std::vector<KernelBuilder> Plans(Kernels.size(),
                                   {S, T, FixedOrder, ValueBuffers, BufferOf});
  std::vector<std::optional<Error>> Failures(Kernels.size());
  Error First = inParallel(Kernels.size(), [&](size_t I) {
    if (Kernels[I].Matmul == NoValue)
      Failures[I] = Plans[I].build(Kernels[I]);
    return Error::success();
  });
  for (auto [Scheduled, Err] : llvm::zip_equal(Kernels, Failures)) {
    if (!Err || !*Err)
      continue;
    Error Handled = OnRefusal(Scheduled, std::move(*Err));
    if (First)
      llvm::consumeError(std::move(Handled));
    else
      First = std::move(Handled);
  }
  if (First)
    return First;
  for (auto [Scheduled, K] : llvm::zip_equal(Kernels, Plans)) {
    Launch &Next = Calls.Launches.emplace_back();
    if (Scheduled.Matmul == NoValue)
      addKernel(K, Scheduled, Next, &K == &Plans.back() ? nullptr : &K + 1);
    else if (Error Err = addMatmul(Scheduled, Next))
      return Err;
    if (Error Err = checkOverwrites(Scheduled, Next))
      return Err;
    Result.Notes.push_back(std::move(K.Notes));
  }
  return Error::success();
}

Expected<Plan> LaunchBuilder::run() {
  // Equal plans are dropped after each batch, which bounds the memory.
  constexpr size_t Batch = 128;
  for (size_t First = 0; First < S.Kernels.size(); First += Batch)
    if (Error Err = addLaunches(
            llvm::MutableArrayRef(S.Kernels).drop_front(First).take_front(
                Batch)))
      return Err;
  packWorkspace(Calls, WindowOn, Sizes);
  Calls.Guards = Sizes.conditions();
  return std::move(Result);
}

Expected<Plan> weft::lowerSchedule(Schedule &S, const Target &T,
                                   bool FixedOrder, RefusalHandler OnRefusal) {
  if (Error Err = S.finish())
    return Err;
  return LaunchBuilder{S, T, FixedOrder, OnRefusal}.run();
}
