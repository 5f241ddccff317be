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

/// Shifted vectors, aligned rows and staged rows are for large tensors only.
TEST(AutoScheduleTest, LargeTensorsWithOddRowsAreRight) {
  std::pair<StringRef, StringRef> Cases[] = {
      {"x: bf16[131, 4099], w: bf16[4099]",
       "return x * rsqrt(mean(x * x, -1, true)) * w"},
      {"x: bf16[11, 50257]", "return softmax(astype(x, f32), -1)"},
      {"x: bf16[31001, 17]", "return softmax(x, -1)"},
      {"x: bf16[523, 8195]", "return max(x, 0)"},
      {"g: f32[3, 262143], x: f32[3, 262143]",
       "return g - x * mean(g * x, -1, true), sum(g * x, 0)"},
      {"x: u8[1031, 1025]", "return x[:, 3:] + x[:, :-3]"},
      {"x: f16[523, 1025] align 2",
       "return layout(transpose(x), order=[0, 1])"}};
  for (auto [Inputs, Body] : Cases)
    for (unsigned Candidate : {0, 5})
      checkProgram(program(Inputs, Body),
                   {.Compile = {.Candidate = Candidate}});
}

TEST(AutoScheduleTest, EveryCandidateWithLanesAcrossLinesIsRight) {
  for (std::string Text :
       {program("x: f32[3, 301, 40]", "return cumsum(x, 1)"),
        program("x: f32[3, 20, 2, 36, 2]", "return max(x, [2, 4])"),
        program("x: f32[3, 3, 1000]", "return softmax(x, 1), cumsum(x, 1)")})
    for (unsigned I = 0, Count = countCandidates(Text, "sm_90"); I < Count; ++I)
      checkProgram(Text, {.Compile = {.Candidate = I}});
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

// These tests check the quality of what the cost model chooses. They are the
// only ones that a refit may break.

TEST(ChoiceTest, ReductionsOverConflictingLayoutsFillTheirSectors) {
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

TEST(ChoiceTest, MergeStandsIfItsPiecesWouldBeSlower) {
  // Arithmetic bounds this, and two passes would repeat it.
  EXPECT_EQ(Compiled(program("x: bf16[512, 256000]",
                             "return astype(softmax(tanh(astype(x, f32) / 30) "
                             "* 30, 1), bf16)"))
                .launches(),
            1u);
}

TEST(ChoiceTest, ShortInterleavedAxisNeedsNoTile) {
  EXPECT_EQ(Compiled(program("x: bf16[768, 3, 14, 16, 14, 16]",
                             "return layout(transpose(x, [0, 2, 4, 3, 5, 1]), "
                             "order=[0, 1, 2, 3, 4, 5])"))
                .report("kernels/0/shared_bytes"),
            "0");
}

TEST(ChoiceTest, TransposeTakesAnOddSideWhole) {
  Counters C = checkProgram(program("x: bf16[8, 512, 7, 7] order [0, 2, 3, 1]",
                                    "return layout(x, order=[0, 1, 2, 3])"));
  EXPECT_EQ(C.SectorsWritten * 32, 8 * 512 * 49 * 2u);
}

TEST(ChoiceTest, PlanesOfAChannelKeepTheirVectors) {
  std::string PTX = Compiled(program("x: f32[256, 1024, 14, 14]",
                                     "return x - mean(x, [0, 2, 3], true)"))
                        .emit("ptx");
  EXPECT_THAT(PTX, testing::Not(testing::ContainsRegex(
                       "(ld|st).global.(v2.b32|b32|b64)")));
}

TEST(ChoiceTest, ShortOddRowsKeepTheirVectorsAtAnyRank) {
  for (const char *X : {"x: bf16[2408448, 49]", "x: bf16[8192, 6, 49, 49]"})
    EXPECT_THAT(
        Compiled(program(X, "return astype(softmax(astype(x, f32)), bf16)"))
            .emit("ptx"),
        testing::AllOf(HasSubstr("cp.async.cg"), HasSubstr("st.global.v4")))
        << X;
}

TEST(ChoiceTest, ShortOddRowsAreNotCutAtTheirReductions) {
  EXPECT_EQ(
      Compiled(program("x: bf16[8192, 6, 49, 49], b: bf16[6, 49, 49]",
                       "return astype(softmax(astype(x, f32) + b), bf16)"))
          .launches(),
      1u);
}

TEST(ChoiceTest, RegistersAreLimitedWhereBlocksMustShare) {
  auto PTX = [](const char *Rows) {
    return Compiled(rowNorm("bf16", Rows, "4096")).emit("ptx");
  };
  EXPECT_THAT(PTX("32768"), HasSubstr(".minnctapersm"));
  EXPECT_THAT(PTX("8"), testing::Not(HasSubstr(".minnctapersm")));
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
