//===- LoopPoints.h - Indices at the points of unrolled loops -------------===//
#ifndef WEFT_LIB_LOWER_LOOPPOINTS_H
#define WEFT_LIB_LOWER_LOOPPOINTS_H

#include "PartContext.h"

namespace weft::lower {
using IndexId = unsigned;
using PointId = unsigned;

/// One iteration of a tensor's unrolled loops, in one thread.
struct Point {
  const Nest *Of;
  Shape Loops, Bases; ///< The values of their variables.
  Expr evaluate(const Expr &E) const;
  Condition evaluate(const Condition &C) const;
};

/// A position in a tensor, in terms of the bases of some nest.
struct SymbolicIndex {
  Shape Index, Extents;
};

/// An index at a point.
struct Element {
  Shape Index;
  unsigned Key = 0; ///< The same for equal indices, and only for those.
  /// Not 0 if the index is right only where some bases are within their
  /// extents. Elements that assume the same bases have the same number.
  unsigned Assumption = 0;
  MaybePredicate Exists;
};

/// Numbers indices, points and elements, and computes each once for all
/// attempts.
///
/// Indices pass through the ops in terms of the bases, whose ranges let them
/// simplify. They become expressions of threads and loops only where they are
/// used. A value is right at each loop point that meets its nest's limits.
class LoopPoints : PartContext {
public:
  explicit LoopPoints(const PartContext &Context) : PartContext(Context) {}

  llvm::iota_range<PointId> of(ValueId V);
  const Point &operator[](PointId At) const { return Points[At]; }
  /// The point \p At, with other values for its last loops.
  PointId moved(PointId At, ArrayRef<Expr> Last);
  const SymbolicIndex &index(IndexId Id) const { return Indices[Id]; }
  const Element &element(IndexId Index, PointId At);
  /// The element that \p V's own loops give at \p At.
  const Element &ownElement(ValueId V, PointId At) {
    return element(ownIndex(V), At);
  }

  /// The root index of \p V's own loops, with 0 on reduced axes if \p Kept.
  IndexId ownIndex(ValueId V, bool Kept = true);
  /// The root index of the reduction \p V for its element \p Index.
  IndexId rootOf(ValueId V, IndexId Index);
  /// The element of an operand that \p V uses at \p Root. \p Gathered gives the
  /// value of an index operand.
  IndexId operandOf(
      ValueId V, unsigned Operand, IndexId Root,
      llvm::function_ref<Expr(unsigned Operand, const Expr &Extent)> Gathered =
          nullptr);

private:
  std::deque<SymbolicIndex> Indices;
  std::deque<Point> Points;
  std::unordered_map<Shape, unsigned, ShapeHash> IndexIds, Keys;
  /// The key is a tensor, an operand and a root index. Own and Rooted are the
  /// operand numbers under which ownIndex() and rootOf() cache their results.
  llvm::DenseMap<std::tuple<ValueId, unsigned, IndexId>, IndexId> Derived;
  enum : unsigned { Own = 1 << 30, Rooted };
  std::map<std::pair<const Nest *, SmallVector<unsigned, 16>>,
           std::pair<PointId, PointId>>
      Ranges;
  std::unordered_map<uint64_t, Element> Elements; ///< By index and point.
  std::unordered_map<Shape, PointId, ShapeHash> Moved;

  unsigned keyOf(const Shape &List) {
    return Keys.try_emplace(List, Keys.size() + 1).first->second;
  }
  IndexId intern(Shape Index, Shape Extents);
  Point firstPoint(ValueId V, bool Wraps) const;
};
} // namespace weft::lower

#endif // WEFT_LIB_LOWER_LOOPPOINTS_H
