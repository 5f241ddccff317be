//===- SearchProducts.cpp - Tilings for contractions ----------------------===//
// The choices come in this order: the instruction, the lanes, the warp's tile,
// the warps, and the blocks that share the depth.
#include "Search.h"
#include "weft/AutoSchedule/ProductTiling.h"
#include "weft/IdModel/Boxes.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;
using Tile = MatrixInstruction;

std::string ProductTiling::str() const {
  std::string Text = llvm::formatv(
      "{} tile {}x{}x{} warps {}x{}x{}",
      Instruction ? Instruction->Name : "fma", warpRows(), warpColumns(),
      warpDepth() * warpGroups(), RowWarps, ColumnWarps, DepthWarps);
  if (!Instruction)
    Text += llvm::formatv(" lanes {}x{}", ColumnLanes, DepthLanes * GroupLanes);
  if (Stages)
    Text += llvm::formatv("{} stages{}", Turned ? " turned" : "", Stages);
  if (Resident)
    Text += " resident" + std::to_string(Resident);
  if (Cluster > 1)
    Text += " cluster" + std::to_string(Cluster);
  if (Splits > 1)
    Text += " splits" + std::to_string(Splits);
  return Text + Estimate::str();
}

namespace {
struct ProductSearch {
  const ProductProblem &P;
  bool All;
  std::vector<ProductTiling> Found;
  double Best = INFINITY;

  bool chained() const { return P.FeederDepth; }
  void chooseLanes(ProductTiling C);
  void chooseDepth(ProductTiling C);
  void chooseTile(ProductTiling C);
  void chooseWarps(ProductTiling C);
  void chooseBlocks(ProductTiling C);
  void add(ProductTiling C);
};
} // namespace

/// The least power of two of pieces of \p Each that cover \p Length, up to
/// \p Most.
static int64_t cover(int64_t Most, int64_t Length, int64_t Each) {
  return std::min(Most, nextPowerOfTwo(divideCeil(Length, Each)));
}

/// The powers of two that are no longer than \p Length needs, from 1 on.
static SmallVector<int64_t> upTo(int64_t Most, int64_t Length, int64_t Each) {
  return powersOfTwo(1, cover(Most, Length, Each));
}

void ProductSearch::chooseLanes(ProductTiling C) {
  constexpr int64_t Lanes = Target::WarpSize, MaxRun = 32, MaxColumnRun = 8;
  C.AlongDepth = P.AlongDepth;
  if (C.Instruction) {
    // A chain's first sums are the next product's left tile as they lie.
    C.RowLanes = chained() ? Tile::Rows : Tile::Columns;
    C.ColumnLanes = chained() ? Tile::Columns : Tile::Rows;
    C.DepthLanes = Tile::ColumnLanes;
    C.DepthRun =
        chained() ? 1
                  : cover(std::min(P.DepthRun, MaxRun), P.Depth, C.DepthLanes);
    C.DepthRun = std::max<int64_t>(C.DepthRun, Tile::Right);
    C.ColumnRun =
        cover(std::min(P.ColumnRun, MaxColumnRun), P.Columns, C.ColumnLanes);
    return chooseDepth(C);
  }
  C.DepthRun = cover(std::min(P.DepthRun, MaxRun), P.Depth, 1);
  C.ColumnRun = cover(std::min(P.ColumnRun, 2 * MaxColumnRun), P.Columns, 1);
  int64_t Deep = nextPowerOfTwo(divideCeil(P.Depth, C.DepthRun)),
          Wide = nextPowerOfTwo(divideCeil(P.Columns, C.ColumnRun));
  // With eight lanes along the depth, a fixed order suits both layouts.
  for (int64_t Along : {P.FixedOrder && !chained() ? 8 : 32, 8}) {
    int64_t Rest = C.AlongDepth ? Along : Lanes / std::min(Along, Wide);
    C.DepthLanes = std::min(Rest, Deep);
    C.GroupLanes = P.Grouped && !chained() ? Rest / C.DepthLanes : 1;
    C.ColumnLanes = Lanes / (C.DepthLanes * C.GroupLanes);
    chooseDepth(C);
    if (P.FixedOrder || (C.AlongDepth ? Deep : Wide) <= 8)
      return;
  }
}

void ProductSearch::chooseDepth(ProductTiling C) {
  int64_t Each = C.DepthRun * C.DepthLanes, Needed = divideCeil(P.Depth, Each);
  if (chained()) {
    C.DepthUnroll = Needed;
    return chooseTile(C);
  }
  SmallVector<int64_t> Unrolls =
      upTo(8, P.Depth * P.Groups, Each * C.GroupLanes);
  // Eight warps may then cover the depth exactly.
  if (int64_t Exact = divideCeil(Needed, 8);
      !P.Grouped && Exact < 8 && !llvm::is_contained(Unrolls, Exact))
    Unrolls.push_back(Exact);
  if (P.FixedOrder)
    Unrolls = {C.AlongDepth ? 2 : 1};
  for (int64_t Unroll : Unrolls) {
    C.DepthUnroll = P.Grouped ? std::min(Unroll, Needed) : Unroll;
    C.GroupUnroll = Unroll / C.DepthUnroll;
    chooseTile(C);
  }
}

void ProductSearch::chooseTile(ProductTiling C) {
  // A lane runs over a group's whole depth for the statistics that no feeder
  // gives it.
  bool WalksGroups = P.Roles.has(Contraction::Reduction::OfGroup) && !chained();
  // These limits keep a thread's code small.
  int64_t MaxProducts = 512, MaxInstructions = WalksGroups ? 16 : 64;
  int64_t Each = C.ColumnRun * C.ColumnLanes;
  SmallVector<int64_t> Columns = upTo(8, P.Columns, Each),
                       Rows = upTo(8, P.Rows, C.RowLanes);
  if (chained())
    Columns = {int64_t(divideCeil(P.Columns, Each))};
  for (int64_t Wide : Columns)
    for (int64_t Tall : Rows) {
      C.ColumnUnroll = Wide;
      C.RowUnroll = Tall;
      int64_t Products = C.warpRows() * C.warpColumns() * P.Pieces *
                         C.warpDepth() * C.warpGroups() * P.Products;
      if ((Wide == Columns[0] && Tall == 1 &&
           C.DepthUnroll * C.GroupUnroll <= 2) ||
          (chained() && Tall == 1) ||
          Products <= (C.Instruction ? MaxInstructions * Tile::Rows *
                                           Tile::Columns * Tile::Depth
                                     : MaxProducts * Target::WarpSize))
        chooseWarps(C);
    }
}

void ProductSearch::chooseWarps(ProductTiling C) {
  constexpr int64_t MaxWarps = 8;
  SmallVector<int64_t> Deep = upTo(MaxWarps, P.tilesToSum(C), 1);
  if (P.FixedOrder)
    Deep = {chained() ? MaxWarps : Deep.back()};
  for (int64_t DepthWarps : Deep)
    for (int64_t ColumnWarps :
         upTo(MaxWarps / DepthWarps, P.Columns, C.warpColumns()))
      for (int64_t RowWarps :
           upTo(MaxWarps / (DepthWarps * ColumnWarps), P.Rows, C.warpRows())) {
        C.DepthWarps = DepthWarps;
        C.ColumnWarps = ColumnWarps;
        C.RowWarps = RowWarps;
        chooseBlocks(C);
      }
}

void ProductSearch::chooseBlocks(ProductTiling C) {
  constexpr int64_t MaxCluster = 8, MaxSplits = 128, FewWarps = 4,
                    EnoughWaves = 16, EnoughTiles = 4;
  if (P.FixedOrder) {
    C.Splits = chained() && P.MaySplit ? 2 : 1;
    return add(C);
  }
  double Tiles = P.tiles(C);
  // Only the iterations of a loop can be skipped where a mask excludes them.
  int64_t Steps =
      divideCeil(P.tilesToSum(C), C.DepthWarps * (chained() ? 2 : 1));
  if (C.warps() < FewWarps && Steps > 1)
    return;
  if (!chained() || C.DepthWarps == 1 || C.DepthWarps < P.Groups)
    add(C);
  if (!chained() && P.Company * Tiles >= EnoughTiles * P.T.Multiprocessors)
    return;
  for (int64_t Ways : powersOfTwo(2, std::min(Steps, MaxSplits))) {
    ProductTiling Shared = C;
    if (Shared.Cluster = Ways;
        Ways <= std::min<int64_t>(P.T.MaxCluster, MaxCluster))
      add(Shared);
    Shared = C;
    if (Shared.Splits = Ways;
        P.MaySplit &&
        P.Company * Tiles * Ways < EnoughWaves * P.T.Multiprocessors)
      add(Shared);
  }
}

void ProductSearch::add(ProductTiling C) {
  constexpr double MaxRatio = 1.6;
  P.estimate(C);
  Best = std::min(Best, C.Micros);
  if ((All && C.Fits) || C.Micros <= MaxRatio * Best)
    Found.push_back(C);
}

std::vector<ProductTiling>
weft::enumerateProductTilings(const TilingProblem &Given, const Coefficients &K,
                              bool All) {
  constexpr size_t MaxCandidates = 24, MaxOfFamily = 1;
  ProductProblem P(Given, K);
  ProductSearch Search{P, All};
  // With one row, the tensor cores pay only where they also unpack.
  bool Plain = P.Rows == 1 && !P.FeederDepth && !P.LargeWork &&
               P.LargeBytes >= 2 * P.Products && !P.FixedOrder &&
               !P.ResultStatistics;
  if (P.Staged && !Plain)
    P.searchStaged([&](ProductTiling C) { Search.add(C); });
  // The other tilings serve few rows, and cannot reduce their results.
  bool Alone =
      !Search.Found.empty() && llvm::any_of(P.F.Nodes, isStagedProduct);
  if (!Alone && !P.ResultStatistics) {
    if (P.Instruction && !Plain)
      Search.chooseLanes({.Instruction = P.Instruction});
    // Without the instruction, each row of a chain loads the operands anew.
    if (!P.Instruction || !(P.FixedOrder || (P.FeederDepth && P.Rows > 1)))
      Search.chooseLanes({});
  }

  if (All)
    return Search.Found;

  // A sweep learns more from different kinds of tiling than from neighbours.
  std::ranges::stable_sort(Search.Found, {}, &ProductTiling::Micros);
  std::map<std::array<int64_t, 6>, size_t> Families;
  std::vector<ProductTiling> Result;
  for (const ProductTiling &C : Search.Found)
    if (Result.size() < MaxCandidates &&
        ++Families[{(C.Instruction != nullptr) + C.Stages, C.block(),
                    std::min<int64_t>(C.Cluster, 4) - C.Splits,
                    C.Registers / 48, C.columns(),
                    P.tilesToSum(C) > C.ways()}] <= MaxOfFamily)
      Result.push_back(C);
  return Result;
}
