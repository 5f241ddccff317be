//===- CostModel.h - How long a tiling takes ------------------------------===//
#ifndef WEFT_LIB_SCHEDULE_COSTMODEL_H
#define WEFT_LIB_SCHEDULE_COSTMODEL_H

#include "weft/Schedule/Tiling.h"
#include <map>

namespace weft {
/// Estimates a kernel's time as the smooth maximum of what DRAM, the caches,
/// the instruction issue and the latency of its waves each allow.
class CostModel {
public:
  CostModel(const Fragment &F, const Frame &Loops, const Target &T,
            const Guards &Sizes, const TilingOptions &Options);

  /// Fills in \p C's estimates. False if it does not fit the target.
  bool estimate(Tiling &C);
  /// The widest vector, up to \p Most elements, with which \p A can walk the
  /// merged \p Factors; 0 if so many neighbours have one address.
  int64_t width(const Frame::Access &A, const FactorList &Factors,
                int64_t Most);
  int64_t extent(ArrayRef<Factor> Factors) const;
  /// Whether \p A is among the accesses that decide the time.
  bool isLarge(const Frame::Access &A) const { return A.Bytes * 8 >= Largest; }

  double Bytes = 0;   ///< That must pass through DRAM.
  int64_t Widest = 1; ///< The most elements in a large access's vector.

private:
  const Fragment &F;
  const Frame &Loops;
  const Target &T;
  const Guards &Sizes;
  const TilingOptions &Options;
  double Largest = 0;
  /// For one element of a row: its instructions, those that a second pass
  /// repeats, and the bytes that wait for a reduction.
  double Work = 0, Rework = 0, RowWork = 0;
  unsigned LiveBytes = 0;
  /// Of the reductions along each axis: 32-bit words of state, and how many
  /// must follow one another.
  unsigned States = 0, LateStates = 0, Exchanges = 0;
  std::map<std::tuple<const Frame::Access *, FactorList, int64_t>, int64_t>
      Widths;
  mutable std::map<Factor, int64_t> Extents;

  struct Traffic {
    double Instructions = 0, Wavefronts = 0, CacheBytes = 0, WastedBytes = 0;
    double LoadedBytes = 0, HeldBytes = 0, SharedBytes = 0;
  };
  /// For one thread and one iteration of its serial loops.
  Traffic trafficOf(const Tiling &C);
};
} // namespace weft

#endif // WEFT_LIB_SCHEDULE_COSTMODEL_H
