//===- WriteProducts.cpp - A contraction as commands ----------------------===//
// Only reductions and results get loops. Everything between them is computed
// where it is read, which for an operand is in the lane that multiplies it.
#include "Search.h"
#include "WriteTiling.h"

using namespace weft;
using Reduction = Contraction::Reduction;
using Tile = MatrixInstruction;

namespace {
/// The loops, in the order in which they end up.
enum Slot : unsigned {
  /// Blocks that read the same part of the large operand run side by side.
  BatchGrid,
  ColumnGrid,
  RowGrid,
  BandGrid,
  SplitGrid,
  Cluster,
  Rounds,
  Serial,
  DepthWarps,
  RowWarps,
  ColumnWarps,
  InnerSerial,
  GroupUnroll,
  DepthUnroll,
  RowUnroll,
  PieceUnroll,
  ColumnUnroll,
  HighLanes,
  GroupLanes,
  DepthLanes,
  LowLanes,
  ColumnRun,
  DepthRun,
  // The digits of a matrix instruction's three loops.
  TileHalf,
  TileRowLanes,
  TileColumnLanes,
  TilePair,
  TileDepthLanes,
  TileDepthRun,
  // The remaining slots are axes and factors that are not yet divided.
  Rows,
  Columns,
  Groups,
  Depth,
  FeederDepth,
  FirstFactor
};
} // namespace

static LoopKind kindOf(unsigned L) {
  if (L <= Cluster)
    return L == Cluster ? LoopKind::Cluster : LoopKind::Grid;
  if (L == Rounds || L == Serial || L == InnerSerial || L >= Rows)
    return LoopKind::Serial;
  bool Threads = (L >= DepthWarps && L <= ColumnWarps) ||
                 (L >= HighLanes && L <= LowLanes) || L == TileRowLanes ||
                 L == TileColumnLanes;
  return Threads ? LoopKind::Thread : LoopKind::Unroll;
}

namespace {
struct ProductWriter {
  CommandWriter &Out;
  const Fragment &F;
  const Frame &Loops;
  const ProductTiling &C;
  const Contraction &Roles = *Loops.Products;
  bool Chained = Roles.has(Reduction::Feeder);
  /// The axis that warps and blocks share.
  Slot Long = Roles.lastKind() == Reduction::Total ? Groups : Depth;
  SmallVector<std::string> Deferred;

  const std::string &name(ValueId V) const { return Out.S.name(F.Origin[V]); }
  bool isOfResults(const Access &A) const {
    return A.movesAlong(Roles.Factors[Contraction::Rows]) &&
           A.movesAlong(Roles.Factors[Contraction::Columns]);
  }

  LoopWriter
  divideAmongBlocks(ValueId V,
                    const std::map<Factor, Factor> *StandsFor = nullptr);
  void divideAmongWarps(LoopWriter &W);
  void dealToLanes(LoopWriter &W, int64_t FeederRun);
  void dealToInstruction(LoopWriter &W, int64_t FeederRun, bool Multiplies);
  /// Hands the three loops of a tile to the instruction.
  void tensorize(LoopWriter &W, const auto &...Options) {
    W.rename(TileHalf, Rows);
    W.rename(TileColumnLanes, Columns);
    W.rename(TileDepthLanes, Depth);
    W.parallelize(kindOf);
    Out.run("tensorize", W.Name, StringRef(C.Instruction->Name), Options...);
  }
  void divideTile(LoopWriter W, Reduction::KindTy Kind, int64_t FeederRun = 0);
  void makeResident(LoopWriter &W);
  void divideStaged(LoopWriter W, Reduction::KindTy Kind, bool Feeds = false);
  void deferStaged(ValueId V, LoopWriter W, Reduction::KindTy Kind);
  void divideResults(LoopWriter &W);
  SmallVector<std::string> findStreamed() const;
  LoopWriter factor(LoopWriter &W, StringRef Suffix,
                    std::initializer_list<Slot> Slots);
  void divideRows(LoopWriter W);
  void divideLast(ValueId V, LoopWriter W);
  int64_t runOfFeeder(ValueId V) const;
  void run();
};
} // namespace

/// Merges \p V's factors by their roles, and leaves Rows and Columns as what
/// one block has.
LoopWriter
ProductWriter::divideAmongBlocks(ValueId V,
                                 const std::map<Factor, Factor> *StandsFor) {
  static constexpr Slot OfRole[] = {BatchGrid,   Rows,   Columns,
                                    PieceUnroll, Groups, Depth};
  LoopWriter W(Out, name(V));
  W.splitIntoFactors(F, Loops.Ids, V, FirstFactor, BatchGrid);
  bool Feeds = F[V].Opcode == Op::Reduce && V != Roles.Main;
  auto Place = [&](unsigned L) -> std::pair<Slot, size_t> {
    if (L < FirstFactor)
      return {BatchGrid, 0};
    Factor X = L - FirstFactor;
    if (Feeds && llvm::is_contained(Loops.Ids.factors(V, F[V].Axes), X))
      return {FeederDepth, 0};
    if (StandsFor && !StandsFor->contains(X))
      return {PieceUnroll, 0};
    X = StandsFor ? StandsFor->at(X) : X;
    for (auto [Role, List] : llvm::enumerate(Roles.Factors))
      if (const Factor *At = llvm::find(List, X); At != List.end())
        return {OfRole[Role], At - List.begin() + 1};
    llvm_unreachable("every factor has a role");
  };
  W.arrange([&](unsigned L) { return Place(L).first << 8 | Place(L).second; });
  for (auto &[L, Extent] : W.Loops)
    L = Place(L).first;
  W.mergeEquals();
  W.ensure(BatchGrid);

  bool Tiled = false;
  for (auto [Axis, Grid, Size] : {std::tuple(Rows, RowGrid, C.rows()),
                                  {Columns, ColumnGrid, C.columns()}}) {
    if (!W.has(Axis) || (Axis == Columns && Chained))
      continue;
    // Inside a tiled axis, a tile must have its full size for threads to tell
    // which block they are in.
    Expr Extent = W.extent(Axis);
    if (!Tiled && Extent.isConstant() && Extent.constant() <= Size)
      continue;
    W.rename(Axis, Grid);
    W.split(Grid, Size, Axis, /*KeepOuter=*/true);
    // Under a causal mask the last rows take longest, so they start first.
    if (Chained && C.Stages)
      Out.run("reverse", W.Name, W.find(Grid));
    Tiled = true;
  }
  W.arrange();
  return W;
}

/// Leaves the long axis as what one warp has in one iteration.
void ProductWriter::divideAmongWarps(LoopWriter &W) {
  SmallVector<std::pair<int64_t, Slot>> Digits = {
      {Long == Groups ? C.warpGroups() : C.warpDepth(), Long},
      {C.DepthWarps, DepthWarps},
      {C.Cluster, Cluster},
      {C.Splits, SplitGrid}};
  // What a mask leaves of a chain should spread over all blocks.
  if (Chained)
    std::rotate(&Digits[1], &Digits[2], Digits.end());
  W.rename(Long, Serial);
  // A fixed order may ask for more warps than the axis has tiles. Those split
  // off a single iteration would belong to no axis, and so not be reduced.
  for (auto [Size, To] : Digits)
    if (To == Long || W.extent(Serial) != 1)
      W.split(Serial, Size, To, /*KeepOuter=*/true);
  W.arrange();
}

/// A feeder's own depth takes the lanes that the columns have in the product
/// after it, so that each lane gets the elements that it needs there.
void ProductWriter::dealToLanes(LoopWriter &W, int64_t FeederRun) {
  Slot Across = FeederRun ? FeederDepth : Columns;
  W.deal(Across, FeederRun ? FeederRun : C.ColumnRun, ColumnRun);
  W.deal(Across, C.ColumnLanes, C.AlongDepth ? HighLanes : LowLanes);
  W.deal(Depth, C.DepthRun, DepthRun);
  W.deal(Depth, C.DepthLanes, DepthLanes);
  W.deal(Groups, C.GroupLanes, GroupLanes);
}

/// A sum's terms may come in any order. So the instruction's depth is made of
/// whichever digits let a lane load a run of neighbours.
void ProductWriter::dealToInstruction(LoopWriter &W, int64_t FeederRun,
                                      bool Multiplies) {
  constexpr int64_t Pair = Tile::Columns / Tile::ColumnLanes,
                    Halves = Tile::Rows / Tile::RowLanes;
  Slot Tall = Chained ? Rows : Columns,
       Wide = FeederRun ? Depth
              : Chained ? Columns
                        : Rows,
       Deep = FeederRun ? FeederDepth : Depth;
  W.deal(Columns, FeederRun ? 1 : C.ColumnRun, ColumnRun);
  W.deal(Tall, Tile::RowLanes, TileRowLanes);
  Multiplies ? W.deal(Tall, Halves, TileHalf)
             : W.unroll(Tall, Halves, TileHalf);
  W.deal(Wide, Pair, TilePair);
  // A lane's sums in two of a feeder's tiles are its run in the next product.
  if (FeederRun)
    W.deal(Wide, Tile::Right / Pair, DepthRun);
  W.deal(Wide, Tile::ColumnLanes, TileColumnLanes);
  W.deal(Deep, Tile::Right, TileDepthRun);
  W.deal(Deep, (FeederRun ? FeederRun : C.DepthRun) / Tile::Right,
         FeederRun ? ColumnRun : DepthRun);
  W.deal(Deep, Tile::ColumnLanes, TileDepthLanes);
}

/// Deals a warp's tile to its lanes. \p FeederRun is set for a feeder and for
/// what follows its layout.
void ProductWriter::divideTile(LoopWriter W, Reduction::KindTy Kind,
                               int64_t FeederRun) {
  constexpr int64_t MaxFeederElements = 64;
  bool Multiplies = C.Instruction &&
                    (Kind == Reduction::Product || Kind == Reduction::Feeder);
  C.Instruction ? dealToInstruction(W, FeederRun, Multiplies)
                : dealToLanes(W, FeederRun);
  W.unroll(Rows, C.RowUnroll, RowUnroll);
  W.deal(Rows, C.RowWarps, RowWarps);
  W.unroll(Columns, C.ColumnUnroll, ColumnUnroll);
  W.deal(Columns, C.ColumnWarps, ColumnWarps);
  W.unroll(Depth, C.DepthUnroll, DepthUnroll);
  if (FeederRun) {
    int64_t Elements = C.Instruction
                           ? MaxFeederElements
                           : 4 * MaxFeederElements /
                                 (C.RowUnroll * C.DepthRun * C.DepthUnroll);
    W.unroll(FeederDepth, std::max<int64_t>(Elements / FeederRun, 1),
             ColumnUnroll);
  }
  // A total lacks the depth, and a serial loop there would only be in its way.
  for (auto &[L, Extent] : W.Loops)
    if (L >= Rows)
      L = L >= Depth && Kind != Reduction::Total ? InnerSerial : GroupUnroll;

  if (!Multiplies)
    return W.parallelize(kindOf);
  W.merge(TileHalf, TileRowLanes);
  W.merge(TileColumnLanes, TilePair);
  W.merge(TileDepthLanes, TileDepthRun);
  tensorize(W);
}

/// Numbers the tiles, and has the resident blocks take them in turn.
void ProductWriter::makeResident(LoopWriter &W) {
  if (!C.Resident)
    return;
  W.split(ColumnGrid, C.Band, BandGrid);
  for (Slot Next : {ColumnGrid, RowGrid, BandGrid})
    W.merge(BatchGrid, Next);
  W.rename(BatchGrid, Rounds);
  W.split(Rounds, C.Resident, BatchGrid, /*KeepOuter=*/true);
}

/// Deals a block's tile to its warpgroups. What does not multiply gets the
/// layout of the sums, of a feeder's if it \p Feeds.
void ProductWriter::divideStaged(LoopWriter W, Reduction::KindTy Kind,
                                 bool Feeds) {
  bool Multiplies = Kind == Reduction::Product || Kind == Reduction::Feeder;
  // The pairs of four lanes fill no sector unless their elements are wide, so
  // narrow ones are worth an exchange that makes whole vectors.
  bool Narrow = llvm::any_of(Loops.Accesses, [&](const Access &A) {
    return A.ElementBytes <= 2 && isOfResults(A);
  });
  int64_t Run =
      Chained || C.Turned || !Narrow ? Tile::Columns / Tile::ColumnLanes : 8;
  Slot Tall = C.Turned ? Columns : Rows, Wide = Feeds      ? Depth
                                                : C.Turned ? Rows
                                                           : Columns;
  makeResident(W);
  W.deal(Tall, Tile::Rows * C.Instruction->Warps, TileHalf);
  W.deal(Wide,
         Feeds      ? C.DepthLanes
         : C.Turned ? C.RowLanes
                    : C.ColumnLanes,
         TileColumnLanes);
  W.deal(Tall, C.RowUnroll * C.ColumnUnroll, RowUnroll);
  W.deal(Tall, C.RowWarps * C.ColumnWarps, RowWarps);
  if (Multiplies) {
    Slot Deep = Feeds ? FeederDepth : Depth;
    W.deal(Deep,
           Feeds ? llvm::alignTo(W.extent(Deep).max(), C.Instruction->depth())
                 : C.DepthLanes,
           TileDepthLanes);
  } else {
    W.rename(TileHalf, HighLanes);
    W.split(HighLanes, Tile::RowLanes, TileRowLanes);
    W.split(HighLanes, Tile::Rows / Tile::RowLanes, TileHalf);
    W.rename(TileColumnLanes, ColumnUnroll);
    W.split(ColumnUnroll, Run, TilePair);
    W.split(ColumnUnroll, Tile::ColumnLanes, TileColumnLanes);
  }
  // What is left of the axes has one iteration, or is none of the tensor's own.
  for (auto &[L, Extent] : W.Loops)
    if (L >= Rows)
      L = Kind == Reduction::Total ? GroupUnroll : InnerSerial;
  if (!Multiplies)
    return W.parallelize(kindOf);
  tensorize(W, Out.named("stages", Expr(C.Stages)),
            Out.named("run", Expr(Run)));
}

/// Stores each block's share of the reduction \p V, for a second kernel.
void ProductWriter::deferStaged(ValueId V, LoopWriter W,
                                Reduction::KindTy Kind) {
  FactorList Over = Loops.Ids.factors(V, F[V].Axes);
  auto IfReduced = [&](Contraction::Role Role, Slot Which) {
    return isSubset(Roles.Factors[Role], Over) ? Which : FirstFactor;
  };
  divideStaged(Kind == Reduction::Product
                   ? factor(W, "_block", {Serial, Depth})
                   : factor(W, "_block",
                            {IfReduced(Contraction::Rows, Rows),
                             IfReduced(Contraction::Columns, Columns)}),
               Kind);
  Deferred.push_back(name(V));
}

/// Deals the block's results to its threads as one axis.
void ProductWriter::divideResults(LoopWriter &W) {
  constexpr int64_t MaxRun = 8;
  if (C.Stages)
    return divideStaged(W, Reduction::OfResults);
  W.merge(Rows, Columns);
  int64_t Count = W.extent(Rows).constant();
  if (Count >= MaxRun * C.block())
    W.split(Rows, MaxRun, ColumnRun);
  // A fixed order may leave the sums fewer warps than this, and an instruction
  // needs whole ones.
  if (Count > Target::WarpSize)
    Count = llvm::alignTo(Count, Target::WarpSize);
  W.split(Rows, std::min(Count, C.block()), LowLanes);
  W.rename(Rows, ColumnUnroll);
  W.parallelize(kindOf);
}

/// Has the block's warps reduce whole rows of the small operand.
void ProductWriter::divideRows(LoopWriter W) {
  constexpr int64_t Run = 8, RowsOfWarp = 4, MaxUnroll = 4;
  W.merge(Groups, Depth);
  int64_t Count = W.extent(Rows).constant(),
          Warps = std::min(nextPowerOfTwo(divideCeil(Count, RowsOfWarp)),
                           C.warps());
  W.unroll(Rows, divideCeil(Count, Warps), RowUnroll);
  W.deal(Rows, Warps, RowWarps);
  int64_t Each = Target::WarpSize * Run * C.warps() / Warps,
          Length = Out.S.sizes().extentHint(W.extent(Groups));
  // With the product's own digits and no loop, the two share their loads.
  bool Alike = !C.Instruction && C.DepthLanes == Target::WarpSize &&
               Count <= RowsOfWarp && C.DepthRun <= Run &&
               C.DepthWarps == C.warps() && Length <= C.warpDepth() * C.warps();
  W.deal(Groups, Alike ? C.DepthRun : Run, DepthRun);
  W.deal(Groups, Target::WarpSize, DepthLanes);
  W.unroll(Groups,
           Alike ? C.DepthUnroll
                 : std::min<int64_t>(divideCeil(Length, Each),
                                     Count > 4 * C.warps() ? 1 : MaxUnroll),
           DepthUnroll);
  W.deal(Groups, C.warps() / Warps, DepthWarps);
  W.rename(Groups, InnerSerial);
  W.rename(Rows, RowUnroll);
  W.rename(Columns, ColumnUnroll);
  W.parallelize(kindOf);
}

/// Makes a reduction over the loops in \p Slots, which \p W then lacks.
LoopWriter ProductWriter::factor(LoopWriter &W, StringRef Suffix,
                                 std::initializer_list<Slot> Slots) {
  AxisList Chosen;
  for (auto [At, L] : llvm::enumerate(W.Loops))
    if (llvm::is_contained(Slots, L.first))
      Chosen.push_back(At);
  LoopWriter Partial = W;
  Partial.Name = Out.make("rfactor", W.Name, Suffix, Chosen);
  llvm::erase_if(W.Loops,
                 [&](auto &L) { return llvm::is_contained(Slots, L.first); });
  return Partial;
}

/// Each warp sums its share of the long axis. Those sums are added up by the
/// threads that have the results, and then across the cluster or the grid.
void ProductWriter::divideLast(ValueId V, LoopWriter W) {
  divideTile(factor(W, "_warp", {Serial, Long}), Roles.lastKind());
  W.rename(DepthWarps, DepthUnroll);
  W.rename(Depth, GroupUnroll);
  divideResults(W);
  if (C.Splits == 1)
    return;
  factor(W, "_block", {Cluster, DepthUnroll});
  Deferred.push_back(name(V));
}

/// The neighbours along its own depth that a lane of the feeder \p V loads.
int64_t ProductWriter::runOfFeeder(ValueId V) const {
  FactorList Own = Loops.Ids.factors(V, F[V].Axes);
  int64_t Run = 1, Length = Out.S.sizes().extentHint(Loops.extent(Own));
  double Most = 0;
  for (const Access &A : Loops.Accesses)
    if (A.movesAlong(Own) && !A.movesAlong(Roles.Factors[Contraction::Rows]) &&
        A.Bytes > Most) {
      Most = A.Bytes;
      Run = fullVector(A);
    }
  int64_t Lanes = C.Instruction ? Tile::ColumnLanes : C.ColumnLanes;
  while (Run > 1 && Length % (Run * Lanes))
    Run /= 2;
  return std::max<int64_t>(Run, C.Instruction ? Tile::Right : 1);
}

SmallVector<std::string> ProductWriter::findStreamed() const {
  SmallVector<std::string> Streamed;
  // A block that is alone has registers to load one operand of its epilogue
  // while it multiplies.
  if (C.Stages && !Chained && C.BlocksPerSM == 1 && C.Splits == 1)
    for (const Access &A : Loops.Accesses)
      if (!A.IsStore && A.ElementBytes <= 2 && isOfResults(A))
        return {name(A.Tensor)};
  if (const Access *Large = C.ReadsOnce ? Loops.largeOperand() : nullptr)
    for (const Access &A : Loops.Accesses)
      if (!A.IsStore && A.Bytes * 4 >= Large->Bytes &&
          A.movesAlong(Roles.Factors[Contraction::Depth]) &&
          !A.movesAlong(Roles.Factors[Contraction::Rows]) &&
          (Chained || A.movesAlong(Roles.Factors[Contraction::Columns])) &&
          !llvm::is_contained(Streamed, name(A.Tensor)))
        Streamed.push_back(name(A.Tensor));
  return Streamed;
}

void ProductWriter::run() {
  LoopWriter Main = divideAmongBlocks(Roles.Main);
  for (const Contraction::Result &R : Roles.Results)
    if (F[R.V].Opcode != Op::Reduce && !R.Late && C.Splits == 1) {
      LoopWriter W = R.StandsFor ? divideAmongBlocks(R.V, &*R.StandsFor)
                                 : Main.copyTo(name(R.V));
      divideResults(W);
    }
  for (const Reduction &R : Roles.Reductions)
    if (R.Kind == Reduction::OfRows)
      divideRows(Main.copyTo(name(R.V)));
    else if (R.Kind == Reduction::OfResults)
      deferStaged(R.V, Main.copyTo(name(R.V)), R.Kind);
  divideAmongWarps(Main);

  // Each takes its leader's loops before any is divided further.
  std::vector<std::tuple<Reduction, LoopWriter, int64_t>> Writers;
  std::optional<size_t> Feeder;
  for (const Reduction &R : Roles.Reductions)
    if (R.Kind == Reduction::Feeder) {
      Feeder = Writers.size();
      Writers.emplace_back(R, divideAmongBlocks(R.V), runOfFeeder(R.V));
      divideAmongWarps(std::get<1>(Writers.back()));
    }
  for (const Reduction &R : Roles.Reductions)
    if (R.Kind == Reduction::OfGroup && Feeder) {
      auto [Leader, W, Run] = Writers[*Feeder];
      Writers.emplace_back(R, W.copyTo(name(R.V)), Run);
    } else if (R.Kind > Reduction::Feeder && R.Kind <= Reduction::Total) {
      Writers.emplace_back(R, Main.copyTo(name(R.V)), 0);
    }
  for (auto &[R, W, Run] : Writers)
    if (C.Stages)
      C.Splits > 1 ? deferStaged(R.V, W, R.Kind) : divideStaged(W, R.Kind, Run);
    else
      R.Kind == Roles.lastKind() ? divideLast(R.V, W)
                                 : divideTile(W, R.Kind, Run);

  SmallVector<std::string> Recomputed, Streamed = findStreamed();
  for (ValueId V = 0; V < F.size(); ++V)
    if (F[V].Opcode != Op::Input && !isCollective(F[V]) &&
        (F.IsResult[V] || !name(V).starts_with('_')))
      Recomputed.push_back(name(V));
  Out.runOnAll("recompute", Recomputed);
  Out.runOnAll("stream", Streamed);
  Out.runOnAll("defer", Deferred);
  Out.run("inline_most");
}

void weft::writeProductTiling(CommandWriter &Out, const Fragment &F,
                              const Frame &Loops, const ProductTiling &C) {
  ProductWriter{Out, F, Loops, C}.run();
}
