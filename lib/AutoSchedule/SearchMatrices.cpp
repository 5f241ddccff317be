//===- SearchMatrices.cpp - Tilings for frames that hold matrices ---------===//
// A block keeps whole matrices in registers, so the choices are the threads
// along each of their axes. A thread that has a square piece shuffles least.
// The instructions are counted here rather than fitted.
#include "Search.h"
#include <numeric>

using namespace weft;

namespace {
struct MatrixSearch : TilingProblem {
  const Coefficients &K;
  const FactorList &Inner = Loops.References[0].Inner;
  int64_t Matrices = Sizes.extentHint(Loops.extent(Loops.Outer));
  std::vector<Tiling> Found;

  int64_t extent(size_t I) const {
    return Loops.Ids.extent(Inner[I]).constant();
  }
  /// The elements that a thread has along the inner factor \p I.
  int64_t held(const Tiling &C, size_t I) const {
    int64_t Vector = I + 1 == Inner.size() ? C.Vector : 1;
    return divideCeil(extent(I), C.Spread[I] * Vector) * Vector;
  }
  void countExchange(ValueId V, Tiling &C, double &Instructions,
                     double &Latency) const;
  void add(Tiling C);
  void spread(Tiling C);
};
} // namespace

void MatrixSearch::countExchange(ValueId V, Tiling &C, double &Instructions,
                                 double &Latency) const {
  // What follows a reduction, such as a reciprocal, takes about this many.
  constexpr double FinishInstructions = 6;
  FactorList Over = Loops.Ids.factors(V, F[V].Axes);
  int64_t Results = 1, Lanes = 1, Warps = 1, Inside = 1;
  for (size_t I = Inner.size(); I--; Inside *= C.Spread[I]) {
    int64_t InWarp =
        std::clamp<int64_t>(Target::WarpSize / Inside, 1, C.Spread[I]);
    if (!llvm::is_contained(Over, Inner[I])) {
      Results *= held(C, I);
    } else {
      Lanes *= InWarp;
      Warps *= C.Spread[I] / InWarp;
    }
  }
  Instructions +=
      Results * (FinishInstructions + K.ShuffleInstructions * std::log2(Lanes) +
                 (Warps > 1 ? 2 + 2 * Warps : 0));
  Latency +=
      K.ShuffleLatency * std::log2(Lanes) + (Warps > 1) * K.BarrierLatency;
  if (Warps > 1)
    C.SharedBytes += 8 * Results * C.block() / Lanes;
}

void MatrixSearch::add(Tiling C) {
  constexpr int64_t MaxElements = 64, MaxInstructions = 4096,
                    BaseRegisters = 24, Reserved = 2048;
  // Code of this length, with no loop, waits for its fetch half of the time.
  constexpr double LongCode = 1500;
  int64_t Elements = 1;
  for (size_t I = 0; I < Inner.size(); ++I)
    Elements *= held(C, I);
  C.InnerUnroll = Elements / C.Vector;
  double Instructions = K.PrologueInstructions + Elements * Loops.Work,
         Latency = K.MemoryLatency, Bytes = 0;
  for (ValueId V = 0; V < F.size(); ++V)
    if (F[V].Opcode == Op::Reduce)
      countExchange(V, C, Instructions, Latency);
  for (const Access &A : Loops.Accesses) {
    // A request that takes a part of each row touches more lines.
    int64_t Run = C.Spread.back() * C.Vector;
    Bytes +=
        A.Bytes *
        (Run >= extent(Inner.size() - 1)
             ? 1
             : 1 + std::pow(Target::SectorBytes / 2.0 / (Run * A.ElementBytes),
                            2));
    Instructions += Loops.isLarge(A) * 2.0 * Elements / C.Vector;
  }
  C.Registers = llvm::alignTo(BaseRegisters + Elements * 5 / 2, 8);
  C.BlocksPerSM = C.blocksThatFit(T, C.block(), C.SharedBytes + Reserved);
  if (!C.BlocksPerSM || Elements > MaxElements ||
      Instructions > MaxInstructions)
    return;

  C.Blocks = divideCeil(Matrices, C.OuterThreads);
  double OnEach = std::ceil(C.Blocks / T.Multiprocessors);
  C.Micros =
      K.LaunchTime +
      smoothMaximum(
          {Bytes / T.Multiprocessors / T.share(T.Card.DRAMBytes),
           OnEach * divideCeil(C.block(), Target::WarpSize) * Instructions *
               (1 + std::pow(Instructions / LongCode, 2)) /
               (K.IssueRate * T.share(T.Card.WarpInstructions)),
           std::ceil(OnEach / C.BlocksPerSM) *
               (Latency + Instructions * K.InstructionLatency),
           C.Blocks * K.BlockTime});
  Found.push_back(C);
}

/// Chooses the threads of the next inner factor.
void MatrixSearch::spread(Tiling C) {
  constexpr int64_t UsualBlock = 128;
  size_t Next = C.Spread.size();
  if (Next == Inner.size()) {
    C.OuterThreads = std::clamp<int64_t>(UsualBlock / C.InnerThreads, 1,
                                         C.Outer.empty() ? 1 : UsualBlock);
    return add(C);
  }
  int64_t Pieces =
      divideCeil(extent(Next), Next + 1 == Inner.size() ? C.Vector : 1);
  for (int64_t Threads :
       powersOfTwo(1, std::min(nextPowerOfTwo(Pieces),
                               Target::MaxBlock / C.InnerThreads))) {
    Tiling Wider = C;
    Wider.Spread.push_back(Threads);
    Wider.InnerThreads *= Threads;
    spread(Wider);
  }
}

std::vector<Tiling> weft::searchMatrices(const TilingProblem &P,
                                         const Coefficients &K) {
  MatrixSearch Search{P, K};
  Tiling C{.Outer = P.Loops.Outer, .Inner = Search.Inner, .AlongInner = true};
  C.Vector =
      std::gcd(CostModel(P, K).Widest, Search.extent(C.Inner.size() - 1));
  Search.spread(C);
  return Search.Found;
}
