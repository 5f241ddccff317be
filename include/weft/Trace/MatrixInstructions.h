//===- weft/Trace/MatrixInstructions.h - The table of mma forms -----------===//
#ifndef WEFT_TRACE_MATRIXINSTRUCTIONS_H
#define WEFT_TRACE_MATRIXINSTRUCTIONS_H

#include "weft/Support/LLVM.h"
#include "weft/Trace/DType.h"

namespace weft {
/// An instruction with which a warp adds the product of a Rows x Depth and a
/// Depth x Columns tile to a tile of f32. Lane 4 * g + t holds
///
/// - of the left tile, rows g and g + 8 at the depths 4 * t to 4 * t + 3;
/// - of the right tile, column g at the same depths;
/// - of the sums, rows g and g + 8 in the columns 2 * t and 2 * t + 1.
///
/// The hardware numbers the depths differently, which a sum cannot tell.
struct MatrixInstruction {
  llvm::StringLiteral Name;
  DType Operands;

  static constexpr int64_t Rows = 16, Columns = 8, Depth = 16;
  /// The extents of g and t.
  static constexpr int64_t RowLanes = 8, ColumnLanes = 4;
  /// The elements of each tile that one lane holds.
  static constexpr unsigned Left = 8, Right = 4, Sums = 4;
};

/// Every target has all of these.
inline constexpr MatrixInstruction MatrixInstructions[] = {
    {"mma_bf16", DType::BF16}, {"mma_f16", DType::F16}};
} // namespace weft

#endif // WEFT_TRACE_MATRIXINSTRUCTIONS_H
