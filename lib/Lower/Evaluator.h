//===- Evaluator.h - The value of a tensor at an index --------------------===//
#ifndef WEFT_LIB_LOWER_EVALUATOR_H
#define WEFT_LIB_LOWER_EVALUATOR_H

#include "GlobalMemory.h"
#include "SharedStorage.h"

namespace weft::lower {
/// Computes elements, and finds what they read by index: in this thread's
/// registers if a point there had the same index, else in the block's storage,
/// and else by computing it again.
class Evaluator : PartContext {
public:
  Evaluator(const PartContext &Context, LoopPoints &Points, StepBuilder &B,
            SharedStorage &Storage, GlobalMemory &Global)
      : PartContext(Context), Points(Points), B(B), Storage(Storage),
        Global(Global) {}

  /// Computes all points of \p V, which is no reduction or scan.
  void evaluate(ValueId V);
  /// Starts loading all points of \p V, for \p Iteration of \p Loop if there is
  /// one.
  void fetch(ValueId V, const Nest::Loop *Loop, const Expr &Iteration);
  /// The element of an operand that \p V uses at \p Root.
  Value operand(ValueId V, unsigned Operand, IndexId Root, PointId At);
  /// Hands \p V's element at \p At to its readers, and to memory.
  void publish(ValueId V, PointId At, Value Content);

  /// What a loop body computes is forgotten at its end.
  void enterLoop() { Registers.emplace_back(); }
  void leaveLoop() { Registers.pop_back(); }
  /// What is recomputed or read from memory is not kept across an exchange.
  void noteExchange() { ++Exchanges; }

private:
  /// A tensor, the exchange that its value must not outlive, and an element's
  /// key and proviso.
  using Slot = std::tuple<ValueId, unsigned, unsigned, unsigned>;
  LoopPoints &Points;
  StepBuilder &B;
  SharedStorage &Storage;
  GlobalMemory &Global;
  /// The values that are known, for each open scope.
  std::vector<llvm::DenseMap<Slot, Value>> Registers{1};
  unsigned Exchanges = 0;

  std::optional<Value> recall(ValueId V, const Element &E,
                              unsigned Epoch = 0) const;
  void remember(ValueId V, const Element &E, Value Content,
                unsigned Epoch = 0) {
    Registers.back()[{V, Epoch, E.Key, E.Proviso}] = Content;
  }
  bool isLazy(ValueId V) const;
  IndexId indexOf(ValueId V, unsigned Operand, IndexId Root, PointId At);
  void refuseRead(ValueId V);
  Value value(ValueId V, IndexId Index, PointId At);
  Value compute(ValueId V, IndexId Root, PointId At);
  Value computePad(ValueId V, IndexId Root, PointId At);
  Value computePieces(ValueId V, IndexId Root, PointId At, unsigned Piece,
                      const Expr &Start);
  Value computeGather(ValueId V, IndexId Root, PointId At);
  Value computeElementwise(ValueId V, IndexId Root, PointId At);
  Predicate whereIndexCounts(IndexId Root, PointId At);
};
} // namespace weft::lower

#endif // WEFT_LIB_LOWER_EVALUATOR_H
