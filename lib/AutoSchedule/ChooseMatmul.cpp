//===- ChooseMatmul.cpp - The library or a kernel of our own --------------===//
// This choice comes before fusion, so it knows only the sizes.
#include "weft/AutoSchedule/AutoSchedule.h"
#include "weft/Trace/MatrixInstructions.h"
#include <cmath>

using namespace weft;

/// The multiply-adds that the busiest multiprocessor has, over its share of the
/// peak, with the best of a few tiles.
static double stagedWork(const MatmulSize &M, const Target &T) {
  constexpr double Line = 64;
  constexpr struct {
    double Rows, Columns, Share;
  } Tiles[] = {{128, 256, 0.82},
               {128, 192, 0.75},
               {128, 128, 0.72},
               {64, 64, 0.38},
               {64, 32, 0.22}};
  double Least = INFINITY;
  for (auto [Rows, Columns, Share] : Tiles) {
    double Count =
        M.Batch * std::ceil(M.Rows / Rows) * std::ceil(M.Columns / Columns);
    Least =
        std::min(Least, std::ceil(Count / T.Multiprocessors) * Rows * Columns *
                            std::ceil(M.Depth / Line) * Line / Share);
  }
  return Least;
}

static bool hasAsyncInstructions(const Target &T) {
  return llvm::any_of(MatrixInstructions, [&](const MatrixInstruction &I) {
    return I.IsAsync && I.runsOn(T.SM);
  });
}

/// The other instructions need registers for their operands too.
int64_t weft::stagedChunk(const Target &T) {
  return hasAsyncInstructions(T) ? 128 : 64;
}

MatmulBy weft::chooseMatmul(ArrayRef<MatmulSize> Chain, const Target &T,
                            bool HasLibrary, bool MayStage) {
  // The shares of the peaks that each side reaches, and what a launch costs it.
  // The library's includes the kernel that its neighbours then need.
  constexpr double LibraryShare = 0.79, MisalignedLibraryShare = 0.15,
                   LanesShare = 0.2, ScalarShare = 0.3, LibraryDRAMShare = 0.88,
                   LibraryMicros = 3.5, LanesMicros = 1, StagesMicros = 2.5;
  // The tensor cores idle during an epilogue, and for this share of the time
  // that its stores take.
  constexpr double ExposedStores = 0.6;
  constexpr double FewRows = 64;
  double Dram = T.share(T.Card.DRAMBytes) * T.Multiprocessors,
         Issue = T.share(T.Card.WarpInstructions) * T.Multiprocessors,
         Tensor = T.tensorRate() * Issue;
  auto ResultOf = [](const MatmulSize &M) {
    return M.Batch * M.Rows * M.Columns * sizeOf(M.Type);
  };
  HasLibrary &= Chain.back().Type >= DType::F16;
  double Library = 0, OwnBytes = 0, OwnCompute = 0;
  for (const MatmulSize &M : Chain) {
    double Work = M.Batch * M.Rows * M.Columns * M.Depth,
           Scalar = Target::WarpSize * Issue / (M.Type == DType::F64 ? 2 : 1);
    Library +=
        LibraryMicros + 2 * M.CopiedBytes / Dram +
        std::max((M.OperandBytes + ResultOf(M)) / (Dram * LibraryDRAMShare),
                 Work / (sizeOf(M.Type) >= 4 ? LibraryShare * Scalar
                         : M.MisalignedBytes ? MisalignedLibraryShare * Tensor
                                             : LibraryShare * Tensor));
    // A chain neither writes its scores nor reads its weights.
    OwnBytes += M.OperandBytes + (&M == &Chain.back() ? 1 : -1) * ResultOf(M);
    // All products of a kernel use one instruction.
    bool Narrow = M.Narrow && (isFloat(M.Type) || Chain.size() == 1);
    OwnCompute += Work / (Narrow ? LanesShare * Tensor : ScalarShare * Scalar);
    MayStage &=
        Narrow && std::max({M.Rows, M.Columns, M.Depth}) < INT32_MAX &&
        (&M == &Chain.back() || M.Depth <= MatrixInstruction::MaxStaged);
  }

  const MatmulSize &First = Chain[0];
  bool Skinny = std::min(First.Rows, First.Columns) <= FewRows;
  if (Chain.size() > 1 && MayStage && First.Rows >= FewRows)
    return MatmulBy::Stages;
  if (Skinny || Chain.size() > 1) {
    // Operands that are in memory may be staged all the same.
    if (MayStage && hasAsyncInstructions(T) && Chain.size() == 1 &&
        !First.CopiedBytes && !First.MisalignedBytes)
      OwnCompute *= LanesShare / LibraryShare;
    return HasLibrary &&
                   Library < LanesMicros + std::max(OwnBytes / Dram, OwnCompute)
               ? MatmulBy::Library
               : MatmulBy::Lanes;
  }
  if (!MayStage)
    return HasLibrary ? MatmulBy::Library : MatmulBy::Lanes;
  double Exposed = ExposedStores * ResultOf(First) / Dram +
                   First.Batch * First.Rows * First.Columns *
                       First.Epilogue.value_or(0) / (Target::WarpSize * Issue);
  double Staged =
      StagesMicros + 2 * (First.CopiedBytes + First.MisalignedBytes) / Dram +
      std::max(OwnBytes / Dram, stagedWork(First, T) * T.Multiprocessors /
                                        (T.stagedRate() * Issue) +
                                    Exposed);
  if (First.Epilogue)
    Library += LanesMicros + 2 * ResultOf(First) / Dram;
  return !HasLibrary ||
                 ((First.Epilogue || First.MisalignedBytes) && Staged < Library)
             ? MatmulBy::Stages
             : MatmulBy::Library;
}
