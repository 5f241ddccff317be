//===- weft/AutoSchedule/Tiling.h - Points in the schedule template -------===//
// The automatic scheduler has one template. A frame's factors are merged into
// an outer and an inner axis, and each is split over the six kinds of loop.
#ifndef WEFT_AUTOSCHEDULE_TILING_H
#define WEFT_AUTOSCHEDULE_TILING_H

#include "weft/Fusion/Frame.h"
#include "weft/Target/Target.h"

namespace weft {
struct Tiling {
  /// Where a row waits for its reduction.
  enum KeepTy : uint8_t {
    Computed, ///< In registers, as the values that were computed from it.
    Loaded,   ///< In registers, as it was loaded.
    Shared,   ///< In shared memory.
    Nowhere   ///< It is read again.
  };
  /// An access that passes through shared memory, in its own order.
  struct Stage {
    size_t Access; ///< Which of the frame's.
    int64_t Width; ///< Of its vectors.
  };

  /// The factors of the two axes; for a transpose, Inner is the run that is
  /// contiguous in the staged tensors.
  FactorList Outer, Inner;
  /// Inner factors that lie inside outer ones in memory. A block has all.
  FactorList Head;
  FactorList Pieces; ///< Unrolled whole.
  /// The outer factor that OuterUnroll comes from, so that a thread's elements
  /// share operands. None takes it from the merged axis.
  std::optional<Factor> Reuse;
  bool AlongInner = false; ///< Which axis has the vector and the lanes.
  /// Whether a tile's elements are dealt to the threads as one axis.
  bool Transposes = false;
  /// Whether the staged accesses are contiguous along the other axis.
  bool Turns = false;

  int64_t Vector = 1, HeadThreads = 1;
  int64_t OuterThreads = 1, OuterUnroll = 1;
  int64_t InnerThreads = 1, InnerUnroll = 1;
  int64_t Cluster = 1;
  /// Blocks on the inner axis, for a second kernel to join.
  int64_t Splits = 1;
  /// If not 0, so many clusters loop over the outer axis. It is 1 until that
  /// number is chosen.
  int64_t Resident = 0;
  /// If not 0, the inner extent is symbolic and assumed to be at most this.
  int64_t Bound = 0;
  /// What a block has of each axis in one iteration, where that is not all that
  /// its threads could take.
  int64_t OuterTile = 0, InnerTile = 0;
  /// The lanes of a warp cover this much of the tile's outer side, then move on
  /// along the inner one.
  int64_t Line = 1;
  /// Vectors start at aligned addresses in rows that are so far apart.
  std::optional<Expr> Pitch;
  /// They start at multiples of this: a vector, or in a transpose a sector.
  int64_t Alignment = 1;
  /// Totals along the aligned axis need the same shift in all rows of a block.
  /// So a block takes rows that are this many apart, which divides Splits or
  /// Resident.
  int64_t Phases = 1;
  KeepTy Keep = Computed;
  /// Inputs whose part of the row is held in shared memory.
  SmallVector<ValueId> Cached;
  /// If not 0, their copies have loops of their own, with vectors this wide.
  int64_t CopyWidth = 0;
  /// Those loops start at sectors, in rows that are so far apart.
  std::optional<Expr> CopyPitch;
  /// So many of the cached inputs of a resident block have no second buffer.
  size_t Unprefetched = 0;
  SmallVector<Stage> Staged;
  /// The staged rows that a warp reads at once are so many apart, which spreads
  /// them over the banks.
  int64_t RowGap = 1;

  unsigned Registers = 0, SharedBytes = 0, BlocksPerSM = 1;
  double Blocks = 1, Micros = 0;

  int64_t block() const { return HeadThreads * OuterThreads * InnerThreads; }
  /// The vector's elements along each axis.
  int64_t innerVector() const { return AlongInner ? Vector : 1; }
  int64_t outerVector() const {
    return AlongInner || !Head.empty() ? 1 : Vector;
  }
  /// What a block has of each axis in one iteration.
  int64_t innerStep() const {
    return InnerTile ? InnerTile : innerVector() * InnerThreads * InnerUnroll;
  }
  int64_t outerStep() const {
    return OuterTile ? OuterTile
                     : outerVector() * OuterThreads * (Reuse ? 1 : OuterUnroll);
  }
  /// The iterations that aligning adds to each axis.
  int64_t innerSlack() const { return AlongInner ? Alignment - 1 : 0; }
  int64_t outerSlack() const { return AlongInner ? 0 : Alignment - 1; }
  std::string str() const;
};

struct TilingOptions {
  bool MaySplit = true;
  /// Whether a value of the whole graph is, or overwrites, an updated input.
  llvm::function_ref<bool(ValueId)> IsInPlace;
  /// The alignment of a value's memory, in bytes.
  llvm::function_ref<unsigned(ValueId)> AlignmentOf;
};

/// Up to a few dozen tilings of \p F, fastest first by the cost model. There is
/// one at least, unless \p F has reductions in two directions or updates a row
/// in place.
std::vector<Tiling> enumerateTilings(const Fragment &F, const Frame &Loops,
                                     const Target &T, const Guards &Sizes,
                                     const TilingOptions &Options);

/// How many multiprocessors \p C's clusters can occupy.
double multiprocessorsFor(const Tiling &C, const Target &T);

/// Whether a frame could be faster if it were cut at its reductions.
bool mayBeBetterCut(const Frame &Loops);
/// Whether its \p Best tiling is slower than two passes over memory.
bool isSlowerThanTwoPasses(const Tiling &Best, const Frame &Loops,
                           const Target &T);

/// The tensors with inner factors that are needed again after a reduction, and
/// those that they are computed from.
std::vector<bool> findKeptTensors(const Fragment &F, const Frame &Loops,
                                  unsigned *LiveBytes = nullptr);
} // namespace weft

#endif // WEFT_AUTOSCHEDULE_TILING_H
