//===- Enumerator.h - The search for tilings ------------------------------===//
#ifndef WEFT_LIB_AUTOSCHEDULE_ENUMERATOR_H
#define WEFT_LIB_AUTOSCHEDULE_ENUMERATOR_H

#include "CostModel.h"
#include "llvm/ADT/bit.h"
#include <cmath>

namespace weft {
/// Proposes tilings of one frame, and keeps those that the cost model likes.
///
/// Each method takes a tiling that is decided in part, tries the values of a
/// few more fields, and hands each result to the next method or to add().
class Enumerator {
public:
  Enumerator(const Fragment &F, const Frame &Loops, const Target &T,
             const Guards &Sizes, const TilingOptions &Options);
  std::vector<Tiling> run();

private:
  using Access = Frame::Access;
  /// Below this traffic a kernel is bound by latency, and wider accesses do not
  /// repay their arithmetic.
  static constexpr double ManyBytes = 1 << 20;

  const Fragment &F;
  const Frame &Loops;
  const Target &T;
  const Guards &Sizes;
  const TilingOptions &Options;
  CostModel Model;
  std::vector<Tiling> Found;
  double Best = INFINITY;

  // Tiling.cpp
  /// Estimates \p C, and says whether it fits the target.
  bool add(Tiling &C);
  Tiling groupFactors() const;
  SmallVector<Factor> sharingFactors(const Tiling &C) const;
  /// The widths to try, widest first.
  SmallVector<int64_t> vectors() const;
  bool isDense(const Access &A, ArrayRef<Factor> Factors) const;
  Expr pitchOf(const Access &A, Factor X) const;
  bool canStage(const Access &A) const;
  void stage(Tiling &C, const Access &A, int64_t Width) const;
  void pointwise(Tiling C);
  std::vector<Tiling> rank();

  // TileTransposes.cpp
  bool mustTurn(const Access &A) const {
    return canStage(A) && Loops.conflicts(A);
  }
  FactorList contiguousFactors(const Access &A) const;
  SmallVector<int64_t> tileSides(const FactorList &Side) const;
  void stageAlong(Tiling &C, const FactorList &Along, Factor X);
  int64_t widestDirect(const FactorList &Along, Factor X);
  void chooseTileVectors(Tiling &C, const FactorList &Run);
  void fitPadding(Tiling &C, int64_t Lanes, int64_t Side) const;
  void chooseLine(Tiling &C, const Access &Lead) const;
  void alignTile(Tiling C, const Access &Lead);
  void transposes();
  void turnedRows(Tiling C);

  // TileReductions.cpp
  /// Whether a row must stay on chip, or else be read again.
  bool holdsRows() const { return Loops.Persistent || Loops.LateReductions; }
  int64_t rowLength(const Tiling &C) const;
  const Access &leadingAccess() const;
  bool canCutOut(const Tiling &C, const Access &Lead) const;
  bool alignRows(Tiling &C, const Access &Lead) const;
  SmallVector<ValueId> cacheableInputs(const std::vector<bool> &Kept) const;
  int64_t copyWidth(const Tiling &C);
  void reductions(Tiling C);
  void lanesAcrossRows(Tiling C);
  void lanesAlongRows(Tiling C);
  void chooseRowGap(Tiling &C) const;
  void shortRows(Tiling C);
  void placeRows(Tiling C);
  void streamed(Tiling C);
  void spreadOverBlocks(Tiling C, int64_t Tiles, int64_t Steps);
  void kept(Tiling C);

  // TileResident.cpp
  void holdOperands(Tiling C);
  void shiftCopies(Tiling &C);
  void divideColumns(Tiling C, int64_t Length);
  void resident(Tiling C);
};

inline SmallVector<int64_t> powersOfTwo(int64_t Least, int64_t Most) {
  SmallVector<int64_t> List;
  for (int64_t N = Least; N <= Most; N *= 2)
    List.push_back(N);
  return List;
}

inline int64_t nextPowerOfTwo(int64_t N) { return llvm::bit_ceil(uint64_t(N)); }
} // namespace weft

#endif // WEFT_LIB_AUTOSCHEDULE_ENUMERATOR_H
