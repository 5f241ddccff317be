//===- CostModel.cpp - How long a tiling takes ----------------------------===//
#include "weft/AutoSchedule/CostModel.h"
#include "llvm/Support/MathExtras.h"
#include <cmath>

using namespace weft;
using llvm::divideCeil;

/// The bytes that DRAM moves in a microsecond.
static double dramRate(const Target &T) {
  return T.share(T.Card.DRAMBytes) * T.Multiprocessors;
}

static double smoothMax(double Power, std::initializer_list<double> Times) {
  double Sum = 0;
  for (double Time : Times)
    Sum += std::pow(Time, Power);
  return std::pow(Sum, 1 / Power);
}

/// A tensor's depth is the number of reductions that must end, one after
/// another, before it can be computed.
static std::vector<unsigned> findDepths(const Fragment &F) {
  std::vector<unsigned> Depth(F.size());
  for (ValueId V = 0; V < F.size(); ++V)
    for (ValueId Operand : F[V].Operands)
      Depth[V] = std::max(Depth[V],
                          Depth[Operand] + (F[Operand].Opcode == Op::Reduce));
  return Depth;
}

std::vector<bool> weft::findKeptTensors(const Fragment &F, const Frame &Loops,
                                        unsigned *LiveBytes) {
  // A tensor is computed at the depth of its first reader.
  std::vector<unsigned> Depth = findDepths(F), First(F.size(), ~0u),
                        Last(F.size());
  std::vector<bool> Kept(F.size());
  for (ValueId V = F.size(); V--;) {
    const Node &N = F[V];
    if (isAnchor(F, V))
      First[V] = Depth[V];
    bool InRow = Loops.Roles[V].HasInner &&
                 (!isCollective(N) || N.Opcode == Op::Scan),
         Live = Last[V] > First[V],
         Repeats = Loops.Roles[V].Recomputed || isView(N.Opcode);
    // A computed value takes a whole register, but loaded ones stay packed.
    if (LiveBytes && InRow && Live && N.Opcode == Op::Input)
      *LiveBytes += sizeOf(N.Type);
    else if (LiveBytes && InRow && Live && !N.Operands.empty() && !Repeats)
      *LiveBytes += std::max(sizeOf(N.Type), 4u);
    Kept[V] = InRow && !isCollective(N) && (Kept[V] || Live);
    for (ValueId Operand : N.Operands) {
      First[Operand] = std::min(First[Operand], First[V]);
      Last[Operand] = std::max({Last[Operand], First[V] == ~0u ? 0 : First[V],
                                Repeats ? Last[V] : 0});
      Kept[Operand] = Kept[Operand] || Kept[V];
    }
  }
  return Kept;
}

static bool hasConflict(const Frame &Loops) {
  return llvm::any_of(Loops.Accesses,
                      [&](auto &A) { return Loops.conflicts(A); });
}

bool weft::mayBeBetterCut(const Frame &Loops) {
  return Loops.LateReductions ||
         (Loops.Reductions && (!Loops.canSplit() || hasConflict(Loops)));
}

bool weft::isSlowerThanTwoPasses(const Tiling &Best, const Frame &Loops,
                                 const Target &T, const Coefficients &K) {
  // Two kernels would access these rows no better, and would read them twice.
  if (Best.AlongInner && Best.Cluster == 1 && Best.Keep != Tiling::Nowhere &&
      !Best.Persistent && !hasConflict(Loops))
    return false;
  std::map<std::pair<ValueId, bool>, double> Bytes;
  for (const Frame::Access &A : Loops.Accesses) {
    double &Moved = Bytes[{A.Tensor, A.IsStore}];
    Moved = std::max(Moved, A.Bytes * (A.IsStore ? 1 : 2));
  }
  double Total = llvm::sum_of(llvm::make_second_range(Bytes));
  return Best.Micros > K.TwoPassCost * Total / dramRate(T) +
                           3 * (K.LaunchTime + K.SecondKernelTime);
}

CostModel::CostModel(const TilingProblem &P, const Coefficients &K)
    : TilingProblem(P), K(K) {
  countWork();
  std::map<std::pair<ValueId, bool>, double> Moved;
  for (const Frame::Access &A : Loops.Accesses) {
    double Whole = Sizes.extentHint(product(F[A.Tensor].Extents));
    MostElements = std::max<int64_t>(MostElements, Whole);
    double &Sum = Moved[{A.Tensor, A.IsStore}];
    Sum = std::min(Sum + A.Bytes, Whole * A.ElementBytes);
    if (Loops.isLarge(A))
      Widest = std::max(Widest, fullVector(A));
  }
  Bytes = llvm::sum_of(llvm::make_second_range(Moved));
}

/// The instructions that \p V takes for one element.
static double instructionsOf(const Fragment &F, const IdModel &Ids, ValueId V,
                             const Coefficients &K) {
  const Node &N = F[V];
  switch (N.Opcode) {
  case Op::Random:
    return K.RandomInstructions;
  case Op::Concatenate:
  case Op::Pad:
    return N.Operands.size() - 1;
  case Op::Reduce:
  case Op::Scan: {
    double Tuple = N.Combine == Combiner::Moments ? K.MomentsInstructions
                                                  : K.TupleCombineInstructions;
    return (N.Operands.size() == 1 ? 1 : Tuple) *
           (N.Opcode == Op::Scan ? 2 : 1);
  }
  default:
    // Positions that come from floats are converted slowly, unless they are
    // exact.
    if (N.Opcode == Op::Cast && N.Type == DType::I64 &&
        isFloat(F[N.Operands[0]].Type))
      return exactPosition(F.Nodes, V, Ids.index(V)) ? 0
                                                     : K.PositionInstructions;
    return isElementwise(N.Opcode) ? costOf(F.Nodes, V) : 0;
  }
}

/// The factors of the loops along which each value changes. One that has other
/// factors is wanted at new positions only where its readers are.
static std::vector<FactorList> findChanges(const Fragment &F,
                                           const Frame &Loops) {
  VaryingFactors Varying(F.Nodes, Loops.Ids);
  std::vector<FactorList> Changes(F.size());
  for (ValueId V = F.size(); V--;) {
    if (isSubset(Loops.Ids.factors(V), Loops.Order))
      Changes[V] = Varying[V];
    else if (isAnchor(F, V))
      Changes[V] = Loops.Order;
    for (ValueId Operand : F[V].Operands)
      Changes[Operand].append(without(Changes[V], Changes[Operand]));
  }
  return Changes;
}

void CostModel::countWork() {
  std::vector<bool> Kept = findKeptTensors(F, Loops, &LiveBytes);
  std::vector<unsigned> Depth = findDepths(F);
  std::vector<FactorList> Changes = findChanges(F, Loops);
  for (ValueId V = 0; V < F.size(); ++V) {
    const Node &N = F[V];
    const Frame::Role &Role = Loops.Roles[V];
    if (N.Opcode == Op::Reduce || N.Opcode == Op::Scan) {
      if (F.leader(V) != V)
        continue;
      unsigned Before = States;
      for (ValueId Operand : N.Operands)
        (Role.Late ? LateStates : States) +=
            divideCeil(sizeOf(F[Operand].Type), 4);
      ScanStates += N.Opcode == Op::Scan ? States - Before : 0;
      Batches += N.Opcode == Op::Scan || N.Operands.size() > 1;
      if (!Role.Late)
        Exchanges = std::max(Exchanges, Depth[V] + 1);
    }
    bool PerElement = Role.HasInner || Loops.References[0].Inner.empty();
    if (N.Opcode == Op::Gather || N.Opcode == Op::Scatter)
      for (ValueId At :
           ArrayRef(N.Operands).drop_front(N.Opcode == Op::Gather ? 1 : 2))
        if (!exactPosition(F.Nodes, At, Loops.Ids.index(At))) {
          KnowsAddresses = false;
          Gathers |= PerElement && N.Opcode == Op::Gather;
        }
    Branches |= PerElement && N.Type == DType::F32 && N.Bits == 0 &&
                llvm::is_contained({Op::Div, Op::Reciprocal, Op::Sin, Op::Cos},
                                   N.Opcode);
    Calls |= PerElement && (N.Opcode == Op::Sin || N.Opcode == Op::Cos);
    double Instructions = instructionsOf(F, Loops.Ids, V, K);
    (PerElement ? Work : RowWork) += Instructions;
    Rework += Kept[V] ? Instructions : 0;
    if (PerElement && !isCollective(N))
      SharedWork.push_back({Instructions, without(Loops.Order, Changes[V])});
  }
}

double CostModel::workWithout(const FactorList &Factors) const {
  double Sum = 0;
  for (const auto &[Instructions, Constant] : SharedWork)
    Sum += isSubset(Factors, Constant) ? Instructions : 0;
  return Sum;
}

int64_t CostModel::codeOfElement(const Tiling &C) const {
  double Shared = C.Pieces.empty() ? 0 : workWithout(C.Pieces);
  if (!Shared)
    return Loops.Work;
  double Own = std::min<double>(Work - Shared, Loops.Work);
  return Own + (Loops.Work - Own) / extent(C.Pieces);
}

int64_t CostModel::extent(ArrayRef<Factor> Factors) const {
  int64_t Total = 1;
  for (Factor X : Factors) {
    auto [Entry, New] = Extents.try_emplace(X);
    if (New)
      Entry->second = Sizes.extentHint(Loops.Ids.extent(X));
    Total *= Entry->second;
  }
  return Total;
}

int64_t Estimate::blocksThatFit(const Target &T, int64_t Threads,
                                double SharedBytes) const {
  return std::min<int64_t>({T.BlocksPerSM, T.ThreadsPerSM / Threads,
                            Target::RegistersPerSM / (Registers * Threads),
                            int64_t(T.SharedPerSM / SharedBytes)});
}

double weft::multiprocessorsFor(int64_t Cluster, const Target &T,
                                const Coefficients &K) {
  return T.Multiprocessors * (Cluster > 8   ? K.LargeClusterShare
                              : Cluster > 2 ? K.SmallClusterShare
                                            : 1);
}

CostModel::Geometry CostModel::geometryOf(const Tiling &C) const {
  Geometry G;
  G.Outer = extent(C.Outer) + (C.Transposes ? 0 : C.outerSlack());
  G.Inner = C.Bound ? C.Bound : extent(C.Inner) + C.innerSlack();
  G.Pieces = extent(C.Pieces);
  G.Warps = divideCeil(C.block(), Target::WarpSize);
  G.Across = C.InnerThreads * C.HeadThreads;
  G.InWarp = C.AlongInner
                 ? std::min<int64_t>(G.Across & -G.Across, Target::WarpSize)
                 : 1;
  G.Elements = C.Vector * C.OuterUnroll * C.InnerUnroll * G.Pieces;
  G.Rows =
      C.outerVector() * C.OuterUnroll * extent(common(C.Pieces, Loops.Outer));
  G.Columns = LateStates * G.Elements / C.OuterUnroll;

  // A reused factor is unrolled before the rest is divided among the blocks.
  int64_t Rest = G.Outer;
  if (C.Reuse)
    Rest =
        Rest / extent(*C.Reuse) * divideCeil(extent(*C.Reuse), C.OuterUnroll);
  double Tiles = divideCeil(Rest, C.outerStep());
  G.Steps = divideCeil(G.Inner, C.innerStep() * C.Cluster * C.Splits);
  // A transpose has a block for each step along the inner axis too.
  if (C.Transposes)
    Tiles *= std::exchange(G.Steps, 1);
  G.Rounds = C.Persistent ? std::ceil(Tiles / C.Persistent) : 1;
  G.Blocks = (C.Persistent ? C.Persistent : Tiles) * C.Cluster * C.Splits;
  return G;
}

/// The estimates for one tiling.
struct CostModel::Trial {
  /// The work of one thread.
  struct Effort {
    double Passes; ///< The passes over a row after the first.
    double PerStep, Instructions;
    double Latency; ///< The microseconds of its block, if that ran alone.
  };
  const CostModel &Model;
  const Coefficients &K;
  Tiling &C;
  Geometry G;
  Traffic Moves;
  /// These are for one multiprocessor, in a microsecond.
  double CacheRate = K.CacheRate * Model.T.share(Model.T.Card.CacheBytes),
         PeakIssueRate = Model.T.share(Model.T.Card.WarpInstructions),
         WavefrontRate = K.WavefrontRate * PeakIssueRate,
         IssueRate = K.IssueRate * PeakIssueRate;

  double registers() const;
  /// Whether short rows pass through shared memory, end to end.
  bool stagesRows() const {
    return !C.Staged.empty() && !C.Transposes && !C.Crosswise;
  }
  double sharedBytes() const;
  bool occupy();
  double multiprocessors() const {
    return multiprocessorsFor(C.Cluster, Model.T, K);
  }
  /// How many blocks run at a time.
  double slots() const {
    return std::floor(C.BlocksPerSM * multiprocessors() / C.Cluster) *
           C.Cluster;
  }
  double waves() const { return std::max(G.Blocks / slots(), 1.0); }
  /// The iterations of all of a block's threads together.
  double iterations() const { return C.block() * G.Rounds * G.Steps; }
  Effort effort() const;
  double overheadToKeep() const;
  double overheadToStream() const;
  double overheadToPersist() const;
  double overhead() const;
  double micros() const;
};

double CostModel::Trial::registers() const {
  double Live = Model.Loops.KeepsRows && C.Keep == Tiling::Computed
                    ? Model.LiveBytes * G.Elements / 4
                    : 0;
  bool HasEnds = C.Pitch && !C.Transposes;
  double Ends = HasEnds ? K.ShiftRegisters * std::min(G.Elements, 32.0) : 0;
  double Linear =
      K.BaseRegisters + K.LoadedByteRegisters * Moves.HeldBytes +
      (C.Persistent && C.Keep == Tiling::Shared
           ? K.PersistentSharedByteRegisters
           : K.SharedByteRegisters) *
          Moves.SharedBytes * !C.Transposes +
      K.ColumnRegisters * G.Columns + K.StateRegisters * G.Rows * Model.States +
      K.ComputedRegisters * Live + Ends +
      K.WorkRegisters * std::min(G.Elements, 16.0) * std::min(Model.Work, 16.0);
  // A row that waits in shared memory need not be in registers all at once.
  if (C.Persistent && C.Keep == Tiling::Shared && G.Elements >= 32)
    Linear = std::min(Linear, K.SharedRowRegisters + Moves.HeldBytes / 4 +
                                  K.SharedRowColumnRegisters * G.Columns);
  // A tuple's elements stay in f32 until their maximum or mean is known. A row
  // also keeps its addresses while the cluster's states come in.
  double Batch = 0;
  if (Model.Batches && C.Keep != Tiling::Shared)
    Batch = K.BatchRegisters + Model.Batches * G.Elements +
            G.Rows * Model.States +
            Model.Branches * K.BranchElementRegisters * G.Elements +
            (Live && C.Cluster > 1
                 ? K.ClusterStateRegisters * Model.States + C.InnerUnroll + Ends
                 : 0);
  double Beside =
      Model.Calls * K.CallRegisters + C.Prefetches * Moves.HeldBytes / 4;
  return Beside +
         std::max({Linear, Batch,
                   K.MinRegisters + G.Columns + K.MinComputedRegisters * Live,
                   HasEnds && Live ? K.ShiftedRowRegisters +
                                         K.ShiftedElementRegisters * G.Elements
                                   : 0});
}

double CostModel::Trial::sharedBytes() const {
  double Tiles =
      Moves.SharedBytes * C.block() * (C.Keep == Tiling::Shared ? G.Steps : 1);
  // These terms bound the lowering's buffers for the states that warps and
  // blocks exchange, and for column totals, padding included.
  double Slots = 0;
  if (G.Across > G.InWarp || C.Cluster > 1)
    Slots = double(C.block()) / G.InWarp + (C.OuterThreads + 8) *
                                               (C.Cluster + 2) *
                                               (G.InWarp > 1 ? G.Warps : 1);
  double Totals = C.OuterThreads > 1 ? 5.0 * G.Columns * C.block() : 0;
  // A persistent block has two buffers for each, so that it can prefetch.
  return (Tiles + 4.0 * Model.States * G.Rows * Slots) *
             (C.Persistent ? 2 : 1) +
         Totals;
}

/// Fills in what a block takes of a multiprocessor. Returns false if that is
/// too much.
bool CostModel::Trial::occupy() {
  // The limits leave a margin for the estimates' errors. A thread can have 255
  // registers, and an exact count needs less of a margin.
  constexpr double MaxRegisters = 232, MaxCounted = 248, SharedMargin = 1.05;
  constexpr unsigned SpareBytes = 2048, ReservedBytes = 1280;
  const Target &T = Model.T;
  double Registers = registers(), Shared = sharedBytes();
  // Packing weights saves registers, which ptxas spends on loading ahead. So
  // packing gives no more blocks, but it lets a longer row fit.
  double Counted = K.SharedRowRegisters +
                   (Moves.HeldBytes - Moves.PackedBytes) / 4 + G.Columns +
                   G.Elements / 2;
  if (C.Persistent && C.Keep == Tiling::Shared && Counted <= MaxCounted)
    Registers = std::min(Registers, MaxRegisters);
  int64_t Threads = G.Warps * Target::WarpSize;
  C.Registers = llvm::alignTo(Registers, 8);
  // Each of the four warp schedulers has a quarter of the registers for its
  // warps. Most kernels make do with fewer, but column totals would spill, and
  // so would what lives across a slow path.
  int64_t Warps =
      llvm::alignDown(Target::RegistersPerSM / (C.Registers * Target::WarpSize),
                      C.Persistent || Model.Branches ? 4 : 1);
  if (Registers > MaxRegisters || Warps < G.Warps ||
      Shared * SharedMargin + SpareBytes > T.sharedPerBlock())
    return false;
  C.SharedBytes = Shared;
  C.Blocks = G.Blocks;
  C.BlocksPerSM =
      std::min(Warps / G.Warps,
               C.blocksThatFit(T, Threads, C.SharedBytes + ReservedBytes));
  return !C.Persistent || G.Blocks <= slots();
}

CostModel::Trial::Effort CostModel::Trial::effort() const {
  bool Scans = Model.Loops.Scans, CrossesWarps = G.Across > G.InWarp;
  double States = Model.States;
  double Shuffles =
      std::log2(G.InWarp) +
      (G.Across > 4 * G.InWarp ? std::log2(G.Across / G.InWarp) : 0);
  double Exchange =
      States * G.Rows *
      (K.ShuffleInstructions * Shuffles +
       (CrossesWarps ? K.BlockExchangeInstructions : 0) +
       (C.Cluster > 1 ? K.ClusterExchangeInstructions +
                            K.ClusterReadInstructions * C.Cluster / G.InWarp
                      : 0));
  // Each run of a scan shuffles, and reads the total of every warp.
  int64_t WarpsAcross = G.Across / G.InWarp;
  double Runs = Model.ScanStates * G.Rows * (C.AlongInner ? C.InnerUnroll : 1) *
                K.ScanInstructions * (std::log2(G.InWarp) + WarpsAcross);
  bool Ragged = !C.Inner.empty() && !C.Transposes &&
                (C.Bound || C.Pitch || G.Inner % C.innerStep());
  double Masks = ((C.Pitch && !C.Transposes ? K.MaskInstructions : 0) +
                  (Ragged ? States : 0)) /
                 C.InnerUnroll;

  double Work = Model.Work;
  if (!C.Outer.empty() && !C.Transposes && !Model.States) {
    Factor Last = C.Outer.back(), Reused = C.Reuse.value_or(Last);
    // A vector that may straddle two rows shares nothing.
    bool Straddles = C.Outer.size() > 1 && Model.extent(Last) % C.Vector;
    double InVector = Straddles ? 0 : 1 - 1.0 / C.Vector,
           InUnroll = C.Reuse ? 1 - 1.0 / C.OuterUnroll : 0;
    Work -= Model.workWithout({Last}) * InVector +
            Model.workWithout({Reused}) * InUnroll -
            Model.workWithout({Last, Reused}) * InVector * InUnroll;
  }

  if (G.Pieces > 1 && Work > 0)
    Work *= 1 - Model.workWithout(C.Pieces) / Model.Work * (1 - 1.0 / G.Pieces);

  Effort E;
  E.Passes = C.Keep == Tiling::Computed ? 0 : Model.Exchanges;
  E.PerStep = G.Elements * (Work + Model.Rework * E.Passes + Masks) +
              Moves.Instructions + Runs;
  if (G.Steps > 1)
    E.PerStep += K.LoopInstructions * (1 + E.Passes) +
                 (States > 1 ? K.TupleInstructions * States * G.Rows : 0);
  E.Instructions =
      K.PrologueInstructions +
      G.Rounds * (G.Steps * E.PerStep + Exchange + Model.RowWork * G.Rows);

  double Waits =
      Model.Exchanges * (Scans ? G.Steps : 1) *
      (Shuffles * K.ShuffleLatency +
       (CrossesWarps ? K.BarrierLatency + K.BarrierWarpLatency * G.Warps : 0) +
       (C.Cluster > 1 ? K.ClusterLatency : 0));
  // This is how often a round waits for memory.
  double Loads = G.Steps * (C.Keep == Tiling::Nowhere ? 1 + E.Passes : 1);
  if (C.Persistent)
    Loads = Moves.CopiesAhead ? K.PrefetchedWaits : K.UnprefetchedWaits;
  else if (C.Prefetches)
    Loads = 1 + (G.Steps - 1) * K.PrefetchedWaits;
  else if (C.Keep == Tiling::Shared)
    Loads = (Moves.CopiesAhead ? K.CopyWaits : G.Steps) +
            K.OperandWaits * G.Steps * (Moves.HeldBytes > 0);
  double InSeries = stagesRows() ? K.StagedRowsInSeries : 1;
  E.Latency = G.Rounds * ((Loads + Model.Gathers) * K.MemoryLatency + Waits) +
              InSeries * E.Instructions * K.InstructionLatency +
              (C.Staged.empty() ? 0 : K.StagingLatency);
  return E;
}

/// The overhead of blocks that keep a row until its reduction is known, and
/// then end.
double CostModel::Trial::overheadToKeep() const {
  bool Across = !C.AlongInner && C.Head.empty() && !C.Crosswise;
  double Share =
      (Across && C.Keep == Tiling::Computed ? K.AcrossExchangeOverhead
                                            : K.ExchangeOverhead) /
      C.BlocksPerSM;
  if (C.Keep == Tiling::Shared) {
    Share += K.SharedWorkOverhead * Model.Work / G.Elements;
    if (!C.Head.empty())
      Share += K.HeadUnrollOverhead * (C.InnerUnroll - 6) +
               K.HeadThreadOverhead * (C.block() - 256);
  }
  if (C.Cluster > 1 && waves() > 1 && C.BlocksPerSM <= 2)
    Share += K.FewBlocksClusterOverhead;
  return Share;
}

/// The overhead of blocks that use each element once, and keep none.
double CostModel::Trial::overheadToStream() const {
  double Share = Moves.Stores && !Model.Loops.Scans
                     ? K.StreamDriftOverhead * std::log2(G.Steps)
                     : 0;
  if (C.AlongInner || C.Splits == 1 || (!C.Pitch && G.Outer % 8 == 0))
    return Share;
  double Strip = C.OuterThreads * C.Vector;
  if (waves() == 1)
    return Share + K.OddStripOverhead;
  return Share + (!C.Pitch && Strip < G.Outer ? K.OddStripElements / Strip : 0);
}

/// The overhead of blocks that loop over the rows.
double CostModel::Trial::overheadToPersist() const {
  double Share =
      K.PersistentDriftOverhead *
          std::log2(std::max(G.Blocks / Model.T.Multiprocessors, 1.0)) +
      K.PersistentThreadOverhead * std::log2(C.block() / 256.0) +
      K.PersistentLargeBlockOverhead * (C.block() > 512) +
      K.PersistentClusterOverhead * (C.Cluster > 1 && C.BlocksPerSM > 1) +
      K.RoundElements / G.Elements +
      K.PersistentUnrollOverhead * std::log2(C.OuterUnroll);
  double Blocks =
      std::min<double>(std::ceil(G.Blocks / multiprocessors()), C.BlocksPerSM);
  double Taken = C.Registers * Target::WarpSize * 4 *
                 std::ceil(Blocks * G.Warps / 4) / Target::RegistersPerSM;
  return Share +
         K.FullRegistersOverhead * std::max(Taken - K.FullRegistersShare, 0.0);
}

/// The share by which measured times exceed the limits of micros().
/// Coefficients.def gives the reason for each term.
double CostModel::Trial::overhead() const {
  double Share = C.Persistent            ? overheadToPersist()
                 : Model.Loops.KeepsRows ? overheadToKeep()
                                         : overheadToStream();
  Share += (stagesRows() ? 0 : K.LoadedByteOverhead * Moves.LoadedBytes) +
           K.LoopOverhead * (G.Steps > 1);
  // The components of a point lie side by side, as the lanes of a vector do.
  double Run = C.Vector * (Model.hasWholePoints(C) ? G.Pieces : 1);
  if (C.Transposes)
    Share += K.TransposeElementOverhead * G.Elements +
             (C.Vector == 1 ? K.ScalarTransposeOverhead * C.SharedBytes : 0);
  else if (!stagesRows())
    Share +=
        K.NarrowVectorOverhead * std::log2(std::max(Model.Widest / Run, 1.0));
  if (C.Pitch && C.Transposes)
    Share += K.ShiftedTileRowOverhead * (double(C.InnerTile) / G.Warps - 4) +
             K.ShiftedTileIdleOverhead *
                 (1 - double(G.Outer) / llvm::alignTo(G.Outer, C.OuterTile));
  else if (C.Pitch)
    Share += K.ShiftOverhead;
  Share += K.TailOverhead * (waves() > 1) / waves();
  if (C.Cluster > 1)
    Share += K.ClusterOverhead +
             K.ClusterBytes /
                 (Moves.LoadedBytes * iterations() + K.ClusterBaseBytes);
  return Share + K.KeepOverhead * (C.Keep != Tiling::Computed);
}

double CostModel::Trial::micros() const {
  Effort E = effort();
  double Partials = C.Transposes   ? 4.0 * Model.States * G.Blocks
                    : C.Splits > 1 ? 4.0 * Model.States * G.Outer * C.Splits
                                   : 4.0 * Model.LateStates * C.Persistent *
                                         G.Inner * G.Pieces;
  double Reread = C.Keep == Tiling::Nowhere ? Moves.LoadedBytes * E.Passes : 0;
  double Memory = (Model.Bytes + Partials +
                   (K.WastedByteCost * Moves.WastedBytes +
                    K.SplitByteCost * Moves.SplitBytes + Reread) *
                       G.Blocks * iterations()) /
                  dramRate(Model.T);
  double Waiting =
      (waves() + K.LastWaveShare * (std::ceil(waves()) - waves())) * E.Latency;
  // The multiprocessor with the most blocks decides the time.
  double Busiest = std::ceil(G.Blocks / multiprocessors());
  double Micros = smoothMax(
      K.LimitPower,
      {smoothMax(K.LatencyPower, {Memory, Waiting}), G.Blocks * K.BlockTime,
       Busiest * iterations() * Moves.CacheBytes / CacheRate,
       Busiest * iterations() / Target::WarpSize * Moves.Wavefronts /
           WavefrontRate,
       Busiest * G.Warps * E.Instructions / IssueRate});
  Micros = Micros * (1 + overhead()) + K.LaunchTime;
  if (Partials)
    Micros +=
        K.SecondKernelTime + K.PartialResultTime * (C.Splits + C.Persistent);
  // A tie goes to the shorter code, which compiles faster.
  constexpr double TieBreak = 1e-5;
  return Micros + TieBreak * E.PerStep;
}

bool CostModel::estimate(Tiling &C) {
  Geometry G = geometryOf(C);
  Trial One{*this, K, C, G, trafficOf(C, G)};
  if (!One.occupy())
    return false;
  C.Micros = One.micros();
  return true;
}
