//===- weft/AutoSchedule/ProductTiling.h - Tilings of contractions --------===//
// A warp has a tile of rows, columns and depth, which it deals to its lanes or
// to a matrix instruction. Warps, the blocks of a cluster and further blocks
// may share the depth, or the groups if there are any. Their sums meet in
// shared memory, and all threads then divide the block's results among them.
//
// With a staged instruction, a warpgroup takes the place of the warp, and each
// thread keeps the results that follow from its own sums.
#ifndef WEFT_AUTOSCHEDULE_PRODUCTTILING_H
#define WEFT_AUTOSCHEDULE_PRODUCTTILING_H

#include "weft/AutoSchedule/Tiling.h"
#include "weft/Trace/MatrixInstructions.h"

namespace weft {
struct ProductTiling : Estimate {
  const MatrixInstruction *Instruction = nullptr;
  /// A lane has a run of neighbours, lanes follow one another, and the warp
  /// then repeats both. An instruction's whole side counts as its lanes.
  int64_t DepthRun = 1, DepthLanes = 1, DepthUnroll = 1;
  int64_t ColumnRun = 1, ColumnLanes = 1, ColumnUnroll = 1;
  int64_t RowLanes = 1, RowUnroll = 1;
  int64_t GroupLanes = 1, GroupUnroll = 1;
  /// Whether neighbouring lanes are neighbours along the depth.
  bool AlongDepth = true;
  int64_t RowWarps = 1, ColumnWarps = 1, DepthWarps = 1, Cluster = 1;
  /// The blocks that share the depth, whose sums a second kernel combines.
  int64_t Splits = 1;
  /// Whether no two warps read the same element of the large operand.
  bool ReadsOnce = false;
  /// For a staged instruction, the iterations that shared memory holds.
  int64_t Stages = 0;
  /// Whether its side of 64 runs along the columns.
  bool Turned = false;
  /// If not 0, so many blocks loop over the tiles. They go across so many tiles
  /// of the columns before they go down, so that they share operands in L2.
  int64_t Resident = 0, Band = 1;

  /// One that exceeds the target's registers or shared memory is a last resort.
  bool Fits = true;

  int64_t warps() const {
    return RowWarps * ColumnWarps * DepthWarps *
           (Instruction ? Instruction->Warps : 1);
  }
  int64_t block() const { return warps() * Target::WarpSize; }
  int64_t warpRows() const { return RowLanes * RowUnroll; }
  int64_t warpColumns() const { return ColumnRun * ColumnLanes * ColumnUnroll; }
  int64_t warpDepth() const { return DepthRun * DepthLanes * DepthUnroll; }
  int64_t warpGroups() const { return GroupLanes * GroupUnroll; }
  int64_t rows() const { return warpRows() * RowWarps; }
  int64_t columns() const { return warpColumns() * ColumnWarps; }
  int64_t ways() const { return DepthWarps * Cluster * Splits; }
  /// The report's "choice".
  std::string str() const;
};

/// What the time of a contraction depends on, at the sizes that are tuned for.
struct ProductProblem : TilingProblem {
  ProductProblem(const TilingProblem &P, const Coefficients &K);

  const Coefficients &K;
  const Contraction &Roles = *Loops.Products;
  int64_t Batch, Rows, Columns, Pieces, Groups, Depth;
  bool Grouped = !Roles.Factors[Contraction::Groups].empty();
  /// The reductions that have the main product's factors, and those that the
  /// warps combine in the end.
  int64_t Products = Roles.count(Contraction::Reduction::Product),
          LastReductions = Roles.count(Roles.lastKind());
  /// The depths of the feeders together, or 0 if there are none.
  int64_t FeederDepth = 0;
  /// The instruction and the staged one that all products can use, if any.
  const MatrixInstruction *Instruction = nullptr, *Staged = nullptr;
  /// The neighbours of the large operand that one load gives.
  int64_t DepthRun = 1, ColumnRun = 1;
  bool AlongDepth = true;
  /// The bytes that are loaded for one element of each operand, and all that
  /// must pass through DRAM.
  double LargeBytes = 0, SmallBytes = 0, Bytes = 0;
  /// The instructions for one element of each operand, and of a result.
  double LargeWork = 0, SmallWork = 0, ResultWork = 0;
  int64_t RowStatistics = Roles.count(Contraction::Reduction::OfRows),
          ResultStatistics = 0;
  /// Whether a mask, other than the end of the depth, excludes some scores.
  bool Masked = false;
  /// The bytes that are loaded and stored for one result.
  double ResultBytes = 0;

  /// How many tiles of \p C the results make.
  double tiles(const ProductTiling &C) const;
  /// How many tiles of \p C the depth or the groups make.
  int64_t tilesToSum(const ProductTiling &C) const;
  /// The iterations of one of \p C's warps that a mask is likely to leave.
  double liveSteps(const ProductTiling &C) const;
  double liveShare() const { return Masked ? K.MaskedShare : 1; }
  void estimate(ProductTiling &C) const;

  // StagedTilings.cpp
  const MatrixInstruction *findStaged() const;
  /// The shared memory of one stage of \p C, and that which it needs besides.
  std::pair<double, double> stagedBytes(const ProductTiling &C) const;
  void estimateStaged(ProductTiling &C) const;
  void searchStaged(llvm::function_ref<void(ProductTiling)> Add) const;
};

/// Returns up to 24 tilings, fastest first. There is at least one, unless the
/// results are reduced. \p All asks for every tiling.
std::vector<ProductTiling> enumerateProductTilings(const TilingProblem &P,
                                                   const Coefficients &K = {},
                                                   bool All = false);
} // namespace weft

#endif // WEFT_AUTOSCHEDULE_PRODUCTTILING_H
