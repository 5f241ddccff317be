//===- weft/Fusion/Contraction.h - The roles in sums of products ----------===//
#ifndef WEFT_FUSION_CONTRACTION_H
#define WEFT_FUSION_CONTRACTION_H

#include "weft/IdModel/Dependence.h"
#include "weft/Support/Guards.h"

namespace weft {
/// Whether \p V sums a product in which an operand is repeated, as in a matmul.
bool looksLikeMatmul(ArrayRef<Node> Nodes, ValueId V);

/// How a fragment's reductions nest around one sum of products.
///
/// A factor's role follows from which operands of that product change along
/// it. The *large* operand is the one to read only once, such as the weights.
struct Contraction {
  enum Role : uint8_t {
    Batch,   ///< Both operands, and the results.
    Rows,    ///< The small operand and the results.
    Columns, ///< The large operand and the results.
    /// Short factors along which a result reads several of the product's
    /// elements, such as the halves that a rotation mixes.
    Pieces,
    /// Both operands. The product keeps these, and a later reduction does not.
    Groups,
    Depth, ///< The product reduces these.
    NumRoles
  };

  struct Reduction {
    enum KindTy : uint8_t {
      /// It runs over the small operand's whole rows, as a norm does.
      OfRows,
      /// It is an earlier product that gives elements of the small operand.
      Feeder,
      /// It runs over the depth of one group of the small operand.
      OfGroup,
      /// It has the main product's factors, or is that product.
      Product,
      /// It runs over the groups.
      Total,
      /// It runs over some roles of the results, so a second kernel ends it.
      OfResults
    };
    ValueId V;
    KindTy Kind;
  };

  struct Result {
    ValueId V;
    /// If it reads across pieces, the product's factor that each of its own
    /// stands for. Its remaining factors are short.
    std::optional<std::map<Factor, Factor>> StandsFor;
    bool Late = false; ///< It follows a reduction of the results.
  };

  /// An operand of a product that can be read as boxes.
  struct Operand {
    ValueId V, Source;
    ValueId Feeder; ///< The product, if it is one.
    bool IsLarge, Transposed;
  };

  ValueId Main;
  unsigned Large; ///< Which operand of the multiplication that is.
  std::array<FactorList, NumRoles> Factors;
  /// The first component of each tuple, in the fragment's order.
  SmallVector<Reduction> Reductions;
  SmallVector<Result> Results;
  /// If there are any, staged instructions can compute all the products.
  SmallVector<Operand> Staged;

  size_t count(Reduction::KindTy Kind) const {
    return std::ranges::count(Reductions, Kind, &Reduction::Kind);
  }
  bool has(Reduction::KindTy Kind) const { return count(Kind); }
  /// The kind of the reductions that nothing but results follows.
  Reduction::KindTy lastKind() const {
    return Factors[Groups].empty() ? Reduction::Product : Reduction::Total;
  }
  bool readsAcrossPieces() const {
    return llvm::any_of(Results, [](const Result &R) { return R.StandsFor; });
  }
  FactorList factors(std::initializer_list<Role> Roles) const;

  /// \p Displaced marks the tensors that are read at positions other than their
  /// own. With \p FixedOrder, only the products of matmuls count, and nothing
  /// depends on the sizes.
  static std::optional<Contraction> find(const Fragment &F, const IdModel &Ids,
                                         const VaryingFactors &Varying,
                                         const std::vector<bool> &Displaced,
                                         const Guards &Sizes, bool FixedOrder);
};
} // namespace weft

#endif // WEFT_FUSION_CONTRACTION_H
