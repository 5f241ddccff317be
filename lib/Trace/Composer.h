//===- Composer.h - The primitives of one op ------------------------------===//
#ifndef WEFT_LIB_TRACE_COMPOSER_H
#define WEFT_LIB_TRACE_COMPOSER_H

#include "weft/Trace/Builder.h"

namespace weft::trace {
struct Tensor {
  ValueId Id = 0;
  DType Type = DType::F32;
  Shape Extents;

  unsigned rank() const { return Extents.size(); }
};

/// A tensor or a literal; as an op's result, also a list of them.
struct Operand : Argument {
  Operand() = default;
  Operand(Argument A) : Argument(std::move(A)) {}
  Operand(const trace::Tensor &T) : Argument(tensorArgument(T.Id)) {}
  Operand(const Expr &Number) : Argument(integerArgument(Number)) {}
  Operand(int Number) : Argument(integerArgument(Number)) {}
  Operand(double Number) : Argument(realArgument(Number)) {}

  /// The value, if this is a number that depends on no symbol.
  std::optional<double> constant() const;
};

/// Collects the nodes and requirements of one op, and adds them to the graph
/// only if all went well.
///
/// The first failure is kept and later ones are ignored. Members still return
/// tensors of the promised rank, so a rule tests failed() only before it relies
/// on a check.
///
/// Extents and slices are checked even where they are right by construction.
/// That way a printed graph, where nothing shows it, reads back with the same
/// requirements.
class Composer {
public:
  Composer(Graph &G, Guards &Facts) : G(G), Facts(Facts) {}

  const Graph &graph() const { return G; }
  const Node &operator[](ValueId V) const {
    return V < G.size() ? G[V] : Pending[V - G.size()];
  }
  void fail(const Twine &Message, ErrorCode Code = ErrorCode::InvalidProgram);
  /// Fails, and gives a rule something to return.
  Tensor reject(const Twine &Message) {
    fail(Message);
    return {};
  }
  bool failed() const { return Failure.has_value(); }
  /// Adds what \p Result needs to the graph. \p Subject starts any message.
  Expected<Argument> commit(Argument Result, StringRef Subject);

  // Sizes.

  /// Whether \p E is at least 0 wherever the requirements hold.
  bool proves(const Expr &E) const;
  /// Fails with \p Otherwise if \p C cannot hold, and records it if it may not.
  /// A call that breaks it then gets that message.
  void require(const Condition &C, llvm::function_ref<std::string()> Otherwise);
  /// Records \p C, even if other requirements imply it.
  void record(Condition C, llvm::function_ref<std::string()> Otherwise);
  bool isRecorded(const Condition &C) const;
  void requireExtents(ArrayRef<Expr> Extents);
  /// Fails if \p E overflows or is too long.
  void checkSize(const Expr &E);
  Expr lesser(const Expr &A, const Expr &B) const;
  /// i32 if that holds \p Bound, else i64.
  DType indexType(const Expr &Bound) const;
  /// \p Axis counted from the start; a list of them, without repeats; and the
  /// sorted list, where none means all.
  unsigned axis(int64_t Axis, unsigned Rank);
  AxisList axes(ArrayRef<int64_t> Axes, unsigned Rank);
  AxisList axisSet(const std::optional<AxisList> &Axes, unsigned Rank);
  Shape broadcastShapes(ArrayRef<Expr> A, ArrayRef<Expr> B);

  // Primitives. Those that take a Tensor add nothing if it would stay the same.

  Tensor add(Node N);
  Tensor constant(uint64_t Bits, DType Type, ArrayRef<Expr> Extents = {}) {
    return add({Op::Constant, Type, Shape(Extents), {}, {}, {}, Bits});
  }
  /// \p X as a tensor, of rank 0 if it is a literal.
  Tensor tensor(const Operand &X);
  /// \p X, cast and broadcast.
  Tensor convert(const Operand &X, DType Type, ArrayRef<Expr> Extents);
  Tensor cast(const Tensor &X, DType Type);
  Tensor reshape(const Tensor &X, ArrayRef<Expr> Extents);
  Tensor insertAxis(const Tensor &X, unsigned Axis);
  Tensor ravel(const Tensor &X) { return reshape(X, product(X.Extents)); }
  /// Broadcasts by NumPy's rules.
  Tensor expand(const Tensor &X, ArrayRef<Expr> Extents);
  /// Positions along \p Axis, in a tensor whose other extents are 1.
  Tensor iota(const Expr &Extent, DType Type, unsigned Axis = 0,
              unsigned Rank = 1);
  /// `Scale * i + Offset` for each such position i.
  Tensor ramp(const Expr &Extent, DType Type, const Operand &Scale,
              const Operand &Offset, unsigned Axis = 0, unsigned Rank = 1);
  /// Always one node.
  Tensor slice(const Tensor &X, ArrayRef<Expr> Offsets, ArrayRef<int64_t> Steps,
               ArrayRef<Expr> Extents);
  Tensor sliceAxis(const Tensor &X, unsigned Axis, const Expr &Offset,
                   const Expr &Count, int64_t Step = 1);
  Tensor reduce(Combiner Combine, ArrayRef<Tensor> State, AxisList Axes,
                bool KeepDims, DType Type, unsigned Component = 0);

  // Elementwise ops, which promote and broadcast.

  DType promote(ArrayRef<Operand> Operands);
  /// Gives a literal if it can.
  Operand evaluate(Op Opcode, ArrayRef<Operand> Operands);
  Tensor apply(Op Opcode, ArrayRef<Operand> Operands) {
    return tensor(evaluate(Opcode, Operands));
  }
  Tensor where(const Operand &Test, const Operand &Then, const Operand &Else);
  Shape commonShape(ArrayRef<Operand> Operands);

private:
  std::optional<Operand> foldSizes(Op Opcode, ArrayRef<Operand> Operands);
  std::optional<Operand> fold(Op Opcode, DType Type,
                              ArrayRef<Operand> Operands);

  Graph &G;
  Guards &Facts;
  std::vector<Node> Pending;
  std::vector<Requirement> Required;
  std::optional<Guards> NewFacts;
  std::optional<std::pair<ErrorCode, std::string>> Failure;
};
} // namespace weft::trace

#endif // WEFT_LIB_TRACE_COMPOSER_H
