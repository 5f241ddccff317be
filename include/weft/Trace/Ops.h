//===- weft/Trace/Ops.h - Ops and combiners -------------------------------===//
#ifndef WEFT_TRACE_OPS_H
#define WEFT_TRACE_OPS_H

#include "weft/Trace/DType.h"

namespace weft {
enum class Op : uint8_t {
#define ELEMENTWISE(Id, ...) Id,
#define STRUCTURAL(Id, ...) Id,
#include "weft/Trace/Ops.def"
};

constexpr bool isElementwise(Op O) { return O < Op::Input; }
/// Whether each element of the result is an element of the one operand.
constexpr bool isView(Op O) { return O >= Op::Broadcast && O <= Op::Slice; }
llvm::StringRef nameOf(Op O);
unsigned costOf(Op O);

/// How a reduction, scan or scatter joins two states. A state is a tuple, with
/// one operand for each component, held in the operand's computeType().
enum class Combiner : uint8_t {
  Sum,
  Prod,
  Min,     ///< NaN wins. On bools, `all`.
  Max,     ///< NaN wins. On bools, `any`.
  ArgMin,  ///< (value, index): NaN wins, and of equals the lowest index.
  ArgMax,  ///< Likewise.
  Moments, ///< (count, mean, sum of squared deviations), all of one type.
  /// (m, s), standing for s * exp(m): the maximum m, and the sum of
  /// s_i * exp(m_i - m). An m_i of -inf adds 0; one of +inf or NaN makes s NaN.
  MaxSumExp,
  Replace, ///< Scatter only. Updates that collide must be equal.
};
llvm::StringRef nameOf(Combiner C);
} // namespace weft

#endif // WEFT_TRACE_OPS_H
