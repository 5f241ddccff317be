//===- Scans.cpp - Scans --------------------------------------------------===//
// A thread scans its own run of elements, and then combines it with the totals
// of the threads, warps and iterations before it.
#include "Collectives.h"
#include "llvm/ADT/bit.h"

using namespace weft;
using namespace weft::lower;

using Class = LoopGraph::Class;

/// Returns the total of the lanes before this one, and combines it into \p
/// Total.
State Collectives::scanLanes(const Accumulation &A, State &Total) {
  const Spread &S = A.Threads;
  ValueId V = A.V;
  auto Up = [&](State Of, int64_t Lanes) {
    for (Value &Component : Of)
      Component =
          B.add(ir::ShuffleUp{unsigned(Lanes) << llvm::countr_zero(S.LaneMask)},
                B.typeOf(Component), Component);
    return B.select(only(Condition::lessEqual(Lanes, S.Lane)), Of, identity(V));
  };
  for (int64_t Distance = 1; Distance < S.Lanes; Distance *= 2)
    Total = combine(V, {Up(Total, Distance), Total});
  return S.Lanes > 1 ? Up(Total, 1) : identity(V);
}

/// Returns the total of \p Carry and the slots before this thread's, for \p A's
/// state \p Which. All slots are then combined into \p Carry.
State Collectives::scanSlots(const Accumulation &A, size_t Which,
                             State &Carry) {
  State Start = Carry;
  for (int64_t Slot = 0; Slot < A.Threads.Slots; ++Slot) {
    Start =
        B.select(only(Condition::equal(A.Threads.Slot, Slot)), Carry, Start);
    Carry = combine(A.V,
                    {Carry, A.Arrays.empty() ? A.States[Which]
                                             : take(A, Slot, A.output(Which))});
  }
  return Start;
}

/// \p A's points in runs of neighbouring elements, between which other threads
/// have theirs. Each line's runs come in order.
SmallVector<Collectives::ScanRun>
Collectives::findScanRuns(const Accumulation &A) {
  ValueId V = A.V;
  const Spread &S = A.Threads;
  const LoopGraph::Tensor &T = Loops.Tensors[V];
  Expr Iteration;
  for (auto [Id, IsScanned] : llvm::zip_equal(T.Classes, T.Reduced.IsReduced))
    if (const Class &C = Loops.Classes[Id];
        IsScanned && C.Mode == Class::Looped)
      Iteration = Iteration * C.Loop.Extent + C.Loop.variable();
  // If the loops are in row-major order, their variables give the position
  // directly, without divisions.
  const LoopDomain &Domain = P.domain(V);
  Shape Coordinates, Variables, Extents;
  for (auto [L, IsScanned] :
       llvm::zip_equal(Domain.loops(), T.Reduced.IsReduced))
    if (IsScanned) {
      Coordinates.push_back(L.Coordinate);
      Variables.push_back(L.variable());
      Extents.push_back(L.Extent);
    }
  Expr Along = Domain.index()[F[V].Axes[0]];
  if (scansBackwards(F[V]))
    Along = F[V].Extents[F[V].Axes[0]] - 1 - Along;
  if (flatten(Coordinates, Extents) == Along)
    Along = flatten(Variables, Extents);
  auto Position = [&](PointId At) { return Points[At].evaluate(Along); };
  SmallVector<ScanRun> Runs;
  for (auto [Group, Members] : llvm::enumerate(groupPoints(V))) {
    llvm::stable_sort(Members, [&](PointId X, PointId Y) {
      return Position(X).constant() < Position(Y).constant();
    });
    int64_t Count = Members.size(), Run = 1;
    while (Run < Count && Position(Members[Run]) == Position(Members[0]) + Run)
      ++Run;
    for (int64_t I = 0; I < Count; ++I)
      if (Count % Run ||
          Position(Members[I]) !=
              flatten({Iteration, I / Run, S.Slot, S.Lane, I % Run},
                      {1, Count / Run, S.Slots, S.Lanes, Run})) {
        B.fail(V, "must run along its scanned axis in order: serial, "
                  "thread, then unrolled loops");
        return {};
      }
    for (int64_t First = 0; First < Count; First += Run)
      Runs.push_back(
          {unsigned(Group),
           SmallVector<PointId>(ArrayRef(Members).slice(First, Run))});
  }
  return Runs;
}

void Collectives::scan(ValueId V) {
  Accumulation A{V, {}, {}, spreadOf(V)};
  const Spread &S = A.Threads;
  if (!S.Active->empty() || (S.LaneMask && !llvm::isShiftedMask_32(S.LaneMask)))
    return B.fail(
        V, "must scan with all threads of the block, on one thread axis");
  SmallVector<ScanRun> Runs = findScanRuns(A);
  for (ScanRun &Run : Runs) {
    for (PointId At : Run.Points) {
      // Idle points come last, so they need no mask.
      auto Added = contribution(V, At);
      State Next = Added ? Added->first : identity(V);
      Run.Prefix.push_back(
          Run.Prefix.empty() ? Next : combine(V, {Run.Prefix.back(), Next}));
    }
    Run.InWarp = scanLanes(A, A.States.emplace_back(Run.Prefix.back()));
  }
  if (Runs.empty())
    return;

  // All runs share one barrier. A warp's total is in its last lane.
  bool Continues = carries(V) || Runs.size() > Runs.back().Line + 1;
  if (S.Slots > 1 || (S.Lanes > 1 && Continues)) {
    allocateArrays(A, S.Slots);
    for (auto [I, Total] : llvm::enumerate(A.States))
      put(A, Total, S.Slot, A.output(I),
          only(Condition::equal(S.Lane, S.Lanes - 1)));
    Storage.barrier();
  }

  State Carry;
  for (auto [Which, Run] : llvm::enumerate(Runs)) {
    if (!Which || Run.Line != Runs[Which - 1].Line)
      Carry = carries(V) ? getCarried(V, Run.Line) : identity(V);
    State Start = combine(V, {scanSlots(A, Which, Carry), Run.InWarp});
    for (ValueId Sibling : siblingsOf(V))
      for (auto [At, Prefix] : llvm::zip_equal(Run.Points, Run.Prefix))
        if (Points.ownElement(V, At).Exists)
          Values.publish(Sibling, At,
                         B.cast(combine(V, {Start, Prefix})[F[Sibling].Bits],
                                F[Sibling].Type));
    if (carries(V))
      setCarried(V, Run.Line, Carry);
  }
}
