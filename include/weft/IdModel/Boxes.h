//===- weft/IdModel/Boxes.h - Operands as strided rectangles --------------===//
// The GPU can copy a *box* to shared memory by itself: some lines of a tensor,
// each of which is contiguous. Where a box overhangs the tensor, it gets zeros.
#ifndef WEFT_IDMODEL_BOXES_H
#define WEFT_IDMODEL_BOXES_H

#include "weft/IdModel/Fragment.h"

namespace weft {
/// In the Bits of a matmul or its product: this operand is to be read as boxes.
constexpr uint64_t stagedBit(unsigned Operand) { return 2 << Operand; }
inline bool isStagedProduct(const Node &N) {
  return N.Opcode == Op::Mul && N.Bits & stagedBit(1);
}

/// The tensor that \p V only rearranges, widens or extends by zeros.
ValueId sourceOf(ArrayRef<Node> Nodes, ValueId V);

/// An element of such a tensor.
struct SourceElement {
  ValueId Tensor;
  Shape Index;
  /// It is 0 instead, unless each of these positions is below its extent.
  SmallVector<std::pair<Expr, Expr>> Bounds;
};
SourceElement findSource(ArrayRef<Node> Nodes, ValueId V, Shape Index);

/// A rectangle of an operand, along its own axis and the product's depth.
struct Box {
  /// Whether its lines run along the operand's own axis.
  bool Transposed;
  Expr Stride; ///< From one line to the next, in elements.
  /// Along a line and across the lines: its corner, and where the zeros begin.
  std::array<Expr, 2> Start, Extents;
  /// The rest of the corner's address, and the bounds that hold for the whole
  /// box or not at all.
  Expr Rest;
  SmallVector<std::pair<Expr, Expr>> Bounds;
  bool operator==(const Box &) const = default;

  /// The positions within a box of this size. The first is a power of two, and
  /// has a variable for each bit, so that it divides into any digits.
  static Expr across(int64_t Size);
  static Expr along(int64_t Depth);
  /// The box of \p E, whose index is in terms of those positions, if there is
  /// one. The tensor's own address must be a multiple of 16 bytes.
  static std::optional<Box> find(const SourceElement &E, ArrayRef<Expr> Strides,
                                 DType Type, int64_t Size, int64_t Depth);
  /// The same for any aligned rectangle of \p V along these two of its axes.
  static std::optional<Box> find(ArrayRef<Node> Nodes, ValueId V, unsigned Axis,
                                 unsigned DepthAxis, ArrayRef<Expr> Strides);
};
} // namespace weft

#endif // WEFT_IDMODEL_BOXES_H
