//===- KernelLimits.cpp - How large a kernel may grow ---------------------===//
#include "weft/Fusion/KernelLimits.h"
#include "weft/Support/Limits.h"

using namespace weft;

void ParameterCount::add(ArrayRef<Expr> Extents, ArrayRef<Expr> Strides) {
  ++Tensors;
  for (const Expr &E : llvm::concat<const Expr>(Extents, Strides))
    if (E.terms().size() > limits::TermsOfParameter)
      Sizes.insert(E.hash() >> 1);
    else
      E.forEachSymbol([&](const Atom &A) { Sizes.insert(A.Hash >> 1); });
}

void ParameterCount::add(const Fragment &F, StrideLookup StridesOf) {
  for (ValueId V = 0; V < F.size(); ++V)
    if (F.IsResult[V] || F[V].Opcode == Op::Input)
      add(F[V].Extents, StridesOf(F.Origin[V]));
}

bool ParameterCount::fit() const {
  // Each size may also start a piece of a concatenation, whose offset is a sum.
  // Some room is left for scratch memory, partial results and the error flag.
  constexpr size_t Spare = 32;
  return Tensors + 2 * Sizes.size() + Spare <= limits::KernelParameters;
}

Error Refusals::add(ArrayRef<Fragment> Parts, Error Why) {
  std::string Reason =
      "the automatic schedule is refused: " + llvm::toString(std::move(Why));
  for (const Fragment &F : Parts) {
    size_t Nodes = Parts.size() > 1 ? F.size() : F.size() / 2;
    for (auto [N, V] : llvm::zip_equal(F.Nodes, F.Origin)) {
      if (N.Opcode == Op::Input || V == NoValue)
        continue;
      auto [Entry, New] = Limits.try_emplace(V, Limit{Nodes, Reason});
      // A kernel that did not shrink under its limit needs a much lower one.
      size_t &Current = Entry->second.Nodes;
      Progress |= New || Current > 0;
      if (!New)
        Current = std::min(Nodes, Current / 2);
    }
  }
  return makeError(ErrorCode::Internal, Reason);
}

bool Refusals::allowStages(const Fragment &F) const {
  // Only the sums count, since matmuls may share the views of an operand.
  for (auto [N, V] : llvm::zip_equal(F.Nodes, F.Origin))
    if (const Limit *L = find(V); L && !L->Nodes && N.Opcode == Op::Reduce)
      return false;
  return true;
}
