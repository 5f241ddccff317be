//===- Evaluator.h - The value of a tensor at an index --------------------===//
#ifndef WEFT_LIB_LOWER_EVALUATOR_H
#define WEFT_LIB_LOWER_EVALUATOR_H

#include "GlobalMemory.h"
#include "SharedStorage.h"

namespace weft::lower {
/// Computes elements. It looks for each operand by its index: first in this
/// thread's registers, then in the block's storage, and otherwise it computes
/// the operand again.
class Evaluator : AttemptContext {
public:
  Evaluator(const AttemptContext &Context, SharedStorage &Storage,
            GlobalMemory &Global)
      : AttemptContext(Context), Storage(Storage), Global(Global) {}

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
  /// Values that are recomputed or read from storage are not kept in registers
  /// across an exchange between threads.
  void noteExchange() { ++Exchanges; }

private:
  /// Identifies a cached value: the tensor, the exchange that the value must
  /// not outlive, and the element's Key and Assumption.
  using Slot = std::tuple<ValueId, unsigned, unsigned, unsigned>;
  SharedStorage &Storage;
  GlobalMemory &Global;
  /// The values that are known, for each open scope.
  std::vector<llvm::DenseMap<Slot, Value>> Registers{1};
  unsigned Exchanges = 0;

  std::optional<Value> recall(ValueId V, const Element &E,
                              unsigned Epoch = 0) const;
  void remember(ValueId V, const Element &E, Value Content,
                unsigned Epoch = 0) {
    Registers.back()[{V, Epoch, E.Key, E.Assumption}] = Content;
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
