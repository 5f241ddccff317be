//===- AutoSchedule.cpp - The automatic scheduler -------------------------===//
#include "weft/AutoSchedule/AutoSchedule.h"
#include "WriteTiling.h"
#include "weft/AutoSchedule/CostModel.h"
#include "llvm/ADT/DenseSet.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include <cmath>
#include <deque>

using namespace weft;

/// Puts each size into a class that one schedule serves well: its order of
/// magnitude, and whether it keeps the rows of large tensors aligned.
static void classifySizes(const Graph &G, Guards &Sizes) {
  auto ForEachTuned = [&](const Expr &E, auto Visit) {
    E.forEachSymbol([&](const Atom &A) {
      if (Expr Symbol = Expr::symbol(A.Name); !Sizes.isOpen(Symbol))
        Visit(Symbol);
    });
  };
  int64_t Largest = 0;
  for (const Input &I : G.Inputs) {
    Largest = std::max(Largest, Sizes.hint(product(G[I.Value].Extents)));
    for (const Expr &Extent : G[I.Value].Extents)
      ForEachTuned(Extent, [&](const Expr &Symbol) {
        int64_t Low = 0, High = 32;
        for (; High < Sizes.hint(Symbol) && High < limits::NarrowIndex;
             High *= High < 512 ? 16 : 32)
          Low = High;
        if (Low)
          Sizes.assume(Condition::less(Low, Symbol));
        Sizes.test(Condition::lessEqual(Symbol, High));
      });
  }
  int64_t Vector = 1;
  Shape Steps;
  for (const Input &I : G.Inputs) {
    const Node &N = G[I.Value];
    if (Sizes.hint(product(N.Extents)) < Largest / 16 + 1)
      continue;
    Vector = std::max<int64_t>(Vector, Target::VectorBytes /
                                           std::max(sizeOf(N.Type), 2u));
    for (auto [Extent, Stride] : llvm::zip_equal(N.Extents, stridesOf(G, I)))
      Steps.push_back(Stride == 1 ? Extent : Stride);
  }
  llvm::stable_sort(Steps, [&](const Expr &A, const Expr &B) {
    return Sizes.hint(A) < Sizes.hint(B);
  });
  for (const Expr &Step : Steps)
    ForEachTuned(Step, [&](const Expr &Symbol) {
      if (Sizes.refine(Step).divisor() % Vector)
        Sizes.test(Condition::equal(Symbol % Vector, 0));
    });
}

namespace {
/// A segment that is ready to be written.
struct Job {
  SmallVector<ValueId> Results;
  Fragment F;
  std::optional<Frame> Loops;
  ArrayRef<Tiling> Tilings;
  const Tiling *Chosen = nullptr;
};

/// What distinguishes two tiling problems with the same target and sizes.
struct TilingKey {
  std::vector<Node> Nodes;
  std::vector<bool> IsResult;
  std::vector<TilingProblem::Buffer> Buffers;
  Shape Addresses;
  bool MaySplit;

  bool operator==(const TilingKey &) const = default;
  struct Hash {
    size_t operator()(const TilingKey &Key) const {
      uint64_t Sum = 0;
      for (const Node &N : Key.Nodes)
        Sum = mixHash(Sum, N.hash());
      return Sum;
    }
  };
};

class AutoScheduler {
public:
  AutoScheduler(AutoSchedule &Done, Guards &Sizes, const Target &T,
                unsigned Candidate, Refusals &Refused, TilingFilter Filter)
      : Done(Done), S(Done.Result), Out(S), Sizes(Sizes), T(T),
        Candidate(Candidate), Refused(Refused), Filter(Filter) {}
  Error run();

private:
  AutoSchedule &Done;
  Schedule &S;
  CommandWriter Out;
  /// The tilings' assumptions are added here. S does not know of them yet.
  Guards &Sizes;
  const Target &T;
  unsigned Candidate;
  Refusals &Refused;
  TilingFilter Filter;
  std::vector<bool> IsRead;
  llvm::DenseSet<ValueId> InPlace, StillInCache;
  llvm::DenseMap<ValueId, unsigned> Alignments;

  /// A model's layers repeat, so each problem is solved only once.
  std::unordered_map<TilingKey, std::vector<Tiling>, TilingKey::Hash> Tiled;

  TilingProblem problemOf(const Fragment &F, const Frame &Loops,
                          bool MaySplit) const {
    TilingProblem P{F, Loops, T, S.sizes(), {}, MaySplit};
    for (ValueId V : F.Origin)
      P.Buffers.push_back(
          {Alignments.lookup_or(V, Target::VectorBytes), InPlace.contains(V)});
    return P;
  }
  const std::vector<Tiling> &tile(const Fragment &F, const Frame &Loops,
                                  bool MaySplit);
  Expected<Frame> frameOf(const Fragment &F) const {
    return Frame::analyse(
        F, [&](ValueId V) { return S.strides(V); }, S.sizes());
  }
  Error checkMerge(const Fragment &F, const Frame &Loops,
                   llvm::function_ref<std::array<Fragment, 2>()> Pieces);
  Error prepare(Job &J, ArrayRef<ValueId> Results, bool MaySplit);
  void assumeFor(const Job &J);
  Error write(ArrayRef<Job *> Parts);
  void limitRegisters(ArrayRef<Job *> Parts);
  bool mayShareLaunch(ArrayRef<Job *> Parts, const Job &J) const;
  Error writeLevel(std::deque<Job> &Jobs);
  Error blame(const Fragment &F, Error Err) {
    return Err ? Refused.add(F, F.size() / 2, std::move(Err)) : std::move(Err);
  }
};
} // namespace

const std::vector<Tiling> &
AutoScheduler::tile(const Fragment &F, const Frame &Loops, bool MaySplit) {
  TilingProblem P = problemOf(F, Loops, MaySplit);
  TilingKey Key{F.Nodes, F.IsResult, P.Buffers, {}, MaySplit};
  for (Node &N : Key.Nodes)
    N.Bits = N.Opcode == Op::Constant ? 0 : N.Bits;
  for (const Frame::Access &A : Loops.Accesses)
    Key.Addresses.push_back(A.Address);
  auto [Entry, New] = Tiled.try_emplace(std::move(Key));
  if (New)
    Entry->second = enumerateTilings(P);
  return Entry->second;
}

/// Refuses a merge whose \p Pieces take less time one after the other.
Error AutoScheduler::checkMerge(
    const Fragment &F, const Frame &Loops,
    llvm::function_ref<std::array<Fragment, 2>()> Pieces) {
  // Each collective has shared memory of its own, which a long chain exhausts.
  constexpr unsigned FewCollectives = 16;
  if ((Loops.Sorts || Loops.Reductions + Loops.Scans > FewCollectives) &&
      tile(F, Loops, true).empty())
    return makeError(ErrorCode::InvalidSchedule,
                     "the kernel would grow too large");
  if (Loops.Sorts || !mayBeBetterCut(Loops))
    return Error::success();
  ArrayRef<Tiling> Tilings = tile(F, Loops, true);
  if (!Tilings.empty()) {
    if (!isSlowerThanTwoPasses(Tilings[0], Loops, T))
      return Error::success();
    double Apart = 0;
    for (const Fragment &Piece : Pieces())
      if (std::optional<Frame> Own = llvm::expectedToOptional(frameOf(Piece)))
        for (const Tiling &C : ArrayRef(tile(Piece, *Own, true)).take_front())
          Apart += C.Micros;
    if (Tilings[0].Micros < Apart)
      return Error::success();
  }
  return makeError(ErrorCode::InvalidSchedule,
                   Loops.canSplit() && !Loops.LateReductions
                       ? "a reduction has no tile that suits both layouts"
                       : "what a reduction runs over does not stay on chip "
                         "until its result is known");
}

Error AutoScheduler::prepare(Job &J, ArrayRef<ValueId> Results, bool MaySplit) {
  J.Results.assign(Results.begin(), Results.end());
  J.F = extractFragment(S.nodes(), Results, [&](ValueId V) {
    return S.isStored(V) && (V >= IsRead.size() || IsRead[V]);
  });
  Expected<Frame> Loops = frameOf(J.F);
  if (!Loops)
    return Loops.takeError();
  J.Tilings = tile(J.F, J.Loops.emplace(std::move(*Loops)), MaySplit);
  if (MaySplit && Filter)
    J.Tilings = Filter(problemOf(J.F, *J.Loops, MaySplit), J.Tilings);
  if (J.Tilings.empty())
    return makeError(ErrorCode::Internal,
                     "no tiling fits '" + S.name(Results[0]) + "'");
  J.Chosen =
      &J.Tilings[MaySplit ? std::min<size_t>(Candidate, J.Tilings.size() - 1)
                          : 0];
  if (MaySplit)
    Done.Candidates = std::max<size_t>(Done.Candidates, J.Tilings.size());
  return Error::success();
}

void AutoScheduler::assumeFor(const Job &J) {
  for (const Expr &Size : indexedSizes(S, J.F))
    Sizes.test(Condition::lessEqual(Size, limits::NarrowIndex));
  if (const Tiling &C = *J.Chosen; C.Bound) {
    Expr Length = J.Loops->extent(C.Inner) + C.innerSlack();
    Sizes.assume(Condition::lessEqual(Length, C.Bound));
    Sizes.test(Condition::less(C.Bound > 8 ? C.Bound / 2 : 0, Length));
  }
}

Error AutoScheduler::write(ArrayRef<Job *> Parts) {
  // About this much of what a kernel streams last stays in L2. So the next
  // kernel walks such a tensor backwards.
  constexpr double CachedBytes = 16e6;
  llvm::DenseSet<ValueId> Streamed;
  for (Job *J : Parts) {
    auto Name = [&](ValueId V) { return StringRef(S.name(V)); };
    SmallVector<StringRef> Recomputed;
    for (auto [V, Origin] : llvm::enumerate(J->F.Origin))
      if (S.isStored(Origin) && J->F[V].Opcode != Op::Input &&
          S.owner(Origin) == Origin)
        Recomputed.push_back(Name(Origin));
    StringRef Start = J == Parts[0] ? "kernel" : "part";
    if (Recomputed.empty())
      Out.run(Start, llvm::map_to_vector(J->Results, Name));
    else
      Out.run(Start, llvm::map_to_vector(J->Results, Name),
              Out.named("recomputes", Recomputed));
    for (ValueId V : J->Results)
      if (S.order(V).size() > 1 &&
          (!llvm::is_sorted(S.order(V)) || !S.sizes().conditions().empty()))
        Out.run("set_allocation_order", Name(V), S.order(V));

    bool Backwards = false;
    for (const Frame::Access &A : J->Loops->Accesses)
      if (A.Bytes > CachedBytes) {
        Backwards |= StillInCache.contains(J->F.Origin[A.Tensor]);
        Streamed.insert(J->F.Origin[A.Tensor]);
      }
    if (Backwards)
      Streamed.clear();
    writeTiling(Out, J->F, *J->Loops, *J->Chosen, Backwards);
    if (Error Err = blame(J->F, Out.takeError()))
      return Err;
    S.Kernels.back().Choice += (J == Parts[0] ? "" : " | ") + J->Chosen->str();
    if (!Streamed.empty() || Backwards)
      StillInCache = Streamed;
  }
  limitRegisters(Parts);
  return Error::success();
}

/// Left alone, the driver's compiler takes up to twice the registers that a
/// tiling needs, and fewer blocks run than the cost model has counted on.
void AutoScheduler::limitRegisters(ArrayRef<Job *> Parts) {
  // The estimate does not hold for long formulas.
  constexpr int64_t MaxWork = 128;
  const Tiling &First = *Parts[0]->Chosen;
  int64_t Count = T.BlocksPerSM;
  double Blocks = 0;
  bool Helps = true;
  for (Job *J : Parts) {
    Blocks += J->Chosen->Blocks;
    Count = std::min<int64_t>(Count, J->Chosen->BlocksPerSM);
    Helps &= J->Loops->Work <= MaxWork;
  }
  // A symbolic grid may grow far beyond its hint.
  int64_t Needed = std::ceil(Blocks / multiprocessorsFor(First, T));
  if (First.Persistent || S.sizes().conditions().empty())
    Count = std::min(Count, Needed);
  if ((Helps && Needed > 1) || First.Persistent)
    Out.run("min_blocks", Expr(Count));
}

/// Whether one kernel has room for \p J beside \p Parts.
bool AutoScheduler::mayShareLaunch(ArrayRef<Job *> Parts, const Job &J) const {
  constexpr size_t MaxParts = 16, MaxAccesses = 200, MaxWork = 1024;
  SmallVector<const Job *> All(Parts);
  All.push_back(&J);
  size_t Accesses = 0, Work = 0;
  ParameterCount Parameters;
  for (const Job *Part : All) {
    if (Refused.find(Part->Results[0]))
      return false;
    Accesses += Part->Loops->Accesses.size();
    Work += Part->Loops->Work;
    Parameters.add(Part->F, [&](ValueId V) { return S.strides(V); });
  }
  return All.size() <= MaxParts && Accesses <= MaxAccesses && Work <= MaxWork &&
         Parameters.fit();
}

/// Writes independent jobs. A job shares a launch if it has a good tiling with
/// the same number of threads.
Error AutoScheduler::writeLevel(std::deque<Job> &Jobs) {
  constexpr size_t OpenLaunches = 4;
  constexpr double LaunchMicros = 1.5, ShortMicros = 12;
  auto Order = llvm::to_vector(llvm::make_pointer_range(Jobs));
  llvm::stable_sort(Order, [](Job *A, Job *B) {
    return A->Chosen->Micros > B->Chosen->Micros;
  });
  std::vector<SmallVector<Job *>> Launches;
  for (Job *J : Order) {
    auto Shares = [&](ArrayRef<Job *> Parts) {
      const Tiling &First = *Parts[0]->Chosen;
      if (First.Cluster > 1 || First.Persistent || !mayShareLaunch(Parts, *J))
        return false;
      // All parts get the registers and shared memory of the greediest.
      for (const Tiling &C :
           llvm::drop_begin(J->Tilings, J->Chosen - J->Tilings.data()))
        if (C.block() == First.block() && C.Cluster == 1 && !C.Persistent &&
            C.Micros <= J->Chosen->Micros + LaunchMicros &&
            (First.Micros < ShortMicros ||
             (C.BlocksPerSM * 4 >= First.BlocksPerSM * 3 &&
              (C.Micros < ShortMicros ||
               First.BlocksPerSM * 4 >= C.BlocksPerSM * 3))))
          return J->Chosen = &C, true;
      return false;
    };
    auto Open = llvm::MutableArrayRef(Launches).take_back(OpenLaunches);
    auto *Found = llvm::find_if(Open, Shares);
    (Found == Open.end() ? Launches.emplace_back() : *Found).push_back(J);
    assumeFor(*J);
  }
  for (ArrayRef<Job *> Parts : Launches)
    if (Error Err = write(Parts))
      return Err;
  return Error::success();
}

Error AutoScheduler::run() {
  const Graph &G = S.graph();
  for (const Input &I : G.Inputs)
    Alignments[I.Value] = I.Alignment;
  for (const Output &O : G.Outputs) {
    Alignments[O.Value] =
        O.Updates ? G.Inputs[*O.Updates].Alignment : O.Alignment;
    if (O.Updates)
      InPlace.insert_range(std::array{O.Value, G.Inputs[*O.Updates].Value});
  }
  Segmentation Cut = segment(
      G, [&](ValueId V) { return S.strides(V); },
      [&](ValueId V) { return S.isWindow(V); }, S.sizes(), Refused,
      [&](const Fragment &F, const Frame &Loops, auto Pieces) {
        return checkMerge(F, Loops, Pieces);
      });
  IsRead = std::move(Cut.IsRead);
  Done.Cuts = std::move(Cut.Cuts);

  for (ArrayRef<Segment> Rest = Cut.Segments; !Rest.empty();) {
    ArrayRef<Segment> Level = Rest.take_while(
        [&](const Segment &Next) { return Next.Level == Rest[0].Level; });
    Rest = Rest.drop_front(Level.size());
    std::deque<Job> Jobs, Finishes;
    for (const Segment &Next : Level)
      if (G[Next.Results[0]].Opcode == Op::Matmul)
        Out.run("kernel", StringRef(S.name(Next.Results[0])));
      else if (Error Err = prepare(Jobs.emplace_back(), Next.Results, true))
        return blame(Jobs.back().F, std::move(Err));
    if (Error Err = writeLevel(Jobs))
      return Err;

    // One fragment finishes a job's reductions across the grid if it can.
    // Otherwise each gets its own.
    for (Job &J : Jobs) {
      llvm::erase_if(J.Results, [&](ValueId V) { return S.isStored(V); });
      if (J.Results.empty())
        continue;
      Done.Cuts.push_back({J.Results[0],
                           "it is reduced across the grid, and a second kernel "
                           "combines the blocks' results"});
      if (!llvm::errorToBool(
              prepare(Finishes.emplace_back(), J.Results, false)))
        continue;
      Finishes.pop_back();
      for (ValueId V : J.Results)
        if (Error Err = prepare(Finishes.emplace_back(), V, false))
          return blame(J.F, std::move(Err));
    }
    if (Error Err = writeLevel(Finishes))
      return Err;
  }
  return Out.takeError();
}

Expected<AutoSchedule>
weft::scheduleAutomatically(const Graph &G, Guards Sizes, const Target &T,
                            bool AliasViews, unsigned Candidate,
                            Refusals &Refused, TilingFilter Filter) {
  classifySizes(G, Sizes);
  // A new assumption can simplify the graph, so the schedule starts over with
  // it.
  for (;;) {
    AutoSchedule Done{Schedule(G, Sizes, AliasViews)};
    size_t Assumed = Sizes.conditions().size();
    for (const Condition &C : Sizes.conditions())
      Done.Result.Commands.push_back(
          {"assume", {{.Kind = Argument::Test, .Holds = C}}});
    Error Err = AutoScheduler(Done, Sizes, T, Candidate, Refused, Filter).run();
    if (Sizes.conditions().size() == Assumed)
      return Err ? Expected<AutoSchedule>(std::move(Err)) : std::move(Done);
    llvm::consumeError(std::move(Err));
  }
}
