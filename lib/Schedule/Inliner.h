//===- Inliner.h - Builds the Loop graph of a part ------------------------===//
#ifndef WEFT_LIB_SCHEDULE_INLINER_H
#define WEFT_LIB_SCHEDULE_INLINER_H

#include "weft/Schedule/Inlining.h"

namespace weft {
struct Inliner {
  using Class = LoopGraph::Class;
  Part &P;
  const Fragment &F;
  LoopGraph G;
  SmallVector<ValueId> Order; ///< The tensors with loops.
  std::vector<SmallVector<const LoopClasses::Read *, 2>>
      ReadsOf; ///< By producer.
  SmallVector<std::pair<ValueId, unsigned>> ToUnroll;

  ArrayRef<Nest::Loop> loops(ValueId V) { return P.domain(V).loops(); }

  // Which loops are one: Inlining.cpp.
  Error findReads(ValueId V);
  void relateReads();
  bool wouldCycle(ValueId V, unsigned Level);
  bool resolveBroadcasts();
  Error inlineAll();

  // What each loop does, and how it runs: LoopModes.cpp.
  Error classifyLoops(ValueId V);
  Error checkKinds(ValueId V);
  Error interchange(ValueId V);
  Class &classOf(ValueId V, unsigned At) {
    return G.Classes[G.Tensors[V].Classes[At]];
  }
  bool needsLoop(ValueId V, unsigned At);
  int64_t countPoints(ValueId V, ArrayRef<unsigned> Also = {});
  void unrollForRegisters(ValueId V);
  Error chooseModes();

  // What need not change along a loop: Tensorize.cpp.
  SmallVector<bool, 8> loopsMoving(ValueId V, const FactorList &Factors);
  void findDistinctLoops(ValueId V);
  Error checkInstruction(ValueId V);
  /// Which loop of \p V's matrix instruction its loop \p At is, or 0.
  unsigned tileLoop(ValueId V, unsigned At) {
    unsigned FromEnd = loops(V).size() - At;
    const MatrixInstruction *Own = P.Tensors[V].Instruction;
    return Own && FromEnd <=
                       (Own->isStaged() ? LoopGraph::Warps : LoopGraph::RowLane)
               ? FromEnd
               : 0;
  }
};
} // namespace weft

#endif // WEFT_LIB_SCHEDULE_INLINER_H
