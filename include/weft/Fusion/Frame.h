//===- weft/Fusion/Frame.h - The iteration space of a fragment ------------===//
#ifndef WEFT_FUSION_FRAME_H
#define WEFT_FUSION_FRAME_H

#include "weft/Fusion/Contraction.h"

namespace weft {
/// Whether \p V has loops of its own, as results and collectives do.
inline bool isAnchor(const Fragment &F, ValueId V) {
  return F.IsResult[V] || isCollective(F[V]);
}
/// Whether a node of \p F has \p V as an operand.
bool hasReaders(const Fragment &F, ValueId V);

/// How a fragment's factors can share one loop nest, and what memory it moves.
/// The segmenter fuses what has a frame, and the scheduler tiles it.
///
/// The outer factors are those that no reduction or scan runs over. Each tensor
/// is constant along the rest, or has the inner factors of one reference.
struct Frame {
  /// A reshape without common factors uses its index twice, so a chain of them
  /// makes the index grow exponentially. At most this many may follow one
  /// another.
  static constexpr unsigned MaxNestedReshapes = 6;

  struct Reference {
    ValueId Tensor;
    FactorList Inner;
    /// Whether its inner loops start at their end, as some scans do.
    bool Backwards = false;
  };
  struct Role {
    /// The reference whose loops the tensor takes, or -1.
    int Follows = -1;
    /// Readers want it at other positions, and compute it there themselves.
    bool Recomputed = false;
    bool HasInner = false;
    bool AfterReduction = false;
    /// A reduction over the outer factors, or what is computed from one. Only
    /// a later kernel can finish it.
    bool Late = false;
  };
  struct Access {
    ValueId Tensor;
    /// The nearest reader that has loops of its own, or the stored tensor
    /// itself.
    ValueId Holder;
    /// Each factor's stride in elements, unless it is 0, from the largest to
    /// the smallest.
    SmallVector<std::pair<Factor, int64_t>, 4> Strides;
    Expr Address; ///< Over the factors' variables.
    double Bytes;
    unsigned ElementBytes;
    bool IsStore;
    /// The address in the middle of all factors, where no roll wraps around.
    int64_t Middle = 0;

    /// Whether \p Other moves through the same memory in step with it.
    bool isBeside(const Access &Other) const {
      return Tensor == Other.Tensor && IsStore == Other.IsStore &&
             Strides == Other.Strides;
    }
    int64_t stride(Factor F) const;
    bool movesAlong(ArrayRef<Factor> Factors) const {
      return llvm::any_of(Factors, [&](Factor X) { return stride(X); });
    }
  };

  IdModel Ids;
  /// If set, the fragment is tiled as a contraction. It then has only its
  /// accesses and its work from the fields below.
  std::optional<Contraction> Products;
  /// All lists of factors are in the order of memory, outermost first.
  FactorList Outer;
  std::vector<Reference> References;
  /// The first reference's factors.
  FactorList Order;
  std::vector<Role> Roles;
  std::vector<Access> Accesses;
  /// The most bytes of an access, with two for each element at least.
  double Largest = 0;
  /// Instructions for one element, roughly.
  unsigned Work = 0;
  unsigned Reductions = 0, LateReductions = 0, Scans = 0, Sorts = 0;
  /// A reduction's result is used along inner factors, so its blocks must hold
  /// their part of the operands until it is known.
  bool KeepsRows = false;
  /// The reductions run over different ones of the inner factors. A block holds
  /// all of those, each in loops of its own.
  bool HoldsMatrices = false;
  /// A block holds whole rows, and may read any position of a sorted or scanned
  /// one.
  bool HoldsWholeRows = false;

  bool isOuter(Factor F) const { return llvm::is_contained(Outer, F); }
  /// Whether the inner factors may be spread over the grid.
  bool canSplit() const {
    return !KeepsRows && !Scans && References.size() == 1;
  }
  Expr extent(ArrayRef<Factor> Factors) const {
    return product(extentsOf(Ids, Factors));
  }
  /// Sorts \p Factors as they are in Order. Those that it lacks come first.
  FactorList inOrder(FactorList Factors) const;
  /// The load of the contraction's large operand that has the most bytes.
  const Access *largeOperand() const;
  /// Whether \p A is among the accesses that decide the time.
  bool isLarge(const Access &A) const { return A.Bytes * 8 >= Largest; }
  /// Whether \p A is large, and contiguous along another factor than the loops'
  /// innermost.
  bool conflicts(const Access &A) const;

  /// The error says why \p F needs more than one kernel.
  /// With \p FixedOrder, the kind of frame does not depend on the sizes.
  static Expected<Frame> analyse(const Fragment &F, StrideLookup StridesOf,
                                 const Guards &Sizes, bool FixedOrder);
};
} // namespace weft

#endif // WEFT_FUSION_FRAME_H
