//===- Reductions.cpp - Reductions ----------------------------------------===//
#include "Collectives.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/bit.h"
#include <cmath>

using namespace weft;
using namespace weft::lower;

using llvm::divideCeil;

static DType stateType(const Fragment &F, ValueId V, unsigned Component) {
  return computeType(F[F[V].Operands[Component]].Type);
}

/// Exchanges move whole words.
static DType wordType(DType Type) {
  return sizeOf(Type) < 4 ? DType::I32 : Type;
}

State Collectives::identity(ValueId V) {
  State S;
  for (unsigned C = 0; C < F[V].Operands.size(); ++C)
    S.push_back(B.constant(stateType(F, V, C),
                           identityBits(F[V].Combine, C, stateType(F, V, C))));
  return S;
}

State Collectives::combine(ValueId V, ArrayRef<State> States, unsigned LaneMask,
                           bool Running) {
  if (States.empty())
    return identity(V);
  if (States.size() == 1 && !LaneMask && !normalizes(F[V].Combine))
    return States[0];
  ir::Step S{ir::Combine{F[V].Combine, LaneMask, Running}};
  for (Value Component : States[0])
    S.Results.push_back({B.typeOf(Component)});
  for (const State &One : States)
    S.Operands.append(One);
  return B.addResults(std::move(S));
}

/// A combine needs all its states in registers, so a long one is split into
/// parts. A sum of exponentials is not split, because later steps can reuse its
/// exponentials only if they all subtract the same maximum.
State Collectives::combineInParts(ValueId V, ArrayRef<State> States) {
  constexpr size_t Longest = 40, Part = 16;
  if (States.size() <= Longest || F[V].Combine == Combiner::MaxSumExp)
    return combine(V, States);
  B.Result.HasLongCombines = true;
  SmallVector<State> Parts;
  for (size_t First = 0; First < States.size(); First += Part)
    Parts.push_back(combine(V, States.drop_front(First).take_front(Part)));
  return combine(V, Parts);
}

/// The points of \p V that go into one state, for each such state.
SmallVector<SmallVector<PointId>> Collectives::groupPoints(ValueId V) {
  llvm::MapVector<Key, SmallVector<PointId>, std::map<Key, unsigned>> Groups;
  for (PointId At : Points.of(V)) {
    Key Kept;
    for (auto [Coordinate, IsReduced] :
         llvm::zip_equal(Points[At].Loops, Loops.Tensors[V].Reduced.IsReduced))
      Kept.push_back(IsReduced ? 0 : Coordinate.constant());
    Groups[Kept].push_back(At);
  }
  return llvm::to_vector(llvm::make_second_range(Groups));
}

/// Where the point \p At of \p V is not idle along a reduced axis.
MaybePredicate Collectives::whereReal(ValueId V, PointId At) {
  IndexId Root = Points.ownIndex(V, /*Kept=*/false);
  const Element &E = Points.element(Root, At);
  MaybePredicate Real = E.Exists ? std::optional(Predicate()) : std::nullopt;
  for (const Condition &C : Loops.Tensors[V].Reduced.Mask)
    require(Real, Points[At].evaluate(C));
  for (int64_t Axis : F[V].Axes)
    requireBelow(Real, E.Index[Axis], Points.index(Root).Extents[Axis]);
  return Real;
}

/// The state that \p At adds, and where the point is not idle.
std::optional<std::pair<State, Predicate>>
Collectives::contribution(ValueId V, PointId At) {
  IndexId Root = Points.ownIndex(V, /*Kept=*/false);
  MaybePredicate Real = whereReal(V, At);
  if (!Real)
    return std::nullopt;
  State S;
  for (unsigned C = 0; C < F[V].Operands.size(); ++C)
    S.push_back(B.cast(Values.operand(V, C, Root, At), stateType(F, V, C)));
  return std::pair(S, *Real);
}

/// Whether \p V's state is carried by a loop: by its emitted loop number \p
/// Depth, if that is given.
bool Collectives::carries(ValueId V, std::optional<size_t> Depth) const {
  size_t Outside = 0;
  for (auto [Id, IsReduced] : llvm::zip_equal(
           Loops.Tensors[V].Classes, Loops.Tensors[V].Reduced.IsReduced)) {
    if (isLooped(Id) && IsReduced)
      return Depth.value_or(Outside) == Outside;
    Outside += isLooped(Id);
  }
  return false;
}

/// The state that loops carry for a group of points.
State Collectives::getCarried(ValueId V, unsigned Group) {
  State S;
  for (unsigned C = 0; C < F[V].Operands.size(); ++C)
    S.push_back(B.add(ir::Get{B.variable(V, Group, C)}, stateType(F, V, C)));
  return S;
}

void Collectives::setCarried(ValueId V, unsigned Group, const State &New) {
  for (auto [C, Component] : llvm::enumerate(New))
    B.addEffect(ir::Set{B.variable(V, Group, C)}, Component);
}

void Collectives::initialize(ValueId V, size_t Depth) {
  if (!carries(V, Depth))
    return;
  State Start = identity(V);
  for (size_t Group = groupPoints(V).size(); Group--;)
    setCarried(V, Group, Start);
}

Spread Collectives::spreadOf(ValueId V) {
  ArrayRef<bool> IsReduced = Loops.Tensors[V].Reduced.IsReduced;
  int64_t Block = K.Code.Threads,
          Threads = extentOf(V, LoopKind::Thread).constant(), Stride = 1;
  bool Wraps = Needs.Wrapped.contains(Threads), Surplus = true;
  Spread S;
  for (size_t At = IsReduced.size(); At--;) {
    const Nest::Loop &L = P.domain(V).loops()[At];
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
        B.fail(V, "reduces in groups of " + Twine(Stride) +
                      " threads, which do not divide the block of " +
                      Twine(Block));
      int64_t Count = Outermost ? divideCeil(Block, Stride) : Extent;
      S.Group = S.Group + Thread / Stride % Count * S.Groups;
      S.Groups *= Count;
      Surplus = !Outermost;
    }
    Stride *= Extent;
  }
  if (Surplus && (S.Lanes * S.Slots > 1 || S.Blocks > 1))
    requireNoSurplus(S.Active, V, LoopKind::Thread);
  if (S.Blocks > 1 && S.Blocks != K.Code.Cluster)
    B.fail(V, "must reduce over all " + Twine(K.Code.Cluster) +
                  " blocks of the cluster, or over none");
  return S;
}

/// Combines what \p Members contribute, and the \p Carried state if a loop
/// carries one.
State Collectives::combinePoints(ValueId V, ArrayRef<PointId> Members,
                                 const State &Carried) {
  bool Running = carries(V);
  SmallVector<State> Batch;
  if (Running)
    Batch.push_back(Carried);
  // The points of a vector are idle together, so one mask serves their total.
  // For exponentials it is cheaper to mask each maximum. Which points are
  // masked depends on other sizes too, so a fixed order keeps each in its
  // place.
  SmallVector<std::pair<SmallVector<State, 1>, Predicate>> Masked;
  for (PointId At : Members) {
    auto Own = contribution(V, At);
    if (!Own && K.FixedOrder)
      Batch.push_back(identity(V));
    if (!Own)
      continue;
    auto &[Added, Real] = *Own;
    if (Real.empty())
      Batch.push_back(Added);
    else if (F[V].Combine == Combiner::MaxSumExp &&
             B.definedBy<ir::Constant>(Added[1]))
      Batch.push_back({B.select(Real, Added, identity(V))[0], Added[1]});
    else if (K.FixedOrder)
      Batch.push_back(B.select(Real, Added, identity(V)));
    else if (!Masked.empty() && Masked.back().second == Real)
      Masked.back().first.push_back(Added);
    else
      Masked.push_back({{Added}, Real});
  }
  // If one mask guards all the new terms, they can be added to the sum by fmas.
  if (Running && F[V].Combine == Combiner::Sum && Batch.size() == 1 &&
      Masked.size() == 1) {
    Batch.append(Masked[0].first);
    return B.select(Masked[0].second, combine(V, Batch, 0, Running), Batch[0]);
  }
  for (auto &[States, Real] : Masked)
    Batch.push_back(
        B.select(Real, States.size() == 1 ? States[0] : combine(V, States),
                 identity(V)));
  return Running ? combine(V, Batch, 0, Running) : combineInParts(V, Batch);
}

/// Points with equal keys agree in the component \p C of their states.
Collectives::Key Collectives::keyOf(ValueId V, unsigned C, PointId At) {
  // An idle point may have a real point's index but not its value, so the
  // assumption is part of the key.
  const Element &Result = Points.ownElement(V, At);
  if (Loops.Tensors[V].Distinct.empty())
    return {C, Result.Key, Result.Assumption};
  Key Own = {C};
  for (auto [Coordinate, Counts] :
       llvm::zip_equal(Points[At].Loops, Loops.Tensors[V].Distinct[C]))
    Own.push_back(Counts ? Coordinate.constant() : 0);
  return Own;
}

void Collectives::accumulate(ValueId V) {
  Accumulation &A = Accumulations[V] = {V};
  if (P.Tensors[V].Instruction)
    return isStaged(V) ? multiplyStaged(A) : multiply(A);
  // Points that agree in a component share its variable, and so its arithmetic.
  std::map<Key, std::pair<unsigned, Value>> Known;
  std::map<SmallVector<unsigned, 2>, unsigned> StateOf;
  for (auto [Group, Members] : llvm::enumerate(groupPoints(V))) {
    if (!Points.ownElement(V, Members[0]).Exists)
      continue;
    SmallVector<unsigned, 2> Variables, Own;
    State Carried;
    for (unsigned C = 0; C < F[V].Operands.size(); ++C) {
      auto [Entry, New] = Known.try_emplace(keyOf(V, C, Members[0]));
      auto &[Variable, Before] = Entry->second;
      if (New) {
        Own.push_back(C);
        Variable = B.variable(V, Group, C);
        if (carries(V))
          Before = B.add(ir::Get{Variable}, stateType(F, V, C));
      }
      Variables.push_back(Variable);
      Carried.push_back(Before);
    }
    auto [Entry, New] = StateOf.try_emplace(Variables, A.States.size());
    A.Results.push_back({Members[0], Entry->second});
    if (!New)
      continue;
    A.States.push_back(combinePoints(V, Members, Carried));
    if (!carries(V))
      continue;
    for (unsigned C : Own)
      B.addEffect(ir::Set{Variables[C]}, A.States.back()[C]);
    // Only the loop of a weighted sum may skip iterations.
    if (!Loops.Tensors[V].Distinct.empty())
      A.Variables.push_back(Variables);
  }
}

/// Successive rounds of a loop alternate between two sets of arrays. One wait
/// in each round then keeps a fast thread from overwriting what a slow one has
/// yet to read.
void Collectives::allocateArrays(Accumulation &A, int64_t Slots) {
  A.Slots = Slots;
  A.Pitch = A.outputs() + (Slots > 1 && A.outputs() % 32 == 0 ? 8 : 0);
  A.Arrays.clear();
  for (unsigned C = 0; C < F[A.V].Operands.size(); ++C)
    A.Arrays.push_back(
        Storage.allocate(Slots * A.Pitch * (B.scopes().size() > 1 ? 2 : 1),
                         wordType(stateType(F, A.V, C))) +
        round() % 2 * (Slots * A.Pitch));
}

/// Writes a state to its slot, in this block or as \p Remote says.
void Collectives::put(const Accumulation &A, const State &S, const Expr &Slot,
                      const Expr &Output, const MaybePredicate &When,
                      const ir::Send *Remote) {
  for (unsigned C = 0; When && C < S.size(); ++C) {
    Expr Index = A.Arrays[C] + Slot * A.Pitch + Output;
    Value Word = B.cast(S[C], wordType(stateType(F, A.V, C)));
    if (Remote)
      B.addEffect(ir::Send{{ir::SharedBuffer, Index, {*When}},
                           Remote->Rank,
                           Remote->MBarrier},
                  Word);
    else
      B.storeShared(Index, *When, Word);
  }
}

/// The state in a slot, or the identity if there is no such slot.
State Collectives::take(const Accumulation &A, const Expr &Slot,
                        const Expr &Output) {
  MaybePredicate When = Predicate();
  requireBelow(When, Slot, A.Slots);
  requireBelow(When, Output, A.outputs());
  State S = identity(A.V);
  for (unsigned C = 0; When && C < S.size(); ++C) {
    DType Type = stateType(F, A.V, C);
    Expr Index = A.Arrays[C] + Slot * A.Pitch + Output;
    S[C] = B.cast(B.loadShared(Index, *When, wordType(Type)), Type);
  }
  return B.select(When, S, identity(A.V));
}

/// Combines the slots that have arrived in shared memory.
void Collectives::gather(ArrayRef<Accumulation *> All) {
  constexpr int64_t MaxLoads = 16, FewSlots = 4;
  auto Total = [&](const Accumulation &A, const Expr &Output, const Expr &Lane,
                   int64_t Lanes, unsigned LaneMask) {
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
  // If each thread has many states, the block divides the outputs among its
  // threads.
  bool Divided = false;
  for (Accumulation *A : All) {
    if (A->Slots == 1 || A->States.size() * A->Arrays.size() *
                                 divideCeil(A->Slots, A->Threads.Lanes) <=
                             MaxLoads)
      continue;
    // Several lanes share each output, and combine by shuffles. If the block
    // ends in a partial warp, shuffles are not possible, so each lane writes a
    // slot.
    int64_t Block = K.Code.Threads, Lanes = 1;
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
      MaybePredicate When = Predicate();
      if (Shuffles)
        require(When, Condition::equal(Thread % Lanes, 0));
      requireBelow(When, Output, A->outputs());
      put(*A, Total(Before, Output, Thread, Lanes, Shuffles ? Lanes - 1 : 0),
          Thread % A->Slots, Output, When);
    }
    Divided = true;
  }
  if (Divided)
    Storage.barrier();
  for (Accumulation *A : All)
    for (auto [I, S] : llvm::enumerate(A->States))
      S = Total(*A, A->output(I), A->Threads.Lane, A->Threads.Lanes,
                A->Threads.LaneMask);
}

/// Each block sends its states to every block, and waits for those of all
/// others.
void Collectives::exchangeInCluster(ArrayRef<Accumulation *> All,
                                    ArrayRef<Accumulation *> Combined) {
  Expr MBarrier = Storage.allocate(2, DType::I64) * 8;
  Storage.addMBarrier(MBarrier);
  if (B.scopes().size() > 1)
    Storage.addMBarrier(MBarrier + 8);
  ir::Send Send{.MBarrier = MBarrier + round() % 2 * 8};
  unsigned Bytes = 0;
  for (Accumulation *A : All) {
    const Spread &S = A->Threads;
    bool IsCombined = llvm::is_contained(Combined, A);
    int64_t Slots = IsCombined ? 1 : S.Slots,
            Senders = S.Lanes * S.Slots / Slots;
    allocateArrays(*A, Slots * S.Blocks);
    for (int64_t First = 0; First < S.Blocks; First += Senders) {
      Send.Rank = S.Lane + (IsCombined ? S.Slot * S.Lanes : 0) + First;
      MaybePredicate When = S.Active;
      requireBelow(When, Send.Rank, S.Blocks);
      for (auto [I, One] : llvm::enumerate(A->States))
        put(*A, One, Rank * Slots + (IsCombined ? 0 : S.Slot), A->output(I),
            When, &Send);
    }
    for (unsigned C = 0; C < A->Arrays.size(); ++C)
      Bytes +=
          A->outputs() * A->Slots * sizeOf(wordType(stateType(F, A->V, C)));
  }
  B.addEffect(ir::Receive{Send.MBarrier, Bytes, round() / 2 % 2});
  gather(All);
}

void Collectives::exchange(ArrayRef<ValueId> Reductions) {
  constexpr int64_t MaxDirectLoads = 8;
  SmallVector<Accumulation *> InBlock, InCluster;
  bool Communicates = false;
  for (ValueId V : Reductions) {
    Accumulation &A = Accumulations[B.Current = V];
    const Spread &S = A.Threads = spreadOf(V);
    if (A.Running)
      awaitStaged(A);
    // The last iteration may have been skipped.
    for (auto [One, Variables] : llvm::zip(A.States, A.Variables))
      for (auto [Component, Variable] : llvm::zip_equal(One, Variables))
        Component = B.add(ir::Get{Variable}, B.typeOf(Component));
    if (A.States.empty())
      continue;
    Communicates |= S.Lanes * S.Slots * S.Blocks > 1;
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
    MaybePredicate When = S.Active;
    require(When, Condition::equal(S.Lane, 0));
    for (auto [I, One] : llvm::enumerate(A.States))
      put(A, One, S.Slot, A.output(I), When);
  }
  if (!InBlock.empty()) {
    Storage.barrier();
    gather(InBlock);
  }
  if (!InCluster.empty())
    exchangeInCluster(InCluster, InBlock);
  if (Communicates) {
    B.addEffect(ir::Fence());
    Values.noteExchange();
    Tiles.noteExchange();
  }

  for (ValueId V : Reductions) {
    if (isStaged(V))
      formRuns(Accumulations[V]);
    // An idle point may have an index in range, at which an idle reader looks
    // for it.
    SmallVector<PointId> Idle;
    for (ArrayRef<PointId> Members : groupPoints(V)) {
      const Element &E = Points.ownElement(V, Members[0]);
      MaybePredicate InRange = Predicate();
      if (E.Exists)
        continue;
      for (auto [I, Extent] : llvm::zip_equal(E.Index, rootShape(F.Nodes, V)))
        requireBelow(InRange, I, Extent);
      if (InRange)
        Idle.push_back(Members[0]);
    }
    for (ValueId Sibling : siblingsOf(V)) {
      DType Type = F[Sibling].Type;
      for (const Accumulation &A = Accumulations[V];
           auto [At, Which] : A.Results)
        Values.publish(Sibling, At,
                       B.cast(A.States[Which][F[Sibling].Bits], Type));
      for (PointId At : Idle)
        Values.publish(Sibling, At, B.constant(Type, 0));
    }
  }
}
