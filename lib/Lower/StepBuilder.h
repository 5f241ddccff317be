//===- StepBuilder.h - Appends steps, and numbers their values ------------===//
#ifndef WEFT_LIB_LOWER_STEPBUILDER_H
#define WEFT_LIB_LOWER_STEPBUILDER_H

#include "LoopPoints.h"

namespace weft::lower {
class StepBuilder {
public:
  using Fields = decltype(ir::Step::Fields);
  /// An open loop, or the part's body.
  struct Scope {
    ir::Block *Steps;
    Expr Variable, Count, Start = 0;
    std::unordered_multimap<uint64_t, ir::StepId> Pure = {};
  };

  ir::Part Result;
  /// The tensor whose statement is being built.
  ValueId Current = 0;
  /// The first tensor that was refused, and the reason. Steps that are added
  /// after that mean nothing.
  std::optional<std::pair<ValueId, std::string>> Failure;
  void fail(ValueId V, const Twine &Reason);

  /// Appends \p S, unless it is pure and an open scope has its equal.
  ir::StepId add(ir::Step S);
  Value add(Fields Of, DType Type, ArrayRef<Value> Operands = {}) {
    return {add({std::move(Of), {{Type}}, SmallVector<Value, 3>(Operands)})};
  }
  /// The same, and gives all its results.
  State addResults(ir::Step S);
  void addEffect(Fields Of, ArrayRef<Value> Operands = {}) {
    add({std::move(Of), {}, SmallVector<Value, 3>(Operands)});
  }
  DType typeOf(Value V) const { return Result.typeOf(V).Element; }
  template <typename T> const T *definedBy(Value V) const {
    return Result[V.Of].as<T>();
  }

  Value constant(DType Type, uint64_t Bits) {
    return add(ir::Constant{Bits}, Type);
  }
  Value compute(Op Opcode, DType Type, ArrayRef<Value> Operands) {
    return add(ir::Compute{Opcode}, Type, Operands);
  }
  Value cast(Value V, DType To) {
    return typeOf(V) == To ? V : compute(Op::Cast, To, V);
  }
  Value loadShared(const Expr &Index, const Predicate &When, DType Type) {
    return add(ir::Load{{ir::SharedBuffer, Index, {When}}, /*Mutable=*/true},
               Type);
  }
  void storeShared(const Expr &Index, const Predicate &When, Value V) {
    addEffect(ir::Store{{ir::SharedBuffer, Index, {When}}, typeOf(V)}, V);
  }
  /// Builds only the operands that \p When can pick.
  Value select(const MaybePredicate &When, llvm::function_ref<Value()> Then,
               llvm::function_ref<Value()> Else);
  State select(const MaybePredicate &When, const State &Then,
               const State &Else);
  /// A variable for loops to carry. Its tensor and two numbers name it.
  unsigned variable(ValueId V, unsigned Which, unsigned Component) {
    return Variables.try_emplace({V, Which, Component}, Variables.size())
        .first->second;
  }

  /// Opens a loop over the iterations from \p Start on that are below \p End.
  void beginLoop(const Expr &Variable, const Expr &Start, const Expr &End);
  /// Adds \p S to the open scope at \p Depth: first there if \p AtStart, and
  /// else before the loop that is open in it.
  void insert(ir::Step S, size_t Depth, bool AtStart);
  void endLoop() {
    Scopes.pop_back();
    ++Stretch;
  }
  const std::deque<Scope> &scopes() const { return Scopes; }
  /// How often the body of the open loop at \p Depth has run, and will in all.
  std::pair<Expr, Expr> countRounds(size_t Depth) const;
  /// How many boundaries come before the next step.
  size_t stretch() const { return Stretch; }

  // Values that are indices: FoldIndices.cpp.
  /// The index expression that \p V equals, if it has a small one.
  std::optional<Expr> asIndex(Value V) const;
  /// \p V as an index into an axis of \p Extent, or -1 if it is outside.
  Expr asPosition(Value V, const Expr &Extent);
  bool isWithin(Value V, const Expr &Extent) const;
  /// The op's result as an expression or a predicate, if its operands are such.
  std::optional<Value> foldIndices(Op Opcode, DType Type,
                                   ArrayRef<Value> Operands);

private:
  std::deque<Scope> Scopes{{&Result.Body}};
  size_t Stretch = 0;
  std::map<std::tuple<ValueId, unsigned, unsigned>, unsigned> Variables;
  /// The variable of each operand and extent, and the step that last bound
  /// each.
  std::unordered_map<Shape, unsigned, ShapeHash> Bound;
  std::vector<Value> Binders;

  bool isBounded(Value V, const Expr &Bound, int Sign, unsigned Depth) const;
  std::optional<Value> saturate(Value V, unsigned Depth);
  std::optional<Expr> asFixedPoint(Value V, unsigned Depth) const;
};

/// What all classes that build the steps of one attempt work with.
struct AttemptContext : PartContext {
  LoopPoints &Points;
  StepBuilder &B;
};
} // namespace weft::lower

#endif // WEFT_LIB_LOWER_STEPBUILDER_H
