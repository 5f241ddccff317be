//===- KernelTest.cpp - The instructions of whole kernels -----------------===//
#include "Support/Compiled.h"
#include "Support/Testing.h"

using namespace weft;

/// Checks a kernel's values and its IR, and that ptxas takes it.
static Counters checkKernel(StringRef Inputs, StringRef Body,
                            StringRef Commands, StringRef Patterns,
                            const RunOptions &Options = {}) {
  std::string Text =
      scheduled(program(Inputs, Body), Commands.str() + "; inline_most()");
  Compiled C(Text, Options);
  EXPECT_TRUE(matchesFileCheck(C.emit("llvm"), Patterns));
  if (hasPtxas())
    EXPECT_TRUE(ptxasAccepts(C.emit("ptx"), Options.Architecture));
  return checkProgram(Text, Options);
}

constexpr const char *Vectors =
    "split(y, 0, 8); split(y, 0, 32); parallelize(y, 0, grid); parallelize(y, "
    "1, thread); parallelize(y, 2, vector); propagate(y)";
constexpr const char *Normalize = "s = sum(x, 1, true); y = x * s; return y";

TEST(KernelTest, ChainMovesSixteenBytesAtOnce) {
  checkKernel("x: bf16[1024]", "y = -(x * x); return y", Vectors, R"(
    CHECK-NOT: br
    CHECK:     load <8 x bfloat>, ptr addrspace(1) {{.*}} align 16
    CHECK-NOT: {{ load | store | br }}
    CHECK:     store <8 x bfloat> {{.*}} align 16
    CHECK-NEXT: ret void)");
}

TEST(KernelTest, AlignmentLimitsOnlyItsOwnAccess) {
  checkKernel("x: bf16[1024] align 4", "y = -x; return y", Vectors, R"(
    CHECK-COUNT-4: load <2 x bfloat>, {{.*}} align 4
    CHECK:         store <8 x bfloat> {{.*}} align 16)");
}

TEST(KernelTest, RaggedEndKeepsTheVectors) {
  Counters C = checkKernel("x: bf16[1003]", "y = -x; return y", Vectors, R"(
    CHECK: load <8 x bfloat>, {{.*}} align 16
    CHECK: store <8 x bfloat> {{.*}} align 16)");
  EXPECT_EQ(C.BytesWritten, 1003 * 2u);
}

TEST(KernelTest, LastLanesOfABufferStayApart) {
  checkKernel("x: bf16[1003]", "y = -x; return y", Vectors, R"(
    CHECK:     load <8 x bfloat>
    CHECK-NOT: load bfloat
    CHECK:     load atomic bfloat, {{.*}} syncscope("block") monotonic
    CHECK-NOT: load bfloat)");
}

TEST(KernelTest, InteriorTilesHaveNoBoundsChecks) {
  checkKernel("x: f32[4611]", "y = -x; return y",
              "split(y, 0, 32); split(y, 0, 16); parallelize(y, 0, grid); "
              "parallelize(y, 1, unroll); parallelize(y, 2, thread)",
              R"(
    CHECK:     {{^}}interior:
    CHECK-NOT: br i1
    CHECK:     {{^}}edge:
    CHECK:     br i1)");
}

TEST(KernelTest, MasksOfASumArePredicatesOfItsAdditions) {
  for (auto [Body, Step] :
       {std::pair("y = sum(where(m, x * x, 0), 1); return y", "@llvm.fma"),
        {"y = sum(where(m, x, 0), 1); return y", "fadd"}})
    checkKernel("x: f32[4, 8], m: bool[4, 8]", Body,
                "parallelize(y, 0, thread); parallelize(y, 1, unroll); "
                "propagate(y)",
                "CHECK: [[FIRST:%.*]] = select i1 {{.*}}, float 0.0\n"
                "CHECK: [[MORE:%.*]] = {{.*}}" +
                    std::string(Step) +
                    "{{.*}}[[FIRST]]\n"
                    "CHECK: select i1 {{.*}}, float [[MORE]], float [[FIRST]]");
}

TEST(KernelTest, OnlyAReductionTakesInAProductUnrounded) {
  checkKernel("x: f32[4, 8], w: f32[4, 8]",
              "y = sum((x * w + 1) * w, 1); return y",
              "parallelize(y, 0, thread); parallelize(y, 1, unroll); "
              "propagate(y)",
              R"(
    CHECK-NOT:     @llvm.fma
    CHECK-COUNT-8: fadd float {{.*}}, 1.0
    CHECK-COUNT-7: call float @llvm.fma
    CHECK-NOT:     fadd)");
}

TEST(KernelTest, AlignGivesOddRowsVectors) {
  Counters C = checkKernel(
      "x: f32[5, 253]", Normalize,
      "align(y, 1, 4); split(y, 1, 4); parallelize(y, 0, grid); parallelize(y, "
      "1, thread); parallelize(y, 2, vector); propagate(y)",
      R"(
    CHECK: load <4 x float>, ptr addrspace(1) {{.*}} align 16
    CHECK: store <4 x float> {{.*}} align 16)");
  EXPECT_EQ(C.BytesWritten, 5 * 253 * 4u);
}

TEST(KernelTest, WarpKeepsItsRowInRegisters) {
  checkKernel("x: f32[3, 256]", Normalize,
              "split(y, 1, 4); split(y, 1, 32); parallelize(y, 0, grid); "
              "parallelize(y, 1, unroll); parallelize(y, 2, thread); "
              "parallelize(y, 3, vector); propagate(y)",
              R"(
    CHECK-LABEL:   define ptx_kernel
    CHECK-NOT:     alloca
    CHECK-COUNT-2: load <4 x float>
    CHECK-COUNT-5: call {{.*}} @llvm.nvvm.shfl.sync.bfly
    CHECK-NOT:     {{ load |addrspace\(3\)|barrier|shfl}}
    CHECK:         ret void)");
}

TEST(KernelTest, ReductionsShareABarrier) {
  checkKernel(
      "x: f32[3, 256]", "y = sum(x, 1); return y, max(x, 1)",
      "parallelize(y, 0, grid); parallelize(y, 1, thread); propagate(y)", R"(
    CHECK-COUNT-10: call {{.*}} @llvm.nvvm.shfl.sync.bfly
    CHECK:          call void @llvm.nvvm.barrier.cta.sync
    CHECK-NOT:      call void @llvm.nvvm.barrier
    CHECK:          ret void)");
}

TEST(KernelTest, ScanShufflesUp) {
  checkKernel("x: f32[32]", "y = cumsum(x, 0); return y",
              "parallelize(y, 0, thread)", R"(
    CHECK-COUNT-5: call {{.*}} @llvm.nvvm.shfl.sync.up
    CHECK-NOT:     barrier
    CHECK:         ret void)");
}

TEST(KernelTest, PrefetchCopiesTheNextRowWhileItWaitsForThisOne) {
  checkKernel("x: f32[7, 128]", Normalize,
              "row = cache_after(x); split(y, 1, 4); parallelize(y, 1, "
              "thread); parallelize(y, 2, vector); propagate(y); "
              "set_memory(row, shared); inline_at(row, 1); prefetch(row)",
              R"(
    CHECK:     call void @llvm.nvvm.cp.async.cg.shared.global.16
    CHECK:     phi i32
    CHECK:     call void @llvm.nvvm.cp.async.cg.shared.global.16
    CHECK:     call void @llvm.nvvm.cp.async.wait.group(i32 1)
    CHECK-NOT: barrier
    CHECK:     load <4 x float>, ptr addrspace(3))",
              {.Architecture = "sm_80"});
}

TEST(KernelTest, SharedCopyOfARaggedRowIsFilledWithZeros) {
  // A thread whose copy has no element reads its slots all the same.
  checkKernel(
      "x: f32[7, 100]", Normalize,
      "row = cache_after(x); split(y, 1, 4); split(y, 1, 32); "
      "parallelize(y, 0, grid); parallelize(y, 2, thread); "
      "parallelize(y, 3, vector); propagate(y); set_memory(row, shared)",
      R"(
    CHECK:      [[BYTES:%.+]] = select i1 {{.*}}, i32 16, i32 0
    CHECK-NEXT: call void @llvm.nvvm.cp.async.cg.shared.global.16.s({{.*}}, i32 [[BYTES]])
    CHECK:      call void @llvm.nvvm.cp.async.wait.group
    CHECK-NOT:  br i1
    CHECK:      load <4 x float>, ptr addrspace(3))");
}

TEST(KernelTest, WhatAllIterationsShareIsComputedOnce) {
  checkKernel("x: f32[40, 32], w: f32[32]", "y = x * exp(w); return y",
              "parallelize(y, 1, thread); propagate(y)", R"(
    CHECK-LABEL: define ptx_kernel
    CHECK:       load float
    CHECK:       ex2
    CHECK:       {{^}}loop:
    CHECK:       load float
    CHECK-NOT:   {{ load |ex2}}
    CHECK:       ret void)");
}

TEST(KernelTest, SmallOperandIsLoadedWhileTheThreadsExchange) {
  checkKernel(
      "x: f32[3, 256], w: f32[256]", "y = x * sum(x, 1, true) * w; return y",
      "parallelize(y, 0, grid); parallelize(y, 1, thread); propagate(y)",
      R"(
    CHECK-COUNT-2: load float, ptr addrspace(1)
    CHECK:         call void @llvm.nvvm.barrier.cta.sync
    CHECK-NOT:     load float, ptr addrspace(1)
    CHECK:         ret void)");
}

TEST(KernelTest, TakingOffATruthValueIsOneSubtraction) {
  checkKernel("x: f32[1024], hit: bool[1024]", "y = x - hit; return y", Vectors,
              R"(
    CHECK:      [[LESS:%.+]] = {{fsub|fadd}} float [[X:%.+]], {{-?}}1.0
    CHECK-NEXT: select i1 {{.*}}, float [[LESS]], float [[X]])");
}

TEST(KernelTest, QuantizingIsOneConversion) {
  checkKernel("x: f32[1024]",
              "y = astype(clip(rint(x), -127, 127), i8); return y", Vectors, R"(
    CHECK-LABEL:   define ptx_kernel
    CHECK-NOT:     roundeven
    CHECK-COUNT-8: cvt.rni.s8.f32
    CHECK:         store <8 x i8>)");
  checkKernel("x: f32[1024]",
              "y = astype(clip(x, -448, 448), f8e4m3); return y", Vectors, R"(
    CHECK-LABEL: define ptx_kernel
    CHECK-NOT:   select
    CHECK:       store <8 x i8>)");
}

TEST(KernelTest, NeighboursBecomeFP8InPairs) {
  for (const char *Type : {"f8e4m3", "f8e5m2"})
    checkKernel("x: bf16[1027]",
                std::string("y = astype(exp(9 * x) * x, ") + Type +
                    "); return y",
                Vectors, R"(
    CHECK-LABEL:   define ptx_kernel
    CHECK-COUNT-4: x2.rn(float %{{.*}}, float %
    CHECK:         store <8 x i8>)");
}

TEST(KernelTest, ResampledPositionsAreIntegers) {
  auto Resample = [](const std::string &Position) {
    return "i = arange(1024, dtype=f32); y = take(x, astype(" + Position +
           ", i64), 0); return y";
  };
  for (const char *Exact : {"i * 0.5", "maximum((i + 0.5) * 0.25 - 0.5, 0)"})
    checkKernel("x: f32[512]", Resample(Exact), Vectors, R"(
    CHECK-LABEL: define ptx_kernel
    CHECK-NOT:   {{tofp|icmp|br |store i32}}
    CHECK:       ret void)");
  // These are rounded, or truncated upwards.
  for (const char *Inexact :
       {"i * 0.1", "(i + 16777216) * 0.5 - 8388608", "i * 0.5 - 0.5"})
    checkKernel("x: i64[1024]",
                std::string("i = arange(1024, dtype=f32); y = x + astype(") +
                    Inexact + ", i64); return y",
                Vectors, "CHECK: fptosi");
}

TEST(KernelTest, BlockWithPartOfAWarpJoinsInTwoSteps) {
  std::string Text = scheduled(
      program("x: f32[3, 49]", "y = sum(x, 1); return y"),
      "parallelize(y, 0, thread); parallelize(y, 1, thread); propagate(y)");
  checkProgram(Text);
  EXPECT_LT(StringRef(Compiled(Text).emit("ptx")).count("ld.shared"), 20u);
}

TEST(KernelTest, IndicesThatAreCountedNeedNoChecks) {
  checkKernel(
      "x: f32[1018]",
      "y = take(x, 1017 - abs(1017 - abs(arange(1024) - 3)), 0); return y",
      Vectors, R"(
    CHECK-LABEL: define ptx_kernel
    CHECK-NOT:   {{icmp|br |store i32}}
    CHECK:       ret void)");
  // Each value is small, but as one division this would not fit 32 bits.
  checkProgram(program("x: i64[2000]",
                       "return x + floor_divide(floor_divide(arange(2000) * "
                       "1024, 1000) - 5, 4194304)"));
}

TEST(KernelTest, LinesOfAScanShareVectorsAndABarrier) {
  checkKernel(
      "x: f32[64, 32]", "y = cumsum(x, 0); return y",
      "split(y, 1, 4); split(y, 0, 4); split(y, 0, 8); parallelize(y, 1, "
      "thread); parallelize(y, 2, unroll); parallelize(y, 3, thread); "
      "parallelize(y, 4, vector)",
      R"(
    CHECK-COUNT-4: load <4 x float>, ptr addrspace(1)
    CHECK:         call void @llvm.nvvm.barrier.cta.sync
    CHECK-NOT:     call void @llvm.nvvm.barrier
    CHECK-COUNT-4: store <4 x float> {{.*}} addrspace(1)
    CHECK-NOT:     call void @llvm.nvvm.barrier
    CHECK:         ret void)");
}

TEST(KernelTest, ClusterExchangesByMessages) {
  checkKernel("x: f32[3, 128]", Normalize,
              "split(y, 1, 32); parallelize(y, 0, grid); parallelize(y, 1, "
              "cluster); parallelize(y, 2, thread); propagate(y)",
              R"(
    CHECK:     mbarrier.init
    CHECK:     call void @llvm.nvvm.barrier.cluster.wait
    CHECK:     st.async
    CHECK-NOT: barrier.cluster
    CHECK:     mbarrier.try_wait.parity.acquire.cluster
    CHECK:     store float {{.*}} addrspace(1))");
}

TEST(KernelTest, MergedContiguousAxesNeedNoDivision) {
  checkKernel("x: f32[7, 11, 12]", "y = -x; return y",
              "merge(y, 0); merge(y, 0); parallelize(y, 0, thread)", R"(
    CHECK-LABEL: define ptx_kernel
    CHECK-NOT:   {{div |rem |mul |shr }}
    CHECK:       ret void)");
}

TEST(KernelTest, IndicesWidenOnlyForHugeTensors) {
  auto Code = [](StringRef Inputs) {
    return Compiled(scheduled(program(Inputs, "y = ~x; return y"), Vectors))
        .emit("llvm");
  };
  EXPECT_TRUE(matchesFileCheck(Code("x: u8[1048576]"),
                               "CHECK-NOT: {{(mul|shl).* i64}}"));
  EXPECT_TRUE(matchesFileCheck(Code("x: u8[8589934592]"),
                               "CHECK-NOT: {{(mul|shl).* i32}}"));
}
