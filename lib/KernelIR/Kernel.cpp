//===- Kernel.cpp - Walking and rewriting a kernel's steps ----------------===//
#include "weft/KernelIR/Kernel.h"
#include "weft/Target/Target.h"
#include "llvm/Support/MathExtras.h"

using namespace weft;
using namespace weft::ir;

void Part::walk(ArrayRef<StepId> Within,
                llvm::function_ref<void(StepId)> Visit) const {
  for (StepId Id : Within) {
    Visit(Id);
    for (const Block *Inner : Steps[Id].blocks())
      walk(*Inner, Visit);
  }
}

void Part::rewriteStretches(Block &Within,
                            llvm::function_ref<void(Block &)> Rewrite) {
  Block Old = std::exchange(Within, {});
  for (ArrayRef<StepId> Rest = Old; !Rest.empty();) {
    Block Stretch =
        Rest.take_until([&](StepId Id) { return Steps[Id].has(Boundary); });
    Rest = Rest.drop_front(Stretch.size());
    if (!Stretch.empty())
      Rewrite(Stretch);
    llvm::append_range(Within, Stretch);
    if (Rest.empty())
      break;
    Within.push_back(Rest.consume_front());
    for (Block *Inner : Steps[Within.back()].blocks())
      rewriteStretches(*Inner, Rewrite);
  }
}

std::vector<bool> ir::findLiveSteps(const Part &P) {
  auto All = llvm::to_vector(llvm::seq<StepId>(P.Steps.size()));
  auto HasEffect = [&](StepId Id) { return P[Id].has(Effect); };
  return findNeededSteps(P, All, llvm::filter_to_vector(All, HasEffect));
}

std::vector<bool> ir::findNeededSteps(const Part &P, ArrayRef<StepId> Among,
                                      ArrayRef<StepId> Wanted) {
  std::vector<bool> Needed(P.Steps.size());
  for (StepId Id : Wanted)
    Needed[Id] = true;
  for (StepId Id : llvm::reverse(Among))
    if (Needed[Id])
      for (Value V : P[Id].uses())
        Needed[V.Of] = true;
  return Needed;
}

LiveRanges::LiveRanges(const Part &P)
    : Position(P.Steps.size()), LastUse(P.Steps.size()) {
  unsigned Next = 0;
  P.walk(P.Body, [&](StepId Id) {
    Position[Id] = ++Next;
    for (Value V : P[Id].uses())
      LastUse[V.Of] = std::max(LastUse[V.Of], Next);
    // A yielded value lives to the end of its version.
    if (auto *Both = P[Id].as<Versions>())
      for (Value V :
           llvm::concat<const Value>(Both->Inside.Yields, Both->Edge.Yields))
        LastUse[V.Of] = ~0u;
  });
}

unsigned Kernel::alignment(unsigned Buffer, const Expr &Index,
                           DType Element) const {
  unsigned Base = Buffer == SharedBuffer ? Target::VectorBytes
                                         : Parameters[Buffer].Alignment;
  return llvm::MinAlign(Base, uint64_t(Index.divisor()) * sizeOf(Element));
}
