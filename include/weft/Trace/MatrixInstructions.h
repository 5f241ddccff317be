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
///
/// A *staged* instruction is run by four warps, one below the other, on many
/// such tiles side by side. Its right operand lies in shared memory, and its
/// left one may. A lane's depths are then 2 * t, 2 * t + 1 and those 8 further.
struct MatrixInstruction {
  llvm::StringLiteral Name;
  DType Operands;
  int64_t Warps = 1;

  bool isStaged() const { return Warps > 1; }
  bool runsOn(unsigned SM) const { return !isStaged() || SM == 90; }

  static constexpr int64_t Rows = 16, Columns = 8, Depth = 16;
  /// The extents of g and t.
  static constexpr int64_t RowLanes = 8, ColumnLanes = 4;
  /// The elements of each tile that one lane holds.
  static constexpr unsigned Left = 8, Right = 4, Sums = 4;
  /// The most columns, and the longest depth, of a staged tile.
  static constexpr int64_t MaxStaged = 256;
  /// Such a tile is made of lines of so many bytes, and of blocks of 8 lines in
  /// which the hardware shuffles their vectors.
  static constexpr int64_t LineBytes = 128, BlockBytes = 8 * LineBytes;
};

inline constexpr MatrixInstruction MatrixInstructions[] = {
    {"mma_bf16", DType::BF16},
    {"mma_f16", DType::F16},
    {"wgmma_bf16", DType::BF16, 4},
    {"wgmma_f16", DType::F16, 4}};
} // namespace weft

#endif // WEFT_TRACE_MATRIXINSTRUCTIONS_H
