//===- IssueLoads.cpp - Loads ahead of the steps that wait for them -------===//
#include "weft/KernelIR/Passes.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/DenseSet.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;
using namespace weft::ir;

/// Appends \p Id to \p Order, after what it needs of the \p Pending steps.
static void place(const Part &P, StepId Id, llvm::DenseSet<StepId> &Pending,
                  Block &Order) {
  if (!Pending.erase(Id))
    return;
  for (Value V : P[Id].uses())
    place(P, V.Of, Pending, Order);
  Order.push_back(Id);
}

/// Moves the loads of \p Stretch to its front, in waves of independent loads.
/// Returns the size of the largest wave.
static size_t issueInWaves(const Part &P, Block &Stretch) {
  // Copies are the first wave. A load's wave follows those of the loads that
  // its address waits for.
  llvm::DenseMap<StepId, unsigned> Waits;
  std::map<unsigned, Block> Waves;
  for (StepId Id : Stretch) {
    unsigned Own = 0;
    for (Value V : P[Id].uses())
      Own = std::max(Own, Waits.lookup(V.Of));
    Waits[Id] = Own += P[Id].as<Load>() != nullptr;
    if (P[Id].as<Copy>() || P[Id].loadsGlobal())
      Waves[Own].push_back(Id);
  }
  llvm::DenseSet<StepId> Pending(Stretch.begin(), Stretch.end());
  Block Order;
  size_t Most = 0;
  for (auto &[Number, Wave] : Waves) {
    // Vectors are numbered in the order of their addresses, which is the
    // fastest order to issue them in.
    llvm::sort(Wave);
    for (StepId Id : Wave)
      for (Value V : P[Id].uses())
        place(P, V.Of, Pending, Order);
    for (StepId Id : Wave)
      place(P, Id, Pending, Order);
    Most = std::max(Most, Wave.size());
  }
  for (StepId Id : Stretch)
    place(P, Id, Pending, Order);
  Stretch = std::move(Order);
  return Most;
}

std::string ir::issueLoads(Part &P, const Kernel &) {
  size_t Most = 0;
  P.rewriteStretches(P.Body, [&](Block &Stretch) {
    Most = std::max(Most, issueInWaves(P, Stretch));
  });
  return Most > 1 ? llvm::formatv("starts up to {} loads together", Most).str()
                  : "";
}
