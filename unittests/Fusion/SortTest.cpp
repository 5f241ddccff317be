//===- SortTest.cpp - Sorts, from the rewrites to the simulator -----------===//
#include "Support/Compiled.h"
#include "weft/Interpreter/Interpreter.h"
#include "gmock/gmock.h"

using namespace weft;

/// Few different values, among them both zeros and NaNs of both signs.
static HostTensor awkward(DType Type, ArrayRef<int64_t> Extents) {
  HostTensor X(Type, Extents);
  HostTensor Special(Type, {8},
                     {NAN, -NAN, INFINITY, -INFINITY, 0, -0.0, 1, -1});
  for (int64_t I = 0; I < X.size(); ++I) {
    uint64_t Draw = mixHash(I, 7);
    X.setBits(I, Draw % 2 || Type == DType::Bool
                     ? Special.bits(Draw / 2 % 8)
                     : mixHash(Draw % 64, 1) >> (64 - 8 * sizeOf(Type)));
  }
  return X;
}

static void checkAwkward(DType Type, ArrayRef<int64_t> Extents, StringRef Body,
                         StringRef Architecture = "sm_90") {
  std::string Text =
      program("x: " + nameOf(Type).str() +
                  shapeText(Shape(Extents.begin(), Extents.end())),
              Body);
  SCOPED_TRACE(Text);
  checkRoundTrip(
      Text, {.Architecture = Architecture, .Inputs = {awkward(Type, Extents)}});
}

TEST(SortTest, EveryTypeSortsInBothDirections) {
  for (unsigned Type = 0; Type <= unsigned(DType::F64); ++Type)
    checkAwkward(
        DType(Type), {3, 21},
        "return sort(x, descending=true), argsort(x, descending=true), "
        "top_k(x, 3, largest=false)");
}

TEST(SortTest, ElementsKeepTheirBits) {
  checkAwkward(DType::F32, {2, 50}, "return bitcast(sort(x), i32)");
  checkAwkward(DType::F16, {1, 5000}, "return bitcast(top_k(x, 9)[0], i16)");
}

TEST(SortTest, WorksWithoutFastDoubles) {
  for (StringRef Architecture : {"sm_89", "sm_120"})
    checkAwkward(DType::F32, {2, 300}, "return argsort(x), top_k(x, 20)",
                 Architecture);
}

TEST(SortTest, RunsAlongAnyAxis) {
  checkAwkward(DType::F32, {37, 5, 12},
               "return argsort(x, 0), top_k(x, 2, axis=1)");
}

TEST(SortTest, PartialSortEndsInZeros) {
  checkAwkward(DType::I32, {3, 100}, "return partial_sort(x, 5)");
  checkAwkward(DType::I32, {3, 100},
               "return flip(partial_sort(x, 5, indices=true), 1)");
  checkAwkward(DType::I32, {1, 4100}, "return partial_sort(x, 5)");
}

TEST(SortTest, LongRowsTakeColumnsort) {
  // The positions of 64-bit keys take two rounds.
  checkAwkward(DType::F32, {2, 4097}, "return sort(x), argsort(x)");
  checkAwkward(DType::I64, {4500, 1}, "return argsort(x, 0, true)");
}

TEST(SortTest, FewOfALongRowTakeOnePassAndTwoKernels) {
  std::string Text = program("x: f32[2, 50257]",
                             "v, i = top_k(x * 0.7, 20); return softmax(v), i");
  EXPECT_EQ(Compiled(Text).launches(), 2u);
  // Neither ties nor an order can make the work grow.
  for (int Slope : {0, 1, -1}) {
    std::vector<double> Values(2 * 50257);
    for (auto [I, V] : llvm::enumerate(Values))
      V = Slope * double(I) / 1024;
    Counters Count =
        checkProgram(Text, {.Inputs = {{DType::F32, {2, 50257}, Values}}});
    EXPECT_LT(Count.BytesRead, 4 * Values.size() * 9 / 8);
  }
  checkAwkward(DType::F64, {2, 9001}, "return top_k(x, 700, largest=false)");
}

TEST(SortTest, RoutingAndSamplingAreOneKernel) {
  for (StringRef Body :
       {"g, e = top_k(softmax(x), 6); return g / sum(g, -1, true), e",
        "v, i = top_k(x / 0.7, 40); c = cumsum(softmax(v), -1); "
        "return take_along_axis(i, sum(c < 0.5, -1, true), -1)",
        "return where(x < top_k(x, 5)[0][:, -1:], -inf, x)",
        "return take_along_axis(x * 2, argsort(abs(x)), -1)"}) {
    std::string Text = program("x: f32[9, 200]", Body);
    EXPECT_EQ(Compiled(Text).launches(), 1u) << Text;
    checkRoundTrip(Text);
  }
}

TEST(SortTest, OtherRowsComeFromAnotherKernel) {
  std::string Text =
      program("x: f32[40, 40]", "s = sort(x); return s + flip(s, 0)");
  EXPECT_EQ(Compiled(Text).launches(), 2u);
  checkRoundTrip(Text);
}

TEST(SortTest, SymbolicLengthsAndCounts) {
  std::string Text = program("x: f32[B, N], k: f32[K]", "return top_k(x, K)");
  for (auto [N, K] : {std::pair(0, 0), {1, 1}, {70, 0}, {70, 33}, {4200, 3}})
    checkRoundTrip(Text, {.Sizes = {{"B", 2}, {"N", N}, {"K", K}}});
}

TEST(SortTest, GeneralCodeSortsEveryLength) {
  auto Owner =
      std::make_shared<Context>(ContextOptions{.MaxSpecializations = 0});
  Module M = parsed(program("x: i8[B, N]", "return sort(x), argsort(x)"));
  Function F(Owner, M, {});
  for (int64_t Length : {9, 0, 1, 5000}) {
    HostTensor X = awkward(DType::I8, {2, Length});
    auto Found = cantFail(runFunction(F, cantFail(Owner->simulator()), X));
    EXPECT_EQ(cantFail(compareWithInterpreter(M.Function, X, Found)).Mismatch,
              "");
  }
  EXPECT_EQ(F.numSpecializations(), 1u);
}

TEST(SortTest, AnyLayoutOfThreadsSorts) {
  for (StringRef Count : {"1", "6", "40", "60"})
    for (StringRef Commands :
         {"parallelize(y, 0, grid); split(y, 1, 16); parallelize(y, 2, thread)",
          "parallelize(y, 0, thread); split(y, 1, 2); split(y, 1, 32); "
          "parallelize(y, 2, thread)",
          "split(y, 1, 64); parallelize(y, 2, thread)",
          "split(y, 1, 32); reorder(y, [2, 1, 0]); parallelize(y, 0, thread); "
          "parallelize(y, 2, thread)"})
      checkProgram(scheduled(program("x: i32[4, 60]",
                                     "y = partial_sort(x, " + Count.str() +
                                         ", indices=true); return y"),
                             Commands),
                   {.Inputs = {awkward(DType::I32, {4, 60})}});
}

TEST(SortTest, RefusesLoopsThatNoNetworkFits) {
  std::pair<StringRef, StringRef> Cases[] = {
      {"parallelize(y, 1, grid)", "across blocks"},
      {"parallelize(y, 1, thread)", "a power of two"},
      {"parallelize(y, 0, grid)", "the limit is 128"}};
  for (auto [Commands, Reason] : Cases)
    EXPECT_TRUE(failsWith(
        tryCompile(scheduled(program("x: f32[4, 200]", "y = sort(x); return y"),
                             Commands))
            .takeError(),
        ErrorCode::InvalidSchedule, Reason));
}
