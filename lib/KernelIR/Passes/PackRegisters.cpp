//===- PackRegisters.cpp - Pairs of 16-bit values in one register ---------===//
// When rows have an odd length, their weights are loaded one by one and stay
// live across the loop over rows. Unpacked, each would take a whole register.
#include "weft/KernelIR/Passes.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;
using namespace weft::ir;

bool ir::packsInPairs(unsigned ElementBytes, size_t Loads) {
  // With fewer loads, ptxas has enough registers, and unpacking would only cost
  // instructions.
  return ElementBytes == 2 && Loads >= 24;
}

std::string ir::packRegisters(Part &P, const Kernel &) {
  LiveRanges Ranges(P);
  std::vector<unsigned> LoopStarts;
  llvm::DenseMap<StepId, StepId> ExtractOf;
  P.walk(P.Body, [&](StepId Id) {
    if (P[Id].as<Loop>())
      LoopStarts.push_back(Ranges.Position[Id]);
    if (P[Id].as<Extract>() && P.typeOf(P[Id].Operands[0]).Lanes == 1)
      ExtractOf[P[Id].Operands[0].Of] = Id;
  });
  auto OutlastsLoop = [&](StepId Id) {
    auto Next = llvm::upper_bound(LoopStarts, Ranges.Position[Id]);
    return Next != LoopStarts.end() && Ranges.LastUse[Id] > *Next;
  };

  size_t Pairs = 0;
  auto PackPairs = [&](ArrayRef<StepId> Loads, Block &Stretch) {
    DType Element = P[Loads[0]].Results[0].Element;
    if (!packsInPairs(sizeOf(Element), Loads.size()))
      return;
    for (; Loads.size() > 1; Loads = Loads.drop_front(2), ++Pairs) {
      Stretch.push_back(
          P.add({Pack(), {{Element, 2}}, {{Loads[0]}, {Loads[1]}}}));
      for (unsigned Lane : {0, 1})
        P[ExtractOf[Loads[Lane]]] = {
            Extract{Lane}, {{Element}}, {{Stretch.back()}}};
    }
  };
  P.rewriteStretches(P.Body, [&](Block &Stretch) {
    llvm::MapVector<unsigned, SmallVector<StepId>> OfBuffer;
    for (StepId Id : std::exchange(Stretch, {})) {
      // Packing waits for its loads, so it comes after the whole run of them.
      if (!P[Id].loadsGlobal())
        for (auto &[Buffer, Loads] : OfBuffer.takeVector())
          PackPairs(Loads, Stretch);
      else if (ExtractOf.contains(Id) && OutlastsLoop(ExtractOf[Id]))
        OfBuffer[P[Id].as<Load>()->From.Buffer].push_back(Id);
      Stretch.push_back(Id);
    }
  });
  if (!Pairs)
    return "";
  return llvm::formatv("holds {} pairs of 16-bit loads in one register each",
                       Pairs);
}
