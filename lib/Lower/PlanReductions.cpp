//===- PlanReductions.cpp - Reductions ------------------------------------===//
// A reduction joins across whichever kinds its loops have: registers, a serial
// loop, the lanes of a warp, shared memory, the cluster. Every thread that
// takes part ends with the result.
#include "Planner.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/ADT/bit.h"
#include <cmath>

using namespace weft;
using Class = LoopGraph::Class;
using llvm::divideCeil;

static DType stateType(const Fragment &F, ValueId V, unsigned Component) {
  return computeType(F[F[V].Operands[Component]].Type);
}

/// Exchanges move whole words.
static DType wordType(DType Type) {
  return sizeOf(Type) < 4 ? DType::I32 : Type;
}

Planner::State Planner::identity(ValueId V) {
  State S;
  for (unsigned C = 0; C < F[V].Operands.size(); ++C)
    S.push_back(constant(stateType(F, V, C),
                         identityBits(F[V].Join, C, stateType(F, V, C))));
  return S;
}

Planner::State Planner::combine(ValueId V, ArrayRef<State> States,
                                uint64_t LaneMask, bool Running) {
  // One maximum and sum still goes through, as an infinite one changes.
  if (States.empty() ||
      (States.size() == 1 && !LaneMask && F[V].Join != Combiner::MaxSumExp &&
       F[V].Join != Combiner::Moments))
    return States.empty() ? identity(V) : States[0];
  Step S{.Kind = Step::Combine,
         .Index = F[V].Operands.size(),
         .Bits = LaneMask,
         .Buffer = Running,
         .Join = F[V].Join};
  for (const State &One : States)
    S.Operands.append(One);
  StepId Tuple = add(std::move(S));
  State Result;
  for (unsigned C = 0; C < F[V].Operands.size(); ++C)
    Result.push_back(add({Step::Component, stateType(F, V, C), {Tuple}, 0, C}));
  return Result;
}

/// A join needs its whole batch in registers, so a long one goes in parts. Not
/// so exponentials, which later steps use again if they have the same maximum.
Planner::State Planner::combineInParts(ValueId V, ArrayRef<State> States) {
  constexpr size_t Longest = 40, Part = 16;
  if (States.size() <= Longest || F[V].Join == Combiner::MaxSumExp)
    return combine(V, States);
  Now.Plan.JoinsInParts = true;
  SmallVector<State> Parts;
  for (size_t First = 0; First < States.size(); First += Part)
    Parts.push_back(combine(V, States.drop_front(First).take_front(Part)));
  return combine(V, Parts);
}

Planner::State Planner::select(const std::optional<Predicate> &When,
                               const State &Then, const State &Else) {
  State Result;
  for (auto [A, B] : llvm::zip_equal(Then, Else))
    Result.push_back(choose(When, [A] { return A; }, [B] { return B; }));
  return Result;
}

/// The points of \p V that go into one state, for each such state.
SmallVector<SmallVector<Planner::PointId>> Planner::groupPoints(ValueId V) {
  llvm::MapVector<uint64_t, SmallVector<PointId>> Groups;
  for (PointId At : points(V)) {
    uint64_t Key = 0;
    for (auto [Value, IsReduced] :
         llvm::zip_equal(Points[At].Loops, Loops.Tensors[V].Reduced.IsReduced))
      Key = mixHash(Key, IsReduced ? 0 : Value.constant());
    Groups[Key >> 1].push_back(At);
  }
  return llvm::to_vector(llvm::make_second_range(Groups));
}

/// The state that \p At adds, and where the point is not idle.
std::optional<std::pair<Planner::State, Predicate>>
Planner::contribution(ValueId V, PointId At) {
  IndexId Root = ownIndex(V, /*Kept=*/false);
  const Element &E = element(Root, At);
  std::optional<Predicate> Real =
      E.Exists ? std::optional(Predicate()) : std::nullopt;
  for (const Condition &C : Loops.Tensors[V].Reduced.Mask)
    require(Real, Points[At].evaluate(C));
  for (int64_t Axis : F[V].Axes)
    requireBelow(Real, E.Index[Axis], Indices[Root].Extents[Axis]);
  if (!Real)
    return std::nullopt;
  State S;
  for (unsigned C = 0; C < F[V].Operands.size(); ++C)
    S.push_back(cast(operand(V, C, Root, At), stateType(F, V, C)));
  return std::pair(S, *Real);
}

/// Whether \p V's state starts just outside its real loop number \p Depth, or
/// with none given, outside any.
bool Planner::carries(ValueId V, std::optional<size_t> Depth) const {
  size_t Outside = 0;
  for (auto [Id, IsReduced] : llvm::zip_equal(
           Loops.Tensors[V].Classes, Loops.Tensors[V].Reduced.IsReduced)) {
    if (Loops.Classes[Id].Mode == Class::Looped && IsReduced)
      return Depth.value_or(Outside) == Outside;
    Outside += Loops.Classes[Id].Mode == Class::Looped;
  }
  return false;
}

/// Gets, or with \p New sets, the state that loops carry for a group of points.
Planner::State Planner::carried(ValueId V, unsigned Group, const State *New) {
  State S;
  for (unsigned C = 0; C < F[V].Operands.size(); ++C) {
    Step Access{.Kind = New ? Step::Set : Step::Get,
                .Type = stateType(F, V, C),
                .Bits = mixHash(~uint64_t(V), uint64_t(Group) << 8 | C)};
    if (New)
      Access.Operands = {(*New)[C]};
    S.push_back(add(std::move(Access)));
  }
  return S;
}

Planner::Spread Planner::spreadOf(ValueId V) {
  const LoopDomain &Domain = P.domain(V);
  ArrayRef<bool> IsReduced = Loops.Tensors[V].Reduced.IsReduced;
  int64_t Block = K.Kernel.Block,
          Threads = extentOf(Domain, LoopKind::Thread).constant(), Stride = 1;
  bool Wraps = Known.Wrapped.contains(Threads), Surplus = true;
  Spread S;
  for (size_t At = IsReduced.size(); At--;) {
    const Nest::Loop &L = Domain.loops()[At];
    int64_t Extent = L.Extent.constant();
    if (L.Kind == LoopKind::Cluster && IsReduced[At])
      S.Blocks *= Extent;
    if (L.Kind != LoopKind::Thread || Extent == 1)
      continue;
    if (IsReduced[At]) {
      int64_t Lanes = 1;
      while (Block % Target::WarpSize == 0 &&
             llvm::has_single_bit(uint64_t(Stride)) &&
             Extent % (2 * Lanes) == 0 &&
             2 * Lanes * Stride <= Target::WarpSize)
        Lanes *= 2;
      S.LaneMask |= (Lanes - 1) * Stride;
      S.Lane = S.Lane + Thread / Stride % Lanes * S.Lanes;
      S.Lanes *= Lanes;
      S.Slot = S.Slot + Thread / (Stride * Lanes) % (Extent / Lanes) * S.Slots;
      S.Slots *= Extent / Lanes;
    } else {
      // Surplus threads form groups of their own.
      bool Outermost = Stride * Extent == Threads && !Wraps;
      if (Outermost && Block % Stride && S.Lanes * S.Slots > 1)
        fail(V, "reduces in groups of " + llvm::Twine(Stride) +
                    " threads, which do not divide the block of " +
                    llvm::Twine(Block));
      int64_t Count = Outermost ? divideCeil(Block, Stride) : Extent;
      S.Group = S.Group + Thread / Stride % Count * S.Groups;
      S.Groups *= Count;
      Surplus = !Outermost;
    }
    Stride *= Extent;
  }
  if (Surplus && (S.Lanes * S.Slots > 1 || S.Blocks > 1))
    requireNoSurplus(S.Active, V, LoopKind::Thread);
  if (S.Blocks > 1 && S.Blocks != K.Kernel.Cluster)
    fail(V, "must reduce over all " + llvm::Twine(K.Kernel.Cluster) +
                " blocks of the cluster, or over none");
  return S;
}

void Planner::accumulate(ValueId V) {
  Accumulation &A = Now.Accumulations[V] = {V};
  llvm::DenseMap<uint64_t, unsigned> StateOf;
  bool Running = carries(V);
  for (auto [Group, Members] : llvm::enumerate(groupPoints(V))) {
    const Element &Result = element(ownIndex(V), Members[0]);
    if (!Result.Exists)
      continue;
    // An idle point may have a real point's index, but not its value.
    auto [Entry, New] = StateOf.try_emplace((Result.Key + Result.Proviso) >> 1,
                                            A.States.size());
    A.Results.push_back({Members[0], Entry->second});
    if (!New)
      continue;
    SmallVector<State> Batch;
    if (Running)
      Batch.push_back(carried(V, Group, nullptr));
    // The points of a vector are idle together, so one mask serves their join.
    // For exponentials that is dearer than to mask each maximum.
    SmallVector<std::pair<SmallVector<State, 1>, Predicate>> Masked;
    for (PointId At : Members)
      if (auto Own = contribution(V, At); Own && Own->second.empty())
        Batch.push_back(Own->first);
      else if (Own && F[V].Join == Combiner::MaxSumExp &&
               Now.Plan.Steps[Own->first[1]].Kind == Step::Constant)
        Batch.push_back(
            {select(Own->second, Own->first, identity(V))[0], Own->first[1]});
      else if (Own && !Masked.empty() && Masked.back().second == Own->second)
        Masked.back().first.push_back(Own->first);
      else if (Own)
        Masked.push_back({{Own->first}, Own->second});
    if (Running && F[V].Join == Combiner::Sum && Batch.size() == 1 &&
        Masked.size() == 1) {
      // The only mask guards the whole step, so products join the sum directly.
      Batch.append(Masked[0].first);
      A.States.push_back(
          select(Masked[0].second, combine(V, Batch, 0, Running), Batch[0]));
    } else {
      for (auto &[States, Real] : Masked)
        Batch.push_back(
            select(Real, States.size() == 1 ? States[0] : combine(V, States),
                   identity(V)));
      A.States.push_back(Running ? combine(V, Batch, 0, Running)
                                 : combineInParts(V, Batch));
    }
    if (Running)
      carried(V, Group, &A.States.back());
  }
}

/// The number of times that the current loop body has run.
Expr Planner::round() const {
  Expr Count;
  for (const Scope &Open : llvm::drop_begin(Now.Scopes))
    Count = Count * Open.Extent + Open.Variable;
  return Count;
}

/// Rounds alternate between two sets of arrays, so that one wait a round keeps
/// a fast thread from overwriting what a slow one has yet to read.
void Planner::allocateArrays(Accumulation &A, int64_t Slots) {
  A.Slots = Slots;
  A.Pitch = A.outputs() + (Slots > 1 && A.outputs() % 32 == 0 ? 8 : 0);
  A.Arrays.clear();
  for (unsigned C = 0; C < F[A.V].Operands.size(); ++C)
    A.Arrays.push_back(
        allocateShared(Slots * A.Pitch * (Now.Scopes.size() > 1 ? 2 : 1),
                       wordType(stateType(F, A.V, C))) +
        round() % 2 * (Slots * A.Pitch));
}

void Planner::put(const Accumulation &A, const State &S, const Expr &Slot,
                  const Expr &Output, const std::optional<Predicate> &When,
                  Step Template) {
  for (unsigned C = 0; When && C < S.size(); ++C) {
    Template.Type = wordType(stateType(F, A.V, C));
    Template.Operands = {cast(S[C], Template.Type)};
    Template.Index = A.Arrays[C] + Slot * A.Pitch + Output;
    Template.Buffer = Step::Shared;
    Template.When = *When;
    add(Template);
  }
}

Planner::State Planner::take(const Accumulation &A, const Expr &Slot,
                             const Expr &Output) {
  std::optional<Predicate> When = Predicate();
  requireBelow(When, Slot, A.Slots);
  requireBelow(When, Output, A.outputs());
  State S = identity(A.V);
  for (unsigned C = 0; When && C < S.size(); ++C) {
    DType Type = stateType(F, A.V, C);
    S[C] = cast(add({Step::Load,
                     wordType(Type),
                     {},
                     A.Arrays[C] + Slot * A.Pitch + Output,
                     1,
                     Step::Shared,
                     *When}),
                Type);
  }
  return select(When, S, identity(A.V));
}

/// Joins the slots that have arrived in shared memory.
void Planner::gather(ArrayRef<Accumulation *> All) {
  constexpr int64_t MaxLoads = 16, FewSlots = 4;
  auto Join = [&](const Accumulation &A, const Expr &Output, const Expr &Lane,
                  int64_t Lanes, uint64_t LaneMask) {
    Lanes = std::min<int64_t>(
        Lanes, A.Slots <= FewSlots ? 1 : llvm::bit_ceil(uint64_t(A.Slots)));
    while (int64_t(1) << llvm::popcount(LaneMask) > Lanes)
      LaneMask ^= llvm::bit_floor(LaneMask);
    SmallVector<State> Batch;
    for (int64_t First = 0; First < A.Slots; First += Lanes)
      Batch.push_back(take(A, Lane % Lanes + First, Output));
    return Batch.size() == 1 && !LaneMask ? Batch[0]
                                          : combine(A.V, Batch, LaneMask);
  };
  // With many states a thread, the block divides the outputs among its threads.
  bool Divided = false;
  for (Accumulation *A : All) {
    if (A->Slots == 1 || A->States.size() * A->Arrays.size() *
                                 divideCeil(A->Slots, A->Threads.Lanes) <=
                             MaxLoads)
      continue;
    // Some lanes share each output. They join by shuffles, or in a block that
    // ends in part of a warp, each leaves a slot.
    int64_t Block = K.Kernel.Block, Lanes = 1;
    bool Shuffles = Block % Target::WarpSize == 0;
    int64_t Most =
        std::min<int64_t>({Shuffles ? A->Slots : int64_t(std::sqrt(A->Slots)),
                           Target::WarpSize, Block / A->outputs()});
    while (A->Slots > FewSlots && 2 * Lanes <= Most)
      Lanes *= 2;
    Accumulation Before = *A;
    allocateArrays(*A, Shuffles ? 1 : Lanes);
    for (int64_t First = 0; First < A->outputs(); First += Block / Lanes) {
      Expr Output = Thread / Lanes + First;
      std::optional<Predicate> When = Predicate();
      if (Shuffles)
        require(When, Condition::equal(Thread % Lanes, 0));
      requireBelow(When, Output, A->outputs());
      put(*A, Join(Before, Output, Thread, Lanes, Shuffles ? Lanes - 1 : 0),
          Thread % A->Slots, Output, When);
    }
    Divided = true;
  }
  if (Divided)
    barrier();
  for (Accumulation *A : All)
    for (auto [I, S] : llvm::enumerate(A->States))
      S = Join(*A, A->output(I), A->Threads.Lane, A->Threads.Lanes,
               A->Threads.LaneMask);
}

/// Each block sends its states to every block, and waits for its own mail.
void Planner::exchangeInCluster(ArrayRef<Accumulation *> All,
                                ArrayRef<Accumulation *> Joined) {
  Expr Mailbox = allocateShared(2, DType::I64) * 8;
  Now.Plan.Mailboxes.push_back(Mailbox.constant());
  if (Now.Scopes.size() > 1)
    Now.Plan.Mailboxes.push_back(Mailbox.constant() + 8);
  Step Send{.Kind = Step::Send, .Mailbox = Mailbox + round() % 2 * 8};
  uint64_t Bytes = 0;
  for (Accumulation *A : All) {
    const Spread &S = A->Threads;
    bool IsJoined = llvm::is_contained(Joined, A);
    int64_t Slots = IsJoined ? 1 : S.Slots, Senders = S.Lanes * S.Slots / Slots;
    allocateArrays(*A, Slots * S.Blocks);
    for (int64_t First = 0; First < S.Blocks; First += Senders) {
      Send.Other = S.Lane + (IsJoined ? S.Slot * S.Lanes : 0) + First;
      std::optional<Predicate> When = S.Active;
      requireBelow(When, Send.Other, S.Blocks);
      for (auto [I, One] : llvm::enumerate(A->States))
        put(*A, One, Rank * Slots + (IsJoined ? 0 : S.Slot), A->output(I), When,
            Send);
    }
    for (unsigned C = 0; C < A->Arrays.size(); ++C)
      Bytes +=
          A->outputs() * A->Slots * sizeOf(wordType(stateType(F, A->V, C)));
  }
  add({.Kind = Step::Receive,
       .Bits = Bytes,
       .Other = round() / 2 % 2,
       .Mailbox = Send.Mailbox});
  gather(All);
}

void Planner::exchange(ArrayRef<ValueId> Reductions) {
  constexpr int64_t MaxDirectLoads = 8;
  SmallVector<Accumulation *> InBlock, InCluster;
  bool Talks = false;
  for (ValueId V : Reductions) {
    Accumulation &A = Now.Accumulations[Now.Current = V];
    const Spread &S = A.Threads = spreadOf(V);
    if (A.States.empty())
      continue;
    Talks |= S.Lanes * S.Slots * S.Blocks > 1;
    for (State &One : A.States)
      if (S.LaneMask)
        One = combine(V, {One}, S.LaneMask);
    if (S.Blocks > 1)
      InCluster.push_back(&A);
    bool Direct =
        S.Blocks > 1 && int64_t(A.States.size()) * S.Slots * S.Blocks <=
                            MaxDirectLoads * S.Lanes;
    if (S.Active->empty() && (S.Slots == 1 || Direct))
      continue;
    InBlock.push_back(&A);
    allocateArrays(A, S.Slots);
    std::optional<Predicate> When = S.Active;
    require(When, Condition::equal(S.Lane, 0));
    for (auto [I, One] : llvm::enumerate(A.States))
      put(A, One, S.Slot, A.output(I), When);
  }
  if (!InBlock.empty()) {
    barrier();
    gather(InBlock);
  }
  if (!InCluster.empty())
    exchangeInCluster(InCluster, InBlock);
  if (Talks)
    add({Step::Fence});
  Now.Exchanges += Talks;

  for (ValueId V : Reductions)
    for (ValueId Sibling = V; Sibling < F.size(); ++Sibling)
      if (areSiblings(F[Sibling], F[V]))
        for (const Accumulation &A = Now.Accumulations[V];
             auto [At, Which] : A.Results)
          publish(Sibling, At,
                  cast(A.States[Which][F[Sibling].Bits], F[Sibling].Type));
}
