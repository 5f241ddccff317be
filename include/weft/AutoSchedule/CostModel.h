//===- weft/AutoSchedule/CostModel.h - How long a tiling takes ------------===//
#ifndef WEFT_AUTOSCHEDULE_COSTMODEL_H
#define WEFT_AUTOSCHEDULE_COSTMODEL_H

#include "weft/AutoSchedule/Tiling.h"

namespace weft {
/// The elements of \p A in the widest vector that there is.
inline int64_t fullVector(const Frame::Access &A) {
  return Target::VectorBytes / A.ElementBytes;
}

/// Estimates a kernel's time as the smooth maximum of what DRAM, the caches,
/// the instruction issue and the latency of its waves each allow.
class CostModel : public TilingProblem {
public:
  /// \p K must outlive the model.
  CostModel(const TilingProblem &P, const Coefficients &K);

  /// Fills in \p C's estimates. Returns false if it does not fit the target.
  bool estimate(Tiling &C);
  /// Returns the widest vector, of up to \p Most elements, with which \p A can
  /// walk the merged \p Factors, or 0 if that many neighbours have one address.
  int64_t width(const Frame::Access &A, const FactorList &Factors,
                int64_t Most);
  /// The product of the extents, at the sizes that are tuned for.
  int64_t extent(ArrayRef<Factor> Factors) const;
  /// The passes through shared memory in which a warp reads one element for
  /// each lane from its staged rows.
  double bankPasses(const Tiling &C, int64_t ElementBytes) const;

  /// The instructions for one element that its neighbours along all of
  /// \p Factors share.
  double workWithout(const FactorList &Factors) const;
  /// Frame::Work for each element of a thread that has \p C's pieces.
  int64_t codeOfElement(const Tiling &C) const;

  const Coefficients &K;
  double Bytes = 0;         ///< The bytes that must pass through DRAM.
  int64_t Widest = 1;       ///< The most elements in a large access's vector.
  int64_t MostElements = 0; ///< The elements of the largest tensor.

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
    /// A step is an iteration along the inner axis, and a round is one along
    /// the outer axis.
    double Steps, Rounds;
    double Blocks;
  };
  /// What one thread's accesses take in one iteration.
  struct Traffic {
    double Instructions = 0;
    double Wavefronts = 0;  ///< A warp's passes through L1 or shared memory.
    double CacheBytes = 0;  ///< The bytes to and from L2.
    double WastedBytes = 0; ///< The DRAM bytes that narrow strips waste.
    double SplitBytes = 0;  ///< The bytes of sectors that two stores fill.
    double LoadedBytes = 0;
    /// What the loads occupy in registers, and in shared memory.
    double HeldBytes = 0, SharedBytes = 0;
    double PackedBytes = 0; ///< The held bytes that packing pairs frees.
    /// Whether asynchronous copies fill shared memory.
    bool CopiesAhead = false;
    bool Stores = false; ///< Whether each iteration stores.
  };
  struct Trial;
  class TrafficCounter;

  /// The instructions for one element, those of them that a second pass
  /// repeats, and the instructions for one row.
  double Work = 0, Rework = 0, RowWork = 0;
  /// Instructions, and the factors along which their value does not change.
  SmallVector<std::pair<double, FactorList>> SharedWork;
  /// The bytes of each element that wait for a reduction.
  unsigned LiveBytes = 0;
  /// The 32-bit words of state of the reductions along rows and along columns,
  /// and how many of the former must follow one another.
  unsigned States = 0, LateStates = 0, Exchanges = 0;
  unsigned ScanStates = 0; ///< Those of the States that belong to scans.
  /// The scans and tuple combiners, which pass twice over a thread's elements.
  unsigned Batches = 0;
  /// Whether the elements' loads wait for their indices.
  bool Gathers = false;
  /// Whether the accesses' addresses are exact, and not estimates.
  bool KnowsAddresses = true;
  /// Whether the elements branch to slow paths, across which ptxas neither
  /// reorders nor recomputes.
  bool Branches = false;
  /// Whether those slow paths call the math library.
  bool Calls = false;
  using Walk = std::tuple<const Frame::Access *, FactorList, int64_t>;
  std::map<Walk, int64_t> Widths;
  std::map<Walk, std::pair<double, double>> Footprints;
  std::map<std::pair<const Frame::Access *, Factor>, SmallVector<int64_t>>
      Paths;
  mutable std::map<Factor, int64_t> Extents;

  /// Takes a warp whose lanes each have \p Vector neighbours along the merged
  /// \p Factors. Returns the cache lines that its request for one element of
  /// \p A touches, and the sectors that all its requests touch.
  std::pair<double, double>
  footprint(const Frame::Access &A, const FactorList &Factors, int64_t Vector);
  /// The addresses of \p A at a few steps along \p X, from a thread's first
  /// element in the middle of the tensor.
  ArrayRef<int64_t> path(const Frame::Access &A, Factor X);
  /// Whether a thread has all of the innermost factor.
  bool hasWholePoints(const Tiling &C) const {
    return !C.Pieces.empty() && C.Pieces.back() == Loops.Order.back();
  }
  void countWork();
  Geometry geometryOf(const Tiling &C) const;
  Traffic trafficOf(const Tiling &C, const Geometry &G);
};

/// How many multiprocessors clusters of this size can occupy.
double multiprocessorsFor(int64_t Cluster, const Target &T,
                          const Coefficients &K = {});

/// Whether a frame could be faster if it were cut at its reductions.
bool mayBeBetterCut(const Frame &Loops);
/// Whether a frame's \p Best tiling is slower than two passes over memory.
bool isSlowerThanTwoPasses(const Tiling &Best, const Frame &Loops,
                           const Target &T, const Coefficients &K = {});

/// Marks the tensors with inner factors that are needed again after a
/// reduction, and those that they are computed from. Adds the bytes that they
/// take for each element to \p LiveBytes.
std::vector<bool> findKeptTensors(const Fragment &F, const Frame &Loops,
                                  unsigned *LiveBytes = nullptr);
} // namespace weft

#endif // WEFT_AUTOSCHEDULE_COSTMODEL_H
