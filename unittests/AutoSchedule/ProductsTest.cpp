//===- ProductsTest.cpp - Matmuls and attention that Weft computes --------===//
#include "Support/Compiled.h"
#include "Support/Testing.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;
using llvm::formatv;

static constexpr CompileOptions Own = {.CutRefusedKernels = false};
static constexpr CompileOptions Invariant = {
    .LibraryMatmul = true, .CutRefusedKernels = false, .BatchInvariant = true};

/// Four queries attend to those of 4096 tokens that \p Mask keeps.
static std::string attention(StringRef Mask) {
  return program(
      "q: bf16[4, 32], k: bf16[4096, 32], v: bf16[4096, 32], n: i64[]",
      formatv("t = arange(4096); s = astype(q @ transpose(k), f32) / 8; "
              "return astype(softmax(where({}, s, -inf)), bf16) @ v",
              Mask)
          .str());
}

static const std::string FourBits = program(
    "x: bf16[9, 256], w: u8[64, 128], s: bf16[64, 2, 1]",
    "q = reshape(stack([w & 15, w >> 4], -1), [64, 2, 128]); "
    "return x @ transpose(reshape((astype(q, bf16) - 8) * s, [64, 256]))");

TEST(ProductsTest, AttentionReadsOnlyWhatItsMaskKeeps) {
  auto BytesRead = [](StringRef Mask, double Length) {
    std::string Text = attention(Mask);
    RunOptions Options{.Compile = Invariant};
    Options.Inputs = cantFail(randomInputs(parsed(Text).Function, {}, 1));
    Options.Inputs.back() = HostTensor(DType::I64, {}, {Length});
    return checkProgram(Text, Options).BytesRead;
  };
  constexpr uint64_t Cache = 2 * 4096 * 32 * 2;
  EXPECT_GE(BytesRead("t < n", 4096), Cache);
  EXPECT_LT(BytesRead("t < n", 100), Cache / 4);
  EXPECT_LT(BytesRead("(t < n) & (t >= n - 64)", 700), Cache / 4);
  // The results are NaN.
  EXPECT_LT(BytesRead("t < n", 0), Cache / 8);
}

TEST(ProductsTest, LargeTermsOfAMaskSkipNothingThatCounts) {
  std::string Text = attention("t + 200000000 + 200000001 + 200000002 < n");
  RunOptions Options{.Compile = Invariant};
  Options.Inputs = cantFail(randomInputs(parsed(Text).Function, {}, 1));
  Options.Inputs.back() = HostTensor(DType::I64, {}, {600'004'000});
  checkProgram(Text, Options);
}

TEST(ProductsTest, KernelsSuitEveryArchitecture) {
  WEFT_REQUIRE_TOOL(hasPtxas(), "ptxas");
  std::string Float8 = program("x: f16[9, 256], w: f8e4m3[64, 256]",
                               "return x @ transpose(astype(w, f16))");
  std::string Bytes = program("x: i8[9, 250], w: i8[64, 250]",
                              "return matmul(x, transpose(w), dtype=i32)");
  for (StringRef Architecture : {"sm_80", "sm_90", "sm_120"})
    for (const std::string &Text :
         {FourBits, Float8, Bytes, attention("t < n")}) {
      RunOptions Options{.Architecture = Architecture, .Compile = Invariant};
      std::string PTX = Compiled(Text, Options).emit("ptx");
      EXPECT_TRUE(StringRef(PTX).contains("mma.sync")) << Text;
      EXPECT_TRUE(ptxasAccepts(PTX, Architecture)) << Text;
      checkRoundTrip(Text, Options);
    }
}

TEST(ProductsTest, LayoutsDoNotTellWhoMultiplies) {
  for (StringRef Result : {"a @ b", "exp(a @ b) + c", "transpose(a @ b) * 2",
                           "exp(a @ b) @ transpose(b)"}) {
    std::string Text =
        program("a: f32[512, 256] order [1, 0], b: f32[256, 384] order [1, 0], "
                "c: f32[512, 384] order [1, 0]",
                "return " + Result.str());
    Compiled With(Text), Without(Text, {.Compile = Own});
    EXPECT_TRUE(StringRef(With.emit("plan")).contains("library matmul"));
    EXPECT_FALSE(StringRef(Without.emit("plan")).contains("library matmul"));
    auto Strides = [](const LaunchPlan &Plan) {
      return shapeText(Plan.Buffers[Plan.Outputs[0]].Strides);
    };
    EXPECT_EQ(Strides(With.plan()), Strides(Without.plan())) << Text;
  }
}

// Strides may change with the batch.
TEST(ProductsTest, FixedOrderIgnoresLayouts) {
  Device &On = cantFail(testContext()->simulator("sm_90"));
  for (StringRef Type : {"f32", "bf16"}) {
    std::vector<HostTensor> Inputs;
    std::vector<std::vector<double>> Results;
    for (StringRef Order : {"[0, 1, 2]", "[0, 2, 1]", "[2, 1, 0]"}) {
      Module M = parsed(
          program(formatv("x: {0}[2, 3, 200], w: {0}[2, 200, 24] order {1}",
                          Type, Order)
                      .str(),
                  "return matmul(x, w, dtype=f32)"));
      if (Inputs.empty())
        Inputs = cantFail(randomInputs(M.Function, {}, 1));
      Function F(testContext(), M, Invariant);
      Results.push_back(cantFail(runFunction(F, On, Inputs))[0].values());
    }
    EXPECT_TRUE(llvm::all_equal(Results)) << Type.str();
  }
}

TEST(ProductsTest, SlicesDoNotMultiplyTheWork) {
  StringRef Inputs = "x: f32[4, 256], w: f32[128, 256]";
  auto BytesRead = [&](StringRef Results) {
    std::string Body = "y = x @ transpose(w); return " + Results.str();
    return checkProgram(program(Inputs, Body), {.Compile = Own}).BytesRead;
  };
  EXPECT_LT(BytesRead("y[:1], y[1:2], y[2:3], y[3:]"), BytesRead("y") * 1.1);
  Compiled Many(program(Inputs, "return split(x @ transpose(w), 64, 1)"));
  EXPECT_EQ(StringRef(Many.emit("schedule")).count("= sum("), 1u);
}

TEST(ProductsTest, RepeatedHeadsMayLeaveRowsOfATileIdle) {
  std::string Text = program(
      "q: bf16[6, 4, 16], k: bf16[2, 128, 16], v: bf16[2, 128, 16]",
      "return softmax(q @ swapaxes(repeat(k, 3, 0), 1, 2)) @ repeat(v, 3, 0)");
  checkRoundTrip(Text, {.Compile = Invariant});
}

TEST(ProductsTest, PiecesOfAResultMayEndInsideATile) {
  std::string Text = program("x: bf16[2, 17, 16], w: bf16[2, 16, 12]",
                             "y = x @ w; return concatenate([y, -y], 2)");
  for (unsigned Candidate = 0; Candidate < 16; ++Candidate)
    checkProgram(Text, {.Compile = {.Candidate = Candidate,
                                    .CutRefusedKernels = false}});
}

TEST(ProductsTest, AResultMayBeOneOfTheSums) {
  checkProgram(program("x: f32[2], w: f32[2, 2]", "y = x @ w; return y, y[0]"),
               {.Compile = {.CutRefusedKernels = false}});
}

TEST(ProductsTest, IdleThreadsFindTheSlotsOfIdleSums) {
  checkProgram(program("x: f32[1, 2], w: f32[2, 6]",
                       "y = x @ w; "
                       "return y + concatenate([-y[:, 3:], y[:, :3]], 1)"));
}

TEST(ProductsTest, SurplusThreadsReadNoSlotOfAnother) {
  checkProgram(scheduled(
      program("x: bf16[5, 32], w: bf16[32, 32]",
              "t = transpose(w * 2); "
              "y = sum(astype(x, f32)[:, :, none] * astype(t, f32), 1); "
              "return y"),
      "split(y, 2, 16); split(y, 1, 16); split(y, 0, 8); "
      "reorder(y, [0, 4, 2, 5, 1, 3]); parallelize(y, 2, thread); "
      "propagate(y); tensorize(y, mma_bf16); partial = rfactor(y, [2, -1]); "
      "inline_most()"));
}

TEST(ProductsTest, ConstantsTellTwoProductsApart) {
  // Only the first constant is a bf16, as the tensor cores need.
  checkProgram(
      program(
          "x: bf16[16, 1024], m: bool[16, 1024], w: bf16[512, 1024], y: "
          "bf16[16, 1024], n: bool[16, 1024], v: bf16[512, 1024]",
          "return where(m, astype(x, f32), 0.5) @ transpose(astype(w, f32)), "
          "where(n, astype(y, f32), 0.1) @ transpose(astype(v, f32))"),
      {.Compile = Own});
}

TEST(ProductsTest, AnOperandMayBeTheSumOfARaggedLoop) {
  for (StringRef Type : {"bf16", "i8"})
    checkProgram(scheduled(
        program(formatv("x: bf16[16, 16], z: {}[8, 16, 5]", Type).str(),
                formatv("w = sum(z, axis=2, dtype={}); y = astype(x, f32) @ "
                        "transpose(astype(w, f32)); return y",
                        Type)
                    .str()),
        "reorder(y, [0, 2, 1]); tensorize(y, mma_bf16); split(w, 2, 2); "
        "split(w, 1, 4); reorder(w, [0, 1, 3, 4, 2]); parallelize(w, 0, "
        "thread); parallelize(w, 1, thread); parallelize(w, 4, unroll)"));
}

TEST(ProductsTest, BitFieldsKeepTheirSigns) {
  for (StringRef Field : {"w & -1", "w & 127", "(w >> 4) + -3", "(w >> 2) & 63",
                          "(w << 4) >> 4", "(w >> 1) - 100"})
    for (StringRef Type : {"bf16", "f16", "f32"})
      checkProgram(
          program(formatv("x: {}[2, 128], w: i8[16, 128]", Type).str(),
                  formatv("return x @ transpose(astype({}, {}))", Field, Type)
                      .str()),
          {.Compile = Invariant});
}

TEST(BatchInvarianceTest, FewerChunksThanWarps) {
  checkRoundTrip(program("q: bf16[4, 8], k: bf16[64, 8], v: bf16[64, 8]",
                         "return softmax(q @ transpose(k)) @ v"),
                 {.Compile = Invariant});
}

TEST(BatchInvarianceTest, MoreResultsThanThreadsThatSum) {
  checkRoundTrip(program("q: f16[1, 80], k: f16[17, 80]",
                         "return softmax(q @ transpose(k)) @ k"),
                 {.Compile = Invariant});
}

/// The first row of a function's result, where B is \p Batch. Only the first
/// axis of an input may be B, so the random inputs start alike for any batch.
static std::vector<uint8_t> firstRow(Function &F, int64_t Batch,
                                     SymbolValues Sizes = {}) {
  Sizes["B"] = Batch;
  auto Inputs = cantFail(randomInputs(F.source().Function, Sizes, 1));
  HostTensor Result = cantFail(runFunction(
      F, cantFail(testContext()->simulator("sm_90")), Inputs, Sizes))[0];
  Result.Bytes.resize(Result.Bytes.size() / Batch);
  return Result.Bytes;
}

/// The batch decides what is assumed of N, and which tiles lie at an edge.
TEST(BatchInvarianceTest, MasksLeaveTheOrderAlone) {
  std::pair<StringRef, StringRef> Programs[] = {
      {"x: f32[B, N + 2], w: f32[N + 2, 17]", "return x @ w"},
      {"x: f32[B, N], w: f32[N, 70]", "return x @ w"},
      {"x: f32[B, 9, N + 2], w: f32[200, N + 2]",
       "return sum(x, -1) + sum(w[:9], -1), -w"},
      {"x: f32[B, 9, N + 2], w: f32[200, N + 2]", "return var(x, -1), -w"}};
  for (auto [Inputs, Body] : Programs)
    for (int64_t Length : {4, 44}) {
      auto RowIn = [&](int64_t Batch) {
        Function F(testContext(), parsed(program(Inputs, Body)), Invariant);
        return firstRow(F, Batch, {{"N", Length}});
      };
      for (int64_t Batch : {2, 33})
        EXPECT_TRUE(RowIn(Batch) == RowIn(1))
            << Body.str() << Length << " " << Batch;
    }
}

TEST(BatchInvarianceTest, DepthOfAtMostOneTile) {
  RunOptions Options{.Sizes = {{"M", 16}}, .Compile = Invariant};
  Options.Compile.CutRefusedKernels = false;
  checkProgram(program("x: f32[2, (M - min(M, 4) + 1) / 2], w: f32[(M - min(M, "
                       "4) + 1) / 2, 2]",
                       "return x @ w"),
               Options);
}

TEST(BatchInvarianceTest, ARowHasTheSameBitsInAnyBatch) {
  std::pair<StringRef, StringRef> Programs[] = {
      {"x: f32[B, 600], w: f32[24, 600]", "return x @ transpose(w)"},
      {"x: f32[B, 40], w: f32[40, 4]", "return x @ w, -w"},
      {"x: f32[B, 300], w: f32[300, 24]", "return x @ w"},
      {"x: bf16[B, 1024], w: bf16[16, 1024]",
       "return matmul(x, transpose(w), f32)"},
      {"x: f32[B, 3000]", "return x * rsqrt(mean(x * x, -1, true))"},
      {"x: f32[B, 700]", "return (x - mean(x, -1, true)) / std(x, -1, true)"},
      {"x: f32[B, 9000]", "return softmax(x)"},
      {"x: f32[B, 3000]", "return cumsum(x, -1)"},
      {"q: f32[B, 2, 16], k: f32[B, 200, 16], v: f32[B, 200, 16]",
       "return softmax(q @ swapaxes(k, 1, 2)) @ v"},
      {"q: f32[B, 16], k: f32[300, 16]",
       "s = q @ transpose(k); return softmax(s) @ k, s[2:]"},
      {"q: bf16[B, 16], k: bf16[300, 16], v: bf16[300, 16]",
       "p = astype(softmax(astype(q @ transpose(k), f32)), bf16); "
       "return matmul(p, v, f32)"}};
  for (auto [Inputs, Body] : Programs) {
    std::string Text = program(Inputs, Body);
    Function Symbolic(testContext(), parsed(Text), Invariant);
    std::vector<uint8_t> Wanted = firstRow(Symbolic, 1);
    for (int64_t Batch : {1, 3, 40}) {
      std::string Fixed = Text;
      for (size_t At; (At = Fixed.find("[B")) != Fixed.npos;)
        Fixed.replace(At + 1, 1, std::to_string(Batch));
      Function Static(testContext(), parsed(Fixed), Invariant);
      EXPECT_TRUE(firstRow(Static, Batch) == Wanted) << Fixed;
      EXPECT_TRUE(firstRow(Symbolic, Batch) == Wanted) << Text << Batch;
    }
  }
}
