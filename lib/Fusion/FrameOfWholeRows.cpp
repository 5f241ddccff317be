//===- FrameOfWholeRows.cpp - Blocks that hold whole rows -----------------===//
#include "FrameOfWholeRows.h"
#include "weft/Support/Limits.h"

using namespace weft;

static bool runsAlongRows(const Node &N) {
  return N.Opcode == Op::Sort || N.Opcode == Op::Scan || N.Opcode == Op::Reduce;
}

/// Only the block that has a row can read what is computed from all of it.
static Error checkRowsStay(const Fragment &F, const Frame &Loops) {
  std::vector<bool> InBlock =
      findDependents(F.Nodes, [&](ValueId V) { return runsAlongRows(F[V]); });
  for (ValueId V = 0; V < F.size(); ++V)
    for (const IdModel::Link &L : Loops.Ids.links(V))
      if (InBlock[L.Source] && L.Kind != IdModel::Link::Exact &&
          !common(Loops.Ids.factors(L.Source, L.OperandAxes), Loops.Outer)
               .empty())
        return invalidSchedule("a row is read beside other rows than its own");
  return Error::success();
}

/// Finds the reference for the anchor \p V, or makes it one.
static Error findReference(const Fragment &F, const Guards &Sizes, ValueId V,
                           Frame &Loops) {
  constexpr size_t MaxReferences = 8;
  FactorList All = Loops.Ids.factors(V), Inner = without(All, Loops.Outer);
  if (!isSubset(Loops.Outer, All) ||
      (runsAlongRows(F[V]) &&
       !isSameSet(Inner, Loops.Ids.factors(V, F[V].Axes))))
    return invalidSchedule(
        "a sort or a scan shares its loops only with work on the same rows");
  if (Sizes.boundOf(Loops.extent(Inner)) > limits::BlockSort)
    return invalidSchedule("a row is too long for one block to hold");

  auto Found = llvm::find_if(Loops.References, [&](const Frame::Reference &R) {
    bool Agrees = !runsAlongRows(F[V]) || R.Backwards == scansBackwards(F[V]);
    return Inner.empty() || (Inner == R.Inner && Agrees);
  });
  Loops.Roles[V].Follows = Found - Loops.References.begin();
  if (Found == Loops.References.end())
    Loops.References.push_back({V, Inner, scansBackwards(F[V])});
  return Loops.References.size() > MaxReferences
             ? invalidSchedule("the kernel would grow too large")
             : Error::success();
}

Error weft::frameWholeRows(const Fragment &F, ValueId Main, const Guards &Sizes,
                           Frame &Loops) {
  // Each sort is thousands of instructions.
  constexpr unsigned MaxSorts = 4;
  SmallVector<ValueId> Anchors;
  Loops.HoldsWholeRows = true;
  for (ValueId V = 0; V < F.size(); ++V) {
    Loops.Roles[V].Recomputed = !isCollective(F[V]);
    if (isAnchor(F, V))
      Anchors.push_back(V);
    Loops.Sorts += F[V].Opcode == Op::Sort && F.leader(V) == V;
    Loops.Scans += F[V].Opcode == Op::Scan;
    Loops.Reductions += F[V].Opcode == Op::Reduce;
  }
  if (Loops.Sorts > MaxSorts)
    return invalidSchedule("the kernel would grow too large");
  std::stable_partition(Anchors.begin(), Anchors.end(), [&](ValueId V) {
    return F[V].Opcode == F[Main].Opcode;
  });

  Loops.Order = Loops.inOrder(Loops.Ids.factors(Main));
  Loops.Outer = without(Loops.Order, Loops.Ids.factors(Main, F[Main].Axes));
  for (ValueId V : Anchors)
    if (Error Err = findReference(F, Sizes, V, Loops))
      return Err;
  return checkRowsStay(F, Loops);
}
