//===- StagedTilings.cpp - Tilings for staged instructions ----------------===//
#include "Search.h"
#include "weft/AutoSchedule/ProductTiling.h"
#include "weft/IdModel/Boxes.h"

using namespace weft;
using Tile = MatrixInstruction;

constexpr int64_t GroupRows = 4 * Tile::Rows;

const MatrixInstruction *ProductProblem::findStaged() const {
  auto CanCopy = [&](const Contraction::Operand &X) {
    return F[X.Source].Type == Instruction->Operands &&
           Buffers[X.Source].Alignment >= Target::VectorBytes;
  };
  if (!MayStage || !Instruction || Roles.Staged.empty() ||
      !llvm::all_of(Roles.Staged, CanCopy))
    return nullptr;
  // For few rows, only the TMA beats loads straight into registers.
  bool Wanted = llvm::any_of(F.Nodes, isStagedProduct);
  for (const MatrixInstruction &I : MatrixInstructions)
    if (I.isStaged() && I.runsOn(T.SM) && (I.IsAsync || Wanted) &&
        I.Operands == Instruction->Operands)
      return &I;
  return nullptr;
}

std::pair<double, double>
ProductProblem::stagedBytes(const ProductTiling &C) const {
  // Exchanges alternate between two arrays of f32.
  constexpr double Barriers = 2048, Exchange = 8;
  int64_t Size = sizeOf(Staged->Operands), Line = Tile::LineBytes / Size;
  double Stage = 0,
         Other = Barriers +
                 Exchange * ResultStatistics * (C.warps() + 2) * C.columns() +
                 (C.Cluster > 1) * 4.5 * (C.Cluster + 1) * C.rows() *
                     C.columns() * Pieces * Products;
  for (auto [V, Source, Feeder, IsLarge, Transposed] : Roles.Staged) {
    // A feeder's operands have a depth of their own.
    int64_t Own = Feeder == NoValue
                      ? 0
                      : rootShape(F.Nodes, Feeder)[F[Feeder].Axes[0]].max();
    int64_t Deep = Own ? llvm::alignTo(Own, Staged->depth()) : C.warpDepth(),
            Wide = !IsLarge ? C.rows()
                   : Own    ? C.warpDepth()
                            : C.columns();
    (Transposed ? Wide : Deep) = llvm::alignTo(Transposed ? Wide : Deep, Line);
    (Own && !IsLarge ? Other : Stage) +=
        double(Size) * Wide * Deep * (IsLarge ? Pieces : 1);
  }
  return {Stage, Other};
}

void ProductProblem::estimateStaged(ProductTiling &C) const {
  constexpr double Lanes = Target::WarpSize, OtherRegisters = 56,
                   OperandRegisters = 24, MaxRegisters = 255, Reserved = 1024;
  auto [StageBytes, OtherBytes] = stagedBytes(C);
  double Tall = C.rows(), Wide = C.columns() * Pieces, Deep = C.warpDepth(),
         Sums = Tall * Wide * Products / C.block(),
         Scores = FeederDepth ? Tall * Deep / C.block() : 0;
  // A chain has its totals beside the scores, or beside the weights and sums.
  double Needed = OtherRegisters + !Staged->IsAsync * OperandRegisters + Sums +
                  (FeederDepth ? std::max(Scores, Sums + Scores / 2) : 0);
  C.Registers = llvm::alignTo(uint64_t(std::min(Needed, MaxRegisters)), 8);
  C.BlocksPerSM = C.blocksThatFit(
      T, C.block(), C.Stages * StageBytes + OtherBytes + Reserved);
  double Tiles = tiles(C) * C.Cluster * C.Splits;
  C.Blocks = C.Resident ? C.Resident : Tiles;

  double Issue = T.share(T.Card.WarpInstructions),
         DRAM = T.share(T.Card.DRAMBytes),
         Busiest =
             std::ceil(Company * Tiles / multiprocessorsFor(C.Cluster, T, K)),
         Together = std::min<double>(Busiest, C.BlocksPerSM),
         Steps = liveSteps(C);
  // Each instruction reads both its tiles from shared memory. Without wgmma,
  // each warp reads the right one for itself.
  double Work = Tall * Deep * (Wide * Products + FeederDepth),
         Across = C.Turned ? C.warpRows() : C.warpColumns(),
         Size = sizeOf(Staged->Operands),
         Down = Staged->IsAsync ? GroupRows
                                : Tile::Rows * C.RowUnroll * C.ColumnUnroll,
         Reads = Size * Work * (1 / Down + 1 / Across),
         Overhang =
             FeederDepth ? 0 : std::max(Tall - Rows, 0.0) * Deep * SmallBytes;
  double Multiply = smoothMaximum(
             {Work * Size / 2 / (Issue * T.stagedRate() * K.StagedTensorRate),
              (Reads + StageBytes) / (Issue * Lanes * K.StagedSharedRate)}),
         Softmax = C.warps() *
                   (Scores * (SmallWork + K.ScoreInstructions) +
                    2 * Sums * (Scores > 0)) /
                   Issue * std::max(Needed / MaxRegisters, 1.0);
  // A warp that has a scheduler to itself leaves the tensor cores idle while it
  // copies and loads.
  constexpr double Schedulers = 4, LoneWarpTime = 1.5;
  if (!Staged->IsAsync && Together * C.warps() <= Schedulers)
    Multiply *= LoneWarpTime;
  // A warpgroup's softmax overlaps only with the products of others.
  double Overlap = Together * (C.RowWarps > 1 ? K.TurnOverlap : 1);
  double Step = smoothMaximum(
      {Multiply, Softmax,
       FeederDepth ? (Multiply + Softmax * K.LoneSoftmaxTime) / Overlap : 0,
       (StageBytes + Overhang * K.OverhangLines) /
           (T.share(T.Card.CacheBytes) * K.StagedCacheRate),
       K.BoxLatency / (Together * std::max<int64_t>(C.Stages - 1, 1)),
       K.StageTime / Together});
  double Results = std::min<double>(Tall, Rows) * Wide,
         Finish =
             K.TileTime + !C.Resident * K.FirstBoxTime +
             Results * ResultBytes / (DRAM * K.StagedPortRate) +
             (C.Splits > 1 ? 0
                           : Tall * Wide * (ResultWork + K.SumInstructions) /
                                 (Lanes * Issue * K.EpilogueIssueRate));
  double Partials = C.Splits > 1 ? Tiles * Results * Products * 8 : 0;
  C.Micros =
      K.StagedLaunchTime + (C.Cluster - 1) * Sums * K.ReceivedSumTime +
      (C.Splits > 1 || ResultStatistics) * K.ProductSplitTime +
      Partials / (DRAM * T.Multiprocessors) +
      smoothMaximum(
          {Company * Bytes / (DRAM * K.StagedDRAMRate * T.Multiprocessors),
           Busiest * (Steps * Step +
                      Finish * (Together > 1 ? K.SharedFinishShare : 1))});
}

/// The widths of an instruction for an axis of \p Length, in multiples of
/// \p Unit.
static SmallVector<int64_t> widthsFor(int64_t Length, int64_t Unit) {
  constexpr int64_t Narrowest = 32, Odd = 192;
  SmallVector<int64_t> Widths;
  int64_t Whole = llvm::alignTo(Length, Unit);
  for (int64_t Width : powersOfTwo(Narrowest, Tile::MaxStaged))
    if (Width < Whole)
      Widths.push_back(Width);
  if (Whole > Odd && Whole % Odd == 0)
    Widths.push_back(Odd);
  if (Whole <= Tile::MaxStaged)
    Widths.push_back(Whole);
  return Widths;
}

void ProductProblem::searchStaged(
    llvm::function_ref<void(ProductTiling)> Add) const {
  constexpr int64_t MaxSums = 128, MaxSentSums = 32, MaxStages = 8,
                    MaxBand = 12, MaxWays = 16, MinSteps = 4, Reserved = 1024;
  int64_t Line = Tile::LineBytes / sizeOf(Staged->Operands);
  bool FixedColumns =
      Loops.extent(Roles.Factors[Contraction::Columns]).isConstant();
  auto ChooseStages = [&](ProductTiling C) {
    auto [Stage, Other] = stagedBytes(C);
    int64_t Across = divideCeil(Columns, C.columns());
    for (int64_t Blocks : {1, 2, 3}) {
      C.Stages = std::min<int64_t>(
          (double(T.SharedPerSM) / Blocks - Reserved - Other) / Stage,
          FeederDepth ? std::min<int64_t>(3, Groups) : MaxStages);
      C.Resident = 0;
      if (C.Stages < (FeederDepth ? std::min<int64_t>(2, Groups) : 3))
        return;
      estimateStaged(C);
      if (C.BlocksPerSM < Blocks)
        return;
      if (int64_t Slots = C.BlocksPerSM * T.Multiprocessors;
          !FeederDepth && C.ways() == 1 && tiles(C) > Slots)
        C.Resident = Slots;
      for (C.Band = FixedColumns && C.Resident ? MaxBand : 1; Across % C.Band;)
        --C.Band;
      if (C.BlocksPerSM == Blocks || Blocks == 3)
        Add(C);
    }
  };
  auto ChooseDepth = [&](ProductTiling C) {
    int64_t Sums = C.rows() * C.columns() * Pieces * Products / C.block();
    if (Sums > MaxSums)
      return;
    for (int64_t Deep :
         powersOfTwo(Line, Sums > MaxSums / 2 ? Line : Tile::MaxStaged)) {
      C.DepthLanes = Deep;
      ChooseStages(C);
      for (int64_t Ways = 2;
           Ways <= MaxWays &&
           Company * tiles(C) * Ways <= 2 * T.Multiprocessors &&
           Ways * MinSteps * Deep <= Depth && !ResultStatistics;
           Ways *= 2) {
        ProductTiling Shared = C;
        if (Shared.Cluster = Ways;
            Sums <= MaxSentSums && Ways <= std::min(T.MaxCluster, 2u))
          ChooseStages(Shared);
        Shared = C;
        if (Shared.Splits = Ways; MaySplit)
          ChooseStages(Shared);
      }
      if (Deep >= Depth)
        return;
    }
  };

  if (FeederDepth && Rows <= Tile::Rows)
    return;
  if (FeederDepth) {
    ProductTiling C{.Instruction = Staged, .DepthLanes = Depth};
    C.RowLanes = GroupRows;
    C.ColumnLanes = llvm::alignTo(Columns, Staged->columns());
    for (C.RowWarps = 1; C.RowWarps <= 2 && (C.RowWarps - 1) * GroupRows < Rows;
         ++C.RowWarps)
      ChooseStages(C);
    return;
  }
  for (bool Turned : {false, true})
    for (auto [Groups, Unroll] : {std::pair(2, 1), {1, 1}, {2, 2}, {1, 2}})
      for (int64_t Width :
           widthsFor(Turned ? Rows : Columns,
                     Turned ? Staged->columns() : 4 * Tile::Columns)) {
        if ((Turned && Rows > GroupRows) ||
            (Staged->IsAsync && Groups < Unroll) ||
            (Groups * Unroll > 1 &&
             Groups * Unroll * GroupRows / 2 >= (Turned ? Columns : Rows)))
          continue;
        ProductTiling C{.Instruction = Staged, .Turned = Turned};
        C.RowLanes = Turned ? Width : GroupRows;
        C.ColumnLanes = Turned ? GroupRows : Width;
        (Turned ? C.ColumnWarps : C.RowWarps) = Groups;
        (Turned ? C.ColumnUnroll : C.RowUnroll) = Unroll;
        ChooseDepth(C);
      }
}
