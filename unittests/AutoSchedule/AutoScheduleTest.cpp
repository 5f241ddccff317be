//===- AutoScheduleTest.cpp - Schedules that Weft writes ------------------===//
#include "Support/Compiled.h"
#include "Support/Testing.h"
#include "weft/Interpreter/Interpreter.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MemoryBuffer.h"
#include "gmock/gmock.h"

using namespace weft;
using testing::HasSubstr;

/// How often \p Text compiles while \p Symbol goes through \p Values.
static size_t countCompilations(StringRef Text, const char *Symbol,
                                auto Values) {
  std::vector<std::vector<Condition>> Plans;
  for (int64_t Value : Values) {
    Guards Sizes({{Symbol, Value}});
    auto Admits = [&](ArrayRef<Condition> Plan) {
      return llvm::all_of(Plan,
                          [&](const Condition &C) { return Sizes.holds(C); });
    };
    if (llvm::any_of(Plans, Admits))
      continue;
    Plans.push_back(Compiled(Text, {.Sizes = {{Symbol, Value}}}).plan().Guards);
    EXPECT_TRUE(Admits(Plans.back())) << Symbol << " = " << Value;
  }
  return Plans.size();
}

static unsigned countCandidates(StringRef Text, StringRef Architecture) {
  return std::atoi(Compiled(Text, {.Architecture = Architecture})
                       .report("candidates")
                       .c_str());
}

static void expectLegalCandidates(StringRef Text,
                                  StringRef Architecture = "sm_90") {
  for (unsigned I = 0, Count = countCandidates(Text, Architecture); I < Count;
       ++I)
    EXPECT_TRUE(succeeds(tryCompile(Text, {.Architecture = Architecture,
                                           .Compile = {.Candidate = I}})
                             .takeError()))
        << "candidate " << I;
}

static std::string rowNorm(const std::string &Type, const std::string &Rows,
                           const std::string &Length) {
  return program("x: " + Type + "[" + Rows + ", " + Length + "], w: " + Type +
                     "[" + Length + "]",
                 "v = astype(x, f32); return astype(v * rsqrt(mean(v * v, -1, "
                 "true) + 1e-6) * w, " +
                     Type + ")");
}

TEST(SymbolicSizesTest, RowNormCompilesRarely) {
  auto Sizes = llvm::seq_inclusive<int64_t>(1, 4096);
  for (const char *Type : {"bf16", "f32"}) {
    EXPECT_LE(countCompilations(rowNorm(Type, "B", "4096"), "B", Sizes), 4u)
        << Type;
    EXPECT_LE(countCompilations(rowNorm(Type, "B", "4096"), "B",
                                llvm::reverse(Sizes)),
              4u)
        << Type;
    for (const char *Rows : {"8", "8192"}) {
      EXPECT_LE(countCompilations(rowNorm(Type, Rows, "N"), "N", Sizes), 32u)
          << Type << Rows;
      EXPECT_LE(countCompilations(rowNorm(Type, Rows, "N"), "N",
                                  llvm::reverse(Sizes)),
                32u)
          << Type << Rows;
    }
  }
}

/// Calls one function at each of \p Calls, and counts its specialisations.
size_t checkCalls(StringRef Text, ArrayRef<SymbolValues> Calls) {
  Module M = parsed(Text);
  Function F(testContext(), M);
  Device &Simulator = cantFail(testContext()->simulator("sm_90"));
  for (const SymbolValues &Sizes : Calls) {
    SCOPED_TRACE(Text.str() + testing::PrintToString(Sizes));
    auto Inputs = cantFail(randomInputs(M.Function, Sizes, 1));
    std::vector<HostTensor> Outputs;
    EXPECT_TRUE(succeeds(runFunction(F, Simulator, Inputs).moveInto(Outputs)));
    if (!Outputs.empty())
      EXPECT_EQ(cantFail(compareWithInterpreter(M.Function, Inputs, Outputs))
                    .Mismatch,
                "");
  }
  return F.numSpecializations();
}

TEST(SymbolicSizesTest, KernelsAreRightAtOtherSizesThanTheirFirst) {
  std::pair<int64_t, int64_t> Shapes[] = {{20, 200}, {1, 136},  {32, 256},
                                          {7, 201},  {32, 131}, {3, 255},
                                          {0, 9},    {9, 0}};
  std::vector<SymbolValues> Calls;
  for (auto [B, N] : Shapes)
    Calls.push_back({{"B", B}, {"N", N}});
  for (StringRef Body :
       {"return softmax(x)", "return sum(x, 0), x + 1", "return cumsum(x, 1)"})
    EXPECT_LT(checkCalls(program("x: f32[B, N]", Body), Calls), Calls.size());
}

TEST(SymbolicSizesTest, ArithmeticOnSizesMayPass32Bits) {
  // The kernel for the first size would serve the second, but for its width.
  for (StringRef Body :
       {"return x[: N * 900001 / 1000000] + 1", "return x[N * N * N % 7 :] + 1",
        "return x[: min(N * N * N, 9)] + 1"})
    checkCalls(program("x: f32[N]", Body), {{{"N", 1001}}, {{"N", 6001}}});
}

TEST(AutoScheduleTest, RandomNumbersDoNotDependOnTheSchedule) {
  // Integers must equal the interpreter's, which has no schedule.
  std::string Function = program(
      "seed: i64[]", "y = random_bits(seed, [13, 37], stream=5); return y");
  checkProgram(Function);
  for (StringRef Commands :
       {"parallelize(y, 0, thread)",
        "merge(y, 0); split(y, 0, 4); parallelize(y, 0, thread); "
        "parallelize(y, 1, vector)",
        "split(y, 1, 3); parallelize(y, 1, grid); parallelize(y, 2, unroll); "
        "set_allocation_order(y, [1, 0])"})
    checkProgram(scheduled(Function, Commands));
}

TEST(AutoScheduleTest, AwkwardCombinationsCompileAndReadBack) {
  std::pair<StringRef, StringRef> Cases[] = {
      // Reductions in two directions that are too small to need the grid.
      {"x: f32[2, 2]", "return sum(x, -1, true), log_softmax(x, 0)"},
      {"x: f32[4, 6, 8]", "return sum(x, [0, 2]), sum(x, 1)"},
      {"x: f32[4, 6, 8]", "return cos(sum(x, [0, 2])), cos(var(x, 1))"},
      {"x: f32[4, 2]", "e = sum(x, 1, true); return sum(e * x, 0), sum(e, 0)"},
      {"x: f32[2, 2, 2]", "return mean(x + mean(x, [2, 0], true), 1, true)"},
      {"x: f32[2, 2], t: f32[2]", "return t @ x, var(x, 1, true)"},
      // A scan beside a part that wants another block.
      {"x: i32[65], t: f32[64]", "return cumsum(t, 0), mean(x, 0, true)"},
      {"x: f32[1], t: bf16[15]",
       "return update(x, min(3 * t, -1, true)), cumprod(t, 0)"},
      // An input that is both updated and returned.
      {"x: f32[], t: f32[], u: f32[2]", "return update(x, t * x), u, x"},
      {"x: f32[], u: f32[2]", "return update(x, x), u, x"},
      // Scatters into a copy, and resizes of their results.
      {"x: f32[2], i: i64[1], v: f32[1]",
       "return index_put(x, [i], v * 2, set)"},
      {"x: f32[2, 1, 1, 2], i: i16[1], j: i16[1], v: f32[2, 1, 1]",
       "return index_put(x, [none, none, i, j], v, multiply)"},
      {"i: i64[6], v: f32[6]",
       "return index_put(zeros([23]), [i], v, add)[:22]"},
      // Two reductions across the grid with one reader.
      {"x: f32[2, 2]",
       "return expand_dims(argmax(softmax(x, 0), -1), 1) + all(x, -1, true)"},
      // Several operands of rank 0.
      {"x: f32[2], s: f32[]",
       "t = argmin(x, 0); return t, where(s >= -1.5, t, s)"},
      // Updates with idle threads, and of a tensor of indices.
      {"x: f32[2, 257], y: f32[2, 257], t: f32[2, 1, 257]",
       "return t * x, update(y, x - prod(x, -1, true) - y)"},
      {"x: f32[15], i: i16[2]", "return update(i, take(x, i, 0))"},
      // A scatter in place that another starts from.
      {"x: f32[4], i: i64[2], v: f32[2]",
       "t = index_put(x, [i], v, add); return update(x, t), index_put(t, [i], "
       "v, max)"},
      // A scanned axis of several factors.
      {"x: f32[97, 64]",
       "return cummin(reshape(concatenate([x, x, x]), [192 * 97]), 0)"},
      // Factors that only allocation inference relates.
      {"x: f32[64]", "return reshape(reshape(repeat(concatenate([-x[32:], "
                     "x[:32]]), 4, 0), [32, 8]), [8, 2, 16])"}};
  for (auto [Inputs, Body] : Cases)
    checkRoundTrip(program(Inputs, Body),
                   {.Compile = {.CutRefusedKernels = false}});
  checkRoundTrip(
      program("x: f32[N, N]", "return broadcast_to(softmax(x, -1), [8, N, N])"),
      {.Sizes = {{"N", 1}}});
  checkRoundTrip(
      program("x: f32[N, N]",
              "return reshape(x - sum(x, -1, true), [N / 2, 2, N / 3, 3])"),
      {.Sizes = {{"N", 12}}});
  EXPECT_EQ(
      Compiled(program("x: f32[M / 2], m: f32[M]", "return update(x, x), x"),
               {.Sizes = {{"M", 2}}})
          .launches(),
      1u);
  checkRoundTrip(program("t: f32[B, 0]", "return t"), {.Sizes = {{"B", 0}}});
}

/// The first of the scheduler's alternatives whose summary has \p Word.
static RunOptions candidateWith(StringRef Text, StringRef Word) {
  for (unsigned I = 0, Count = countCandidates(Text, "sm_90"); I < Count; ++I)
    if (RunOptions Options = {.Compile = {.Candidate = I}};
        StringRef(Compiled(Text, Options).report("kernels/0/choice"))
            .contains(Word))
      return Options;
  ADD_FAILURE() << "no candidate is " << Word.str();
  return {};
}

/// Shifted vectors, aligned rows and staged rows are for large tensors only.
TEST(AutoScheduleTest, LargeTensorsWithOddRowsAreRight) {
  std::pair<StringRef, StringRef> Cases[] = {
      {"x: bf16[131, 4099], w: bf16[4099]",
       "return x * rsqrt(mean(x * x, -1, true)) * w"},
      {"x: bf16[11, 50257]", "return softmax(astype(x, f32), -1)"},
      {"x: bf16[31001, 17]", "return softmax(x, -1)"},
      {"x: bf16[523, 8195]", "return max(x, 0)"},
      {"x: u8[1031, 1025]", "return x[:, 3:] + x[:, :-3]"},
      {"x: f16[523, 1025] align 2",
       "return layout(transpose(x), order=[0, 1])"}};
  for (auto [Inputs, Body] : Cases)
    for (unsigned Candidate : {0, 5})
      checkProgram(program(Inputs, Body),
                   {.Compile = {.Candidate = Candidate}});
  std::string Text = program("x: bf16[2051, 1025]", "return max(x, 0)");
  checkProgram(Text, candidateWith(Text, "aligned"));
}

static std::string normBackward(StringRef Rows, StringRef Length) {
  std::string Matrix = ("bf16[" + Rows + ", " + Length + "]").str();
  return program(
      "dy: " + Matrix + ", x: " + Matrix + ", w: f32[" + Length.str() + "]",
      "g = astype(dy, f32); s = g * w; "
      "return astype(s - x * mean(s * x, -1, true), bf16), sum(g * x, 0)");
}

TEST(AutoScheduleTest, ColumnTotalsOfOddRowsUseVectors) {
  auto PTX = [](const std::string &Text) { return Compiled(Text).emit("ptx"); };
  for (StringRef Length : {"4095", "4097"}) {
    // Half a vector is faster, as the rows' ends have fewer lanes.
    std::string Text = normBackward("32768", Length);
    EXPECT_THAT(Compiled(Text).report("kernels/0/choice"),
                testing::ContainsRegex("v4 .* phases4"));
    EXPECT_THAT(PTX(Text), HasSubstr("st.global.v2"));
    std::string Whole =
        Compiled(Text, candidateWith(Text, "phases8")).emit("ptx");
    EXPECT_THAT(Whole, HasSubstr("cp.async.cg")) << "only for 16 bytes";
    EXPECT_THAT(Whole, HasSubstr("st.global.v4"));
  }
  EXPECT_THAT(PTX(program("x: f32[16384, 4097]", "return sum(x, 0)")),
              testing::ContainsRegex("ld.global.(v4.b32|v2.b64)"));
  std::string Bytes =
      program("x: i8[12001, 1027]", "return sum(astype(x, f32), 0)");
  EXPECT_THAT(Compiled(Bytes).report("kernels/0/choice"), HasSubstr("phases"));
  Counters Count = checkProgram(Bytes);
  EXPECT_LT(Count.SectorsRead * 32, 12001 * 1027 * 1.2);
  // Every phase of the shift has work, and some blocks have a row more.
  for (StringRef Length : {"9", "259", "2050"})
    for (unsigned Candidate : {0, 3})
      checkProgram(
          normBackward(llvm::itostr(600000 / std::stoi(Length.str())), Length),
          {.Compile = {.Candidate = Candidate}});
}

TEST(AutoScheduleTest, StagedRowsOfAResidentBlockStayOnChip) {
  Compiled Short(normBackward("8000000", "9"));
  EXPECT_THAT(Short.report("kernels/0/choice"),
              testing::ContainsRegex("resident.*staged"));
  // Nothing but the blocks' column totals.
  EXPECT_LT(Short.plan().WorkspaceBytes.constant(), 1 << 16);
}

TEST(AutoScheduleTest, StagedRowsAreSpreadOverTheBanks) {
  for (auto [Input, Gap] : {std::pair("x: f32[16001, 33]", "t4u9 staged gap4"),
                            {"x: bf16[32001, 63]", "t8u8 staged gap16"}}) {
    std::string Text =
        program(Input, "return x * rsqrt(mean(x * x, -1, true))");
    EXPECT_EQ(checkRoundTrip(Text, candidateWith(Text, Gap)).BankConflicts, 0u)
        << Input;
  }
  for (StringRef Length : {"9", "65"}) {
    std::string Text =
        normBackward(llvm::itostr(900001 / std::stoi(Length.str())), Length);
    checkRoundTrip(Text, candidateWith(Text, "gap"));
  }
}

TEST(AutoScheduleTest, ColumnTotalsAddProductsInOneStep) {
  // These rows are so long that a block takes at most two at a time.
  std::string Text = normBackward("8192", "16384");
  auto Count = [&](bool Strict, StringRef Word) {
    return StringRef(
               Compiled(Text, {.Compile = {.Strict = Strict}}).emit("llvm"))
        .count(Word);
  };
  EXPECT_EQ(Count(true, "call float @llvm.fma"), 0u);
  // One for each column's total, and seven for eight terms of the row's sum.
  size_t Elements = Count(false, "fptrunc float");
  EXPECT_GE(Count(false, "call float @llvm.fma"), Elements + Elements / 8 * 7);
}

TEST(AutoScheduleTest, ResidentClusterExchangesOnceForTwoRows) {
  EXPECT_THAT(
      Compiled(normBackward("1024", "131072")).report("kernels/0/choice"),
      testing::ContainsRegex("outer t1u2 .* cluster16 resident"));
  std::string Text = normBackward("37", "16387");
  checkProgram(Text, candidateWith(Text, "outer t1u2"));
}

TEST(AutoScheduleTest, LongOddRowsAreCopiedInWholeVectorsByOneWave) {
  for (StringRef Length : {"65537", "131071", "131073", "262143"}) {
    Compiled Long(normBackward("1023", Length));
    EXPECT_LE(std::stoi(Long.report("kernels/0/grid")), 2 * 132)
        << Length.str();
    std::string IR = Long.emit("llvm");
    EXPECT_THAT(IR, HasSubstr("cp.async.cg"));
    EXPECT_FALSE(
        StringRef(IR).split("\nloop:").second.split("\ndone:").first.contains(
            "edge"));
  }
  // The last vector reaches past the end of the inputs.
  std::string Text = normBackward("29", "20001");
  checkRoundTrip(Text, candidateWith(Text, "copy8 cluster8"));
}

TEST(AutoScheduleTest, ColumnTotalMayReadAShiftedCopyDirectly) {
  std::string Text = program("g: f32[29, 20001], x: f32[29, 20001]",
                             "return g - x * mean(g * x, -1, true), sum(g, 0)");
  checkProgram(Text, candidateWith(Text, "copy4 cluster8"));
  expectLegalCandidates(Text);
}

TEST(AutoScheduleTest, RowWithoutRoomForASecondBufferIsReadOnce) {
  auto Program = [](const std::string &Rows) {
    return program("g: f32[" + Rows + ", 262144], x: f32[" + Rows + ", 262144]",
                   "return g - x * mean(g * x, -1, true), sum(g * x, 0)");
  };
  EXPECT_THAT(Compiled(Program("256")).report("kernels/0/choice"),
              HasSubstr("unprefetched1"));
  Counters Count =
      checkProgram(Program("9"), candidateWith(Program("9"), "unprefetched1"));
  // Two inputs, and at most a row of totals from each of seven clusters.
  EXPECT_LE(Count.BytesRead, (2 * 9 + 7) * 262144 * 4u);
}

TEST(AutoScheduleTest, ReductionsOverConflictingLayoutsFillTheirSectors) {
  constexpr double Matrix = 1024 * 1536 * 2;
  struct {
    StringRef Body;
    int Reads, Writes;
  } Cases[] = {
      {"return layout(transpose(x), order=[0, 1]), sum(astype(x, f32), 0)", 1,
       1},
      {"return layout(transpose(x), order=[0, 1]), sum(astype(x, f32), 1)", 1,
       1},
      {"return -x, layout(transpose(x), order=[0, 1]), max(abs(x))", 1, 2},
      {"return sum(astype(x, f32) * transpose(y), 1)", 2, 0},
      {"return layout(transpose(x - max(x, 1, true)), order=[0, 1])", 1, 1}};
  for (auto [Body, Reads, Writes] : Cases) {
    Counters Count = checkRoundTrip(
        program("x: bf16[1024, 1536], y: bf16[1536, 1024]", Body));
    // The rest is for partial results.
    EXPECT_LT(Count.SectorsRead * 32, (Reads + 0.15) * Matrix) << Body.str();
    EXPECT_LT(Count.SectorsWritten * 32, (Writes + 0.15) * Matrix)
        << Body.str();
    for (unsigned Candidate : {0, 2, 6})
      checkProgram(
          program("x: bf16[M, 333], y: bf16[333, M]", Body),
          {.Sizes = {{"M", 1001}}, .Compile = {.Candidate = Candidate}});
  }
}

TEST(AutoScheduleTest, MergeStandsIfItsPiecesWouldBeSlower) {
  // Arithmetic bounds this, and two passes would repeat it.
  EXPECT_EQ(Compiled(program("x: bf16[512, 256000]",
                             "return astype(softmax(tanh(astype(x, f32) / 30) "
                             "* 30, 1), bf16)"))
                .launches(),
            1u);
}

TEST(AutoScheduleTest, ShortInterleavedAxisNeedsNoTile) {
  EXPECT_EQ(Compiled(program("x: bf16[768, 3, 14, 16, 14, 16]",
                             "return layout(transpose(x, [0, 2, 4, 3, 5, 1]), "
                             "order=[0, 1, 2, 3, 4, 5])"))
                .report("kernels/0/shared_bytes"),
            "0");
}

TEST(AutoScheduleTest, EdgeInALoopComparesInEachIteration) {
  EXPECT_TRUE(matchesFileCheck(
      Compiled(program("x: bf16[32760, 4097]", "return sum(astype(x, f32), 0)"))
          .emit("llvm"),
      R"(
    CHECK: {{^}}loop:
    CHECK: {{^}}edge{{[0-9]*}}:
    CHECK: [[AT:%.*]] = freeze i32
    CHECK: icmp {{.*}} [[AT]])"));
}

TEST(AutoScheduleTest, ResidentClustersAreNotLaunchedEarly) {
  auto IsEarly = [](StringRef Length) {
    return Compiled(normBackward("4096", Length)).plan().Kernels[0].EarlyLaunch;
  };
  EXPECT_TRUE(IsEarly("4096"));
  EXPECT_FALSE(IsEarly("65536"));
}

TEST(AutoScheduleTest, GroupsOfOddWidthAreCopiedInWholeVectors) {
  std::string Text = program(
      "x: bf16[2, 1024, 8, 20]",
      "f = astype(x, f32); return astype(f - mean(f, [1, 3], true), bf16)");
  RunOptions Options = candidateWith(Text, "copy8");
  EXPECT_THAT(Compiled(Text, Options).emit("ptx"), HasSubstr("cp.async.cg"));
  EXPECT_EQ(checkRoundTrip(Text, Options).BytesRead, 2 * 1024 * 160 * 2u);
}

TEST(AutoScheduleTest, ColumnsAreCopiedInWholeVectors) {
  auto Softmax = [](StringRef X) {
    return program(X, "return astype(softmax(astype(x, f32), 1), bf16)");
  };
  Compiled Large(Softmax("x: bf16[64, 1024, 1024]"));
  EXPECT_THAT(Large.report("kernels/0/choice"), HasSubstr("copy8"));
  EXPECT_THAT(Large.emit("ptx"), HasSubstr("cp.async.cg"));
  // A block's strip spans two matrices, and the last overhangs.
  std::string Text = Softmax("x: bf16[3, 1001, 200]");
  EXPECT_EQ(
      checkRoundTrip(Text, candidateWith(Text, "copy8 cluster8")).BytesRead,
      3 * 1001 * 200 * 2u);
}

TEST(AutoScheduleTest, WeightsOfLongOddRowsAreLoadedOnce) {
  auto Norm = [](const std::string &Rows) {
    return program(
        "x: bf16[" + Rows + ", 16385], w: bf16[16385], b: bf16[16385]",
        "f = astype(x, f32); d = f - mean(f, -1, true); return "
        "astype(d * rsqrt(var(f, -1, keepdims=true)) * w + b, bf16)");
  };
  EXPECT_THAT(Compiled(Norm("8191")).report("kernels/0/choice"),
              HasSubstr("resident"));
  EXPECT_THAT(
      Compiled(rowNorm("bf16", "2047", "65537")).report("kernels/0/choice"),
      HasSubstr("resident"));
  std::string Text = Norm("301");
  EXPECT_LT(checkRoundTrip(Text, candidateWith(Text, "resident")).BytesRead,
            2 * 301 * 16385 * 2u);
}

TEST(AutoScheduleTest, NarrowWeightsOfOddRowsShareRegisters) {
  std::string Text = rowNorm("f16", "601", "16385");
  RunOptions Resident = candidateWith(Text, "t512u9 resident");
  // A thread holds 36 weights.
  EXPECT_EQ(StringRef(Compiled(Text, Resident).emit("llvm"))
                .count("call i32 @llvm.nvvm.prmt"),
            18u);
  checkProgram(Text, Resident);
}

TEST(AutoScheduleTest, TwoColumnTotalsOfTheLongestRowsTakeOnePass) {
  for (std::string Length : {"200001", "262143", "262144"}) {
    std::string Type = "bf16[512, " + Length + "]";
    Compiled Gradient(program(
        "g: " + Type + ", x: " + Type + ", w: bf16[" + Length + "]",
        "f = astype(g, f32); s = f * w; d = s - mean(s, -1, true) - x * mean(s "
        "* x, -1, true); return astype(d, bf16), sum(f * x, 0), sum(f, 0)"));
    // The second finishes the totals.
    EXPECT_EQ(Gradient.launches(), 2u) << Length;
  }
}

TEST(AutoScheduleTest, WeightsThatWouldCrowdL2AreLoadedOnce) {
  Compiled Norm(program("x: f32[335, 200000], w: f32[200000], b: f32[200000]",
                        "return (x - mean(x, -1, true)) * w + b"));
  EXPECT_THAT(Norm.report("kernels/0/choice"), HasSubstr("resident"));
}

TEST(AutoScheduleTest, NormsOfShortOddRowsAreStaged) {
  // Their weights would be off the alignment of each row's own vectors.
  for (std::string Length : {"385", "451", "1001"}) {
    EXPECT_THAT(
        Compiled(rowNorm("bf16", "131071", Length)).report("kernels/0/choice"),
        HasSubstr("staged"))
        << Length;
    std::string Text = rowNorm("bf16", "1003", Length);
    checkRoundTrip(Text, candidateWith(Text, "staged"));
  }
}

TEST(AutoScheduleTest, ScalarsOfOddRowsComeThroughSharedMemory) {
  auto Gradient = [](const std::string &Rows) {
    return program("g: bf16[" + Rows + ", 1001], r: f32[" + Rows + ", 1]",
                   "s = g * r; "
                   "return astype(s - mean(s, -1, true), bf16), sum(s, 0)");
  };
  EXPECT_THAT(Compiled(Gradient("134083")).emit("schedule"),
              HasSubstr("set_memory(r_row, shared)"));
  std::string Text = Gradient("1203");
  checkRoundTrip(Text, candidateWith(Text, "phases4"));
}

TEST(AutoScheduleTest, TransposeOfOddRowsFillsWholeSectors) {
  for (auto [Type, Bytes] : {std::pair("f32", 4), {"bf16", 2}})
    // Short rows take short tiles, which have more ends.
    for (auto [Batch, Rows, Most] :
         {std::tuple(1, 8191, 1.2), {15, 577, 1.3}, {6, 1500, 1.15}}) {
      std::string Text = program(
          llvm::formatv("x: {0}[{1}, {2}, 256]", Type, Batch, Rows).str(),
          "return layout(transpose(x, [0, 2, 1]), order=[0, 1, 2])");
      Counters C = checkRoundTrip(Text);
      EXPECT_LT(C.SectorsWritten * 32, Batch * Rows * 256 * Bytes * Most)
          << Text;
    }
}

TEST(AutoScheduleTest, TransposeTakesAnOddSideWhole) {
  Counters C = checkProgram(program("x: bf16[8, 512, 7, 7] order [0, 2, 3, 1]",
                                    "return layout(x, order=[0, 1, 2, 3])"));
  EXPECT_EQ(C.SectorsWritten * 32, 8 * 512 * 49 * 2u);
}

TEST(AutoScheduleTest, PlanesOfAChannelKeepTheirVectors) {
  std::string PTX = Compiled(program("x: f32[256, 1024, 14, 14]",
                                     "return x - mean(x, [0, 2, 3], true)"))
                        .emit("ptx");
  EXPECT_THAT(PTX, testing::Not(testing::ContainsRegex(
                       "(ld|st).global.(v2.b32|b32|b64)")));
}

TEST(AutoScheduleTest, ThreadReadsBackItsOwnPartOfAChannel) {
  std::string Text = program(
      "x: bf16[128, 512, 28, 28]",
      "f = astype(x, f32); return astype(f - mean(f, [0, 2, 3], true), bf16)");
  EXPECT_THAT(Compiled(Text, candidateWith(Text, "shared")).emit("llvm"),
              HasSubstr("load <8 x bfloat>, ptr addrspace(3)"));
}

TEST(AutoScheduleTest, ShortOddRowsKeepTheirVectorsAtAnyRank) {
  for (const char *X : {"x: bf16[2408448, 49]", "x: bf16[8192, 6, 49, 49]"})
    EXPECT_THAT(
        Compiled(program(X, "return astype(softmax(astype(x, f32)), bf16)"))
            .emit("ptx"),
        testing::AllOf(HasSubstr("cp.async.cg"), HasSubstr("st.global.v4")))
        << X;
}

TEST(AutoScheduleTest, ShortOddRowsAreNotCutAtTheirReductions) {
  EXPECT_EQ(
      Compiled(program("x: bf16[8192, 6, 49, 49], b: bf16[6, 49, 49]",
                       "return astype(softmax(astype(x, f32) + b), bf16)"))
          .launches(),
      1u);
}

TEST(AutoScheduleTest, EveryCandidateWithLanesAcrossLinesIsRight) {
  for (std::string Text :
       {program("x: f32[3, 301, 40]", "return cumsum(x, 1)"),
        program("x: f32[3, 20, 2, 36, 2]", "return max(x, [2, 4])"),
        program("x: f32[3, 3, 1000]", "return softmax(x, 1), cumsum(x, 1)")})
    for (unsigned I = 0, Count = countCandidates(Text, "sm_90"); I < Count; ++I)
      checkProgram(Text, {.Compile = {.Candidate = I}});
}

TEST(AutoScheduleTest, RegistersAreLimitedWhereBlocksMustShare) {
  auto PTX = [](const char *Rows) {
    return Compiled(rowNorm("bf16", Rows, "4096")).emit("ptx");
  };
  EXPECT_THAT(PTX("32768"), HasSubstr(".minnctapersm"));
  EXPECT_THAT(PTX("8"), testing::Not(HasSubstr(".minnctapersm")));
}

TEST(AutoScheduleTest, LongChainOfTangledReshapesCompiles) {
  std::string Body;
  for (unsigned I = 0; I < 100; ++I)
    Body += "x = reshape(transpose(x), [6, 4]) + 1; ";
  checkProgram(program("x: f32[6, 4]", Body + "return x"));
}

TEST(AutoScheduleTest, SharedCopyOfASlicedInputCountsWhole) {
  expectLegalCandidates(
      program("x: f16[131072]", "return x * argmin(x[65536:], 0, true)"),
      "sm_80");
}

TEST(AutoScheduleTest, RowsThatDoNotExistAreNoObstacleToAnUpdate) {
  expectLegalCandidates(program(
      "x: f32[2, 2], y: f16[2, 2]",
      "return update(y, x), std(x, 1, true), x * mean(x, 0, true), x - y"));
}

TEST(AutoScheduleTest, EveryCandidateOfSeveralTransposesIsLegal) {
  std::string Text = program("x: i64[12, 31, 4] order [1, 2, 0], a: f32[12, "
                             "31, 4, 1, 1], b: f32[12, 31, 4, 1, 1]",
                             "return concatenate([b, a, b, a], 2), reshape(x, "
                             "[2, 186, 4, 1]), x + arange(1, dtype=f32)");
  expectLegalCandidates(Text);
}

namespace {
/// The parameter is the name of a program in bench/.
struct WorkloadTest : testing::TestWithParam<std::string> {
  std::string Text = cantFail(errorOrToExpected(llvm::MemoryBuffer::getFile(
                                  "bench/" + GetParam() + ".weft")))
                         ->getBuffer()
                         .str();
};
} // namespace

static std::vector<std::string> workloads() {
  std::vector<std::string> Names;
  std::error_code Failed;
  for (llvm::sys::fs::directory_iterator At("bench", Failed), End;
       At != End && !Failed; At.increment(Failed))
    if (StringRef Name = At->path(); Name.consume_back(".weft"))
      Names.push_back(Name.split('/').second.str());
  llvm::sort(Names);
  return Names;
}

INSTANTIATE_TEST_SUITE_P(, WorkloadTest, testing::ValuesIn(workloads()),
                         [](const auto &Info) { return Info.param; });

TEST_P(WorkloadTest, PtxasAcceptsIt) {
  WEFT_REQUIRE_TOOL(hasPtxas(), "ptxas");
  for (StringRef Architecture : {"sm_80", "sm_90", "sm_120"}) {
    // Each kernel is a module of its own.
    std::string PTX =
        Compiled(Text, {.Architecture = Architecture}).emit("ptx");
    auto Modules = llvm::to_vector(llvm::split(PTX, "\n.version"));
    ASSERT_GT(Modules.size(), 1u);
    for (StringRef One : llvm::drop_begin(Modules))
      EXPECT_TRUE(ptxasAccepts(".version" + One.str(), Architecture))
          << Architecture.str();
  }
}

TEST_P(WorkloadTest, CandidatesAreRightAtSmallSizes) {
  // In this order, and so that extents that depend on each other still agree.
  std::pair<StringRef, StringRef> Smaller[] = {
      {"134217728", "70000"}, {"33554432", "5000"}, {"131072]", "9000]"},
      {"131072,", "19,"},     {"128256", "8200"},   {"65536,", "70,"},
      {"50257", "1031"},      {"32768", "21"},      {"28672", "528"},
      {"14336", "264"},       {"16384,", "7,"},     {"12289", "131"},
      {"8192", "136"},        {"8191", "33"},       {"4096]", "520]"},
      {"4096,", "3,"},        {"3136", "36"},       {" 56, 56", " 6, 6"},
      {"2048,", "3,"},        {"[1024,", "[2,"},    {"256, 1024,", "3, 90,"},
      {"512", "24"},          {"64, 64]", "4, 4]"}, {"[128, ", "[3, "},
      {"[64, ", "[2, "},      {"[32, ", "[2, "}};
  for (auto [From, To] : Smaller)
    Text = llvm::join(llvm::to_vector(llvm::split(Text, From)), To);
  Module M = parsed(Text);
  for (const Input &I : M.Function.Inputs)
    ASSERT_LE(product(M.Function[I.Value].Extents).constant(), 100000)
        << I.Name << " is not made small";
  // Alternate candidates go to each architecture, which keeps this quick.
  for (auto [First, Architecture] : {std::pair(0u, "sm_90"), {1u, "sm_80"}}) {
    unsigned Count = countCandidates(Text, Architecture);
    for (unsigned I = First; I < std::max(Count, 2u); I += 2) {
      SCOPED_TRACE(testing::Message() << Architecture << ", candidate " << I);
      checkProgram(M,
                   {.Architecture = Architecture, .Compile = {.Candidate = I}});
    }
  }
}

TEST_P(WorkloadTest, EveryCandidateIsLegal) { expectLegalCandidates(Text); }
