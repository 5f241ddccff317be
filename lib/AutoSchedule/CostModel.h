//===- CostModel.h - How long a tiling takes ------------------------------===//
#ifndef WEFT_LIB_AUTOSCHEDULE_COSTMODEL_H
#define WEFT_LIB_AUTOSCHEDULE_COSTMODEL_H

#include "weft/AutoSchedule/Tiling.h"
#include <map>

namespace weft {
/// Estimates a kernel's time as the smooth maximum of what DRAM, the caches,
/// the instruction issue and the latency of its waves each allow. The constants
/// are fitted to sweeps on an H200.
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
  /// For a warp whose lanes have \p Vector neighbours each along the merged
  /// \p Factors: the lines that a request for one element of \p A touches, and
  /// the sectors that all of them do.
  std::pair<double, double>
  footprint(const Frame::Access &A, const FactorList &Factors, int64_t Vector);
  /// The passes that a warp takes to read one element of each of its staged
  /// rows' lanes.
  double bankPasses(const Tiling &C, int64_t ElementBytes) const;

  double Bytes = 0;   ///< That must pass through DRAM.
  int64_t Widest = 1; ///< The most elements in a large access's vector.

private:
  /// How a tiling divides the work.
  struct Geometry {
    /// The extents of the two axes, and of the unrolled pieces.
    int64_t Outer, Inner, Pieces;
    int64_t Warps;
    /// The threads that share a row, and how many of them a warp has.
    int64_t Across, InWarp;
    /// What a thread has in one iteration: elements, the rows that they are in,
    /// and words of column totals.
    double Elements, Rows, Columns;
    /// Iterations along the inner axis, and along the outer one.
    double Steps, Rounds;
    double Blocks;
  };
  /// For one thread and one iteration of its serial loops.
  struct Traffic {
    double Instructions = 0;
    double Wavefronts = 0;  ///< Passes of a warp through L1 or shared memory.
    double CacheBytes = 0;  ///< To and from L2.
    double WastedBytes = 0; ///< Of DRAM, for strips that are narrow.
    double SplitBytes = 0;  ///< Of sectors that two stores fill.
    double LoadedBytes = 0;
    /// What the loads occupy in registers, and in shared memory.
    double HeldBytes = 0, SharedBytes = 0;
    double PackedBytes = 0; ///< Of those held, freed by packing pairs.
    /// Whether shared memory is filled by copies that no thread waits for.
    bool CopiesAhead = false;
    bool Stores = false; ///< Whether each iteration does.
  };
  /// For one thread.
  struct Effort {
    double Passes; ///< Over a row, after the first.
    double InStep, Instructions;
    double Latency; ///< Of its block alone, in microseconds.
  };
  struct Trial;
  class TrafficCounter;

  const Fragment &F;
  const Frame &Loops;
  const Target &T;
  const Guards &Sizes;
  const TilingOptions &Options;
  /// Instructions: for one element, those of them that a second pass repeats,
  /// and for one row.
  double Work = 0, Rework = 0, RowWork = 0;
  /// Of one element, that wait for a reduction.
  unsigned LiveBytes = 0;
  /// Of the reductions along each axis: 32-bit words of state, and how many
  /// must follow one another.
  unsigned States = 0, LateStates = 0, Exchanges = 0;
  /// The scans and combiners that go twice over what they join at once.
  unsigned Batches = 0;
  /// Whether the elements' loads wait for their indices.
  bool Gathers = false;
  /// Whether each element takes a correctly rounded division by a variable.
  bool Divides = false;
  std::map<std::tuple<const Frame::Access *, FactorList, int64_t>, int64_t>
      Widths;
  std::map<std::tuple<const Frame::Access *, FactorList, int64_t>,
           std::pair<double, double>>
      Footprints;
  mutable std::map<Factor, int64_t> Extents;

  void countBytes();
  void countWork();
  Geometry geometryOf(const Tiling &C) const;
  Traffic trafficOf(const Tiling &C, const Geometry &G);
};
} // namespace weft

#endif // WEFT_LIB_AUTOSCHEDULE_COSTMODEL_H
