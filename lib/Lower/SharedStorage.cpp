//===- SharedStorage.cpp - Tensors that the threads of a block share ------===//
#include "SharedStorage.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;
using namespace weft::lower;

using Class = LoopGraph::Class;

/// The loops of \p V that pick a slot.
SmallVector<unsigned> SharedStorage::storageLoops(ValueId V) const {
  const LoopGraph::Tensor &T = loopsOf(V);
  const LoopDomain &Domain = P.domain(V);
  SmallVector<unsigned> Stored;
  for (auto [At, Id] : llvm::enumerate(T.Classes)) {
    const Class &C = Loops.Classes[Id];
    if (distinctLoops(V)[At] &&
        (C.Loop.Kind == LoopKind::Thread || C.Mode == Class::Unrolled ||
         (C.Mode == Class::Looped && At >= T.Position)))
      Stored.push_back(At);
  }
  if (ArrayRef<int64_t> Order = P.Tensors[V].Order; !Order.empty()) {
    Shape Index = resultIndex(F.Nodes, V, Domain.index());
    // Loops are ordered by their axis, and then by their stride along it.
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

/// If the schedule gives an allocation order, rows lie end to end: the idle
/// iterations of their loops get no slots.
void SharedStorage::trimRows(ValueId V, Storage &Held) const {
  Expr Row;
  for (size_t I = Held.Loops.size(), Length = 1; I--;) {
    Row = Row + P.domain(V).loops()[Held.Loops[I]].variable() * Length;
    Length *= Held.Extents[I].constant();
    for (const Condition &Limit : P.domain(V).nest().Limits)
      if (Expr Last = Limit.Value + Row; Last.isConstant()) {
        Held.RowLoops = Held.Loops.size() - I;
        Held.RowLength = Last + 1;
        Held.Size = Held.Size / Length * Held.RowLength;
        return;
      }
  }
}

/// The zeros behind a sort's count get no slots.
void SharedStorage::trimSortedRows(ValueId V, Storage &Held) const {
  const LoopDomain &Domain = P.domain(V);
  SmallVector<unsigned> Order = Held.Loops;
  auto *Sorted =
      std::stable_partition(Order.begin(), Order.end(), [&](unsigned At) {
        return !loopsOf(V).Reduced.IsReduced[At];
      });
  Shape Coordinates, Extents;
  for (unsigned At : Order) {
    Coordinates.push_back(Domain.loops()[At].Coordinate);
    Extents.push_back(Domain.loops()[At].Extent);
  }
  size_t Count = Order.end() - Sorted;
  ArrayRef<Expr> Row = ArrayRef(Extents).take_back(Count);
  int64_t Kept = K.S.sizes().boundOf(F[V].Offsets[0]);
  if (F[V].Offsets[0] == F[V].Extents[F[V].Axes[0]] ||
      Kept >= product(Row).min() ||
      flatten(ArrayRef(Coordinates).take_back(Count), Row) !=
          Domain.index()[F[V].Axes[0]])
    return;
  Held.Size = product(ArrayRef(Extents).drop_back(Count)) * Kept;
  Held.Loops = Order;
  Held.Extents = Extents;
  Held.RowLoops = Count;
  Held.RowLength = Kept;
}

SharedStorage::Storage &SharedStorage::storage(ValueId V) {
  auto [Entry, New] = Storages.try_emplace(V);
  Storage &Held = Entry->second;
  if (!New)
    return Held;
  const LoopGraph::Tensor &T = loopsOf(V);
  Held.Loops = storageLoops(V);
  for (unsigned At : Held.Loops)
    Held.Extents.push_back(P.domain(V).loops()[At].Extent);
  Held.Size = product(Held.Extents);
  if (F[V].Opcode == Op::Sort)
    trimSortedRows(V, Held);
  else if (!P.Tensors[V].Order.empty() && Held.Size.isConstant())
    trimRows(V, Held);
  Held.Depth = llvm::count_if(ArrayRef(T.Classes).take_front(T.Position),
                              [&](unsigned Id) { return isLooped(Id); });

  // Room is left for the exchanges of reductions.
  constexpr int64_t KeptFree = 16 * 1024;
  DType Type = F[V].Type;
  std::optional<Memory> Asked = P.Tensors[V].Place;
  bool Fits = Held.Size.max() <=
              (K.T.sharedPerBlock() - KeptFree - bytes()) / sizeOf(Type);
  if (Asked == Memory::Shared || isFetched(V) || (!Asked && Fits)) {
    if (Held.Size.max() > INT32_MAX)
      B.fail(V, "would take " + Held.Size.str() + " elements of shared memory");
    int64_t Count = std::min<int64_t>(Held.Size.max(), INT32_MAX);
    std::tie(Held.Every, Held.Free) = Needs.Padding.lookup(V);
    if (Held.Every)
      Count += Count / Held.Every * Held.Free;
    Held.SecondBuffer =
        isPrefetched(V) ? llvm::alignTo(Count, 128 / sizeOf(Type)) : 0;
    Held.Start = allocate(Count + Held.SecondBuffer, Type);
    return Held;
  }
  Expr Total = Clusters * K.Code.Cluster * Held.Size;
  K.Code.WideIndices |= Total.max() > limits::NarrowIndex;
  unsigned Id = K.Buffers.size() + K.Scratch.size();
  K.Scratch.push_back({Buffer::Workspace, 0, 0, Type, {Total}, {1}});
  Held.Buffer = K.parameter({LaunchArgument::Address, Id}, /*Written=*/true);
  Held.Start = (Cluster * K.Code.Cluster + Rank) * Held.Size;
  return Held;
}

Expr SharedStorage::Storage::slot(ArrayRef<Expr> Coordinates,
                                  MaybePredicate &When) const {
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

/// \p V's slot at \p At, unless this point never writes it.
std::optional<ir::Access> SharedStorage::slotToWrite(ValueId V, PointId At) {
  Storage &Held = storage(V);
  MaybePredicate When = Predicate();
  requireNoSurplus(When, V, LoopKind::Thread);
  for (auto [I, Id] : llvm::enumerate(loopsOf(V).Classes))
    if (const Class &C = Loops.Classes[Id];
        !llvm::is_contained(Held.Loops, I) &&
        (C.Loop.Kind == LoopKind::Thread ||
         (C.Mode == Class::Unrolled &&
          (F[V].Opcode != Op::Reduce || loopsOf(V).Varies[I]))))
      require(When, Condition::equal(Points[At].Loops[I], 0));
  if (B.scopes().size() > Held.Depth)
    Held.Body = B.scopes()[Held.Depth].Steps;
  Expr Slot = Held.slot(Points[At].Loops, When);
  if (!When)
    return std::nullopt;
  return ir::Access{Held.Buffer, Held.address(Slot), {*When}};
}

void SharedStorage::write(ValueId V, PointId At, Value Content) {
  if (std::optional<ir::Access> To = slotToWrite(V, At)) {
    B.addEffect(ir::Store{*To, F[V].Type}, Content);
    storage(V).Written = true;
  }
}

void SharedStorage::copy(ValueId V, PointId At, ir::Access Source,
                         MaybePredicate When, const Nest::Loop *Loop,
                         const Expr &Iteration) {
  // Slots without an element get zeros, so that readers need no checks.
  std::optional<ir::Access> Slot = slotToWrite(V, At);
  MaybePredicate Fills = Slot ? MaybePredicate(Slot->Lanes[0]) : std::nullopt;
  if (Loop)
    requireBelow(Fills, Iteration, Loop->Extent);
  if (!Fills)
    return;
  for (const Condition &C : *Fills)
    require(When, C);
  // Idle points past the end of a tile would read the next tile's elements, so
  // they read nothing. The exception is a loop along which the tensor is
  // constant, where an idle point may fill the slot for the others.
  const LoopDomain &Domain = P.domain(V);
  for (const Condition &Limit : Domain.nest().Limits) {
    if (llvm::any_of(llvm::seq(Domain.loops().size()), [&](size_t I) {
          return !loopsOf(V).Varies[I] &&
                 Limit.Value.mentions(Domain.loops()[I].variable());
        }))
      continue;
    Expr Margin = Points[At].evaluate(Limit.Value);
    require(When, Condition::lessEqual(
                      0, Loop ? Margin.substitute(Loop->variable(), Iteration)
                              : Margin));
  }
  Storage &Held = storage(V);
  Source.Lanes = {ir::orNever(When)};
  B.addEffect(ir::Copy{Source, Slot->Index + Iteration % 2 * Held.SecondBuffer,
                       F[V].Type, *Fills});
  Held.Copying = !Loop || Iteration != 0;
  Held.Group = Groups;
}

void SharedStorage::awaitCopies(unsigned Pending) {
  B.addEffect(ir::AwaitCopies{Pending});
  ++Groups;
}

void SharedStorage::closeCurrentCopies() {
  if (llvm::any_of(Storages, [&](auto &Entry) {
        return Entry.second.Copying && Entry.second.Group == Groups &&
               !isPrefetched(Entry.first);
      }))
    awaitCopies(2);
}

void SharedStorage::barrier() {
  B.addEffect(ir::Barrier());
  for (auto &[V, Held] : Storages)
    Held.Written = Held.InUse = false;
}

/// Makes what has been written to \p V's storage readable.
void SharedStorage::makeReadable(ValueId V) {
  if (storage(V).Copying) {
    bool OnlyAhead = true;
    for (auto &[Other, Held] : Storages)
      if (std::exchange(Held.Copying, false)) {
        OnlyAhead &= isPrefetched(Other) || Held.Group < Groups;
        Held.Written = true;
      }
    awaitCopies(OnlyAhead);
  }
  if (storage(V).Written && Found.Shared.contains(V))
    barrier();
  else if (std::exchange(storage(V).Written, false))
    B.addEffect(ir::Fence());
}

void SharedStorage::makeTupleReadable(ValueId Leader) {
  for (auto &[V, Held] : Storages)
    if (P.leader(V) == Leader)
      makeReadable(V);
}

void SharedStorage::finishBody(size_t Depth) {
  // A copy that no reader has waited for would race with the next iteration's,
  // or outlive the block.
  bool InUse = false;
  for (auto &[V, Held] : Storages)
    if (Held.Copying && Held.Depth >= Depth)
      makeReadable(V);
  // The next iteration overwrites what other threads may still be reading.
  for (auto &[V, Held] : Storages)
    InUse |= Held.InUse && Held.Depth >= Depth;
  if (Depth && InUse)
    barrier();
}

/// Evaluates \p Wanted, a point of \p V's loops, at the reader's point \p At.
/// False if the block's storage does not hold it then.
bool SharedStorage::locate(ValueId V, Shape &Wanted, PointId At,
                           bool SameThread) {
  ArrayRef<bool> Distinct = distinctLoops(V);
  const Point &Own = Points[*Points.of(V).begin()], &Here = Points[At];
  SmallVector<unsigned> Stored = storageLoops(V);
  for (auto [I, L] : llvm::enumerate(P.domain(V).loops())) {
    // If the reader has a loop with this coordinate, its variable is used as it
    // is. Evaluating the coordinate would give a wrong one at the idle points
    // of inner loops, and may not simplify. A constant coordinate is excluded,
    // as it is right in only one iteration.
    bool IsStored = llvm::is_contained(Stored, I);
    Expr &Coordinate = Wanted[I];
    for (const Nest::Loop &Common : Here.Of->Loops)
      if (!IsStored && Common.Kind == L.Kind &&
          Here.Of->hasCoordinate(Common, Coordinate) &&
          !Coordinate.isConstant())
        Coordinate = Common.variable();
    if (SameThread && L.Kind == LoopKind::Thread)
      Coordinate = Own.Loops[I];
    else
      Coordinate = Distinct[I] ? Here.evaluate(Coordinate) : 0;
    if (!Distinct[I] || Coordinate == Own.Loops[I])
      continue;
    if (L.Kind == LoopKind::Thread || !IsStored)
      Obstacle = llvm::formatv(" (along its {} axis {})", nameOf(L.Kind), I);
    if (IsStored)
      continue;
    // The read may fail only because the block has more threads than the reader
    // uses, so the next attempt makes those repeat the others' work.
    if (int64_t Threads = extentOf(B.Current, LoopKind::Thread).constant();
        Threads < K.Code.Threads)
      Found.Wrapped.insert(Threads);
    return false;
  }
  return true;
}

/// This is the pass `pad_banks`. If neighbouring lanes read \p Slot at a stride
/// that maps them to the same banks, it pads the tensor to spread them. The
/// tensor's first reader across threads decides.
void SharedStorage::choosePadding(ValueId V, const Expr &Slot) {
  if (!K.Code.runs(ir::Pass::PadBanks) || !PaddingChosen.insert(V).second ||
      Slot.mentions([](const Atom &A) { return A.Kind == Atom::Symbol; }))
    return;
  auto At = [&](int64_t Lane) {
    return Guards().hint(Slot.substitute(Thread, Lane));
  };
  int64_t Stride = At(1) - At(0), Size = sizeOf(F[V].Type), Lanes = 1;
  while (Lanes < Target::WarpSize &&
         At(2 * Lanes - 1) - At(0) == Stride * (2 * Lanes - 1))
    Lanes *= 2;
  if (Stride > 0 && Stride * Size % 64 == 0)
    Found.Padding.try_emplace(V, Stride,
                              std::max<int64_t>(128 / Lanes / Size, 1));
}

std::optional<Value> SharedStorage::read(ValueId V, IndexId Root, PointId At) {
  const SymbolicIndex &Symbolic = Points.index(Root);
  auto [Entry, New] = Reads.try_emplace({B.Current, V, Root});
  if (New)
    Entry->second = Loops.Ids.relate(B.Current, P.leader(V), Symbolic.Index);
  const LoopClasses::Read &R = Entry->second;
  const LoopDomain &Domain = P.domain(V);
  Obstacle.clear();
  for (auto [Axis, Map] : llvm::enumerate(Domain.axes()))
    if (!R.Point && !Domain.covers(Map, Symbolic.Extents[Axis]))
      Obstacle =
          llvm::formatv(" (its loops cover only part of its axis {})", Axis);
  // Surplus threads have no slots of their own.
  Expr Readers = extentOf(B.Current, LoopKind::Thread);
  bool SameThread =
      !Loops.Ids.crossesThreads(R) && !P.Tensors[B.Current].Instruction &&
      distinctLoops(V) == ArrayRef(loopsOf(V).Varies) &&
      extentOf(V, LoopKind::Thread) == K.Code.Threads &&
      (Readers == K.Code.Threads ||
       (Readers != 1 && !Needs.Wrapped.contains(Readers.constant())));
  std::optional<Shape> Wanted = R.Point;
  if (Points.of(V).empty() || !Wanted || !locate(V, *Wanted, At, SameThread) ||
      P.Tensors[V].Place == Memory::Register)
    return std::nullopt;

  if (!SameThread)
    Found.Shared.insert(V);
  if (!hasStorage(V))
    Found.Copied.insert(V);
  auto Stored = Storages.find(V);
  // This attempt will be repeated, and goes on only to find more needs.
  if (Stored == Storages.end() && Found != Needs)
    return B.constant(F[V].Type, 0);
  if (Stored == Storages.end() || Stored->second.Depth >= B.scopes().size() ||
      B.scopes()[Stored->second.Depth].Steps != Stored->second.Body)
    return std::nullopt;

  Storage &Held = Stored->second;
  MaybePredicate When =
      isFetched(V) ? Predicate() : Points.element(Root, At).Exists;
  // A read past the tensor's edge must not reach another thread's slots, for
  // which no barrier has waited.
  if (SameThread && isFetched(V))
    for (auto [Loop, Extent] : llvm::zip_equal(Held.Loops, Held.Extents))
      requireBelow(When, (*Wanted)[Loop], Extent);
  // A surplus thread would read the slot of another, too.
  if (SameThread && Readers != K.Code.Threads)
    requireNoSurplus(When, B.Current, LoopKind::Thread);
  Expr Slot = Held.slot(*Wanted, When);
  if (!SameThread)
    choosePadding(V, Slot);
  makeReadable(V);
  Held.InUse |= !SameThread;
  requireBelow(When, Slot, Held.Size);
  if (!When)
    return B.constant(F[V].Type, 0);
  Expr Index = Held.address(Slot) +
               B.scopes()[Held.Depth].Variable % 2 * Held.SecondBuffer;
  Value Loaded = B.add(
      ir::Load{{Held.Buffer, Index, {*When}}, /*Mutable=*/true}, F[V].Type);
  if (F[V].Opcode == Op::Sort && Held.RowLoops)
    return B.select(When, {Loaded}, {B.constant(F[V].Type, 0)})[0];
  return Loaded;
}

void SharedStorage::commit() {
  assign(B.Result, K.T.sharedPerBlock(std::max(K.Code.MinBlocks, 1u)));
  if (bytes() > K.T.sharedPerBlock())
    B.fail(
        Storages.empty() ? B.Current : Storages.rbegin()->first,
        llvm::formatv(
            "brings the block to {} bytes of shared memory; the target has {}",
            bytes(), K.T.sharedPerBlock()));
  K.Code.SharedBytes = std::max<uint64_t>(K.Code.SharedBytes, bytes());
  for (auto &[V, Held] : Storages)
    if (Held.Every)
      K.Notes.Remarks.push_back(
          {ir::Pass::PadBanks,
           llvm::formatv("'{}' leaves {} free after every {} elements",
                         P.Tensors[V].Name, Held.Free, Held.Every)});
}

std::optional<Placement> SharedStorage::placementOf(ValueId V) const {
  auto Held = Storages.find(V);
  if (Held == Storages.end())
    return std::nullopt;
  return Placement{P.Tensors[V].Name,
                   Held->second.Buffer == ir::SharedBuffer ? Memory::Shared
                                                           : Memory::Global,
                   Held->second.Size, false};
}
