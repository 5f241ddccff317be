//===- KernelLimitsTest.cpp - Programs that outgrow one kernel ------------===//
#include "Support/Compiled.h"
#include "weft/AutoSchedule/AutoSchedule.h"
#include "weft/Fusion/Simplify.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "gmock/gmock.h"

using namespace weft;
using llvm::formatv;

TEST(KernelLimitsTest, ManySymbolsNeedNoValues) {
  EXPECT_EQ(
      Compiled(program("x: f32[B, C, D, H, W]", "return x * 2")).launches(),
      1u);
}

TEST(KernelLimitsTest, MoreLengthsThanAKernelHasParameters) {
  std::vector<std::string> Inputs, Names;
  SymbolValues Sizes;
  for (int I = 0; I < 520; ++I) {
    Names.push_back(formatv("x{}", I));
    Inputs.push_back(formatv("x{0}: f32[N{0}]", I));
    Sizes[formatv("N{}", I)] = 1 + I % 3;
  }
  std::string Text =
      program(llvm::join(Inputs, ", "),
              "return concatenate([" + llvm::join(Names, ", ") + "])");
  EXPECT_LE(checkProgram(
                Text, {.Sizes = Sizes, .Compile = {.CutRefusedKernels = false}})
                .Launches,
            8u);
}

TEST(KernelLimitsTest, LongChainsAreCutBeforeTheyAreRefused) {
  std::string Scans, Butterfly;
  for (int I = 0; I < 115; ++I)
    Scans += "x = cumsum(x, axis=1) * 0.001; ";
  EXPECT_EQ(
      Compiled(program("x: f32[16, 1024]", Scans + "return x")).launches(), 2u);
  for (int I = 0; I < 11; ++I)
    Butterfly += formatv(
        "y = reshape(x, [-1, 2, {}]); x = ravel(stack([y[:, 0] + y[:, 1], "
        "y[:, 0] - y[:, 1]], axis=1)); ",
        1 << I);
  EXPECT_LE(checkProgram(program("x: f32[2048]", Butterfly + "return x"),
                         {.Compile = {.CutRefusedKernels = false}})
                .Launches,
            3u);
}

TEST(KernelLimitsTest, OnlyARefusedKernelIsCut) {
  Graph G = simplify(
      parsed(program("x: f32[64, 256], y: f32[8, 64]",
                     "a = softmax(x, 1); return softmax(y + sum(a * x, 1), 1)"))
          .Function,
      {}, Guards());
  Refusals Refused;
  auto Kernels = [&] {
    return cantFail(
               scheduleAutomatically(G, Guards(), Target(), false, 0, Refused))
        .Result.Kernels;
  };
  std::vector<Kernel> Before = Kernels();
  ASSERT_GE(Before.size(), 2u);
  const Fragment &First = Before[0].Parts[0].Values;
  unsigned Rounds = 0;
  // Limits fall until nothing is left to cut, which ends the retries.
  do {
    llvm::consumeError(
        Refused.add(First, makeError(ErrorCode::Internal, "test")));
    std::vector<Kernel> After = Kernels();
    EXPECT_GT(After.size(), Before.size());
    EXPECT_EQ(After.back().Parts[0].Values.Origin,
              Before.back().Parts[0].Values.Origin);
  } while (Refused.takeProgress() && ++Rounds < 10);
  EXPECT_LT(Rounds, 10u);
}

static bool hasTanh(const Part &P) {
  return llvm::any_of(P.Values.Nodes,
                      [](const Node &N) { return N.Opcode == Op::Tanh; });
}

static bool isStaged(const Part &P) {
  return llvm::any_of(P.Tensors, [](const ScheduledTensor &T) {
    return T.Instruction && T.Instruction->isStaged();
  });
}

TEST(KernelLimitsTest, ARefusedMatmulLosesItsEpilogueAndThenItsStages) {
  constexpr int64_t Size = 1024;
  // The matmuls share an operand, and the first must end before the second.
  Graph Traced =
      parsed(program("x: bf16[1024, 1024], v: bf16[1024, 1024], "
                     "w: bf16[1024, 1024]",
                     "y = tanh(x @ v); return y, tanh(x @ w + flip(y))"))
          .Function;
  auto InStages = [](ArrayRef<MatmulSize>) { return MatmulBy::Stages; };
  Graph G = simplify(assignMatmuls(Traced, Guards(), /*Strict=*/false, InStages,
                                   stagedChunk(Target())),
                     {}, Guards());
  Refusals Refused;
  std::vector<std::pair<bool, bool>> History;
  do {
    Schedule S = cantFail(scheduleAutomatically(G, Guards(), Target(), false, 0,
                                                Refused))
                     .Result;
    const Part &First = S.Kernels[0].Parts[0],
               &Last = S.Kernels.back().Parts[0];
    History.emplace_back(hasTanh(First), isStaged(First));
    EXPECT_TRUE(isStaged(Last));
    EXPECT_TRUE(hasTanh(Last));
    // Neither the terms nor a broadcast operand is stored.
    for (ValueId V = 0; V < G.size(); ++V)
      if (S.isStored(V))
        EXPECT_EQ(product(G[V].Extents), Size * Size);
    llvm::consumeError(
        Refused.add(First.Values, makeError(ErrorCode::Internal, "test")));
  } while (Refused.takeProgress() && History.size() < 10);
  History.erase(llvm::unique(History), History.end());
  using testing::Pair;
  EXPECT_THAT(History, testing::ElementsAre(Pair(true, true), Pair(false, true),
                                            Pair(false, false)));
}
