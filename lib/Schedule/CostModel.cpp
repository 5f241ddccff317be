//===- CostModel.cpp - How long a tiling takes ----------------------------===//
// The constants are fitted to sweeps on an H200.
#include "CostModel.h"
#include "llvm/ADT/SmallSet.h"
#include "llvm/ADT/bit.h"
#include "llvm/Support/MathExtras.h"
#include <cmath>
#include <numeric>

using namespace weft;
using llvm::divideCeil;

// For one multiprocessor, in a microsecond.
constexpr double DRAMBytes = 32300, CacheBytes = 69000, Wavefronts = 1700,
                 WarpInstructions = 6600;
// In microseconds.
constexpr double LaunchTime = 0.9, SecondKernelTime = 1, BlockTime = 0.0009,
                 MemoryLatency = 0.49, StagingLatency = 0.94,
                 BarrierLatency = 0.032, ClusterLatency = 0.19,
                 ShuffleLatency = 0.005, InstructionLatency = 0.0014;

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
    if (F.IsResult[V] || isCollective(F[V]))
      First[V] = Phase[V];
    bool Held = Loops.Roles[V].HasInner && !isCollective(F[V]) &&
                !F[V].Operands.empty() && !isView(F[V].Opcode);
    bool Live = Last[V] > First[V],
         Repeats = Loops.Roles[V].Recomputed || isView(F[V].Opcode);
    if (LiveBytes && Live && Loops.Roles[V].HasInner &&
        (F[V].Opcode == Op::Input || (Held && !Repeats)))
      *LiveBytes += sizeOf(F[V].Type) < 4 && Held ? 4 : sizeOf(F[V].Type);
    Kept[V] =
        (Kept[V] || Live) && Loops.Roles[V].HasInner && !isCollective(F[V]);
    for (ValueId Operand : F[V].Operands) {
      First[Operand] = std::min(First[Operand], First[V]);
      Last[Operand] = std::max({Last[Operand], First[V] == ~0u ? 0 : First[V],
                                Repeats ? Last[V] : 0});
      Kept[Operand] = Kept[Operand] || Kept[V];
    }
  }
  return Kept;
}

double weft::microsWhenCut(const Frame &Loops, const Target &T) {
  std::map<std::pair<ValueId, bool>, double> Bytes;
  for (const Frame::Access &A : Loops.Accesses)
    Bytes[{A.Tensor, A.IsStore}] =
        std::max(Bytes[{A.Tensor, A.IsStore}], A.Bytes * (A.IsStore ? 1 : 2));
  double Total = 0;
  for (auto [Key, Moved] : Bytes)
    Total += Moved;
  return 1.05 * Total / (DRAMBytes * T.Multiprocessors) +
         3 * (LaunchTime + SecondKernelTime);
}

CostModel::CostModel(const Fragment &F, const Frame &Loops, const Target &T,
                     const Guards &Sizes, const TilingOptions &Options)
    : F(F), Loops(Loops), T(T), Sizes(Sizes), Options(Options) {
  std::map<std::pair<ValueId, bool>, double> Moved;
  for (const Frame::Access &A : Loops.Accesses) {
    double &Sum = Moved[{A.Tensor, A.IsStore}];
    Sum = std::min(Sum + A.Bytes,
                   double(Sizes.hint(product(F[A.Tensor].Extents))) *
                       A.ElementBytes);
    Largest = std::max(Largest,
                       A.Bytes / A.ElementBytes * std::max(A.ElementBytes, 2u));
  }
  for (auto [Key, Sum] : Moved)
    Bytes += Sum;

  for (const Frame::Access &A : Loops.Accesses)
    if (isLarge(A))
      Widest = std::max<int64_t>(Widest, Target::VectorBytes / A.ElementBytes);

  std::vector<bool> Kept = findKeptTensors(F, Loops, &LiveBytes);
  std::vector<unsigned> Phase = findPhases(F);
  for (ValueId V = 0; V < F.size(); ++V) {
    const Node &N = F[V];
    const Frame::Role &Role = Loops.Roles[V];
    double Cost = isElementwise(N.Opcode)  ? costOf(N.Opcode)
                  : N.Opcode == Op::Random ? 16
                  : N.Opcode == Op::Concatenate || N.Opcode == Op::Pad
                      ? N.Operands.size() - 1
                      : 0;
    if (N.Opcode == Op::Reduce || N.Opcode == Op::Scan) {
      if (llvm::any_of(ArrayRef(F.Nodes).take_front(V), [&](const Node &Other) {
            return areSiblings(N, Other);
          }))
        continue;
      Cost = (N.Operands.size() == 1        ? 1
              : N.Join == Combiner::Moments ? 3
                                            : 5.5) *
             (N.Opcode == Op::Scan ? 2 : 1);
      for (ValueId Operand : N.Operands)
        (Role.Late ? LateStates : States) +=
            divideCeil(sizeOf(F[Operand].Type), 4);
      if (!Role.Late)
        Exchanges = std::max(Exchanges, Phase[V] + 1);
    }
    bool PerElement = Role.HasInner || Loops.References[0].Inner.empty();
    (PerElement ? Work : RowWork) += Cost;
    Rework += Kept[V] ? Cost : 0;
  }
}

int64_t CostModel::extent(ArrayRef<Factor> Factors) const {
  int64_t Total = 1;
  for (Factor X : Factors) {
    auto [Entry, New] = Extents.try_emplace(X);
    if (New)
      Entry->second = Sizes.hint(Loops.Ids.extent(X));
    Total *= Entry->second;
  }
  return Total;
}

int64_t CostModel::width(const Frame::Access &A, const FactorList &Factors,
                         int64_t Most) {
  auto [Entry, New] = Widths.try_emplace({&A, Factors, Most}, 1);
  if (!New || Factors.empty())
    return Entry->second;
  Shape Digits;
  for (Factor X : Factors)
    Digits.push_back(Loops.Ids.extent(X));
  // The same question that the lowering will ask of the same address.
  auto At = [&](int64_t Width, int64_t Lane) {
    Shape Index = unflatten(
        Expr::variable(~0u, ceilDiv(product(Digits), Width) + 1) * Width + Lane,
        Digits);
    return A.Address.substitute([&](const Atom &Leaf) -> std::optional<Expr> {
      auto *Found = llvm::find(Factors, Leaf.Id);
      return Leaf.Kind == Atom::Variable && Found != Factors.end()
                 ? std::optional(Index[Found - Factors.begin()])
                 : std::nullopt;
    });
  };
  int64_t Limit = std::max<int64_t>(
      Options.AlignmentOf(F.Origin[A.Tensor]) / A.ElementBytes, 1);
  for (int64_t Width = Most; Width > 1; Width /= 2) {
    Expr First = At(Width, 0), Step = At(Width, Width - 1) - First;
    if (Step == 0 && Width == Most)
      return Entry->second = 0;
    // Slices with a step fill each other's gaps.
    bool Dense = Step.isConstant() && Step.constant() &&
                 Step.constant() % (Width - 1) == 0 &&
                 std::abs(Step.constant()) <= 2 * (Width - 1);
    Expr Lowest = Step.constant() < 0 ? First + Step
                  : std::abs(Step.constant()) >= Width
                      ? First - First.constant() % 2
                      : First;
    if (Dense && Width <= Limit && Lowest.divisor() % Width == 0)
      return Entry->second = Width;
  }
  return 1;
}

CostModel::Traffic CostModel::trafficOf(const Tiling &C) {
  FactorList Along = !C.Head.empty() ? C.Head
                     : C.AlongInner  ? C.Inner
                                     : C.Outer;
  // What lies beyond the shared factor does not follow on in memory.
  if (C.Reuse && !C.AlongInner)
    Along.erase(Along.begin(), llvm::find(Along, *C.Reuse) + 1);
  double Pieces = extent(C.Pieces),
         Elements = C.Vector * C.OuterUnroll * C.InnerUnroll * Pieces;
  // How many neighbours along the vector's axis a block has, and a warp.
  int64_t Lanes =
      C.HeadThreads * (C.AlongInner ? C.InnerThreads : C.OuterThreads);
  double Strip = C.Transposes ? C.OuterTile
                              : Lanes * C.Vector *
                                    (!C.Head.empty() || C.Reuse ? 1
                                     : C.AlongInner ? C.InnerUnroll
                                                    : C.OuterUnroll);
  bool Whole =
      Strip >= extent(C.AlongInner ? C.Inner : C.Outer) * extent(C.Head);
  Traffic Sum;
  llvm::SmallSet<std::tuple<ValueId, uint64_t, int64_t>, 16> Seen;
  for (const Frame::Access &A : Loops.Accesses) {
    auto Moves = [&](ArrayRef<Factor> Factors) {
      return llvm::any_of(Factors, [&](Factor X) { return A.stride(X); });
    };
    double Size = A.ElementBytes;
    if (auto *Stage = llvm::find_if(
            C.Staged,
            [&](auto &Entry) { return &Loops.Accesses[Entry.first] == &A; });
        Stage != C.Staged.end()) {
      Sum.Instructions += Elements * (2.0 + 3.0 / Stage->second);
      Sum.Wavefronts += Elements * (1 + Size / 2 + 1.0 / Stage->second);
      Sum.SharedBytes += Elements * Size;
      Sum.LoadedBytes += A.IsStore ? 0 : Elements * Size;
      Sum.HeldBytes += Stage->second * Size < 4 ? 4 * Elements : 0;
      Sum.CacheBytes += Elements * Size;
      if (C.Transposes && C.InnerTile < extent(C.Inner))
        Sum.WastedBytes +=
            Elements * Size * std::pow(24 / (C.InnerTile * Size), 2);
      continue;
    }
    if (A.IsStore &&
        (F[A.Tensor].Opcode == Op::Reduce || Loops.Roles[A.Tensor].Late ||
         (!Loops.Roles[A.Tensor].HasInner &&
          !Loops.References[0].Inner.empty())))
      continue;

    // Another reference has vectors and lanes like the first's.
    if (llvm::any_of(A.Strides, [&](auto &Step) {
          return !llvm::is_contained(Loops.Order, Step.first);
        })) {
      double Requests =
          Elements / std::min<double>(C.Vector, Target::VectorBytes / Size);
      Sum.Instructions += 1.5 * Requests;
      Sum.Wavefronts += A.IsStore ? Requests * std::max(1.0, 32.0 / Lanes) : 0;
      Sum.CacheBytes +=
          A.IsStore
              ? Elements * Size * std::max(1.0, 32 / (Lanes * C.Vector * Size))
              : 0;
      continue;
    }
    // The vectors of one thread, less those that it shares with other reads.
    double Vectors = 0;
    int64_t Shift = C.Reuse ? A.stride(*C.Reuse) : 0,
            Constant = A.Address.constant();
    for (int64_t I = 0; I < C.OuterUnroll; ++I)
      Vectors +=
          Seen.insert({A.Tensor * 2 + A.IsStore, (A.Address - Constant).hash(),
                       C.Reuse ? Constant + I * Shift
                               : Constant * C.OuterUnroll +
                                     (Moves(C.Outer) ? I : 0)})
              .second;
    Vectors *=
        (Moves(C.Inner) ? C.InnerUnroll : 1) *
        (Moves(C.Pieces) && (A.IsStore || !Loops.Roles[A.Tensor].Recomputed)
             ? Pieces
             : 1);
    int64_t Most =
        std::min<int64_t>(C.Vector, Target::VectorBytes / A.ElementBytes);
    int64_t Width = C.Pitch && Moves(C.Inner) && Moves(C.Outer)
                        ? Most
                        : width(A, Along, Most);
    if (C.Pitch && !Moves(C.Outer) && Width)
      Width = 1;
    // The emitter cuts a vector that is off its alignment out of two.
    bool Shifted = Width && Width * Size <= 4 && Size <= 2 &&
                   C.Vector * Size == Target::VectorBytes && !A.IsStore &&
                   Bytes > (1 << 21) && !C.Transposes && !Along.empty() &&
                   A.stride(Along.back()) == 1 &&
                   !llvm::is_contained(C.Cached, A.Tensor) &&
                   (Along.size() == 1 || extent(Along.back()) % C.Vector == 0);
    if (Shifted) {
      Width = Most;
      Sum.Instructions += 22 * Vectors;
      Sum.Wavefronts += 6 * Vectors;
      Sum.HeldBytes += 3.5 * Target::VectorBytes * Vectors;
    }
    if (C.Transposes && C.OuterTile % Most)
      Width = isLarge(A) ? Most : 1;
    if (!Moves(Along) || !Width) {
      Sum.Instructions += 2 * Vectors;
      Sum.Wavefronts += Vectors;
      Sum.HeldBytes += A.IsStore ? 0 : 4 * Vectors;
      continue;
    }
    double Requests = Vectors * C.Vector / Width,
           Moved = Vectors * C.Vector * Size;
    double Gap = A.stride(Along.back()) ? A.stride(Along.back()) : 1,
           Apart = std::min(Gap * C.Vector * Size, 128.0);
    // Lanes beyond a strip start on lines of their own.
    double Lines = 32 * Apart / 128,
           InLine = std::min<double>(Lanes, 32) * C.Vector * Size;
    double RowBytes =
        Whole ? extent(Along) * Size * (C.Head.empty() ? 1 : extent(C.Outer))
              : 128;
    Lines = std::max(
        {1.0, Lines,
         Lanes < 32 ? 32.0 / Lanes * std::min(RowBytes, 128.0) / 128 : 0});
    Sum.Instructions +=
        Requests + Vectors * (Width * Size < 4 && C.Vector > 1 ? 4 : 1.5);
    Sum.Wavefronts += Requests * Lines;
    Sum.LoadedBytes += A.IsStore ? 0 : Moved;
    Sum.HeldBytes += A.IsStore || llvm::is_contained(C.Cached, A.Tensor)
                         ? 0
                         : Requests * std::max(Width * Size, 4.0);
    Sum.SharedBytes +=
        !A.IsStore && llvm::is_contained(C.Cached, A.Tensor) ? Moved : 0;
    // A store reaches L2 as it is, in whole sectors. Small tensors stay in L1.
    double Filled = std::min({1.0, Width * Size / std::min(Apart, 32.0),
                              RowBytes > InLine ? InLine / 32 : 1});
    Sum.CacheBytes += A.IsStore             ? Moved / Filled
                      : A.Bytes < 64 * 1024 ? Moved / 8
                                            : Moved * std::min(Gap, 32 / Size);
    if (double Length = Strip * Size; isLarge(A) && !Whole)
      Sum.WastedBytes +=
          Moved * (std::pow((C.Transposes ? 40 : 20) / Length, 2) +
                   (std::fmod(Length, 32) ? 16 / Length : 0));
  }
  return Sum;
}

bool CostModel::estimate(Tiling &C) {
  Traffic Moves = trafficOf(C);
  int64_t Block = C.block(), Warps = divideCeil(Block, Target::WarpSize),
          Pieces = extent(C.Pieces);
  int64_t InnerVector = C.AlongInner && C.Head.empty() ? C.Vector : 1,
          OuterVector = C.AlongInner || !C.Head.empty() ? 1 : C.Vector;
  int64_t Inner = C.Bound ? C.Bound
                          : extent(C.Inner) + (C.Pitch ? C.Vector - 1 : 0),
          Outer = extent(C.Outer);
  double Elements = C.Vector * C.OuterUnroll * C.InnerUnroll * Pieces;
  double Tiles,
      Steps = divideCeil(Inner, InnerVector * C.InnerThreads * C.InnerUnroll *
                                    C.Cluster * C.Splits);
  if (C.Transposes)
    Tiles =
        double(divideCeil(Outer, C.OuterTile)) * divideCeil(Inner, C.InnerTile),
    Steps = 1;
  else if (int64_t Shared = C.Reuse ? extent(*C.Reuse) : 0)
    Tiles = divideCeil(Outer / Shared * divideCeil(Shared, C.OuterUnroll),
                       OuterVector * C.OuterThreads);
  else
    Tiles = divideCeil(Outer, OuterVector * C.OuterThreads * C.OuterUnroll);
  double Rounds = C.Resident ? std::ceil(Tiles / C.Resident) : 1;
  double Blocks = (C.Resident ? C.Resident : Tiles) * C.Cluster * C.Splits;

  // What a thread holds.
  double Rows = OuterVector * C.OuterUnroll,
         Columns = LateStates * Elements / C.OuterUnroll;
  double Live = Loops.Persistent && C.Keep < Tiling::Shared
                    ? LiveBytes * Elements / 4
                    : 0;
  double Registers = 13 + 0.195 * Moves.HeldBytes +
                     0.2 * Moves.SharedBytes * !C.Transposes + 2 * Columns +
                     1.5 * Rows * States +
                     Live * (C.Keep == Tiling::Loaded ? 0.58 : 0.17) +
                     (C.Pitch ? 0.77 * std::min(Elements, 32.0) : 0) +
                     0.073 * std::min(Elements, 16.0) * std::min(Work, 16.0);
  Registers = std::max(
      Registers, 24 + Columns + (C.Keep == Tiling::Computed ? Live * 0.7 : 0));
  if (C.Pitch && Live)
    Registers = std::max(Registers, 22 + 1.85 * Elements);
  C.Registers = llvm::alignTo(Registers, 8);
  double Shared = Moves.SharedBytes * Block *
                  (C.Keep == Tiling::Shared ? Steps : 1) * (C.Resident ? 2 : 1);
  int64_t Across = C.InnerThreads * C.HeadThreads,
          InWarp = C.AlongInner && C.Head.empty()
                       ? std::min<int64_t>(Across & -Across, 32)
                       : 1;
  if (Across > InWarp || C.Cluster > 1)
    Shared += 4.0 * States * Rows *
              (double(Block) / InWarp + (C.OuterThreads + 8) * (C.Cluster + 2) *
                                            (InWarp > 1 ? Warps : 1)) *
              (C.Resident ? 2 : 1);
  Shared += C.OuterThreads > 1 ? 5.0 * Columns * Block : 0;
  if (Registers > 232 || C.Registers * Warps * 32 > Target::RegistersPerSM ||
      Shared * 1.05 + 2048 > T.sharedPerBlock())
    return false;
  C.SharedBytes = Shared;
  C.BlocksPerSM =
      std::min<int64_t>({T.BlocksPerSM, T.ThreadsPerSM / (Warps * 32),
                         Target::RegistersPerSM / (C.Registers * Warps * 32),
                         T.SharedPerSM / (C.SharedBytes + 1280)});
  // Clusters leave some multiprocessors of each group idle.
  double Multiprocessors = T.Multiprocessors * (C.Cluster > 8   ? 0.85
                                                : C.Cluster > 2 ? 0.93
                                                                : 1);
  double Slots =
      std::floor(C.BlocksPerSM * Multiprocessors / C.Cluster) * C.Cluster;
  if (C.Resident && Blocks > Slots)
    return false;

  // What a thread does.
  double Shuffles = std::log2(InWarp) +
                    (Across > 4 * InWarp ? std::log2(Across / InWarp) : 0);
  double Exchange = States * Rows *
                    (3 * Shuffles + (Across > InWarp ? 8 : 0) +
                     (C.Cluster > 1 ? 16 + 2.0 * C.Cluster / InWarp : 0));
  double Passes = C.Keep == Tiling::Computed ? 0 : Exchanges;
  bool Ragged =
      !C.Inner.empty() && !C.Transposes &&
      (C.Bound || Inner % (InnerVector * C.InnerThreads * C.InnerUnroll) ||
       C.Pitch);
  double PerStep =
      Elements * (Work + Rework * Passes + (C.Pitch ? 5.0 / C.InnerUnroll : 0) +
                  (Ragged ? 1.0 * States / C.InnerUnroll : 0)) +
      Moves.Instructions +
      (Steps > 1 ? 8 * (1 + Passes) + Rows * (States > 1 ? 6 * States : 0)
                 : 0) +
      (Loops.Scans ? Exchange * C.InnerUnroll * 2 : 0);
  double Instructions =
      30 + Rounds * (Steps * PerStep + Exchange + RowWork * Rows);
  double Waits =
      Exchanges * (Shuffles * ShuffleLatency +
                   (Across > InWarp ? BarrierLatency * (1 + Warps / 8.0) : 0) +
                   (C.Cluster > 1 ? ClusterLatency : 0));
  // Waits for memory in a round. Operands beside a shared row come from L2.
  double Loads = C.Resident ? (C.Cached.empty() ? 2 : 0.26)
                 : C.Keep == Tiling::Shared
                     ? 1.1 + 0.4 * Steps * (Moves.HeldBytes > 0)
                     : Steps * (C.Keep == Tiling::Nowhere ? 1 + Passes : 1);
  double Latency =
      Rounds * (Loads * MemoryLatency +
                Waits * (Loops.Scans ? Steps * C.InnerUnroll : 1)) +
      Instructions * InstructionLatency +
      (C.Staged.empty() ? 0 : StagingLatency);

  double Busiest = std::ceil(Blocks / Multiprocessors),
         Iterations = Block * Rounds * Steps;
  double Partials = C.Splits > 1
                        ? 8.0 * States * Outer * C.Splits
                        : 8.0 * LateStates * C.Resident * Inner * Pieces;
  double Moved =
      Bytes + Partials / 2 +
      (2.2 * Moves.WastedBytes +
       (C.Keep == Tiling::Nowhere ? Moves.LoadedBytes * Passes : 0)) *
          Blocks * Iterations;
  // A last wave that is not full has more bandwidth for each block.
  double Waves = std::max(Blocks / Slots, 1.0),
         Waiting = (Waves + 0.21 * (std::ceil(Waves) - Waves)) * Latency;
  C.Micros = smoothMax(
      4.8,
      {smoothMax(2.3, {Moved / (DRAMBytes * T.Multiprocessors), Waiting}),
       Blocks * BlockTime, Busiest * Iterations * Moves.CacheBytes / CacheBytes,
       Busiest * Iterations / 32 * Moves.Wavefronts / Wavefronts,
       Busiest * Warps * Instructions / WarpInstructions});
  // What sweeps show beyond that, as shares of the time.
  bool Holds = Loops.Persistent && !C.Resident,
       StagesRows = !C.Staged.empty() && !C.Transposes;
  double Extra[] = {
      // Large tiles and narrow vectors spread a warp's requests.
      0.0005 * Moves.LoadedBytes + 0.025 * C.Transposes * Elements / 16,
      0.04 * std::log2(std::max<double>(double(Widest) / C.Vector, 1)),
      0.006 * (Steps > 1),
      // A warp that has the end of a row goes lane by lane.
      C.Pitch ? 0.015 + (C.Keep == Tiling::Shared ? 4.0 / C.InnerThreads : 0)
              : 0,
      // Memory idles while the last wave ends, or a lone block exchanges.
      0.02 * (Waves > 1) / Waves + 0.15 * Holds / C.BlocksPerSM,
      C.Cluster > 1 ? 0.025 + 400 / (Moves.LoadedBytes * Iterations + 2048) : 0,
      // A second pass repeats work.
      0.01 * int(C.Keep) +
          0.04 * (Holds && C.Keep == Tiling::Shared) * Work / Elements,
      StagesRows ? 0.06 * (std::log2(C.InnerThreads) + C.InnerUnroll / 32.0)
                 : 0,
      // Resident blocks drift apart, and the largest are short of registers.
      C.Resident ? 0.04 * std::log2(std::max(Blocks / T.Multiprocessors, 1.0)) +
                       0.05 * (Block > 512)
                 : 0};
  C.Micros *= std::accumulate(std::begin(Extra), std::end(Extra), 1.0);
  C.Micros +=
      LaunchTime +
      (Partials ? SecondKernelTime + 0.002 * (C.Splits + C.Resident) : 0);
  // Of equals, the one that compiles faster.
  C.Micros += 1e-5 * PerStep;
  return true;
}
