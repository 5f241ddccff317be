//===- weft/AutoSchedule/Tiling.h - Points in the schedule template -------===//
// The automatic scheduler has one template. It merges a frame's factors into an
// outer and an inner axis, and splits each over the six kinds of loop. A *row*
// is the inner axis at one position of the outer one, and a *column* is the
// converse. docs/cost-model.md describes the kinds of tiling.
#ifndef WEFT_AUTOSCHEDULE_TILING_H
#define WEFT_AUTOSCHEDULE_TILING_H

#include "weft/Fusion/Frame.h"
#include "weft/Target/Target.h"
#include <map>

namespace weft {
/// The weights of the cost model.
struct Coefficients {
#define FITTED(Name, Value) double Name = Value;
#include "weft/AutoSchedule/Coefficients.def"
};

/// What the cost model fills in for a tiling of either kind.
struct Estimate {
  unsigned Registers = 0, BlocksPerSM = 1;
  double Blocks = 1, Micros = 0;

  /// How many blocks of \p Threads a multiprocessor holds, given Registers.
  int64_t blocksThatFit(const Target &T, int64_t Threads,
                        double SharedBytes) const;
  /// The end of the report's "choice".
  std::string str() const;
};

struct Tiling : Estimate {
  /// Where a row waits until its reduction is known.
  enum KeepTy : uint8_t {
    Computed, ///< In registers, as the values that were computed from it.
    Shared,   ///< In shared memory.
    Nowhere   ///< It is read again.
  };
  /// An access that passes through shared memory, so that it can move through
  /// global memory in another order than the computation does.
  struct StagedAccess {
    size_t Access; ///< An index into the frame's accesses.
    int64_t Width; ///< The elements in each of its vectors.
  };

  /// The factors of the two axes. In a transpose, the inner ones are those that
  /// are contiguous in the staged tensors.
  FactorList Outer, Inner;
  /// Reduced factors that lie inside the outer ones in memory, such as the
  /// channels of a group. One block covers them whole.
  FactorList Head;
  /// Factors that select among a few slices. They are unrolled whole.
  FactorList Pieces;
  /// The outer factor that OuterUnroll is taken from, so that a thread's
  /// elements share operands. By default it is taken from the merged axis.
  std::optional<Factor> Reuse;
  /// Whether vectors and a warp's lanes run along the inner axis.
  bool AlongInner = false;
  /// Whether a block's tile is dealt to its threads as one flat axis.
  bool Transposes = false;
  /// Whether the staged accesses are contiguous along the axis that the lanes
  /// do not run along. The report calls this "turned".
  bool Crosswise = false;

  int64_t Vector = 1, HeadThreads = 1;
  int64_t OuterThreads = 1, OuterUnroll = 1;
  int64_t InnerThreads = 1, InnerUnroll = 1;
  /// If the frame holds matrices, the threads along each inner factor.
  SmallVector<int64_t, 3> Spread;
  int64_t Cluster = 1;
  /// The blocks that share a row, whose results a second kernel combines.
  int64_t Splits = 1;
  /// If not 0, the kernel is persistent: this many clusters loop over the rows.
  /// It is 1 until the search chooses the number. The report says "resident".
  int64_t Persistent = 0;
  /// Whether each iteration along the inner axis loads the next one's elements
  /// into registers.
  bool Prefetches = false;
  /// If not 0, the inner extent is symbolic and assumed to be at most this.
  int64_t Bound = 0;
  /// The sides of a transpose's tile, or else 0.
  int64_t OuterTile = 0, InnerTile = 0;
  /// In a transpose, a warp's lanes cover this much of the tile's outer side,
  /// and then move on along the inner one.
  int64_t Line = 1;
  /// If set, each row's loop is shifted so that its vectors start at aligned
  /// addresses. This is the distance between rows.
  std::optional<Expr> Pitch;
  /// The shifted loops start at multiples of this many elements: a vector, or
  /// in a transpose a sector.
  int64_t Alignment = 1;
  /// Rows that need the same shift form an alignment class. A block that sums
  /// along the other axis takes rows of one class only, so this number divides
  /// Splits. The report says "phases".
  int64_t AlignmentClasses = 1;
  KeepTy Keep = Computed;
  /// The inputs whose part of the row is held in shared memory.
  SmallVector<ValueId> Cached;
  /// If not 0, the cached inputs are copied by loops of their own, in vectors
  /// of this width.
  int64_t CopyWidth = 0;
  SmallVector<StagedAccess> Staged;
  /// The staged rows that a warp reads at once are this many apart, which
  /// spreads them over the banks of shared memory.
  int64_t RowGap = 1;

  unsigned SharedBytes = 0; ///< The cost model fills this in.

  int64_t block() const { return HeadThreads * OuterThreads * InnerThreads; }
  /// The axis that vectors and lanes run along, and the other one.
  const FactorList &along() const { return AlongInner ? Inner : Outer; }
  const FactorList &across() const { return AlongInner ? Outer : Inner; }
  /// The vector's elements along each axis.
  int64_t innerVector() const { return AlongInner ? Vector : 1; }
  int64_t outerVector() const {
    return AlongInner || !Head.empty() ? 1 : Vector;
  }
  /// How much of each axis a block covers in one iteration.
  int64_t innerStep() const {
    return InnerTile ? InnerTile : innerVector() * InnerThreads * InnerUnroll;
  }
  int64_t outerStep() const {
    return OuterTile ? OuterTile
                     : outerVector() * OuterThreads * (Reuse ? 1 : OuterUnroll);
  }
  /// How much longer shifting makes each axis.
  int64_t innerSlack() const { return AlongInner ? Alignment - 1 : 0; }
  int64_t outerSlack() const { return AlongInner ? 0 : Alignment - 1; }
  /// The report's "choice".
  std::string str() const;
};

/// Everything that the tilings of one fragment depend on.
struct TilingProblem {
  struct Buffer {
    unsigned Alignment; ///< In bytes.
    bool InPlace;       ///< Whether it is, or overwrites, an updated input.
    bool operator==(const Buffer &) const = default;
  };
  const Fragment &F;
  const Frame &Loops;
  const Target &T;
  const Guards &Sizes;
  /// The memory of each of the fragment's values.
  std::vector<Buffer> Buffers;
  /// Whether a reduction may be left for a second kernel to finish.
  bool MaySplit;
  /// Whether the order of each sum may depend on nothing but its length.
  bool FixedOrder = false;
  bool MayStage = true;
  /// The work of the launch that a contraction will share, over its own.
  double Company = 1;
};

/// Returns up to 32 tilings, fastest first by the cost model. There is at least
/// one, unless the fragment reduces in two directions or updates a row in
/// place. \p All asks for every tiling that fits, in any order.
std::vector<Tiling> enumerateTilings(const TilingProblem &P,
                                     const Coefficients &K = {},
                                     bool All = false);
} // namespace weft

#endif // WEFT_AUTOSCHEDULE_TILING_H
