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

/// How a reduction, scan or scatter combines two states. A state has one
/// operand for each component, held in the operand's computeType().
enum class Combiner : uint8_t {
#define COMBINER(Id, ...) Id,
#include "weft/Trace/Ops.def"
};
constexpr unsigned NumCombiners = unsigned(Combiner::Replace) + 1;
llvm::StringRef nameOf(Combiner C);
unsigned componentsOf(Combiner C);
/// The elementwise op that combines the first components, which are of \p Type.
Op scalarOpOf(Combiner C, DType Type);
/// Whether combining a single state changes it, as by turning infinity to NaN.
inline bool normalizes(Combiner C) {
  return scalarOpOf(C, DType::F32) == Op::Copy;
}
/// The bits of one component of the neutral state.
uint64_t identityBits(Combiner C, unsigned Component, DType Type);
} // namespace weft

#endif // WEFT_TRACE_OPS_H
