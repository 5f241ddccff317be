//===- weft/Interpreter/Interpreter.h - The reference evaluator -----------===//
// Evaluates a Graph node by node, and shares no code with the lowering.
#ifndef WEFT_INTERPRETER_INTERPRETER_H
#define WEFT_INTERPRETER_INTERPRETER_H

#include "weft/Interpreter/HostTensor.h"
#include <functional>

namespace weft {
struct InterpreterOptions {
  /// The symbols that the inputs' extents do not settle.
  SymbolValues Symbols;
  /// Applies a custom op to operands of one shape, giving the type \p Result.
  /// Without it, a graph that uses one is refused.
  std::function<Expected<HostTensor>(
      const CustomOp &, ArrayRef<HostTensor> Operands, DType Result)>
      EvaluateCustom;
};

struct Evaluation {
  std::vector<HostTensor> Outputs;
  /// Whether an index was out of range, which a run would report.
  bool IndexOutOfRange = false;
};

Expected<Evaluation> interpret(const Graph &G, ArrayRef<HostTensor> Inputs,
                               const InterpreterOptions &Options = {});

struct Comparison {
  /// Describes the first wrong element and counts the rest. Empty if none.
  std::string Mismatch;
  int64_t Elements = 0;
  /// Elements that permitted errors could turn into anything, and that
  /// therefore always pass.
  int64_t Undecided = 0;
  /// Whether an index was, or within the permitted errors could be, out of
  /// range.
  bool IndexOutOfRange = false;

  bool matches() const { return Mismatch.empty(); }
};

/// Compares \p Outputs with the interpreter's.
///
/// There is no tolerance to choose. Each element carries a bound on how far
/// approximate math, contraction and the order of sums can move it, through
/// cancellation and discontinuities too. Whatever those do not touch, such as
/// integers, copies and casts, must be equal.
Expected<Comparison>
compareWithInterpreter(const Graph &G, ArrayRef<HostTensor> Inputs,
                       ArrayRef<HostTensor> Outputs,
                       const InterpreterOptions &Options = {});
} // namespace weft

#endif // WEFT_INTERPRETER_INTERPRETER_H
