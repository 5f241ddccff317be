//===- TilingTest.cpp - Each kind of tiling, whether it wins or not -------===//
#include "Support/Compiled.h"
#include "Support/Testing.h"
#include "weft/AutoSchedule/AutoSchedule.h"
#include "weft/Fusion/Simplify.h"
#include "llvm/Support/FormatVariadic.h"
#include "gmock/gmock.h"

using namespace weft;
using llvm::formatv;
using testing::HasSubstr;

/// Returns \p Text with the schedule of the best tiling that \p IsWanted, among
/// all that the search proposes.
static std::string
withTiling(StringRef Text, llvm::function_ref<bool(const Tiling &)> IsWanted) {
  std::vector<Tiling> Wanted;
  auto Filter = [&](const TilingProblem &P, ArrayRef<Tiling> Ranked) {
    EXPECT_TRUE(Wanted.empty()) << "several kernels in " << Text.str();
    llvm::copy_if(enumerateTilings(P, {}, /*All=*/true),
                  std::back_inserter(Wanted), IsWanted);
    std::ranges::sort(Wanted, {}, &Tiling::Micros);
    EXPECT_FALSE(Wanted.empty()) << "no such tiling for " << Text.str();
    return Wanted.empty() ? Ranked : ArrayRef(Wanted);
  };
  Module M = parsed(Text);
  M.Function = simplify(M.Function, {}, Guards());
  Refusals Refused;
  M.Schedule = cantFail(scheduleAutomatically(M.Function, Guards(), Target(),
                                              /*AliasViews=*/false,
                                              /*Candidate=*/0, Refused, Filter))
                   .Result.Commands;
  return printModule(M);
}

static bool isShifted(const Tiling &C) { return C.Pitch.has_value(); }
static bool isStaged(const Tiling &C) { return !C.Staged.empty(); }
static bool hasWideCopies(const Tiling &C) { return C.CopyWidth; }

static std::string norm(StringRef Type, int64_t Rows, int64_t Length) {
  return program(
      formatv("x: {0}[{1}, {2}], w: {0}[{2}]", Type, Rows, Length).str(),
      "return x * rsqrt(mean(x * x, -1, true)) * w");
}

static std::string normBackward(int64_t Rows, int64_t Length) {
  return program(
      formatv(
          "dy: bf16[{0}, {1}], x: bf16[{0}, {1}], w: bf16[{1}], r: f32[{0}, 1]",
          Rows, Length)
          .str(),
      "g = astype(dy, f32) * r; s = g * w; "
      "return astype(s - x * mean(s * x, -1, true), bf16), sum(g * x, 0)");
}

TEST(TilingTest, RowsAreReadOnceUnlessTheyWaitNowhere) {
  constexpr uint64_t Bytes = 5 * 16384 * 2;
  std::string Text = program("x: bf16[5, 16384]",
                             "return astype(softmax(astype(x, f32)), bf16)");
  for (Tiling::KeepTy Keep :
       {Tiling::Computed, Tiling::Shared, Tiling::Nowhere})
    for (bool InCluster : {false, true}) {
      Counters Count = checkProgram(withTiling(Text, [&](const Tiling &C) {
        return C.Keep == Keep && (C.Cluster > 1) == InCluster &&
               (Keep != Tiling::Nowhere || C.innerStep() * C.Cluster < 16384);
      }));
      EXPECT_EQ(Count.BytesRead, Keep == Tiling::Nowhere ? 2 * Bytes : Bytes)
          << int(Keep) << InCluster;
    }
}

TEST(TilingTest, ShiftedRowsAreStoredInWholeVectors) {
  std::string Text = withTiling(norm("bf16", 131, 4099), isShifted);
  EXPECT_THAT(Compiled(Text).emit("ptx"), HasSubstr("st.global.v4"));
  checkProgram(Text);
}

TEST(TilingTest, ShiftedColumnSumsFillTheirSectors) {
  Counters Count = checkProgram(
      withTiling(program("x: i8[12001, 1027]", "return sum(astype(x, f32), 0)"),
                 [](const Tiling &C) {
                   return C.Pitch && C.OuterThreads >= 16 && C.Splits <= 64;
                 }));
  EXPECT_LT(Count.SectorsRead * 32, 12001 * 1027 * 1.2);
}

TEST(TilingTest, EdgeInALoopComparesInEachIteration) {
  std::string Text = withTiling(
      program("x: bf16[32760, 4097]", "return sum(astype(x, f32), 0)"),
      [](const Tiling &C) { return C.Pitch && C.InnerUnroll == 4; });
  EXPECT_TRUE(matchesFileCheck(Compiled(Text).emit("llvm"), R"(
    CHECK: {{^}}loop:
    CHECK: {{^}}edge{{[0-9]*}}:
    CHECK: [[AT:%.*]] = freeze i32
    CHECK: icmp {{.*}} [[AT]])"));
}

TEST(TilingTest, StagedRowsMoveInWholeVectors) {
  for (int64_t Length : {33, 385, 1001}) {
    std::string Text =
        withTiling(norm("bf16", 600000 / Length, Length), isStaged);
    EXPECT_THAT(
        Compiled(Text).emit("ptx"),
        testing::AllOf(HasSubstr("cp.async.cg"), HasSubstr("st.global.v4")));
    checkProgram(Text);
  }
}

TEST(TilingTest, StagedRowsAreSpreadOverTheBanks) {
  for (auto [Input, Threads] :
       {std::pair("x: f32[16001, 33]", 4), {"x: bf16[32001, 63]", 8}}) {
    std::string Text =
        withTiling(program(Input, "return x * rsqrt(mean(x * x, -1, true))"),
                   [&](const Tiling &C) {
                     return C.InnerThreads == Threads &&
                            C.RowGap == (Threads == 4 ? 4 : 16);
                   });
    EXPECT_EQ(checkProgram(Text).BankConflicts, 0u) << Input;
  }
}

TEST(TilingTest, PersistentBlocksAreRightForOddRows) {
  // The rows do not divide among the blocks, nor the columns among the threads.
  for (int64_t Length : {9, 259, 16387})
    for (int64_t Rows : {1, 2})
      for (Tiling::KeepTy Keep : {Tiling::Computed, Tiling::Shared})
        checkProgram(withTiling(normBackward(37, Length), [&](const Tiling &C) {
          return C.Persistent == 2 && C.OuterUnroll == Rows && C.Keep == Keep &&
                 (C.Cluster > 1) == (Length > 16384);
        }));
}

TEST(TilingTest, PersistentBlockLoadsItsWeightsOnce) {
  constexpr uint64_t Rows = 64, Length = 1024, Blocks = 2;
  Counters Count =
      checkProgram(withTiling(normBackward(Rows, Length), [](const Tiling &C) {
        return C.Persistent == Blocks && C.Cluster == 1 &&
               C.OuterThreads == 1 && C.Vector == 8;
      }));
  // Each of 128 threads reads its row's scalar, and the second kernel reads the
  // blocks' totals.
  EXPECT_LE(Count.BytesRead,
            Rows * (2 * Length * 2 + 128 * 4) + Blocks * Length * (2 + 4));
}

TEST(TilingTest, NarrowWeightsOfOddRowsShareRegisters) {
  std::string Text = withTiling(normBackward(9, 8191), [](const Tiling &C) {
    return C.Persistent == 2 && C.InnerThreads == 256 && C.InnerUnroll == 32;
  });
  // A thread holds 32 weights.
  EXPECT_EQ(
      StringRef(Compiled(Text).emit("llvm")).count("call i32 @llvm.nvvm.prmt"),
      16u);
  checkProgram(Text);
}

TEST(TilingTest, ColumnTotalsAddProductsInOneStep) {
  std::string Text = withTiling(normBackward(8192, 16384), [](const Tiling &C) {
    return C.Vector == 8 && C.OuterUnroll == 1;
  });
  auto Count = [&](bool Strict, StringRef Word) {
    return StringRef(
               Compiled(Text, {.Compile = {.Strict = Strict}}).emit("llvm"))
        .count(Word);
  };
  EXPECT_EQ(Count(true, "call float @llvm.fma"), 0u);
  // One for each column's total, and seven for eight terms of the row's sum.
  size_t Elements = Count(false, "fptrunc float");
  ASSERT_GE(Elements, 8u);
  EXPECT_GE(Count(false, "call float @llvm.fma"), Elements + Elements / 8 * 7);
}

TEST(TilingTest, PersistentClustersAreNotLaunchedEarly) {
  for (bool InCluster : {false, true})
    EXPECT_NE(Compiled(withTiling(normBackward(4096, 4096),
                                  [&](const Tiling &C) {
                                    return (C.Cluster > 1) == InCluster;
                                  }))
                  .plan()
                  .Kernels[0]
                  .EarlyLaunch,
              InCluster);
}

TEST(TilingTest, NarrowVectorsAreCopiedInWholeOnes) {
  struct {
    StringRef Input, Body;
    uint64_t Elements;
  } Cases[] = {
      {"x: bf16[2, 1024, 8, 20]", "f - mean(f, [1, 3], true)", 2 * 1024 * 160},
      // A block's strip spans two matrices, and the last overhangs.
      {"x: bf16[3, 1001, 200]", "softmax(f, 1)", 3 * 1001 * 200}};
  for (auto [Input, Body, Elements] : Cases) {
    std::string Text =
        withTiling(program(Input, "f = astype(x, f32); return astype(" +
                                      Body.str() + ", bf16)"),
                   hasWideCopies);
    EXPECT_THAT(Compiled(Text).emit("ptx"), HasSubstr("cp.async.cg"));
    EXPECT_EQ(checkProgram(Text).BytesRead, Elements * 2);
  }
}

TEST(TilingTest, ThreadReadsBackItsOwnPartOfAChannel) {
  std::string Text =
      withTiling(program("x: bf16[128, 512, 28, 28]",
                         "f = astype(x, f32); return astype(f - mean(f, [0, 2, "
                         "3], true), bf16)"),
                 [](const Tiling &C) {
                   return C.Keep == Tiling::Shared && C.Vector == 8;
                 });
  EXPECT_THAT(Compiled(Text).emit("llvm"),
              HasSubstr("load <8 x bfloat>, ptr addrspace(3)"));
}

TEST(TilingTest, ShiftedTransposeFillsWholeSectors) {
  for (auto [Type, Bytes] : {std::pair("f32", 4), {"bf16", 2}})
    // Short rows take short tiles, which have more ends.
    for (auto [Batch, Rows, Most] :
         {std::tuple(1, 8191, 1.2), {15, 577, 1.3}, {6, 1500, 1.15}}) {
      std::string Text =
          program(formatv("x: {0}[{1}, {2}, 256]", Type, Batch, Rows).str(),
                  "return layout(transpose(x, [0, 2, 1]), order=[0, 1, 2])");
      Counters Count = checkProgram(withTiling(
          Text, [](const Tiling &C) { return C.Pitch && C.OuterTile > 128; }));
      EXPECT_LT(Count.SectorsWritten * 32, Batch * Rows * 256 * Bytes * Most)
          << Text;
    }
}
