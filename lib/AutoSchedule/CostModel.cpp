//===- CostModel.cpp - How long a tiling takes ----------------------------===//
#include "CostModel.h"
#include "llvm/Support/MathExtras.h"
#include <cmath>

using namespace weft;
using llvm::divideCeil;

// For one multiprocessor, in a microsecond.
constexpr double DRAMBytes = 32300, CacheBytes = 69000, Wavefronts = 1700,
                 WarpInstructions = 6600;
// In microseconds.
constexpr double LaunchTime = 0.9, SecondKernelTime = 1, BlockTime = 0.0009,
                 MemoryLatency = 0.49, StagingLatency = 0.8,
                 BarrierLatency = 0.032, ClusterLatency = 0.19,
                 CrowdLatency = 0.6, ShuffleLatency = 0.005,
                 InstructionLatency = 0.0014;

static double smoothMax(double Power, std::initializer_list<double> Times) {
  double Sum = 0;
  for (double Time : Times)
    Sum += std::pow(Time, Power);
  return std::pow(Sum, 1 / Power);
}

/// How many reductions must end, one after another, before each tensor.
static std::vector<unsigned> findPhases(const Fragment &F) {
  std::vector<unsigned> Phase(F.size());
  for (ValueId V = 0; V < F.size(); ++V)
    for (ValueId Operand : F[V].Operands)
      Phase[V] = std::max(Phase[V],
                          Phase[Operand] + (F[Operand].Opcode == Op::Reduce));
  return Phase;
}

std::vector<bool> weft::findKeptTensors(const Fragment &F, const Frame &Loops,
                                        unsigned *LiveBytes) {
  // A tensor is computed in the phase of its first reader.
  std::vector<unsigned> Phase = findPhases(F), First(F.size(), ~0u),
                        Last(F.size());
  std::vector<bool> Kept(F.size());
  for (ValueId V = F.size(); V--;) {
    const Node &N = F[V];
    if (F.IsResult[V] || isCollective(N))
      First[V] = Phase[V];
    bool InRow = Loops.Roles[V].HasInner && !isCollective(N),
         Live = Last[V] > First[V],
         Repeats = Loops.Roles[V].Recomputed || isView(N.Opcode);
    // What is computed takes a whole register, and what is loaded stays packed.
    if (LiveBytes && InRow && Live && N.Opcode == Op::Input)
      *LiveBytes += sizeOf(N.Type);
    else if (LiveBytes && InRow && Live && !N.Operands.empty() && !Repeats)
      *LiveBytes += std::max(sizeOf(N.Type), 4u);
    Kept[V] = InRow && (Kept[V] || Live);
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
                                 const Target &T) {
  // The pieces would walk such rows no better, and read them twice.
  if (Best.AlongInner && Best.Cluster == 1 && Best.Keep != Tiling::Nowhere &&
      !Best.Resident && !hasConflict(Loops))
    return false;
  std::map<std::pair<ValueId, bool>, double> Bytes;
  for (const Frame::Access &A : Loops.Accesses) {
    double &Moved = Bytes[{A.Tensor, A.IsStore}];
    Moved = std::max(Moved, A.Bytes * (A.IsStore ? 1 : 2));
  }
  double Total = 0;
  for (auto [Key, Moved] : Bytes)
    Total += Moved;
  return Best.Micros > 1.15 * Total / (DRAMBytes * T.Multiprocessors) +
                           3 * (LaunchTime + SecondKernelTime);
}

CostModel::CostModel(const Fragment &F, const Frame &Loops, const Target &T,
                     const Guards &Sizes, const TilingOptions &Options)
    : F(F), Loops(Loops), T(T), Sizes(Sizes), Options(Options) {
  countBytes();
  countWork();
}

void CostModel::countBytes() {
  std::map<std::pair<ValueId, bool>, double> Moved;
  for (const Frame::Access &A : Loops.Accesses) {
    double Whole = Sizes.extentHint(product(F[A.Tensor].Extents));
    double &Sum = Moved[{A.Tensor, A.IsStore}];
    Sum = std::min(Sum + A.Bytes, Whole * A.ElementBytes);
  }
  for (auto [Key, Sum] : Moved)
    Bytes += Sum;
  for (const Frame::Access &A : Loops.Accesses)
    if (Loops.isLarge(A))
      Widest = std::max<int64_t>(Widest, Target::VectorBytes / A.ElementBytes);
}

/// For one element of \p N's loops.
static double instructionsOf(const Node &N) {
  switch (N.Opcode) {
  case Op::Random:
    return 16;
  case Op::Concatenate:
  case Op::Pad:
    return N.Operands.size() - 1;
  case Op::Reduce:
  case Op::Scan: {
    double Join = N.Combine == Combiner::Moments ? 3 : 5.5;
    return (N.Operands.size() == 1 ? 1 : Join) * (N.Opcode == Op::Scan ? 2 : 1);
  }
  default:
    return isElementwise(N.Opcode) ? costOf(N.Opcode) : 0;
  }
}

void CostModel::countWork() {
  std::vector<bool> Kept = findKeptTensors(F, Loops, &LiveBytes);
  std::vector<unsigned> Phase = findPhases(F);
  for (ValueId V = 0; V < F.size(); ++V) {
    const Node &N = F[V];
    const Frame::Role &Role = Loops.Roles[V];
    if (N.Opcode == Op::Reduce || N.Opcode == Op::Scan) {
      if (F.leader(V) != V)
        continue;
      for (ValueId Operand : N.Operands)
        (Role.Late ? LateStates : States) +=
            divideCeil(sizeOf(F[Operand].Type), 4);
      Batches += N.Opcode == Op::Scan || N.Operands.size() > 1;
      if (!Role.Late)
        Exchanges = std::max(Exchanges, Phase[V] + 1);
    }
    bool PerElement = Role.HasInner || Loops.References[0].Inner.empty();
    Gathers |= PerElement && N.Opcode == Op::Gather;
    Divides |= PerElement && N.Opcode == Op::Div && N.Type == DType::F32 &&
               !N.Bits && F[N.Operands[1]].Opcode != Op::Constant;
    (PerElement ? Work : RowWork) += instructionsOf(N);
    Rework += Kept[V] ? instructionsOf(N) : 0;
  }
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

/// Clusters leave some multiprocessors of each group idle.
double weft::multiprocessorsFor(const Tiling &C, const Target &T) {
  return T.Multiprocessors * (C.Cluster > 8 ? 0.85 : C.Cluster > 2 ? 0.93 : 1);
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
  G.Rows = C.outerVector() * C.OuterUnroll;
  G.Columns = LateStates * G.Elements / C.OuterUnroll;

  double Tiles;
  int64_t Lanes = C.outerVector() * C.OuterThreads;
  if (C.Transposes) {
    Tiles = double(divideCeil(G.Outer, C.OuterTile)) *
            divideCeil(G.Inner, C.InnerTile);
  } else if (C.Reuse) {
    int64_t Shared = extent(*C.Reuse);
    Tiles =
        divideCeil(G.Outer / Shared * divideCeil(Shared, C.OuterUnroll), Lanes);
  } else {
    Tiles = divideCeil(G.Outer, Lanes * C.OuterUnroll);
  }
  G.Steps = C.Transposes
                ? 1
                : divideCeil(G.Inner, C.innerStep() * C.Cluster * C.Splits);
  G.Rounds = C.Resident ? std::ceil(Tiles / C.Resident) : 1;
  G.Blocks = (C.Resident ? C.Resident : Tiles) * C.Cluster * C.Splits;
  return G;
}

/// The estimates for one tiling.
struct CostModel::Trial {
  const CostModel &Model;
  Tiling &C;
  Geometry G;
  Traffic Moves;

  double registers() const;
  /// Of the inputs in shared memory.
  double prefetchedShare() const {
    return C.Unprefetched ? 1 - double(C.Unprefetched) / C.Cached.size()
                          : C.Resident > 0;
  }
  /// Whether short rows pass through shared memory, end to end.
  bool stagesRows() const {
    return !C.Staged.empty() && !C.Transposes && !C.Turns;
  }
  double sharedBytes() const;
  bool occupy();
  /// How many blocks run at a time.
  double slots() const {
    return std::floor(C.BlocksPerSM * multiprocessorsFor(C, Model.T) /
                      C.Cluster) *
           C.Cluster;
  }
  double waves() const { return std::max(G.Blocks / slots(), 1.0); }
  /// Of all threads of a block.
  double iterations() const { return C.block() * G.Rounds * G.Steps; }
  Effort effort() const;
  double surchargeToHold() const;
  double surchargeToStream() const;
  double surchargeToStay() const;
  double surcharge() const;
  double microsInStep(double Memory, double Instructions) const;
  double micros() const;
};

double CostModel::Trial::registers() const {
  double Live = Model.Loops.Persistent && C.Keep < Tiling::Shared
                    ? Model.LiveBytes * G.Elements / 4
                    : 0;
  // A resident thread has the same ends in each row.
  bool HasEnds = C.Pitch && !C.Transposes && !C.Resident;
  double Ends = HasEnds ? 0.77 * std::min(G.Elements, 32.0) : 0;
  double Fitted =
      13 + 0.195 * Moves.HeldBytes +
      (C.Resident && C.Keep == Tiling::Shared ? 0.1 : 0.2) * Moves.SharedBytes *
          !C.Transposes +
      2 * G.Columns + 1.5 * G.Rows * Model.States +
      Live * (C.Keep == Tiling::Loaded ? 0.58 : 0.17) + Ends +
      0.073 * std::min(G.Elements, 16.0) * std::min(Model.Work, 16.0);
  // A row that waits in shared memory can be taken in any order.
  if (C.Resident && C.Keep == Tiling::Shared && G.Elements >= 32)
    Fitted = std::min(Fitted, 40 + Moves.HeldBytes / 4 +
                                  (C.CopyPitch ? 1.5 : 1.75) * G.Columns);
  // Without column totals, what all rows share takes most of them.
  if (C.Resident && !G.Columns)
    Fitted = 24 + 1.05 * (Moves.HeldBytes / 4 +
                          G.Elements / (C.Keep == Tiling::Shared ? 2 : 1));
  // A batch stays widened until its maximum or its mean is known, and a row
  // with its addresses while the cluster's states come in.
  double Batch = 0;
  if (Model.Batches && C.Keep != Tiling::Shared)
    Batch =
        11 + Model.Batches * G.Elements + G.Rows * Model.States +
        (Live && C.Cluster > 1 ? 5 * Model.States + C.InnerUnroll + Ends : 0);
  // In a loop any vector may be an end, and moments count each lane.
  if (Batch && HasEnds && G.Steps > 1 && Model.States > 2 * Model.Batches)
    Batch += G.Elements;
  // A row stays widened across the branches to a division's slow path.
  double Branches = Model.Divides && Live ? 12 : 0;
  return Branches + std::max({Fitted, Batch,
                              24 + G.Columns +
                                  (C.Keep == Tiling::Computed ? Live * 0.7 : 0),
                              HasEnds && Live ? 22 + 1.85 * G.Elements : 0});
}

double CostModel::Trial::sharedBytes() const {
  double Tiles =
      Moves.SharedBytes * C.block() * (C.Keep == Tiling::Shared ? G.Steps : 1);
  double Slots = 0;
  if (G.Across > G.InWarp || C.Cluster > 1)
    Slots = double(C.block()) / G.InWarp + (C.OuterThreads + 8) *
                                               (C.Cluster + 2) *
                                               (G.InWarp > 1 ? G.Warps : 1);
  double Totals = C.OuterThreads > 1 ? 5.0 * G.Columns * C.block() : 0;
  return Tiles * (1 + prefetchedShare()) +
         4.0 * Model.States * G.Rows * Slots * (C.Resident ? 2 : 1) + Totals;
}

/// Fills in what a block takes of a multiprocessor. False if that is too much.
bool CostModel::Trial::occupy() {
  // A fit needs more of a margin than a count of what stays in registers.
  constexpr double MaxRegisters = 232, MaxCounted = 248;
  const Target &T = Model.T;
  double Registers = registers(), Shared = sharedBytes();
  // ptxas spends what packed weights and joins in parts save on loading ahead.
  // So they give no more blocks, but let a longer row fit.
  double Counted = 40 + (Moves.HeldBytes - Moves.PackedBytes) / 4 + G.Columns +
                   G.Elements / 2;
  if (C.Resident && C.Keep == Tiling::Shared && Counted <= MaxCounted)
    Registers = std::min(Registers, MaxRegisters);
  int64_t Threads = G.Warps * Target::WarpSize;
  C.Registers = llvm::alignTo(Registers, 8);
  // Each of four schedulers has a quarter of the registers for its warps. Most
  // kernels make do with fewer, but column totals would spill.
  int64_t Warps =
      llvm::alignDown(Target::RegistersPerSM / (C.Registers * Target::WarpSize),
                      C.Resident ? 4 : 1);
  if (Registers > MaxRegisters || Warps < G.Warps ||
      Shared * 1.05 + 2048 > T.sharedPerBlock())
    return false;
  C.SharedBytes = Shared;
  C.Blocks = G.Blocks;
  C.BlocksPerSM = std::min<int64_t>({T.BlocksPerSM, T.ThreadsPerSM / Threads,
                                     Warps / G.Warps,
                                     T.SharedPerSM / (C.SharedBytes + 1280)});
  return !C.Resident || G.Blocks <= slots();
}

CostModel::Effort CostModel::Trial::effort() const {
  bool Scans = Model.Loops.Scans, CrossesWarps = G.Across > G.InWarp;
  double States = Model.States;
  double Shuffles =
      std::log2(G.InWarp) +
      (G.Across > 4 * G.InWarp ? std::log2(G.Across / G.InWarp) : 0);
  double Exchange = States * G.Rows *
                    (3 * Shuffles + (CrossesWarps ? 8 : 0) +
                     (C.Cluster > 1 ? 16 + 2.0 * C.Cluster / G.InWarp : 0));
  // Each run of a scan shuffles, and reads the total of every warp.
  int64_t WarpsAcross = G.Across / G.InWarp;
  double Runs = Scans * States * G.Rows * (C.AlongInner ? C.InnerUnroll : 1) *
                4 * (std::log2(G.InWarp) + WarpsAcross);
  bool Ragged = !C.Inner.empty() && !C.Transposes &&
                (C.Bound || C.Pitch || G.Inner % C.innerStep());
  double Masks = ((C.Pitch && !C.Transposes ? 5 : 0) + (Ragged ? States : 0)) /
                 C.InnerUnroll;

  Effort E;
  E.Passes = C.Keep == Tiling::Computed ? 0 : Model.Exchanges;
  E.InStep = G.Elements * (Model.Work + Model.Rework * E.Passes + Masks) +
             Moves.Instructions + Runs;
  if (G.Steps > 1)
    E.InStep += 8 * (1 + E.Passes) + (States > 1 ? 6 * States * G.Rows : 0);
  E.Instructions =
      30 + G.Rounds * (G.Steps * E.InStep + Exchange + Model.RowWork * G.Rows);

  double Waits = Model.Exchanges * (Scans ? G.Steps : 1) *
                 (Shuffles * ShuffleLatency +
                  (CrossesWarps ? BarrierLatency * (1 + G.Warps / 8.0) : 0) +
                  (C.Cluster > 1 ? ClusterLatency : 0));
  // Each warp of a cluster sends its states to each block.
  if (C.Resident && C.Cluster * G.Warps > 128 && States > 1)
    Waits += CrowdLatency;
  // Waits for memory in a round. Operands beside a shared row come from L2.
  double Loads = G.Steps * (C.Keep == Tiling::Nowhere ? 1 + E.Passes : 1);
  if (C.Resident)
    Loads = !Moves.CopiesAhead ? 2 : 0.26 + C.Unprefetched;
  else if (C.Keep == Tiling::Shared)
    Loads = (Moves.CopiesAhead ? 1.1 : G.Steps) +
            0.4 * G.Steps * (Moves.HeldBytes > 0);
  // A thread's staged rows do not wait for one another.
  double InSeries = stagesRows() && !C.Resident ? 0.6 : 1;
  E.Latency = G.Rounds * ((Loads + Model.Gathers) * MemoryLatency + Waits) +
              InSeries * E.Instructions * InstructionLatency +
              (C.Staged.empty() ? 0 : StagingLatency);
  return E;
}

/// For blocks that hold a row until its reduction is known, and then end.
double CostModel::Trial::surchargeToHold() const {
  // Memory idles while a lone block exchanges, and lanes across the rows have
  // many states to exchange.
  bool Across = !C.AlongInner && C.Head.empty() && !C.Turns;
  double Share =
      (Across && C.Keep < Tiling::Shared ? 0.45 : 0.15) / C.BlocksPerSM;
  if (C.Keep == Tiling::Shared) {
    Share += 0.04 * Model.Work / G.Elements;
    // Only copies of whole vectors bypass L1.
    Share += 0.1 * (C.Vector < Model.Widest && !C.CopyWidth && !C.Turns);
    // Each vector of a head has an address of its own.
    if (!C.Head.empty())
      Share += 0.018 * (C.InnerUnroll - 6) + 0.0001 * (C.block() - 256);
  }
  // One other block does not cover a cluster's wait.
  if (C.Cluster > 1 && waves() > 1 && C.BlocksPerSM <= 2)
    Share += C.BlocksPerSM == 1 ? 0.25 : 0.05;
  return Share;
}

/// For blocks that let their rows go by.
double CostModel::Trial::surchargeToStream() const {
  // Those that store as well drift apart.
  double Share =
      Moves.Stores && !Model.Loops.Scans ? 0.01 * std::log2(G.Steps) : 0;
  if (C.AlongInner || C.Splits == 1 || (!C.Pitch && G.Outer % 8 == 0))
    return Share;
  // Strips of odd rows take unequal times, which a single wave cannot level. In
  // several, what two strips share of a sector is fetched twice.
  double Strip = C.OuterThreads * C.Vector;
  if (waves() == 1)
    return Share + 0.06;
  return Share + (!C.Pitch && Strip < G.Outer ? 4 / Strip : 0);
}

/// For blocks that loop over the rows.
double CostModel::Trial::surchargeToStay() const {
  // They drift apart, and a large one waits longer for its slowest warp.
  double Share =
      0.028 * std::log2(std::max(G.Blocks / Model.T.Multiprocessors, 1.0)) +
      0.035 * std::log2(C.block() / 256.0) + 0.05 * (C.block() > 512) +
      0.03 * (C.Cluster > 1 && C.BlocksPerSM > 1) + 0.32 / G.Elements +
      0.015 * std::log2(C.OuterUnroll);
  // The last registers of a scheduler are dear.
  double Blocks = std::min<double>(
      std::ceil(G.Blocks / multiprocessorsFor(C, Model.T)), C.BlocksPerSM);
  double Taken = C.Registers * Target::WarpSize * 4 *
                 std::ceil(Blocks * G.Warps / 4) / Target::RegistersPerSM;
  Share += 0.28 * std::max(Taken - 0.9, 0.0);
  // Each round of staged rows has its barriers, which narrow elements repay.
  if (stagesRows())
    Share += 1 / G.Elements + 0.02 * std::log2(C.InnerThreads) -
             0.06 * std::log2(Model.Widest / 4.0);
  // Every round waits for the ends of a row, which go lane by lane. Half a
  // vector has half the lanes, and still fills the requests.
  if (C.Pitch)
    Share += C.Vector == Model.Widest
                 ? 0.045
                 : 0.07 * std::log2(Model.Widest / 2.0 / C.Vector);
  else
    Share += 0.035 * (C.Vector > 1 && C.Vector < Model.Widest);
  return Share;
}

/// What sweeps show beyond the limits of micros(), as a share of the time.
double CostModel::Trial::surcharge() const {
  double Share = C.Resident               ? surchargeToStay()
                 : Model.Loops.Persistent ? surchargeToHold()
                                          : surchargeToStream();
  // Large tiles and narrow vectors spread a warp's requests.
  Share +=
      (stagesRows() ? 0 : 0.0005 * Moves.LoadedBytes) + 0.006 * (G.Steps > 1);
  if (C.Transposes)
    Share += 0.0016 * G.Elements + (C.Vector == 1 ? 4e-6 * C.SharedBytes : 0);
  else if (!stagesRows())
    Share += 0.04 * std::log2(std::max(double(Model.Widest) / C.Vector, 1.0));
  // A warp that has the end of a row goes lane by lane. In a transpose it has
  // several such rows, and their last tiles are partly idle.
  if (C.Pitch && C.Transposes)
    Share += 0.02 * (double(C.InnerTile) / G.Warps - 4) +
             0.4 * (1 - double(G.Outer) / llvm::alignTo(G.Outer, C.OuterTile));
  else if (C.Pitch)
    Share += 0.015 + (C.Keep == Tiling::Shared ? 4.0 / C.InnerThreads : 0);
  // Memory idles while the last wave ends.
  Share += 0.02 * (waves() > 1) / waves();
  if (C.Cluster > 1)
    Share += 0.025 + 400 / (Moves.LoadedBytes * iterations() + 2048);
  // Scalar loads are too few bytes in flight to catch up after each exchange.
  if (C.Cluster > 1 && C.Vector == 1 && Model.Widest > 2 &&
      (C.Resident || (Model.Loops.Persistent && waves() > 1)))
    Share += 0.1;
  // A second pass repeats work.
  return Share + 0.012 * int(C.Keep);
}

/// For clusters whose copies are shifted. Their barriers keep a block's warps
/// in step, so a round's waits and its work add up, and only the copies overlap
/// them.
double CostModel::Trial::microsInStep(double Memory,
                                      double Instructions) const {
  double Blocks = std::ceil(G.Blocks / multiprocessorsFor(C, Model.T));
  double Issue = 1.36 * Instructions * llvm::alignTo(Blocks * G.Warps, 4) /
                 WarpInstructions;
  double Exposed = Moves.LoadedBytes * C.block() * (1 - prefetchedShare());
  double Rounds =
      G.Rounds * (0.55 + 0.047 * G.Warps + 1.8 * Exposed / CacheBytes) +
      0.35 * (Instructions * InstructionLatency + Issue / Blocks);
  // Near the most registers, the addresses of the copies spill.
  return smoothMax(8.5, {Memory, Rounds, Issue}) *
         (1.24 + 1.2 / G.Elements + 0.06 * std::log2(C.outerStep()) +
          0.15 * (C.Registers > 216));
}

double CostModel::Trial::micros() const {
  Effort E = effort();
  double Partials =
      C.Transposes   ? 4.0 * Model.States * G.Blocks
      : C.Splits > 1 ? 4.0 * Model.States * G.Outer * C.Splits
                     : 4.0 * Model.LateStates * C.Resident * G.Inner * G.Pieces;
  double Reread = C.Keep == Tiling::Nowhere ? Moves.LoadedBytes * E.Passes : 0;
  double Memory = (Model.Bytes + Partials +
                   (2.2 * Moves.WastedBytes + 3.5 * Moves.SplitBytes + Reread) *
                       G.Blocks * iterations()) /
                  (DRAMBytes * Model.T.Multiprocessors);
  // A last wave that is not full has more bandwidth for each block.
  double Waiting =
      (waves() + 0.21 * (std::ceil(waves()) - waves())) * E.Latency;
  // The blocks of the multiprocessor that has the most.
  double Busiest = std::ceil(G.Blocks / multiprocessorsFor(C, Model.T));
  double Micros = smoothMax(
      4.8, {smoothMax(2.3, {Memory, Waiting}), G.Blocks * BlockTime,
            Busiest * iterations() * Moves.CacheBytes / CacheBytes,
            Busiest * iterations() / 32 * Moves.Wavefronts / Wavefronts,
            Busiest * G.Warps * E.Instructions / WarpInstructions});
  Micros = (C.CopyPitch ? microsInStep(Memory, E.Instructions)
                        : Micros * (1 + surcharge())) +
           LaunchTime;
  if (Partials)
    Micros += SecondKernelTime + 0.002 * (C.Splits + C.Resident);
  // Of equals, the one that compiles faster.
  return Micros + 1e-5 * E.InStep;
}

bool CostModel::estimate(Tiling &C) {
  Geometry G = geometryOf(C);
  Trial One{*this, C, G, trafficOf(C, G)};
  if (!One.occupy())
    return false;
  C.Micros = One.micros();
  return true;
}
