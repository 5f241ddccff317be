//===- StagedTest.cpp - Large matmuls and attention, in stages ------------===//
#include "Support/Compiled.h"
#include "Support/Testing.h"
#include "weft/Interpreter/Interpreter.h"
#include "weft/Runtime/MatmulFallback.h"
#include "llvm/AsmParser/Parser.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/SourceMgr.h"

using namespace weft;
using llvm::formatv;

static constexpr CompileOptions Own = {.CutRefusedKernels = false};

namespace {
/// A program whose sizes are M, N and K, in so many launches.
struct Fused {
  StringRef Inputs, Body;
  size_t Launches = 1;

  std::string at(int64_t M, int64_t N, int64_t K) const {
    return program(formatv(false, Inputs.data(), M, N, K).str(),
                   formatv(false, Body.data(), M, N, K).str());
  }
};
} // namespace

static constexpr StringRef
    Linear = "x: bf16[{0}, {2}], w: bf16[{1}, {2}], b: bf16[{1}]",
    Heads = "q: f16[2, {0}, {2}], k: f16[2, {1}, {2}], v: f16[2, {1}, {2}]";

static const Fused Matmuls[] = {
    {Linear, "return gelu(x @ transpose(w) + b)"},
    {"x: f16[{2}, {0}], w: f16[{2}, {1}]", "return transpose(x) @ w"},
    {"x: bf16[2, {0}, {2}], w: bf16[2, {2}, {1}], r: bf16[2, {0}, {1}]",
     "return r + x @ w"},
    {"x: bf16[{0}, {2}], g: bf16[{1}, {2}], u: bf16[{1}, {2}]",
     "return silu(x @ transpose(g)) * (x @ transpose(u))"},
    {Linear,
     "y = reshape(x @ transpose(w), [{0}, -1, 2, 16]); "
     "return stack([y[:, :, 0] - y[:, :, 1], y[:, :, 0] * y[:, :, 1]], 2)"},
    {Linear, "y = reshape(x @ transpose(w), [{0}, -1, 32]); l = y[..., :16]; "
             "h = y[..., 16:]; return concatenate([l - h, l * h], 2)"},
    {Linear, "y = reshape(x @ transpose(w), [{0}, -1, 2]); e = y[..., 0]; "
             "o = y[..., 1]; return stack([e - o, e * o], -1)"},
    {"x: f16[{0}, {2}], q: f16[{2}, {1}], k: f16[{2}, {1}], b: f16[{1}]",
     "return x @ q + b, x @ k + b"},
    {"x: i8[{0}, {2}], w: i8[{1}, {2}], s: f32[{1}]",
     "return astype(matmul(x, transpose(w), dtype=i32), f32) * s"},
    {"x: i8[{2}, {0}], w: i8[{2}, {1}]",
     "return matmul(transpose(x), w, dtype=i32)", 3},
    {Linear, "y = relu(x @ transpose(w)); return y, sum(y, 0)", 2},
    {Linear, "return max(x @ transpose(w) + b, 1)", 2}};

static const Fused Attentions[] = {
    {Heads, "return softmax(q @ swapaxes(k, 1, 2) / 8) @ v"},
    {Heads, "s = astype(q @ swapaxes(k, 1, 2), f32) / 8; "
            "t = where(arange({1}) <= arange({0})[:, none], s, -inf); "
            "return astype(softmax(t), f16) @ v, logsumexp(t, -1)"},
    {Heads, "d = arange({0})[:, none] - arange({1}); "
            "s = tanh(astype(q @ swapaxes(k, 1, 2), f32) / 50) * 5; "
            "return astype(softmax(where((d >= 0) & (d < 40), s, -inf)), f16) "
            "@ v"}};

TEST(StagedTest, AGatheredMaskKeepsAttentionWhole) {
  Compiled C(
      program("q: f16[2, 512, 64], k: f16[2, 512, 64], m: bool[9], i: i64[512]",
              "seen = m[floor_divide(9, i) % i % 9]; s = astype(q @ "
              "swapaxes(k, 1, 2), f32); "
              "o = astype(softmax(where(seen, s, -inf)), f16) @ k; "
              "return where(any(seen), o, 0)"),
      {.Compile = Own});
  EXPECT_LT(std::stoi(C.report("workspace_bytes")), 4096);
}

static void checkStaged(const std::string &Text) {
  for (auto [Architecture, Step] :
       {std::pair("sm_90", " wgmma "), {"sm_86", " load_tiles "}}) {
    RunOptions Options{.Architecture = Architecture, .Compile = Own};
    EXPECT_TRUE(StringRef(Compiled(Text, Options).emit("plan")).contains(Step))
        << Text;
    checkRoundTrip(Text, Options);
  }
}

TEST(StagedTest, RaggedMatmulsAreRight) {
  for (const Fused &One : Matmuls)
    checkStaged(One.at(72, 96, 72));
  // The batch and the tiles of these columns merge into one quotient.
  checkStaged(Fused{Heads, "return q @ swapaxes(k, 1, 2)"}.at(100, 128, 16));
  // These rows are copied to align them.
  checkStaged(Matmuls[0].at(67, 69, 35));
}

TEST(StagedTest, WhatLiesPastTheDepthCountsForNothing) {
  for (int64_t Depth : {9, 17, 35, 71}) {
    checkStaged(Fused{"x: bf16[{0}, 80], w: bf16[{1}, 80]",
                      "return x[:, :{2}] @ transpose(w[:, :{2}])"}
                    .at(66, 72, Depth));
    checkStaged(Fused{"x: i8[{0}, {2}], w: i8[{2}, {1}]",
                      "return matmul(x, w, dtype=i32)"}
                    .at(66, 72, Depth));
  }
}

TEST(StagedTest, RaggedAttentionIsRight) {
  for (const Fused &One : Attentions)
    checkStaged(One.at(70, 150, 32));
  // So few tokens would be a single chunk.
  checkStaged(Attentions[0].at(64, 64, 80));
}

TEST(StagedTest, NeighboursFuseAndNoInstructionIsSerialised) {
  WEFT_REQUIRE_TOOL(hasPtxas(), "ptxas");
  auto Check = [](const Fused &One, int64_t K) {
    std::string Text = One.at(4096, 4096, K);
    Compiled C(Text, {.Compile = Own});
    EXPECT_LE(C.launches(), One.Launches) << Text;
    EXPECT_TRUE(StringRef(C.emit("ptx")).contains("wgmma.mma_async")) << Text;
    EXPECT_TRUE(ptxasAccepts(C.emit("ptx"), "sm_90")) << Text;
  };
  for (const Fused &One : Matmuls)
    Check(One, 2048);
  for (const Fused &One : Attentions)
    for (int64_t Head : {64, 128})
      Check(One, Head);
}

TEST(StagedTest, OtherGPUsCopyTheirTiles) {
  WEFT_REQUIRE_TOOL(hasPtxas(), "ptxas");
  for (StringRef Architecture : {"sm_80", "sm_120"})
    for (const std::string &Text :
         {Matmuls[0].at(4096, 4096, 2048), Matmuls[1].at(4096, 4096, 2048),
          Matmuls[8].at(4096, 4096, 2048), Attentions[1].at(4096, 4096, 128)}) {
      Compiled C(Text, {.Architecture = Architecture, .Compile = Own});
      EXPECT_EQ(C.launches(), 1u) << Text;
      std::string PTX = C.emit("ptx");
      for (StringRef Instruction : {"cp.async", "ldmatrix", "mma.sync"})
        EXPECT_TRUE(StringRef(PTX).contains(Instruction)) << Text;
      EXPECT_TRUE(ptxasAccepts(PTX, Architecture)) << Text;
    }
}

TEST(StagedTest, TilesThatAMaskExcludesAreNotFetched) {
  auto BytesRead = [](const Fused &One) {
    return checkProgram(One.at(64, 1024, 32), {.Compile = Own}).BytesRead;
  };
  EXPECT_LT(BytesRead(Attentions[1]), BytesRead(Attentions[0]) / 3);
}

static constexpr StringRef Operands = "x: bf16[64, 512], w: bf16[64, 512]";

/// The commands that give the product \p Name to one warpgroup.
static std::string staged(StringRef Name, StringRef Instruction, int Stages) {
  return formatv("split({0}, 1, 64); reorder({0}, [1, 0, 3, 2]); "
                 "tensorize({0}, {1}, stages={2})",
                 Name, Instruction, Stages);
}

/// Runs a function of Operands without the calls whose text has \p Dropped.
static Error runWithout(StringRef Dropped, const std::string &Text) {
  llvm::LLVMContext LLVM;
  llvm::SMDiagnostic Problem;
  auto M =
      llvm::parseAssemblyString(Compiled(Text).emit("llvm"), Problem, LLVM);
  for (llvm::Function &F : *M)
    for (llvm::Instruction &I : make_early_inc_range(instructions(F)))
      if (StringRef(formatv("{}", I).str()).contains(Dropped))
        I.eraseFromParent();

  Device &On = cantFail(testContext()->simulator());
  Function F(testContext(), parsed(Text));
  HostTensor Ones(DType::BF16, {64, 512});
  DeviceTensor X(On, Ones), Y(On, HostTensor(DType::BF16, {64, 64}));
  auto Launch = [&](const LoadedKernel &K, const Dispatch &D) {
    return cantFail(On.load(cantFail(On.compile(*M, K.Info)), K.Info))
        ->launch(D);
  };
  return F.call(On, {{X.ref(), X.ref()}, {Y.ref()}}, {.Intercept = Launch});
}

TEST(StagedTest, TheSimulatorMissesNoWaitOrFence) {
  std::string Matmul = program(Operands, "y = x @ transpose(w); return y"),
              Async = scheduled(Matmul, staged("y", "wgmma_bf16", 2)),
              Copied = scheduled(Matmul, staged("y", "staged_mma_bf16", 2));
  EXPECT_TRUE(succeeds(runWithout("nothing", Async)));
  for (StringRef Dropped : {"wgmma.fence", "wgmma.wait_group", "try_wait",
                            "mbarrier.arrive.shared", "barrier.cta.sync"})
    EXPECT_TRUE(failsWith(runWithout(Dropped, Async), ErrorCode::Device))
        << Dropped.str();
  EXPECT_TRUE(succeeds(runWithout("nothing", Copied)));
  for (StringRef Dropped : {"cp.async.wait.group", "barrier.cta.sync"})
    EXPECT_TRUE(failsWith(runWithout(Dropped, Copied), ErrorCode::Device))
        << Dropped.str();
}

/// Three blocks have room for one ring of 64 KiB each, and for no more.
static std::string inShortMemory(StringRef Body, const Twine &Commands) {
  return scheduled(program(Operands, Body),
                   ("min_blocks(3); " + Commands).str());
}

static void checkReused(const std::string &Text) {
  Compiled C(Text);
  EXPECT_LT(std::stoi(C.report("kernels/0/shared_bytes")), 65 * 1024) << Text;
  EXPECT_TRUE(!hasPtxas() || ptxasAccepts(C.emit("ptx"), "sm_90")) << Text;
  checkProgram(Text);
}

TEST(StagedTest, AThreadMayHoldMoreSumsThanOneInstruction) {
  checkProgram(
      scheduled(program("x: bf16[192, 128], w: bf16[256, 128]",
                        "y = x @ transpose(w); return y"),
                "split(y, 2, 256); split(y, 1, 64); split(y, 0, 64); split(y, "
                "0, 3); reorder(y, [0, 5, 3, 1, 2, 6, 4]); parallelize(y, 0, "
                "grid); parallelize(y, 1, grid); parallelize(y, 3, unroll); "
                "tensorize(y, wgmma_bf16, stages=2); inline_most()"));
}

TEST(StagedTest, ARingTakesOverTheMemoryOfAnother) {
  for (StringRef First : {"wgmma_bf16", "staged_mma_bf16"})
    for (StringRef Second : {"wgmma_bf16", "staged_mma_bf16"})
      checkReused(inShortMemory(
          "p = x @ transpose(w); q = w[:, :384] @ transpose(x[:, :384]); "
          "y = p * q; return y",
          staged("p", First, 4) + "; " + staged("q", Second, 4) +
              "; propagate(q, to=y); inline_most()"));
}

TEST(StagedTest, ATensorTakesOverTheMemoryOfARing) {
  std::string Text = inShortMemory("p = matmul(x, transpose(w), f32); y = "
                                   "astype(flip(p, 0), bf16); return y",
                                   staged("p", "wgmma_bf16", 4) +
                                       "; parallelize(y, 1, thread)");
  checkReused(Text);
  EXPECT_TRUE(
      failsWith(runWithout("barrier.cta.sync", Text), ErrorCode::Device));
}

TEST(StagedTest, BoxesOverwriteStoresOnlyAfterAFence) {
  std::string Text = inShortMemory(
      "p = x @ transpose(w); q = w[:, :384] @ transpose(x[:, :384]); "
      "y = p * q; return y",
      staged("p", "staged_mma_bf16", 4) + "; " + staged("q", "wgmma_bf16", 4) +
          "; propagate(q, to=y); inline_most()");
  EXPECT_TRUE(succeeds(runWithout("nothing", Text)));
  EXPECT_TRUE(failsWith(runWithout("fence.proxy.async", Text),
                        ErrorCode::Device, "no fence and barrier"));
}

TEST(StagedTest, KernelsStandInForTheLibrary) {
  Device &On = cantFail(testContext()->simulator());
  Graph G =
      parsed(program("a: f32[2, 3, 5], b: f32[5, 4]", "return a @ b")).Function;
  std::vector<HostTensor> Inputs = cantFail(randomInputs(G, {}, 1));
  DeviceTensor A(On, Inputs[0]), B(On, Inputs[1], {1, 5}),
      C(On, HostTensor(DType::F32, {2, 3, 4}), {12, 1, 3});
  ASSERT_TRUE(succeeds(MatmulFallback(testContext())
                           .run(On,
                                {{A.ref().Data, 15, 5, 1},
                                 {B.ref().Data, 0, 1, 5},
                                 {C.ref().Data, 12, 1, 3},
                                 2,
                                 3,
                                 4,
                                 5,
                                 int64_t(DType::F32)},
                                {})));
  EXPECT_TRUE(
      cantFail(compareWithInterpreter(G, Inputs, C.read(), {})).matches());
}
