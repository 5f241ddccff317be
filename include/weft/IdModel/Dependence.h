//===- weft/IdModel/Dependence.h - What a value can change with -----------===//
#ifndef WEFT_IDMODEL_DEPENDENCE_H
#define WEFT_IDMODEL_DEPENDENCE_H

#include "weft/IdModel/Fragment.h"
#include "weft/IdModel/IdModel.h"

namespace weft {
inline FactorList without(FactorList List, ArrayRef<Factor> Others) {
  llvm::erase_if(List, [&](Factor F) { return llvm::is_contained(Others, F); });
  return List;
}
inline FactorList common(const FactorList &A, const FactorList &B) {
  return without(A, without(A, B));
}
inline bool isSubset(const FactorList &A, ArrayRef<Factor> B) {
  return without(A, B).empty();
}
inline bool isSameSet(const FactorList &A, const FactorList &B) {
  return A.size() == B.size() && isSubset(A, B);
}

/// For each tensor, the factors along which its value may change. It is a
/// broadcast along its others, however many ops ago that was made.
class VaryingFactors {
public:
  VaryingFactors(ArrayRef<Node> Nodes, const IdModel &Ids);
  const FactorList &operator[](ValueId V) const { return Factors[V]; }
  /// The same for one component of \p V, which must change only where its
  /// operands do. Only a reduction has several components.
  FactorList ofComponent(ValueId V, unsigned Component) const;

private:
  ArrayRef<Node> Nodes;
  const IdModel &Ids;
  std::vector<FactorList> Factors;
};

/// The multiplication that \p V sums, or NoValue if it is no such sum.
ValueId summedProduct(ArrayRef<Node> Nodes, ValueId V);
/// Whether \p V is a cast from a narrow float to f32, or from i8 to i32.
bool widens(ArrayRef<Node> Nodes, ValueId V);
/// Whether every element of \p V is a value of \p Type, which is a 16-bit float
/// or i8.
bool isExactIn(ArrayRef<Node> Nodes, ValueId V, DType Type);

/// Roughly the instructions for one element of \p V.
unsigned costOf(ArrayRef<Node> Nodes, ValueId V);
/// The integer op \p Opcode on two indices, if an index can express it.
std::optional<Expr> applyToIndices(Op Opcode, const Expr &A, const Expr &B);
/// A float that is computed from indices without rounding is an index too, in
/// units of 1 / FixedOne. The places at which an image is doubled are such.
constexpr int64_t FixedOne = 64;
/// The float \p Value in those units, if it is a whole number of them.
std::optional<Expr> asFixedPoint(double Value);
/// The float op \p Opcode in those units, if it is exact in f32. A cast takes
/// an index.
std::optional<Expr> applyToFixedPoint(Op Opcode, ArrayRef<Expr> Operands);
/// The cast of \p Fixed to an integer, if an index can express it.
std::optional<Expr> truncateFixedPoint(const Expr &Fixed);
/// The element \p Index of the positions \p V, if an index can express it.
std::optional<Expr> exactPosition(ArrayRef<Node> Nodes, ValueId V,
                                  const Shape &Index);
/// The same for any positions that do not depend on data. Those that pass
/// through rounded floats are only roughly right.
std::optional<Expr> estimatePosition(ArrayRef<Node> Nodes, ValueId V,
                                     const Shape &Index);
/// Marks the values for which \p IsSource holds, and all that are computed from
/// them.
std::vector<bool> findDependents(ArrayRef<Node> Nodes,
                                 llvm::function_ref<bool(ValueId)> IsSource);
} // namespace weft

#endif // WEFT_IDMODEL_DEPENDENCE_H
