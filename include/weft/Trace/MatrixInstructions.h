//===- weft/Trace/MatrixInstructions.h - The table of mma forms -----------===//
#ifndef WEFT_TRACE_MATRIXINSTRUCTIONS_H
#define WEFT_TRACE_MATRIXINSTRUCTIONS_H

#include "weft/Support/LLVM.h"
#include "weft/Trace/DType.h"

namespace weft {
/// An instruction with which a warp adds the product of a Rows x Depth and a
/// Depth x Columns tile to a tile of f32 or i32. Lane 4 * g + t holds
///
/// - of the left tile, rows g and g + 8 at the depths 4 * t to 4 * t + 3;
/// - of the right tile, column g at the same depths;
/// - of the sums, rows g and g + 8 in the columns 2 * t and 2 * t + 1.
///
/// The hardware numbers the depths differently, which a sum cannot tell.
///
/// A *staged* instruction is run by four warps, one below the other, on many
/// such tiles side by side. Its right operand lies in shared memory, and its
/// left one may. It takes a slice of 32 bytes of the depth at a time, of which
/// a lane has the words t and t + 4.
struct MatrixInstruction {
  llvm::StringLiteral Name;
  DType Operands;
  int64_t Warps = 1;
  /// Whether the TMA fetches its tiles and it runs in the background. Other
  /// staged instructions are made of cp.async, ldmatrix and mma.sync.
  bool IsAsync = false;

  bool isStaged() const { return Warps > 1; }
  bool runsOn(unsigned SM) const { return !IsAsync || SM == 90; }
  DType sums() const { return isFloat(Operands) ? DType::F32 : DType::I32; }
  /// A tile's depth and columns are multiples of these.
  int64_t depth() const {
    return isStaged() ? SliceBytes / sizeOf(Operands) : Depth;
  }
  int64_t columns() const {
    return IsAsync && !isFloat(Operands) ? 2 * Columns : Columns;
  }

  static constexpr int64_t Rows = 16, Columns = 8, Depth = 16;
  /// The extents of g and t.
  static constexpr int64_t RowLanes = 8, ColumnLanes = 4;
  /// The elements of each tile that one lane holds.
  static constexpr unsigned Left = 8, Right = 4, Sums = 4;
  /// The most columns, and the longest depth, of a staged tile.
  static constexpr int64_t MaxStaged = 256, SliceBytes = 32;
  /// Such a tile is made of lines of so many bytes, and of blocks of 8 lines in
  /// which the hardware shuffles their vectors.
  static constexpr int64_t LineBytes = 128, BlockBytes = 8 * LineBytes;
};

/// Of those that serve, the first is the best.
inline constexpr MatrixInstruction MatrixInstructions[] = {
    {"mma_bf16", DType::BF16},
    {"mma_f16", DType::F16},
    {"mma_i8", DType::I8},
    {"wgmma_bf16", DType::BF16, 4, true},
    {"wgmma_f16", DType::F16, 4, true},
    {"wgmma_i8", DType::I8, 4, true},
    {"staged_mma_bf16", DType::BF16, 4},
    {"staged_mma_f16", DType::F16, 4},
    {"staged_mma_i8", DType::I8, 4}};
} // namespace weft

#endif // WEFT_TRACE_MATRIXINSTRUCTIONS_H
