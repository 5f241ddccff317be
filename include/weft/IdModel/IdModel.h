//===- weft/IdModel/IdModel.h - Which axis is which -----------------------===//
#ifndef WEFT_IDMODEL_IDMODEL_H
#define WEFT_IDMODEL_IDMODEL_H

#include "weft/IdModel/Fragment.h"
#include "llvm/ADT/BitVector.h"

namespace weft {
/// A class of axes, or of parts of axes, with the same extent and index.
using Factor = unsigned;
using FactorList = SmallVector<Factor, 4>;

/// Groups the root axes of all tensors into Exact classes, each refined into
/// the coarsest factors that all reshapes and regular slices agree on. An axis
/// is then an ordered list of factors, and a broadcast axis is the empty list.
class IdModel {
public:
  /// How some root axes of a tensor correspond to axes of one operand.
  struct Link {
    enum KindTy : uint8_t {
      Exact,    ///< Both have the same factors.
      Resize,   ///< One axis each: operand = tensor * Step + Offset.
      Unrelated ///< Gathered, or reshaped without common factors.
    };
    KindTy Kind;
    unsigned Operand;
    AxisList Axes, OperandAxes; ///< Root axes of each.
    Expr Offset;
    int64_t Step = 1;
    ValueId Source = NoValue; ///< The value of that operand.
  };

  /// Unless \p MaySelfMap, a link that would give one tensor the same factor
  /// twice is left Unrelated.
  explicit IdModel(ArrayRef<Node> Nodes, bool MaySelfMap = false);

  /// Outermost first.
  FactorList factors(ValueId V, ArrayRef<int64_t> RootAxes) const;
  FactorList factors(ValueId V) const;
  const Expr &extent(Factor F) const { return Classes[F].Extent; }
  /// A variable that runs over \p F, whose id is \p F.
  Expr variable(Factor F) const { return Expr::variable(F, extent(F)); }
  /// The index of \p V's root axes in terms of those variables.
  Shape index(ValueId V) const;
  ArrayRef<Link> links(ValueId V) const { return Links[V]; }

  /// Whether \p F picks among the few equal pieces of slices or of a
  /// concatenation. Unrolled, it puts partners into one thread.
  bool selectsPiece(Factor F) const { return Classes[F].Selects; }

  /// One line for each tensor, then the resizes.
  void print(llvm::raw_ostream &OS, ArrayRef<std::string> Names) const;
  std::string describe(ValueId V) const;

private:
  struct Class {
    Expr Extent;
    Factor Parent;
    SmallVector<Factor, 2> Parts; ///< Outer and inner, once refined.
    llvm::BitVector Owners;       ///< The tensors that have this factor.
    bool Selects = false;
  };
  std::vector<Class> Classes;
  std::vector<unsigned> FirstAxis;
  std::vector<SmallVector<Link, 0>> Links;

  unsigned rank(ValueId V) const { return FirstAxis[V + 1] - FirstAxis[V]; }
  void addLeaves(Factor F, FactorList &List) const;
  void refine(Factor F, const Expr &Inner);
  bool unify(ValueId V, ArrayRef<int64_t> Axes, ValueId With,
             ArrayRef<int64_t> WithAxes);
  void composeResizes();
  void refineRegularSlice(ValueId V, int64_t Axis, const Expr &Piece,
                          bool Interleaved);
};

inline Shape extentsOf(const IdModel &Ids, ArrayRef<Factor> Factors) {
  return llvm::map_to_vector<4>(Factors,
                                [&](Factor X) { return Ids.extent(X); });
}
} // namespace weft

#endif // WEFT_IDMODEL_IDMODEL_H
