//===- ReducedLoops.cpp - Which loops a reduction combines over -----------===//
// Usually a loop moves the kept axes or the reduced ones. After `align`, the
// loops of one axis shift another too.
#include "weft/IdModel/LoopDomain.h"

using namespace weft;

static SmallVector<unsigned> basesOf(const LoopDomain &Domain,
                                     ArrayRef<int64_t> Reduced) {
  SmallVector<unsigned> Bases;
  // A loop that rfactor left over is idle wherever the original reduction was,
  // so it counts as reduced.
  for (const Nest::Base &B : Domain.nest().Bases)
    if (B.Repeats)
      Bases.push_back(B.Id);
  for (int64_t Axis : Reduced)
    Bases.append(Domain.axes()[Axis].Bases);
  return Bases;
}

ReducedLoops weft::findReducedLoops(const LoopDomain &Domain,
                                    ArrayRef<int64_t> Reduced) {
  ArrayRef<Nest::Loop> Loops = Domain.loops();
  SmallVector<unsigned> ReducedBases = basesOf(Domain, Reduced);
  SmallVector<bool, 8> MovesKept(Loops.size()), MovesReduced(Loops.size());
  for (auto [Map, I] : llvm::zip_equal(Domain.axes(), Domain.index())) {
    bool IsReduced =
        !Map.Bases.empty() && llvm::is_contained(ReducedBases, Map.Bases[0]);
    Expr Position = Domain.inLoops(I);
    for (auto [At, L] : llvm::enumerate(Loops))
      (IsReduced ? MovesReduced : MovesKept)[At] |=
          Position.mentions(L.variable());
  }
  auto IsKept = [&](size_t At) { return MovesKept[At] && !MovesReduced[At]; };
  ReducedLoops Result{.Rest = Domain.uniqueness()};
  for (auto [At, L] : llvm::enumerate(Loops))
    Result.IsReduced.push_back(!IsKept(At) && L.dependsOn(ReducedBases));

  for (size_t I = 0; I < Result.Rest.size();) {
    Condition C = Result.Rest[I++];
    auto Used = llvm::filter_to_vector(llvm::seq(Loops.size()), [&](size_t At) {
      return C.Value.mentions(Loops[At].variable());
    });
    auto IsReduced = [&](size_t At) { return Result.IsReduced[At]; };
    bool BoundsKeptAxis =
        llvm::any_of(Used, IsKept) && llvm::all_of(Used, [&](size_t At) {
          return MovesKept[At] || !IsReduced(At);
        });
    if (BoundsKeptAxis || llvm::none_of(Used, IsReduced))
      continue;
    // A loop that shares a mask with a reduced one changes the result too,
    // unless each of its iterations has other elements.
    for (size_t At : Used)
      Result.IsReduced[At] |=
          !MovesKept[At] ||
          Domain.inLoops(Loops[At].Coordinate) != Loops[At].variable();
    Result.Mask.push_back(C);
    Result.Rest.erase(Result.Rest.begin() + I - 1);
    I = 0;
  }
  return Result;
}

bool weft::reachesAllResults(const LoopDomain &Domain,
                             ArrayRef<int64_t> Reduced,
                             const ReducedLoops &Found) {
  // These give the kept loops' values in terms of the kept bases and the
  // reduced loops.
  SmallVector<unsigned> ReducedBases = basesOf(Domain, Reduced);
  auto AsLoops = [&](const Atom &A) -> std::optional<Expr> {
    if (A.Kind == Atom::Variable && llvm::is_contained(ReducedBases, A.Id))
      return Domain.nest().findBase(A.Id)->Value;
    return std::nullopt;
  };
  auto AsPoint = [&](const Atom &A) -> std::optional<Expr> {
    for (auto [L, IsReduced] : llvm::zip_equal(Domain.loops(), Found.IsReduced))
      if (A.Kind == Atom::Variable && A.Id == L.Id && !IsReduced)
        return L.Coordinate.substitute(AsLoops);
    return std::nullopt;
  };
  SmallVector<Condition> Needed = Found.Rest;
  for (const Nest::Loop &L : Domain.loops()) {
    Needed.push_back(Condition::lessEqual(0, L.variable()));
    Needed.push_back(Condition::less(L.variable(), L.Extent));
  }
  for (auto [Axis, I] : llvm::enumerate(Domain.index()))
    if (!llvm::is_contained(Reduced, int64_t(Axis)))
      Needed.push_back(Condition::equal(Domain.inLoops(I), I));
  return llvm::all_of(Needed, [&](const Condition &C) {
    return C.substitute(AsPoint).decide().value_or(false);
  });
}
