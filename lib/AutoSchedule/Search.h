//===- Search.h - The search for tilings ----------------------------------===//
// Each search takes a tiling that is decided in part, tries the values of a few
// more fields, and hands each result to the next function or to add().
#ifndef WEFT_LIB_AUTOSCHEDULE_SEARCH_H
#define WEFT_LIB_AUTOSCHEDULE_SEARCH_H

#include "weft/AutoSchedule/CostModel.h"
#include "llvm/ADT/bit.h"
#include "llvm/Support/MathExtras.h"
#include <cmath>

namespace weft {
using Access = Frame::Access;
using llvm::divideCeil;

/// The tilings of one frame that the searches have proposed.
class Candidates {
public:
  /// With \p All, no tiling that fits is dropped.
  Candidates(const TilingProblem &P, const Coefficients &K, bool All)
      : Model(P, K), All(All) {}
  /// Estimates \p C, and keeps a copy unless it is far behind the best so far.
  /// Returns false if it does not fit the target.
  bool add(Tiling &C);
  bool empty() const { return Found.empty(); }
  /// Returns the best of each kind of tiling, fastest first.
  std::vector<Tiling> rank();

  CostModel Model;

private:
  bool All;
  std::vector<Tiling> Found;
  double Best = INFINITY;
};

/// Below this traffic a kernel is bound by latency, and wider accesses do not
/// repay their arithmetic.
constexpr double ManyBytes = 1 << 20;

/// Searches the tilings of a frame with reductions or scans. \p C says which
/// factors make up the axes.
void searchRows(Candidates &Found, Tiling C);
/// Chooses where the rows wait and how blocks divide them, once \p C has its
/// vector and its threads.
void searchRowStorage(Candidates &Found, Tiling C);
/// Returns the one tiling whose sums depend only on the length of the rows, or
/// none if the frame's reductions cannot all have it.
std::vector<Tiling> tileInFixedOrder(CostModel &Model);
/// Returns the tilings of a frame that holds whole rows, in any order.
std::vector<Tiling> searchWholeRows(const TilingProblem &P,
                                    const Coefficients &K);
/// The same for a frame that holds matrices.
std::vector<Tiling> searchMatrices(const TilingProblem &P,
                                   const Coefficients &K);
double smoothMaximum(std::initializer_list<double> Limits);
/// Searches flat tiles, if the layouts of large accesses conflict.
void searchTransposes(Candidates &Found);
/// The same for a reduction, whose tile keeps its two axes apart.
void searchCrosswiseRows(Candidates &Found, Tiling C);

/// The outer factors along which a thread could use an operand again: those
/// that the operand lacks, and those along which it is read at shifted
/// positions.
FactorList reusableFactors(const Frame &Loops, const Tiling &C);
/// Whether \p Factors merge into one axis with a fixed stride in \p A.
bool isDense(const CostModel &Model, const Access &A, ArrayRef<Factor> Factors);
/// How far \p A moves in one step of \p X, for any sizes.
Expr pitchOf(const Frame &Loops, const Access &A, Factor X);
bool canStage(const TilingProblem &P, const Access &A);
/// Stages \p A, unless \p C stages its tensor already.
void stage(const Frame &Loops, Tiling &C, const Access &A, int64_t Width);

/// Whether a row must stay on chip, or else be read again.
inline bool holdsRows(const Frame &Loops) {
  return Loops.KeepsRows || Loops.LateReductions;
}

inline SmallVector<int64_t> powersOfTwo(int64_t Least, int64_t Most) {
  SmallVector<int64_t> List;
  for (int64_t N = Least; N <= Most; N *= 2)
    List.push_back(N);
  return List;
}

inline FactorList joined(FactorList First, const FactorList &Second) {
  First.append(Second);
  return First;
}

/// The factors of \p Order that come after all of \p Others.
inline FactorList inside(ArrayRef<Factor> Order, ArrayRef<Factor> Others) {
  auto Reversed = llvm::reverse(Order);
  auto Last = std::ranges::find_first_of(Reversed, Others);
  return FactorList(Last.base(), Order.end());
}

inline int64_t nextPowerOfTwo(int64_t N) { return llvm::bit_ceil(uint64_t(N)); }
} // namespace weft

#endif // WEFT_LIB_AUTOSCHEDULE_SEARCH_H
