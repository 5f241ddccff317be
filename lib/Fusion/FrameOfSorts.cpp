//===- FrameOfSorts.cpp - The frame of a fragment that sorts --------------===//
#include "FrameOfSorts.h"
#include "weft/Support/Limits.h"

using namespace weft;

static bool runsAlongRows(const Node &N) {
  return N.Opcode == Op::Sort || N.Opcode == Op::Scan || N.Opcode == Op::Reduce;
}

/// Only the block that has a row can read what is computed from all of it.
static Error checkRowsStay(const Fragment &F, const Frame &Loops) {
  std::vector<bool> InBlock(F.size());
  for (ValueId V = 0; V < F.size(); ++V) {
    InBlock[V] = runsAlongRows(F[V]) ||
                 llvm::any_of(F[V].Operands, [&](ValueId Operand) {
                   return InBlock[Operand];
                 });
    for (const IdModel::Link &L : Loops.Ids.links(V))
      if (ValueId Operand = F[V].Operands[L.Operand];
          InBlock[Operand] && L.Kind != IdModel::Link::Exact &&
          llvm::any_of(Loops.Ids.factors(Operand, L.OperandAxes),
                       [&](Factor X) { return Loops.isOuter(X); }))
        return invalidSchedule("a row is read beside other rows than its own");
  }
  return Error::success();
}

/// Finds the reference for the anchor \p V, or makes it one.
static Error findReference(const Fragment &F, const Guards &Sizes, ValueId V,
                           Frame &Loops) {
  constexpr size_t MaxReferences = 8;
  FactorList Inner = Loops.Ids.factors(V);
  size_t Outer = Inner.size();
  llvm::erase_if(Inner, [&](Factor X) { return Loops.isOuter(X); });
  if (Outer - Inner.size() != Loops.Outer.size() ||
      (runsAlongRows(F[V]) &&
       !std::ranges::is_permutation(Inner, Loops.Ids.factors(V, F[V].Axes))))
    return invalidSchedule(
        "a sort shares its loops only with work on the same rows");
  if (Sizes.boundOf(Loops.extent(Inner)) > limits::BlockSort)
    return invalidSchedule("a row is too long for the block of a sort");

  auto Found = llvm::find_if(Loops.References, [&](const Frame::Reference &R) {
    return Inner.empty() || Inner == R.Inner;
  });
  Loops.Roles[V].Follows = Found - Loops.References.begin();
  if (Found == Loops.References.end())
    Loops.References.push_back({V, Inner});
  return Loops.References.size() > MaxReferences
             ? invalidSchedule("the kernel would grow too large")
             : Error::success();
}

Error weft::frameSorts(const Fragment &F, const Guards &Sizes, Frame &Loops) {
  // Each sort is thousands of instructions.
  constexpr unsigned MaxSorts = 4;
  SmallVector<ValueId> Anchors;
  for (ValueId V = 0; V < F.size(); ++V) {
    Loops.Roles[V].Recomputed = !isCollective(F[V]);
    if (F.IsResult[V] || isCollective(F[V]))
      Anchors.push_back(V);
    Loops.Sorts += F[V].Opcode == Op::Sort && F.leader(V) == V;
    Loops.Scans += F[V].Opcode == Op::Scan;
    Loops.Reductions += F[V].Opcode == Op::Reduce;
  }
  if (Loops.Sorts > MaxSorts)
    return invalidSchedule("the kernel would grow too large");
  std::stable_partition(Anchors.begin(), Anchors.end(),
                        [&](ValueId V) { return F[V].Opcode == Op::Sort; });

  FactorList All = Loops.Ids.factors(Anchors[0]),
             Sorted = Loops.Ids.factors(Anchors[0], F[Anchors[0]].Axes);
  auto Depth = [&](Factor X) {
    return llvm::find(llvm::reverse(Loops.Order), X) - Loops.Order.rbegin();
  };
  std::ranges::stable_sort(All, std::greater(), Depth);
  Loops.Order = Loops.Outer = All;
  llvm::erase_if(Loops.Outer,
                 [&](Factor X) { return llvm::is_contained(Sorted, X); });
  for (ValueId V : Anchors)
    if (Error Err = findReference(F, Sizes, V, Loops))
      return Err;
  return checkRowsStay(F, Loops);
}
