//===- SearchWholeRows.cpp - Tilings for frames that hold whole rows ------===//
// A block holds whole rows in registers, so the choices are the threads of a
// row and the rows of a block. The instructions of the sorts and scans decide
// between them, and they are counted here rather than fitted.
#include "Search.h"
#include "weft/Trace/SortKeys.h"
#include <numeric>

using namespace weft;
using llvm::Log2_64;

namespace {
/// What one thread does, and what it and its block need.
struct Effort {
  double Instructions = 0;
  double Cycles = 0; ///< Those in which it waits for other threads or memory.
  int64_t ItemBytes = 0, SharedBytes = 0;
};

struct WholeRowSearch : TilingProblem {
  const Coefficients &K;
  int64_t Rows = Sizes.extentHint(Loops.extent(Loops.Outer));

  /// The bound on the rows whose loops \p V has.
  int64_t lengthOf(ValueId V) const {
    const Frame::Reference &Ref = Loops.References[Loops.Roles[V].Follows];
    return Sizes.boundOf(Loops.extent(Ref.Inner));
  }
  void countSort(ValueId V, const Tiling &C, Effort &E) const;
  void countScan(ValueId V, const Tiling &C, Effort &E) const;
  void countAccess(const Access &A, const Tiling &C, Effort &E) const;
  Effort count(const Tiling &C) const;
  bool estimate(Tiling &C) const;
};
} // namespace

/// The threads of a row that are in one warp.
static int64_t lanesOf(const Tiling &C) {
  return std::clamp<int64_t>(Target::WarpSize /
                                 (C.AlongInner ? 1 : C.OuterThreads),
                             1, C.InnerThreads);
}

/// Follows the stages of the network that the lowering builds.
void WholeRowSearch::countSort(ValueId V, const Tiling &C, Effort &E) const {
  // The instructions of a stage for each 8 bytes, and the cycles that it waits,
  // between registers, between lanes and between warps.
  constexpr double Instructions[] = {2, 5, 8}, Cycles[] = {0, 30, 120};
  constexpr double PackInstructions = 16;
  int64_t Places = std::max(nextPowerOfTwo(lengthOf(V)), C.InnerThreads),
          Held = Places / C.InnerThreads, InWarp = Held * lanesOf(C),
          Kept =
              nextPowerOfTwo(std::min(Sizes.boundOf(F[V].Offsets[0]), Places));
  DType Type = F[F[V].Operands[0]].Type;
  unsigned Bits = keyBitsOf(Type) + Log2_64(Places);
  int64_t Bytes = 4 * divideCeil(Bits, 32);
  E.ItemBytes = std::max(E.ItemBytes, Held * Bytes);
  E.Instructions += Held * PackInstructions;
  // A thread leaves a gap of one vector behind its items.
  int64_t Exchanged =
      std::max(std::min(Kept, InWarp), lanesOf(C)) * (Places / InWarp);
  E.SharedBytes += C.OuterThreads * (std::max(Exchanged, Kept) * Bytes +
                                     (Held > 2) * 2 * Bytes * C.InnerThreads +
                                     isFloat(Type) * Places * sizeOf(Type));

  auto Stage = [&](int64_t Distance) {
    int Kind = (Distance >= Held) + (Distance >= InWarp);
    E.Instructions += Held * Instructions[Kind] * Bytes / 8;
    E.Cycles += Cycles[Kind];
  };
  for (int64_t Run = 2; Run <= Places; Run *= 2) {
    // Beyond the kept count, each merge starts by dropping half of the items.
    if (Run > Kept) {
      Stage(Run / 2);
      Held = Run <= InWarp ? std::max<int64_t>(Held / 2, 1) : Held;
    }
    for (int64_t Distance = std::min(Run, Kept) / 2; Distance; Distance /= 2)
      Stage(Distance);
  }
}

/// Each run of a thread's neighbours shuffles, and reads every warp's total. An
/// element and its prefix wait in registers until those are known.
void WholeRowSearch::countScan(ValueId V, const Tiling &C, Effort &E) const {
  int64_t Held = divideCeil(lengthOf(V), C.InnerThreads),
          Runs = C.AlongInner ? divideCeil(Held, C.Vector) : 1, Words = 0;
  for (ValueId Operand : F[V].Operands)
    Words += divideCeil(sizeOf(F[Operand].Type), 4);
  E.ItemBytes = std::max(E.ItemBytes, 8 * Words * Held);
  int64_t Warps = C.InnerThreads / lanesOf(C);
  E.Instructions +=
      Runs * Words * K.ScanInstructions * (Log2_64(lanesOf(C)) + Warps);
}

/// A warp's request takes one pass through L1 for each line that it touches.
void WholeRowSearch::countAccess(const Access &A, const Tiling &C,
                                 Effort &E) const {
  constexpr double LineBytes = 128, PassInstructions = 3;
  if (A.Strides.empty())
    return;
  int64_t Neighbours = 1;
  if (Loops.isOuter(A.Strides.back().first) != C.AlongInner)
    Neighbours =
        C.AlongInner ? lanesOf(C) * C.Vector : Target::WarpSize / lanesOf(C);
  double Piece = std::min<double>(Neighbours * A.ElementBytes, LineBytes);
  E.Instructions += PassInstructions * Target::WarpSize * A.Bytes /
                    (Rows * C.InnerThreads * Piece);
}

Effort WholeRowSearch::count(const Tiling &C) const {
  constexpr double PrologueInstructions = 40, MemoryCycles = 1500,
                   ExchangeInstructions = 20, ExchangeCycles = 150;
  Effort E{PrologueInstructions, MemoryCycles};
  E.Instructions += Loops.Work * C.Vector * C.InnerUnroll;
  for (const Access &A : Loops.Accesses)
    countAccess(A, C, E);
  for (ValueId V = 0; V < F.size(); ++V) {
    if (!isCollective(F[V]) || F[V].Opcode == Op::Scatter)
      continue;
    if (F[V].Opcode == Op::Sort && F.leader(V) == V)
      countSort(V, C, E);
    if (F[V].Opcode == Op::Scan && F.leader(V) == V)
      countScan(V, C, E);
    E.Instructions += ExchangeInstructions;
    E.Cycles += ExchangeCycles;
    // Each has an array for its exchange, and a copy if it is read elsewhere.
    int64_t Slots = 2 * C.InnerThreads / lanesOf(C) *
                    (F[V].Opcode == Op::Scan ? C.InnerUnroll : 1);
    int64_t Copied = !hasReaders(F, V)         ? 0
                     : F[V].Opcode == Op::Sort ? Sizes.boundOf(F[V].Offsets[0])
                     : F[V].Opcode == Op::Scan ? Expr::Infinity
                                               : 1;
    Copied = std::min(Copied, nextPowerOfTwo(lengthOf(V)));
    E.SharedBytes += C.OuterThreads * (Slots * 8 * F[V].Operands.size() +
                                       Copied * sizeOf(F[V].Type));
  }
  return E;
}

/// Fills in \p C's estimates. Returns false if it does not fit the target.
bool WholeRowSearch::estimate(Tiling &C) const {
  constexpr int64_t MaxItemBytes = 256, BaseRegisters = 44, Reserved = 1024;
  // A warp on its own issues an instruction in so many cycles. The limits that
  // do not bind still add this share of their time.
  constexpr double CyclesPerMicro = 1800, InstructionCycles = 2.5,
                   OverlapLoss = 0.15;
  constexpr unsigned EnoughBlocks = 4;
  Effort E = count(C);
  C.SharedBytes = E.SharedBytes;
  C.Registers = llvm::alignTo(BaseRegisters + E.ItemBytes * 5 / 16, 8);
  C.BlocksPerSM = C.blocksThatFit(T, C.block(), E.SharedBytes + 2 * Reserved);
  if (!C.BlocksPerSM || E.ItemBytes > MaxItemBytes)
    return false;

  C.Blocks = divideCeil(Rows, C.OuterThreads);
  double OnEach = std::ceil(C.Blocks / T.Multiprocessors), Bytes = 0;
  for (const Access &A : Loops.Accesses) {
    // Where rows lie side by side, a block of few takes narrow strips.
    bool InStrips = !A.Strides.empty() &&
                    Loops.isOuter(A.Strides.back().first) &&
                    A.movesAlong(C.Inner) && C.OuterThreads < Rows;
    Bytes +=
        A.Bytes *
        (1 + InStrips *
                 std::pow(K.StripBytes / (C.OuterThreads * A.ElementBytes), 2));
  }
  double Memory = Bytes / T.Multiprocessors / T.share(T.Card.DRAMBytes);
  double Issue = OnEach * C.block() / Target::WarpSize * E.Instructions /
                 T.share(T.Card.WarpInstructions);
  double Latency = std::ceil(OnEach / C.BlocksPerSM) *
                   (E.Instructions * InstructionCycles + E.Cycles) /
                   CyclesPerMicro;
  double Starts = C.Blocks * K.BlockTime,
         Longest = std::max({Memory, Issue, Latency, Starts});
  // A block's loads do not overlap with its own network, only with others'.
  C.Micros = K.LaunchTime + Longest +
             OverlapLoss * (Memory + Issue + Latency + Starts - Longest) +
             std::min(Memory, Issue) / std::min(C.BlocksPerSM, EnoughBlocks);
  return true;
}

std::vector<Tiling> weft::searchWholeRows(const TilingProblem &P,
                                          const Coefficients &K) {
  // Wider vectors of narrow elements would meet in the banks of shared memory.
  constexpr int64_t MaxVector = 4;
  // A thread's other work is unrolled too, and this keeps the code small.
  constexpr int64_t MaxInstructions = 2560, FewElements = 4;
  WholeRowSearch Search{P, K};
  const Frame &Loops = P.Loops;
  int64_t Longest = 1, Widest = MaxVector;
  for (const Frame::Reference &Ref : Loops.References)
    if (int64_t Length = Search.lengthOf(Ref.Tensor); Length >= Longest) {
      Longest = Length;
      Widest = std::gcd(MaxVector,
                        P.Sizes.refine(Loops.extent(Ref.Inner)).divisor());
    }
  for (const Access &A : Loops.Accesses)
    if (A.Bytes >= Loops.Largest)
      Widest = std::min(Widest, fullVector(A));

  std::vector<Tiling> Found;
  Tiling C{.Outer = Loops.Outer, .Inner = Loops.References[0].Inner};
  bool Across = !Loops.Order.empty() && Loops.isOuter(Loops.Order.back());
  for (bool AlongInner : {true, false})
    for (int64_t Block : {128, 256, 64, 32, 512, 1024})
      for (int64_t Threads : powersOfTwo(1, Block)) {
        int64_t Each = nextPowerOfTwo(divideCeil(Longest, Threads));
        C.AlongInner = AlongInner;
        C.InnerThreads = Threads;
        C.OuterThreads = Block / Threads;
        C.Vector = AlongInner && !Across ? std::min(Widest, Each) : 1;
        C.InnerUnroll = divideCeil(Longest, C.Vector * Threads);
        bool HasRows = C.OuterThreads == 1 || !C.Outer.empty();
        if ((AlongInner || Across) && HasRows &&
            Threads <=
                std::max<int64_t>(nextPowerOfTwo(Longest), Target::WarpSize) &&
            (Each <= FewElements || Each * Loops.Work <= MaxInstructions) &&
            Search.estimate(C))
          Found.push_back(C);
      }
  return Found;
}
