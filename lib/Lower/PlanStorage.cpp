//===- PlanStorage.cpp - Tensors that threads share -----------------------===//
#include "Planner.h"
#include "llvm/ADT/SmallVectorExtras.h"

using namespace weft;
using Class = LoopGraph::Class;

bool Planner::hasStorage(ValueId V) const {
  return !Loops.Tensors[V].Transparent &&
         (Known.Copied.contains(V) ||
          P.Tensors[V].Place.value_or(Memory::Register) != Memory::Register);
}

/// Whether \p V is only a copy of a tensor in global memory.
bool Planner::canFetch(ValueId V) const {
  if (F[V].Opcode != Op::Copy || F[F[V].Operands[0]].Opcode != Op::Input ||
      F.IsResult[V])
    return false;
  const Buffer &From = K.Buffers[K.BufferOf[F.Origin[F[V].Operands[0]]]];
  return From.Place != Buffer::Input || !K.S.graph().Inputs[From.Index].OnHost;
}

/// Later commands may have changed what `prefetch` has checked.
Error Planner::checkPrefetch(ValueId V) {
  ScheduledTensor &Asked = P.Tensors[V];
  if (!Asked.Prefetched)
    return Error::success();
  if (F[V].Opcode != Op::Copy || F[F[V].Operands[0]].Opcode != Op::Input)
    return refuseTensor(P, V,
                        "is prefetched, but a later command made it the copy "
                        "of another cache");
  if (Asked.Place == Memory::Global)
    return refuseTensor(
        P, V, "can be prefetched only into registers or shared memory");
  // A result is stored as it is loaded, and a host scalar needs no load.
  Asked.Prefetched = canFetch(V);
  return Error::success();
}

/// Whether \p V comes straight from global memory, ahead of its use.
bool Planner::isFetched(ValueId V) const {
  return canFetch(V) &&
         (P.Tensors[V].Place == Memory::Shared || P.Tensors[V].Prefetched);
}

/// Whether the iterations of a loop, idle or not, all write \p V's same slots.
bool Planner::isRewritten(ValueId V) const {
  const LoopGraph::Tensor &T = Loops.Tensors[P.leader(V)];
  for (auto [At, Id] : llvm::enumerate(T.Classes))
    if (hasStorage(V) && Loops.Classes[Id].Mode == Class::Looped &&
        !T.Varies[At] && !T.Reduced.IsReduced[At])
      return true;
  return false;
}

Expr Planner::allocateShared(int64_t Count, DType Type) {
  // Asynchronous copies are slower into a buffer that is off 128 bytes.
  int64_t Bytes = std::min<int64_t>(Count, INT32_MAX) * sizeOf(Type);
  int64_t Start = llvm::alignTo(Now.SharedBytes, Bytes > 128 ? 128 : 16);
  Now.SharedBytes = Start + Bytes;
  return Start / sizeOf(Type);
}

SmallVector<unsigned> Planner::storageLoops(ValueId V) const {
  const LoopGraph::Tensor &T = Loops.Tensors[P.leader(V)];
  const LoopDomain &Domain = P.domain(V);
  SmallVector<unsigned> Stored;
  for (auto [At, Id] : llvm::enumerate(T.Classes)) {
    const Class &C = Loops.Classes[Id];
    if (T.Varies[At] &&
        (C.Loop.Kind == LoopKind::Thread || C.Mode == Class::Unrolled ||
         (C.Mode == Class::Looped && At >= T.Position)))
      Stored.push_back(At);
  }
  if (ArrayRef<int64_t> Order = P.Tensors[V].Order; !Order.empty()) {
    Shape Index = resultIndex(F.Nodes, V, Domain.index());
    // By axis, and within one by the step that the loop takes along it.
    auto Rank = [&](unsigned At) -> std::pair<size_t, int64_t> {
      Expr Loop = Domain.loops()[At].variable();
      for (auto [Place, Axis] : llvm::enumerate(Order))
        if (Expr I = Domain.inLoops(Index[Axis]); I.mentions(Loop))
          return {
              Place,
              -std::abs(
                  (I.substitute(Loop, 1) - I.substitute(Loop, 0)).constant())};
      return {Order.size(), 0};
    };
    llvm::stable_sort(
        Stored, [&](unsigned A, unsigned B) { return Rank(A) < Rank(B); });
  }
  return Stored;
}

Planner::Storage &Planner::storage(ValueId V) {
  auto [Entry, New] = Now.Storages.try_emplace(V);
  Storage &Held = Entry->second;
  if (!New)
    return Held;
  const LoopGraph::Tensor &T = Loops.Tensors[P.leader(V)];
  Held.Loops = storageLoops(V);
  for (unsigned At : Held.Loops)
    Held.Extents.push_back(P.domain(V).loops()[At].Extent);
  Held.Size = product(Held.Extents);
  // In a given order, rows lie end to end, without the overhang of their loops.
  Expr Row;
  for (size_t I = Held.Loops.size(), Length = 1;
       I-- && !P.Tensors[V].Order.empty() && Held.Size.isConstant();) {
    Row = Row + P.domain(V).loops()[Held.Loops[I]].variable() * Length;
    Length *= Held.Extents[I].constant();
    for (const Condition &Limit : P.domain(V).nest().Limits)
      if (Expr Last = Limit.Value + Row;
          Last.isConstant() && Held.RowLoops == 0) {
        Held.RowLoops = Held.Loops.size() - I;
        Held.RowLength = Last + 1;
        Held.Size = Held.Size / Length * Held.RowLength;
      }
  }
  Held.Depth = llvm::count_if(
      ArrayRef(T.Classes).take_front(T.Position),
      [&](unsigned Id) { return Loops.Classes[Id].Mode == Class::Looped; });

  constexpr int64_t KeptFree = 16 * 1024;
  DType Type = F[V].Type;
  std::optional<Memory> Asked = P.Tensors[V].Place;
  bool Fits = Held.Size.max() <=
              (K.T.sharedPerBlock() - KeptFree - int64_t(Now.SharedBytes)) /
                  sizeOf(Type);
  if (Asked == Memory::Shared || isFetched(V) || (!Asked && Fits)) {
    if (Held.Size.max() > INT32_MAX)
      fail(V, "would take " + Held.Size.str() + " elements of shared memory");
    int64_t Count = std::min<int64_t>(Held.Size.max(), INT32_MAX);
    if (auto [Every, Free] = Known.Padding.lookup(V); Every)
      Count += Count / Every * Free;
    Held.Stage = llvm::alignTo(Count, 128 / sizeOf(Type));
    Held.Start = allocateShared(
        Count + (P.Tensors[V].Prefetched ? Held.Stage : 0), Type);
    return Held;
  }
  Expr Total = Now.Plan.Clusters * K.Kernel.Cluster * Held.Size;
  K.Kernel.WideIndices |= Total.max() > limits::NarrowIndex;
  unsigned Id = K.Buffers.size() + K.Scratch.size();
  K.Scratch.push_back({Buffer::Workspace, 0, 0, Type, {Total}, {1}});
  Held.Buffer = K.parameter({LaunchArgument::Address, Id}, /*Written=*/true);
  Held.Start = (Cluster * K.Kernel.Cluster + Rank) * Held.Size;
  return Held;
}

Expr Planner::Storage::slot(ArrayRef<Expr> Coordinates,
                            std::optional<Predicate> &When) const {
  Shape Own =
      llvm::map_to_vector<4>(Loops, [&](unsigned I) { return Coordinates[I]; });
  size_t Outer = Own.size() - RowLoops;
  Expr InRow = flatten(ArrayRef(Own).drop_front(Outer),
                       ArrayRef(Extents).drop_front(Outer));
  requireBelow(When, InRow, RowLength);
  return flatten({flatten(ArrayRef(Own).take_front(Outer),
                          ArrayRef(Extents).take_front(Outer)),
                  InRow},
                 {1, RowLength});
}

Expr Planner::address(ValueId V, const Expr &Slot) {
  auto [Every, Free] = storage(V).Buffer == Step::Shared
                           ? Known.Padding.lookup(V)
                           : std::pair<int64_t, int64_t>();
  return storage(V).Start + Slot + (Every ? Slot / Every * Free : 0);
}

/// The step that writes \p V's slot at \p At, still without its value.
std::optional<Step> Planner::slotWrite(ValueId V, PointId At) {
  Storage &Held = storage(V);
  std::optional<Predicate> When = Predicate();
  requireNoSurplus(When, V, LoopKind::Thread);
  for (auto [I, Id] : llvm::enumerate(Loops.Tensors[P.leader(V)].Classes))
    if (const Class &C = Loops.Classes[Id];
        !llvm::is_contained(Held.Loops, I) &&
        (C.Loop.Kind == LoopKind::Thread ||
         (C.Mode == Class::Unrolled && F[V].Opcode != Op::Reduce)))
      require(When, Condition::equal(Points[At].Loops[I], 0));
  if (Now.Scopes.size() > Held.Depth)
    Held.Scope = Now.Scopes[Held.Depth].Id;
  Expr Slot = Held.slot(Points[At].Loops, When);
  if (!When)
    return std::nullopt;
  return Step{.Kind = Step::Store,
              .Type = F[V].Type,
              .Index = address(V, Slot),
              .Buffer = Held.Buffer,
              .When = *When};
}

void Planner::write(ValueId V, PointId At, StepId Value) {
  if (std::optional<Step> S = slotWrite(V, At)) {
    S->Operands = {Value};
    add(std::move(*S));
    storage(V).Written = true;
  }
}

/// Starts loading \p V, for the given iteration of \p Loop if there is one.
void Planner::fetch(ValueId V, const Scope *Loop, const Expr &Iteration) {
  // The overhang of a tile would read the next one's elements. But along a loop
  // that the tensor lacks, an idle point may fill the slot for the others.
  SmallVector<Condition, 2> Limits = P.domain(V).nest().Limits;
  for (auto [L, Varies] :
       llvm::zip_equal(P.domain(V).loops(), Loops.Tensors[V].Varies))
    if (!Varies)
      llvm::erase_if(Limits, [&](const Condition &C) {
        return C.Value.mentions(L.variable());
      });
  for (PointId At : points(V)) {
    const Element &E = element(ownIndex(V), At);
    Step Load = globalAccess(Step::Load, F[V].Operands[0], E.Index, E.Exists);
    std::optional<Predicate> When = E.Exists;
    if (Loop)
      Load.Index = Load.Index.substitute(Loop->Variable, Iteration);
    if (Loop && When) {
      requireBelow(When = Predicate(), Iteration, Loop->Extent);
      for (auto [I, Extent] : llvm::zip_equal(E.Index, F[V].Extents))
        requireBelow(When, I.substitute(Loop->Variable, Iteration), Extent);
    }
    if (!hasStorage(V)) {
      if (!E.Exists)
        continue;
      if (Iteration != 0 && !recall(V, E))
        remember(V, E,
                 add({.Kind = Step::Get,
                      .Type = F[V].Type,
                      .Bits = mixHash(V, At)}));
      Load.When = When.value_or(Predicate());
      add({.Kind = Step::Set,
           .Operands = {When ? add(Load) : constant(F[V].Type, 0)},
           .Bits = mixHash(V, At)});
      continue;
    }
    // Slots without an element get zeros, so that readers need no checks.
    std::optional<Step> Slot = slotWrite(V, At);
    std::optional<Predicate> Fills;
    if (Slot)
      Fills = Slot->When;
    if (Loop)
      requireBelow(Fills, Iteration, Loop->Extent);
    if (!Fills)
      continue;
    for (const Condition &C : *Fills)
      require(When, C);
    for (const Condition &Limit : Limits) {
      Expr Margin = Points[At].evaluate(Limit.Value);
      if (Loop)
        Margin = Margin.substitute(Loop->Variable, Iteration);
      require(When, Condition::lessEqual(0, Margin));
    }
    add({.Kind = Step::Copy,
         .Type = Load.Type,
         .Index = Slot->Index + Iteration % 2 * storage(V).Stage,
         .Buffer = Load.Buffer,
         .When = When.value_or(Predicate{Condition::less(0, 0)}),
         .Other = Load.Index,
         .Fills = *Fills});
    storage(V).Copying = !Loop || Iteration != 0;
    storage(V).Batch = Now.Batches;
  }
}

/// Ends a batch of copies, and waits until at most \p Pending are under way.
void Planner::await(unsigned Pending) {
  add({.Kind = Step::Await, .Bits = Pending});
  ++Now.Batches;
}

/// Waits for the copies into storage of \p Depth or deeper that no reader has
/// waited for. They would race with the next iteration's, or outlive the block.
void Planner::awaitUnread(size_t Depth) {
  for (auto &[V, Held] : Now.Storages)
    if (Held.Copying && Held.Depth >= Depth)
      settle(V);
}

void Planner::barrier() {
  add({Step::Barrier});
  for (auto &[V, Held] : Now.Storages)
    Held.Written = Held.InUse = false;
}

/// Makes what has been written to \p V's storage readable.
void Planner::settle(ValueId V) {
  if (storage(V).Copying) {
    bool OnlyAhead = true;
    for (auto &[Other, Held] : Now.Storages)
      if (std::exchange(Held.Copying, false)) {
        OnlyAhead &= P.Tensors[Other].Prefetched || Held.Batch < Now.Batches;
        Held.Written = true;
      }
    await(OnlyAhead);
  }
  if (storage(V).Written && Known.CrossThread.contains(V))
    barrier();
  else if (std::exchange(storage(V).Written, false))
    add({Step::Fence});
}

/// Evaluates \p Wanted, a point of \p V's loops, at the reader's point \p At.
/// False if the block's storage does not hold it then.
bool Planner::locate(ValueId V, Shape &Wanted, PointId At, bool &SameThread) {
  const LoopGraph::Tensor &T = Loops.Tensors[P.leader(V)];
  const LoopDomain &Domain = P.domain(V);
  PointId Own = *points(V).begin();
  SmallVector<unsigned> Stored = storageLoops(V);
  SameThread = extentOf(Domain, LoopKind::Thread) == K.Kernel.Block;
  for (auto [I, L] : llvm::enumerate(Domain.loops())) {
    // An outer loop that the reader has too needs no arithmetic, which an
    // overhang of the reader's inner loops would blur. A constant coordinate is
    // right in one iteration only.
    bool IsStored = llvm::is_contained(Stored, I);
    Expr &Coordinate = Wanted[I];
    for (const Nest::Loop &Shared : Points[At].Of->Loops)
      if (!IsStored && Shared.Id == L.Id &&
          Points[At].Of->hasCoordinate(Shared, Coordinate) &&
          !Coordinate.isConstant())
        Coordinate = Shared.variable();
    Coordinate = T.Varies[I] ? Points[At].evaluate(Coordinate) : 0;
    bool Same = Coordinate == Points[Own].Loops[I];
    SameThread &= Same || L.Kind != LoopKind::Thread;
    if (Same || !T.Varies[I])
      continue;
    if (L.Kind == LoopKind::Thread || !IsStored)
      Now.Obstacle = " (along its " + nameOf(L.Kind).str() + " axis " +
                     std::to_string(I) + ")";
    if (IsStored)
      continue;
    // Surplus threads may be all that reaches into the next block's elements.
    int64_t Threads =
        extentOf(P.domain(Now.Current), LoopKind::Thread).constant();
    Again |= Threads < K.Kernel.Block && Known.Wrapped.insert(Threads).second;
    return false;
  }
  return true;
}

/// Moves lanes apart that read \p Slot in steps of a multiple of the banks'
/// width. A tensor's first such reader decides.
void Planner::choosePadding(ValueId V, const Expr &Slot) {
  if (!Known.Padding.try_emplace(V).second ||
      Slot.mentions([](const Atom &A) { return A.Kind == Atom::Symbol; }))
    return;
  auto At = [&](int64_t Lane) {
    return Guards().hint(Slot.substitute(Thread, Lane));
  };
  int64_t Stride = At(1) - At(0), Size = sizeOf(F[V].Type), Lanes = 1;
  while (Lanes < Target::WarpSize &&
         At(2 * Lanes - 1) - At(0) == Stride * (2 * Lanes - 1))
    Lanes *= 2;
  if (Stride > 0 && Stride * Size % 64 == 0) {
    Known.Padding[V] = {Stride, std::max<int64_t>(128 / Lanes / Size, 1)};
    Again = true;
  }
}

/// Reads an element that this thread does not hold, if its block has it.
std::optional<StepId> Planner::read(ValueId V, IndexId Root, PointId At) {
  const LoopDomain &Domain = P.domain(V);
  std::optional<Shape> Wanted = Domain.coordinatesOf(
      Indices[Root].Index, Indices[Root].Extents,
      F[V].Opcode == Op::Reduce ? F[V].Axes : AxisList(), *Points[At].Of);
  Now.Obstacle.clear();
  for (auto [Axis, Map] : llvm::enumerate(Domain.axes()))
    if (!Wanted && !Domain.covers(Map, Indices[Root].Extents[Axis]))
      Now.Obstacle = " (its loops cover only part of its axis " +
                     std::to_string(Axis) + ")";
  bool SameThread = false;
  if (points(V).empty() || !Wanted || !locate(V, *Wanted, At, SameThread) ||
      P.Tensors[V].Place == Memory::Register)
    return std::nullopt;

  Again |= !SameThread && Known.CrossThread.insert(V).second;
  if (!hasStorage(V))
    Again |= Known.Copied.insert(V).second;
  auto Found = Now.Storages.find(V);
  if (Again && Found == Now.Storages.end())
    return constant(F[V].Type, 0);
  if (Found == Now.Storages.end() || Found->second.Depth >= Now.Scopes.size() ||
      Now.Scopes[Found->second.Depth].Id != Found->second.Scope)
    return std::nullopt;

  Storage &Held = Found->second;
  std::optional<Predicate> When =
      isFetched(V) ? Predicate() : element(Root, At).Exists;
  // A read past the tensor's edge must not reach another thread's slots, for
  // which no barrier has waited.
  for (auto [Loop, Extent] : llvm::zip_equal(Held.Loops, Held.Extents))
    if (SameThread && isFetched(V))
      requireBelow(When, (*Wanted)[Loop], Extent);
  Expr Slot = Held.slot(*Wanted, When);
  if (!SameThread)
    choosePadding(V, Slot);
  settle(V);
  Held.InUse |= !SameThread;
  requireBelow(When, Slot, Held.Size);
  if (!When)
    return constant(F[V].Type, 0);
  Expr Stage = P.Tensors[V].Prefetched && isFetched(V)
                   ? Now.Scopes[Held.Depth].Variable % 2 * Held.Stage
                   : 0;
  return add({.Kind = Step::Load,
              .Type = F[V].Type,
              .Index = address(V, Slot) + Stage,
              .Bits = 1,
              .Buffer = Held.Buffer,
              .When = *When});
}
