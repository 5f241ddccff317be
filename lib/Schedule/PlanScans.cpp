//===- PlanScans.cpp - Scans ----------------------------------------------===//
// A thread scans its own run of elements, and then joins in the totals of the
// threads, warps and iterations before it.
#include "Planner.h"
#include "llvm/ADT/bit.h"

using namespace weft;
using Class = LoopGraph::Class;

/// The join of \p Carry and the totals of the threads before this one. \p
/// Carry, if it is given, then takes in all threads.
Planner::State Planner::scanThreads(Accumulation &A, State Total,
                                    State *Carry) {
  const Spread &S = A.Threads;
  ValueId V = A.V;
  State Start = Carry ? *Carry : identity(V);
  if (S.Lanes * S.Slots == 1) {
    if (Carry)
      *Carry = combine(V, {Start, Total});
    return Start;
  }
  auto Only = [](const Condition &C) {
    std::optional<Predicate> When = Predicate();
    require(When, C);
    return When;
  };
  auto Up = [&](State Of, int64_t Lanes) {
    for (StepId &Value : Of)
      Value = add({Step::ShuffleUp,
                   Now.Plan.Steps[Value].Type,
                   {Value},
                   0,
                   uint64_t(Lanes) << llvm::countr_zero(S.LaneMask)});
    return select(Only(Condition::lessEqual(Lanes, S.Lane)), Of, identity(V));
  };
  for (int64_t Distance = 1; Distance < S.Lanes; Distance *= 2)
    Total = combine(V, {Up(Total, Distance), Total});
  State InWarp = S.Lanes > 1 ? Up(Total, 1) : identity(V);
  if (S.Slots > 1 || Carry) {
    allocateArrays(A, S.Slots);
    put(A, Total, S.Slot, S.Group, Only(Condition::equal(S.Lane, S.Lanes - 1)));
    barrier();
    State Run = Start;
    for (int64_t Slot = 0; Slot < S.Slots; ++Slot) {
      Start = select(Only(Condition::equal(S.Slot, Slot)), Run, Start);
      Run = combine(V, {Run, take(A, Slot, S.Group)});
    }
    if (Carry)
      *Carry = Run;
  }
  return combine(V, {Start, InWarp});
}

void Planner::scan(ValueId V) {
  const LoopGraph::Tensor &T = Loops.Tensors[V];
  Accumulation A{V, {State()}, {}, spreadOf(V)};
  const Spread &S = A.Threads;
  Expr Iteration;
  for (auto [Id, IsScanned] : llvm::zip_equal(T.Classes, T.Reduced.IsReduced))
    if (const Class &C = Loops.Classes[Id];
        IsScanned && C.Mode == Class::Looped)
      Iteration = Iteration * C.Loop.Extent + C.Loop.variable();
  if (!S.Active->empty() || (S.LaneMask && !llvm::isShiftedMask_64(S.LaneMask)))
    return fail(V,
                "must scan with all threads of the block, on one thread axis");

  // Loops that stand in order of significance give the position without the
  // divisions that lead to the axis's factors.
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
  if (flatten(Coordinates, Extents) == Along)
    Along = flatten(Variables, Extents);
  auto Position = [&](PointId At) { return Points[At].evaluate(Along); };
  for (auto [Group, Members] : llvm::enumerate(groupPoints(V))) {
    // A thread has runs of neighbouring elements, with the others' in between.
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
                      {1, Count / Run, S.Slots, S.Lanes, Run}))
        return fail(V, "must run along its scanned axis in order: serial, "
                       "thread, then unrolled loops");

    State Carry = carries(V) ? carried(V, Group, nullptr) : identity(V);
    for (int64_t First = 0; First < Count; First += Run) {
      ArrayRef<PointId> Own = ArrayRef(Members).slice(First, Run);
      SmallVector<State> Prefix;
      for (PointId At : Own) {
        // Idle points come last, so they need no mask.
        auto Added = contribution(V, At);
        State Next = Added ? Added->first : identity(V);
        Prefix.push_back(Prefix.empty() ? Next
                                        : combine(V, {Prefix.back(), Next}));
      }
      State Start = scanThreads(A, Prefix.back(),
                                carries(V) || Run < Count ? &Carry : nullptr);
      for (ValueId Sibling = V; Sibling < F.size(); ++Sibling)
        for (int64_t I = 0; I < Run && areSiblings(F[Sibling], F[V]); ++I)
          if (element(ownIndex(V), Own[I]).Exists)
            publish(Sibling, Own[I],
                    cast(combine(V, {Start, Prefix[I]})[F[Sibling].Bits],
                         F[Sibling].Type));
    }
    if (carries(V))
      carried(V, Group, &Carry);
  }
}
