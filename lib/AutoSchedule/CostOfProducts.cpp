//===- CostOfProducts.cpp - How long a contraction takes ------------------===//
#include "Search.h"
#include "weft/AutoSchedule/ProductTiling.h"
#include "weft/IdModel/Boxes.h"
#include "llvm/ADT/DenseMap.h"

using namespace weft;
using Reduction = Contraction::Reduction;
using enum Contraction::Role;

/// Roughly the instructions for an element of \p Roots, back to loads and sums.
static double workOf(const Fragment &F, const VaryingFactors &Varying,
                     ArrayRef<ValueId> Roots) {
  std::vector<bool> Needed(F.size());
  for (ValueId V : Roots)
    Needed[V] = true;
  double Work = 0;
  for (ValueId V = F.size(); V--;) {
    if (!Needed[V] || F[V].Opcode == Op::Reduce)
      continue;
    // Pairs of narrow floats need no conversions between their ops.
    bool Rounds = F[V].Opcode == Op::Cast && F[V].Type >= DType::F16 &&
                  F[F[V].Operands[0]].Type == DType::F32;
    if (isElementwise(F[V].Opcode) && !widens(F.Nodes, V) && !Rounds)
      Work += costOf(F.Nodes, V);
    // What a broadcast repeats further down is shared by many elements.
    for (ValueId Operand : F[V].Operands)
      Needed[Operand] = Needed[Operand] || !isElementwise(F[V].Opcode) ||
                        Varying[Operand].size() == Varying[V].size();
  }
  return Work;
}

/// Whether the condition \p V compares a position with a size, as that does
/// which ends the last chunk.
static bool onlyPads(const Fragment &F, ValueId V) {
  const Node &N = F[sourceOf(F.Nodes, V)];
  return N.Opcode == Op::Less &&
         llvm::is_contained({Op::Constant, Op::Size},
                            F[sourceOf(F.Nodes, N.Operands[1])].Opcode);
}

static const MatrixInstruction *findInstruction(const Fragment &F,
                                                const Frame &Loops,
                                                const VaryingFactors &Varying) {
  const Contraction &C = *Loops.Products;
  auto Fits = [&](const MatrixInstruction &I, const Reduction &R) {
    if (R.Kind != Reduction::Product && R.Kind != Reduction::Feeder)
      return true;
    ValueId Product = summedProduct(F.Nodes, R.V);
    if (Product == NoValue || F[Product].Type != I.sums())
      return false;
    ArrayRef<ValueId> Operands = F[Product].Operands;
    FactorList Across =
        R.Kind == Reduction::Feeder ? C.Factors[Depth] : C.Factors[Columns];
    auto IsSmall = [&](unsigned Side) {
      return common(Varying[Operands[Side]], Across).empty() &&
             common(Varying[Operands[!Side]], C.Factors[Rows]).empty();
    };
    return (IsSmall(0) || IsSmall(1)) && llvm::all_of(Operands, [&](ValueId V) {
             return isExactIn(F.Nodes, V, I.Operands) &&
                    isSameSet(Loops.Ids.factors(V), Loops.Ids.factors(R.V));
           });
  };
  for (const MatrixInstruction &I : MatrixInstructions)
    if (!I.isStaged() &&
        llvm::all_of(C.Reductions, [&](auto &R) { return Fits(I, R); }))
      return &I;
  return nullptr;
}

ProductProblem::ProductProblem(const TilingProblem &P, const Coefficients &K)
    : TilingProblem(P), K(K) {
  // A second kernel has the sums alone, each at its own position.
  MaySplit &= !Roles.readsAcrossPieces() && !RowStatistics;
  auto Extent = [&](ArrayRef<Factor> Factors) {
    return Sizes.extentHint(Loops.extent(Factors));
  };
  for (auto [Role, Length] : llvm::enumerate(
           std::array{&Batch, &Rows, &Columns, &Pieces, &Groups, &Depth}))
    *Length = Extent(Roles.Factors[Role]);

  VaryingFactors Varying(F.Nodes, Loops.Ids);
  Instruction = findInstruction(F, Loops, Varying);
  Staged = findStaged();
  ArrayRef<ValueId> Sides = F[summedProduct(F.Nodes, Roles.Main)].Operands;
  LargeWork = workOf(F, Varying, Sides[Roles.Large]);
  SmallWork = workOf(F, Varying, Sides[!Roles.Large]);
  SmallVector<ValueId> Epilogue;
  for (const Contraction::Result &R : Roles.Results)
    if (!R.Late)
      Epilogue.push_back(R.V);
  for (auto [V, Kind] : Roles.Reductions)
    if (Kind == Reduction::OfResults) {
      Epilogue.append(F[V].Operands);
      ResultStatistics += F[V].Operands.size();
    } else if (Kind == Reduction::Feeder) {
      FeederDepth += Extent(Loops.Ids.factors(V, F[V].Axes));
    }
  constexpr double CombineWork = 3;
  ResultWork = workOf(F, Varying, Epilogue) + CombineWork * ResultStatistics;
  for (const Node &N : F.Nodes)
    Masked |= FeederDepth && N.Opcode == Op::Select && N.Type >= DType::F16 &&
              !onlyPads(F, N.Operands[0]);

  // What a word packs does not move the address.
  const FactorList &Inner = Roles.Factors[Contraction::Depth],
                   &Across = Roles.Factors[Contraction::Columns];
  if (const Access *Large = Loops.largeOperand()) {
    auto Packed = [&](FactorList Factors) -> int64_t {
      llvm::erase_if(Factors, [&](Factor X) { return Large->stride(X); });
      return Extent(Factors) <= 16 ? llvm::bit_floor(uint64_t(Extent(Factors)))
                                   : 1;
    };
    auto [Innermost, Stride] = Large->Strides.back();
    AlongDepth = !llvm::is_contained(Across, Innermost);
    DepthRun = Packed(Inner);
    ColumnRun = Packed(Across);
    if (Stride == 1 && (!AlongDepth || llvm::is_contained(Inner, Innermost)))
      (AlongDepth ? DepthRun : ColumnRun) *= fullVector(*Large);
  }
  // Strides and fusion may change with the batch, so a fixed order assumes the
  // usual layout: whole vectors along the depth, or along a chain's columns.
  if (FixedOrder) {
    AlongDepth = !FeederDepth;
    DepthRun = 1;
    (AlongDepth ? DepthRun : ColumnRun) =
        Target::VectorBytes /
        sizeOf(Instruction ? Instruction->Operands : F[Sides[0]].Type);
  }

  double Results = double(Batch) * Rows * Columns;
  llvm::SmallDenseMap<ValueId, double> Counted;
  for (const Access &A : Loops.Accesses) {
    // Several accesses may take slices of one tensor, but no more than it has.
    double Whole =
        double(A.ElementBytes) * Sizes.extentHint(product(F[A.Tensor].Extents));
    if ((Counted[A.Tensor] += A.Bytes) > Whole)
      continue;
    Bytes += A.Bytes;
    if (A.movesAlong(Roles.Factors[Contraction::Rows]) && A.movesAlong(Across))
      ResultBytes +=
          std::max(A.ElementBytes * K.ReusedOperandWeight,
                   std::min<double>(A.ElementBytes, A.Bytes / Results));
    if (A.IsStore ||
        !A.movesAlong(Roles.factors({Contraction::Groups, Contraction::Depth})))
      continue;
    double Each = A.Bytes / (double(Batch) * Groups * Depth);
    if (A.movesAlong(Across) ||
        (FeederDepth && !A.movesAlong(Roles.Factors[Contraction::Rows])))
      LargeBytes += Each / (Columns * Pieces);
    else
      SmallBytes += Each / Rows;
  }
  LargeBytes = std::clamp(LargeBytes, 0.25, 64.0);
}

double ProductProblem::tiles(const ProductTiling &C) const {
  return double(Batch) * divideCeil(Rows, C.rows()) *
         divideCeil(Columns, C.columns());
}

int64_t ProductProblem::tilesToSum(const ProductTiling &C) const {
  return Grouped ? divideCeil(Groups, C.warpGroups())
                 : divideCeil(Depth, C.warpDepth());
}

double ProductProblem::liveSteps(const ProductTiling &C) const {
  return std::ceil(liveShare() * divideCeil(tilesToSum(C), C.ways()));
}

namespace {
/// What one warp does in one iteration, and afterwards.
struct WarpEffort {
  double Instructions, Multiplies = 0, Wavefronts;
  double LargeBytes, SmallBytes;
  double Sums, Registers, Finish;
  bool HalfLines;
};
} // namespace

static WarpEffort effortOf(const ProductProblem &P, const ProductTiling &C) {
  constexpr double Lanes = Target::WarpSize, Line = 128, Word = 4,
                   Vector = Target::VectorBytes;
  constexpr double FixedRegisters = 22, MaxSmallRegisters = 32,
                   LoopInstructions = 10;
  double Deep = C.warpDepth() * C.warpGroups(),
         Wide = C.warpColumns() * P.Pieces,
         Tall = std::min(C.warpRows(), P.Rows);
  WarpEffort E{.LargeBytes = Deep * Wide * P.LargeBytes,
               .SmallBytes = Deep * Tall * P.SmallBytes};

  // A lane's elements of each operand, and the loads that bring them.
  double Large = Deep * (Wide * P.Products + P.FeederDepth) / Lanes,
         Small = C.Instruction ? Deep * C.warpRows() / Lanes
                               : Deep * C.warpRows() * C.ColumnLanes / Lanes;
  double Element = P.LargeBytes * Wide / (Wide * P.Products + P.FeederDepth),
         Run = C.AlongDepth ? C.DepthRun : C.ColumnRun,
         Width = std::clamp(Run * Element, 1.0, Vector),
         Adjacent = Width * (C.AlongDepth    ? C.DepthLanes * C.GroupLanes
                             : C.Instruction ? MatrixInstruction::RowLanes
                                             : C.ColumnLanes);
  double SmallWidth = std::clamp(C.DepthRun * P.SmallBytes, 1.0, Vector),
         LargeLoads = E.LargeBytes / Lanes / Width,
         SmallLoads = Small * P.SmallBytes / SmallWidth;
  double SmallLines =
      std::clamp(C.DepthRun * P.SmallBytes * C.DepthLanes / Line, 1.0, Lanes);
  E.Wavefronts =
      LargeLoads * Lanes * Width / std::min(Adjacent, Line) +
      SmallLoads * SmallLines * (C.Instruction ? std::min(Tall, 8.0) : 1);

  E.HalfLines = C.Instruction && Adjacent < Line && !P.FeederDepth;
  E.Instructions =
      LoopInstructions + LargeLoads + SmallLoads + Small * P.SmallWork;
  double Shuffles = 0;
  if (C.Instruction) {
    E.Sums = Wide * P.Products * C.warpRows() / Lanes;
    E.Multiplies = Large * Lanes * C.warpRows();
    E.Instructions +=
        Large * (P.LargeWork * P.K.PairedInstructions + 0.5 * !C.AlongDepth) +
        E.Multiplies / (16 * 8 * 16);
  } else {
    E.Sums = Wide / C.ColumnLanes * P.Products * C.warpRows();
    E.Instructions += Large * (P.LargeWork + (Element < Word) + C.warpRows());
    Shuffles = 2 * std::log2(P.Grouped ? C.GroupLanes : C.DepthLanes) * E.Sums;
    if (P.Grouped)
      E.Instructions +=
          E.Sums * C.GroupUnroll * (1 + 2 * std::log2(C.DepthLanes));
  }
  if (P.FeederDepth) {
    // Half of an instruction's rows are often idle, and hold nothing.
    E.Sums *= C.Instruction && P.Rows <= MatrixInstruction::RowLanes ? 0.5 : 1;
    E.Instructions +=
        3 * E.Sums + (C.Instruction ? 0 : 2 * Small * std::log2(C.ColumnLanes));
    Small = Tall * P.FeederDepth / (C.Instruction ? Lanes : C.ColumnLanes);
  }
  E.Registers =
      FixedRegisters + E.LargeBytes / Lanes / Word +
      std::min(Small * std::max(P.SmallBytes, 2.0) / Word, MaxSmallRegisters) +
      E.Sums * (P.Grouped ? 1.5 : 1);
  E.Finish = Shuffles + E.Sums * 2;
  return E;
}

double weft::smoothMaximum(std::initializer_list<double> Limits) {
  double Sum = 0;
  for (double Limit : Limits)
    Sum += Limit * Limit * Limit * Limit;
  return std::sqrt(std::sqrt(Sum));
}

/// The shared memory through which the warps and the blocks of \p C add up.
static double sharedBytes(const ProductProblem &P, const ProductTiling &C) {
  int64_t Rows = std::min<int64_t>(
      C.rows(),
      llvm::alignTo(P.Rows, C.Instruction ? MatrixInstruction::Columns : 1));
  double Tile = 4.0 * C.columns() * P.Pieces;
  // In a chain, the maxima and the divisors are small until they are sent.
  double InBlock = C.DepthWarps * Rows * Tile *
                   (P.FeederDepth ? 1.1 : P.LastReductions),
         Sent = std::max(std::min(Rows, P.Rows) * Tile, 4.0 * C.block()) *
                P.LastReductions * (P.FeederDepth ? 2 : 1);
  return InBlock + (C.Cluster > 1 ? 1.25 * C.Cluster * Sent : 0);
}

void ProductProblem::estimate(ProductTiling &C) const {
  // A loop that streams has its next loads in flight, and so spills sooner.
  constexpr double MaxRegisters = 224, MaxInLoop = 176, ReservedShared = 2048;
  if (C.Stages)
    return estimateStaged(C);
  WarpEffort E = effortOf(*this, C);
  C.Registers = llvm::alignTo(uint64_t(E.Registers), 8);
  // The lowering keeps some room for the exchanges of reductions.
  double Shared = sharedBytes(*this, C) + ReservedShared;
  C.BlocksPerSM = C.blocksThatFit(T, C.block(), Shared);
  int64_t Steps =
      liveSteps(C) * (Grouped ? divideCeil(Depth, C.warpDepth()) : 1);
  C.ReadsOnce = Rows <= C.rows() && C.RowWarps == 1;
  C.Blocks = tiles(C) * C.Cluster * C.Splits;
  C.Fits =
      C.Registers <= (Steps > 1 && !FeederDepth ? MaxInLoop : MaxRegisters) &&
      C.BlocksPerSM && Shared <= T.sharedPerBlock() * 0.7;
  if (!C.Fits) {
    C.Micros = 1e12 * C.rows() * C.columns() * C.warpDepth() * C.ways();
    C.BlocksPerSM = 1;
    return;
  }

  // Each block computes the statistics of its rows over their whole length.
  double Tall = std::min(C.rows(), Rows), Results = Tall * C.columns() * Pieces,
         Statistic = RowStatistics * Tall * Groups * Depth;
  double PerResult = ResultWork + LastReductions * (FeederDepth ? 8 : 2) *
                                      (C.DepthWarps + 3 * (C.Cluster - 1));
  double Finish = K.ProductFixedInstructions + E.Finish +
                  Statistic * K.StatisticInstructions / C.block() +
                  std::ceil(Results / C.block()) * PerResult,
         Instructions = Steps * E.Instructions + Finish;
  double BlockBytes =
      Steps * C.DepthWarps * E.LargeBytes * C.ColumnWarps +
      K.SmallOperandWeight *
          (Statistic * SmallBytes + Steps * C.DepthWarps * E.SmallBytes *
                                        C.RowWarps * std::sqrt(C.ColumnWarps));
  double Strip = LargeBytes / Products *
                 (C.AlongDepth ? C.warpDepth() * C.warpGroups() * C.DepthWarps
                               : C.columns());
  if (FeederDepth)
    Strip = E.LargeBytes * C.DepthWarps;
  double DRAMBytes =
      Bytes * liveShare() *
      (1 + (FeederDepth ? K.ChainStripBytes : K.ProductStripBytes) / Strip +
       E.HalfLines * K.HalfLineOverhead);
  if (C.Splits > 1)
    DRAMBytes +=
        C.Blocks * Results * 8 * LastReductions * (FeederDepth ? 2 : 1);

  double DRAM = T.share(T.Card.DRAMBytes),
         Issue = T.share(T.Card.WarpInstructions),
         Transfer = BlockBytes / (DRAM * K.ProductPortRate),
         Busiest = std::ceil(Company * C.Blocks /
                             multiprocessorsFor(C.Cluster, T, K)),
         Warps = Busiest * C.warps();
  double Life = Steps * K.ProductMemoryLatency +
                Transfer * (Steps > 1 ? K.LoopTransferShare : 1) +
                Instructions * (FeederDepth ? K.ChainInstructionLatency
                                            : K.ProductInstructionLatency) +
                RowStatistics * K.StatisticLatency +
                (C.Cluster > 1) * K.ProductClusterLatency;
  double Limit = smoothMaximum(
      {Company * DRAMBytes / (DRAM * K.ProductDRAMRate * T.Multiprocessors),
       Busiest * Transfer, Warps * Instructions / (Issue * K.ProductIssueRate),
       Warps * Steps * E.Multiplies / (Issue * T.tensorRate() * K.TensorRate),
       Warps * Steps * E.Wavefronts / (Issue * K.ProductWavefrontRate),
       std::ceil(Busiest / C.BlocksPerSM) * Life});
  C.Micros = K.ProductLaunchTime + Limit +
             (C.Cluster - 1) * Results * LastReductions / C.block() *
                 K.ReceivedSumTime +
             (C.Splits > 1) * K.ProductSplitTime +
             std::log2(C.Splits) * K.SplitDoublingTime +
             (Busiest > C.BlocksPerSM && !FeederDepth ? Life : Life / Steps) *
                 K.TailShare;
}
