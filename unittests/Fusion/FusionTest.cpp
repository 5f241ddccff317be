//===- FusionTest.cpp - Rewrites, IdModel and the segmenter ---------------===//
#include "Support/Compiled.h"
#include "weft/Fusion/Simplify.h"
#include "weft/IdModel/IdModel.h"
#include "gmock/gmock.h"

using namespace weft;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

static size_t count(const Graph &G, Op Opcode) {
  return llvm::count_if(G.nodes(),
                        [&](const Node &N) { return N.Opcode == Opcode; });
}

/// The rewritten graph, which must be final and compute the same.
static Graph simplified(StringRef Inputs, StringRef Body,
                        const SimplifyOptions &Options = {}) {
  std::string Text = program(Inputs, Body);
  Graph G = simplify(parsed(Text).Function, Options, Guards());
  EXPECT_EQ(printModule({simplify(G, Options, Guards())}), printModule({G}));
  checkProgram(Text, {.Compile = {.Strict = Options.Strict}});
  return G;
}

TEST(SimplifyTest, DropsDeadAndEmptyWork) {
  Graph G =
      simplified("x: f32[4], e: f32[0]",
                 "dead = exp(x); return concatenate([tanh(e), x]) + sum(e)");
  for (Op Gone : {Op::Exp, Op::Tanh, Op::Concatenate, Op::Reduce})
    EXPECT_EQ(count(G, Gone), 0u) << nameOf(Gone).str();
}

TEST(SimplifyTest, FoldsChainsOfViews) {
  EXPECT_EQ(
      count(simplified("x: f32[3, 4]", "return exp(transpose(transpose(x)))"),
            Op::Permute),
      0u);
  EXPECT_EQ(count(simplified("x: f32[40]", "return exp(x[2:][::-3][1:7:2])"),
                  Op::Slice),
            1u);
  EXPECT_EQ(count(simplified("x: f32[24]",
                             "return exp(reshape(reshape(x, [4, 6]), [8, 3]))"),
                  Op::Reshape),
            1u);
}

TEST(SimplifyTest, KeepsEveryCastThatRounds) {
  EXPECT_EQ(
      count(simplified("x: bf16[8]", "return astype(astype(x, f32), bf16)"),
            Op::Cast),
      0u);
  EXPECT_EQ(
      count(simplified("x: f32[8]", "return astype(astype(x, bf16), f32)"),
            Op::Cast),
      2u);
  EXPECT_EQ(count(simplified("x: i8[8]", "return astype(astype(x, u16), i32)"),
                  Op::Cast),
            2u);
}

TEST(SimplifyTest, ComputesBeforeItBroadcasts) {
  Graph G = simplified("x: f32[5, 1]", "return exp(broadcast_to(x, [5, 64]))");
  ASSERT_EQ(count(G, Op::Exp), 1u);
  for (const Node &N : G.nodes())
    EXPECT_TRUE(N.Opcode != Op::Exp || product(N.Extents) == 5);
}

TEST(SimplifyTest, PairsOnlyUnnamedProductsWithOneUse) {
  auto Pairs = [](StringRef Body, const SimplifyOptions &Options = {}) {
    return count(simplified("a: f32[8], b: f32[8], c: f32[8]", Body, Options),
                 Op::Fma);
  };
  EXPECT_EQ(Pairs("return a * b + c"), 1u);
  EXPECT_EQ(Pairs("return a * b - c, c - a * c"), 2u);
  EXPECT_EQ(Pairs("_p = a * b; return _p + c"), 1u);
  EXPECT_EQ(Pairs("p = a * b; return p + c"), 0u);
  EXPECT_EQ(Pairs("return a * b + c, a * b"), 0u);
  EXPECT_EQ(Pairs("return astype(a, bf16) * astype(b, bf16) + astype(c, bf16)"),
            0u);
  EXPECT_EQ(Pairs("return a * b + c", {.Strict = true}), 0u);
  EXPECT_EQ(Pairs("_p = a * b; return _p + c",
                  {.Scheduled = llvm::StringSet<>{"_p"}}),
            0u);
}

TEST(SimplifyTest, LongSoftmaxNeedsOneReduction) {
  Graph G = simplified("x: f32[2, 20000]", "return softmax(x)");
  ASSERT_EQ(count(G, Op::Reduce), 2u);
  for (const Node &N : G.nodes())
    EXPECT_TRUE(N.Opcode != Op::Reduce || N.Combine == Combiner::MaxSumExp);
}

TEST(SimplifyTest, LongScanIsCutIntoChunks) {
  EXPECT_EQ(count(simplified("x: i32[40001]", "return cumsum(x, 0)"), Op::Scan),
            2u);
}

TEST(SimplifyTest, LongReversedScanIsCutIntoChunks) {
  EXPECT_EQ(count(simplified("x: i32[40001]",
                             "return scan(sum, [x], 0, reverse=true)"),
                  Op::Scan),
            2u);
}

TEST(SimplifyTest, FlipsAroundAScanReverseIt) {
  Graph G = simplified("x: f32[4, 9]",
                       "return flip(log(cumsum(flip(x * x, 1), 1)), 1)");
  EXPECT_EQ(count(G, Op::Slice), 0u);
  EXPECT_EQ(llvm::count_if(G.nodes(), scansBackwards), 1);
}

TEST(SimplifyTest, AFlipPassesEachScanOnce) {
  std::string Body;
  for (int Step = 0; Step < 40; ++Step)
    Body += "y = y + cumsum(y, 1) / 64; ";
  checkProgram(program("y: f32[4, 32]", Body + "return flip(y, 1)"));
}

TEST(SimplifyTest, OnlyARangeOverTheWholeAxisIsNoIndex) {
  auto Indices = [](StringRef Rows) {
    Graph G = simplified("x: f32[6, 9]", "return index(x, [" + Rows.str() +
                                             ", " + Rows.str() + " + 3])");
    return G[G.Outputs[0].Value].Operands.size() - 1;
  };
  EXPECT_EQ(Indices("arange(6)"), 1u);
  EXPECT_EQ(Indices("arange(5)"), 2u);
  EXPECT_EQ(Indices("flip(arange(6))"), 2u);
  EXPECT_EQ(Indices("arange(6)[1:]"), 2u);
}

TEST(SimplifyTest, FewUpdatesOfALineAreSelected) {
  for (StringRef How : {"add", "max", "multiply"})
    for (auto [Count, Scatters] : {std::pair(3, 0u), {9, 1u}}) {
      std::string Some = "[5, " + std::to_string(Count) + "]";
      Graph G =
          simplified("x: i32[5, 4], i: i64" + Some + ", v: i32" + Some,
                     "return put_along_axis(-x, i, v, 1, " + How.str() + ")");
      EXPECT_EQ(count(G, Op::Scatter), Scatters) << How.str() << Some;
    }
}

TEST(SimplifyTest, ManySumsIntoASmallTableGoToCopies) {
  Graph G =
      simplified("x: i32[3, 50, 2], i: i64[350, 500], v: i32[3, 350, 500, 2]",
                 "return update(x, index_put(x, [none, i], v, add))");
  ArrayRef<Node> Nodes = G.nodes();
  auto *Scatter = std::ranges::find(Nodes, Op::Scatter, &Node::Opcode);
  EXPECT_EQ(Scatter->Extents, (Shape{128, 3, 50, 2}));
}

TEST(SimplifyTest, CopiesOfATableKeepItsNegativeZeros) {
  checkProgram(program("i: u8[1048576]",
                       "return 1 / index_put(-zeros([300]), "
                       "[astype(i, i64)], astype(i % 2, f32), add)"));
}

TEST(SimplifyTest, NamedTensorsSurviveUnderASchedule) {
  EXPECT_EQ(count(simplified("x: f32[3, 4]",
                             "t = transpose(x); return exp(transpose(t))",
                             {.Scheduled = llvm::StringSet<>()}),
                  Op::Permute),
            2u);
}

TEST(SimplifyTest, MatmulWithoutTheLibraryIsASum) {
  StringRef Inputs = "a: f32[2, 5, 7], b: f32[7, 3]";
  EXPECT_EQ(count(simplified(Inputs, "return a @ b"), Op::Matmul), 0u);
  EXPECT_EQ(count(simplified(Inputs, "return a @ b", {.LibraryMatmul = true}),
                  Op::Matmul),
            1u);
}

TEST(SimplifyTest, EachOutputGetsItsOwnValue) {
  Graph G = simplified("x: f32[4]", "return x, exp(x), exp(x)");
  EXPECT_NE(G.Outputs[0].Value, G.Inputs[0].Value);
  EXPECT_NE(G.Outputs[1].Value, G.Outputs[2].Value);
}

namespace {
/// The model of a program, by its tensors' names.
struct Model {
  Graph G;
  IdModel Ids;

  Model(StringRef Inputs, StringRef Body, bool MaySelfMap = false)
      : G(parsed(program(Inputs, Body)).Function), Ids(G.nodes(), MaySelfMap) {}
  FactorList operator()(const char *Name, int64_t Axis) const {
    return Ids.factors(G.Names.at(Name), Axis);
  }
  FactorList operator()(const char *Name) const {
    return Ids.factors(G.Names.at(Name));
  }
  std::vector<std::string> extents(const FactorList &Factors) const {
    std::vector<std::string> Extents;
    for (Factor F : Factors)
      Extents.push_back(Ids.extent(F).str());
    return Extents;
  }
};
} // namespace

TEST(IdModelTest, AxesMapByUseAndNotByExtent) {
  Model M("x: f32[8, 8], w: f32[8, 1], other: f32[8]",
          "t = transpose(x); y = t * w; s = sum(y, 1); return s, exp(other)");
  EXPECT_EQ(M("x", 0), M("y", 1));
  EXPECT_EQ(M("x", 1), M("w", 0));
  EXPECT_NE(M("x", 0), M("x", 1));
  EXPECT_THAT(M("w", 1), IsEmpty());
  EXPECT_EQ(M("s"), M("y"));
  EXPECT_FALSE(llvm::is_contained(M("x"), M("other")[0]));
}

TEST(IdModelTest, ReshapeWithoutCommonFactorsIsUnrelated) {
  Model M("x: f32[5, 3, 4]", "y = reshape(x, [5, 4, 3]); return y");
  EXPECT_EQ(M("x", 0), M("y", 0));
  for (Factor F : {M("y", 1)[0], M("y", 2)[0]})
    EXPECT_FALSE(llvm::is_contained(M("x"), F));
}

TEST(IdModelTest, ResizesThatCancelGiveTheOriginalAxis) {
  Model M("x: f32[50]", "t = exp(x[5:40]); back = pad(t, [[5, 10]]); "
                        "moved = pad(t, [[6, 9]]); longer = pad(t, [[5, 11]]); "
                        "both = concatenate([-x[:20], x[20:] * 2]); "
                        "return back, moved, longer, both");
  EXPECT_EQ(M("back"), M("x"));
  EXPECT_EQ(M("both"), M("x"));
  EXPECT_NE(M("moved"), M("x"));
  EXPECT_NE(M("longer"), M("x"));
}

TEST(IdModelTest, EqualPiecesBecomeAFactor) {
  Model Halves("x: f32[128]", "return x[:64] * x[64:]");
  ASSERT_THAT(Halves.extents(Halves("x")), ElementsAre("2", "64"));
  EXPECT_TRUE(Halves.Ids.selectsPiece(Halves("x")[0]));
  EXPECT_FALSE(Halves.Ids.selectsPiece(Halves("x")[1]));
  Model Pairs("x: f32[128]", "return x[0::2] * x[1::2]");
  ASSERT_THAT(Pairs.extents(Pairs("x")), ElementsAre("64", "2"));
  EXPECT_TRUE(Pairs.Ids.selectsPiece(Pairs("x")[1]));
}

TEST(IdModelTest, SelfMappingIsOnlyOnRequest) {
  StringRef Body = "y = x + transpose(x); return y";
  Model Apart("x: f32[8, 8]", Body), Joined("x: f32[8, 8]", Body, true);
  EXPECT_NE(Apart("x", 0), Apart("x", 1));
  EXPECT_NE(Apart("y", 0), Apart("y", 1));
  EXPECT_EQ(Joined("y", 0), Joined("y", 1));
}

TEST(SegmenterTest, FusesIntoOneKernel) {
  std::pair<StringRef, StringRef> Cases[] = {
      {"x: f32[9, 300]", "return softmax(x), var(x, 1), argmax(x, 1)"},
      {"x: f32[40, 40]", "t = exp(x); return t + transpose(t)"},
      {"x: f32[7, 50]", "return concatenate([exp(x[:, 30:]), pad(x, [[0, 0], "
                        "[2, -9]])], 1)[:, ::-2]"},
      {"t: f32[50, 64], i: i64[9]",
       "e = take(exp(t), i, 0); return e / sum(e, 1, true)"},
      {"x: f32[6, 200]", "return tanh(cumsum(x * x, 1))"},
      {"x: f32[6, 9000]", "s = cumsum(x, 1); return max(cummax(s, 1) - s, 1)"},
      {"x: f32[70, 200]",
       "s = cumsum(softmax(x), 1); return s / max(s, 1, true)"},
      {"x: f32[3, 9001]", "return x * flip(cumsum(flip(exp(x), 1), 1), 1)"},
      {"x: i32[37, 300]", "return x + flip(cumsum(flip(x, 0), 0), 0)"},
      {"x: f32[70, 200]",
       "return x * pad(cumprod(x, 1)[:, :-1], [[0, 0], [1, 0]], 1)"},
      {"x: f32[70, 200], i: i64[70, 9]",
       "return take_along_axis(cumsum(x, 1), i, 1)"},
      {"x: i32[70, 200]",
       "return cumsum(x, 1) - scan(sum, [x], 1, reverse=true)"},
      {"x: f32[50, 300], i: i64[50, 1]",
       "return max(put_along_axis(x, i, -9, 1), 1)"},
      {"x: f32[50, 300], i: i64[50]",
       "return max(index_put(x, [arange(50), i], 2, add), 1)"},
      {"x: f32[50, 300], i: i64[50]",
       "return index(log_softmax(x), [arange(50), i])"},
      {"a: f32[300], b: f32[17, 5], c: i32[40]",
       "return exp(a), tanh(b), c + 1"},
      {"q: u8[16, 64], scale: f16[16, 4, 1]",
       "w = stack([q & 15, q >> 4], -1); return reshape((astype(reshape(w, "
       "[16, 4, 32]), f16) - 8) * scale, [16, 128])"},
      {"q: i32[16, 16], scale: f16[16, 1]",
       "b = view(q, u8); return astype(reshape(stack([b & 15, b >> 4], -1), "
       "[16, 128]), f16) * scale"}};
  for (auto [Inputs, Body] : Cases)
    EXPECT_EQ(checkRoundTrip(program(Inputs, Body)).Launches, 1u) << Body.str();
}

TEST(SegmenterTest, EachCutHasItsReason) {
  struct {
    StringRef Inputs, Body, Cut;
    size_t Launches;
  } Cases[] = {
      {"x: f32[2, 150, 120]", "s = sum(x, 1, true); return max(x * s, 2)",
       "cut at s: the reductions run over different axes", 2},
      {"x: f32[32, 17]", "s = sum(x, 1); return s[1:] - s[:-1]",
       "cut at s: a reduction is read at positions other than its own", 2},
      {"x: i32[2, 5000]",
       "s = cumsum(x, 1); return scan(sum, [s], 1, reverse=true)",
       "cut at s: the scans run in opposite directions", 2},
      {"i: i64[16], v: f32[16]",
       "s = index_put(zeros([23]), [i], v, add); return exp(s)",
       "cut at s: any block may write any element of a scatter", 3},
      {"a: f32[80, 16], b: f32[16, 80]", "s = a @ b; return exp(s)",
       "cut at s: a matmul is a library call", 2},
      {"x: f32[5000]", "s = flip(x); return update(x, s)",
       "cut at s: other threads still read the input that it overwrites", 2}};
  for (auto [Inputs, Body, Cut, Launches] : Cases) {
    Compiled C(program(Inputs, Body));
    EXPECT_THAT(C.emit("segments"), HasSubstr(Cut.str()));
    EXPECT_EQ(C.launches(), Launches) << Body.str();
    checkRoundTrip(program(Inputs, Body));
  }
}

TEST(SegmenterTest, LargeReductionsTakeTwoLaunches) {
  EXPECT_THAT(Compiled(program("x: f32[100000000]", "s = sum(x); return s"))
                  .emit("segments"),
              HasSubstr("cut at s: it is reduced across the grid"));
  // Rows and columns together: only the partial sums are left for the second.
  Compiled Both(
      program("x: f32[16384, 4096]", "return x / sum(x, 1, true), sum(x, 0)"));
  EXPECT_EQ(Both.launches(), 2u);
  EXPECT_LT(Both.plan().WorkspaceBytes.constant(), 16384 * 4096 / 2);
}

TEST(SegmenterTest, ViewsCostNoKernel) {
  std::string Text =
      program("x: f32[6, 8]", "return transpose(x)[::2], reshape(x, [48])");
  EXPECT_EQ(checkProgram(Text, {.Compile = {.AliasViews = true}}).Launches, 0u);
  EXPECT_EQ(Compiled(program("a: f16[64, 96], b: f16[80, 64]",
                             "return transpose(a) @ transpose(b)"))
                .plan()
                .Kernels.size(),
            0u);
}

TEST(SegmenterTest, IdenticalKernelsCompileOnceAndShareTheWorkspace) {
  auto Layers = [](int Count) {
    std::string Body = "h = x; ";
    for (int I = 0; I < Count; ++I)
      Body += "h = softmax(h @ w); ";
    return program("x: f32[72, 320], w: f32[320, 320]", Body + "return h");
  };
  Compiled C(Layers(12));
  EXPECT_EQ(C.launches(), 24u);
  EXPECT_EQ(C.plan().Kernels.size(), 1u);
  EXPECT_EQ(C.plan().WorkspaceBytes.str(), std::to_string(2 * 72 * 320 * 4));
  checkProgram(Layers(4));
}

TEST(SegmenterTest, LongChainsStayLinear) {
  // Recomputing everything would double the code with each step.
  for (StringRef Step :
       {"h = concatenate([h[1:], h[:1]]) + h; ", "h = (h ^ (h >> 3)) + h; "}) {
    auto Chain = [&](int Count) {
      std::string Body = "h = x; ";
      for (int I = 0; I < Count; ++I)
        Body += Step;
      return program("x: i32[100]", Body + "return h");
    };
    EXPECT_LE(Compiled(Chain(200)).launches(), 100u);
    checkProgram(Chain(24));
  }
}

TEST(TrafficTest, RotationAfterANormReadsOnceInEverySpelling) {
  for (StringRef Rotation :
       {"a = n[:, :64]; b = n[:, 64:]; return concatenate([a - b, a + b], -1)",
        "a = n[:, ::2]; b = n[:, 1::2]; return reshape(stack([a - b, a + b], "
        "-1), [512, 128])"}) {
    Counters C = checkProgram(
        program("q: f32[512, 128]",
                "n = q * rsqrt(mean(q * q, -1, true)); " + Rotation.str()));
    EXPECT_EQ(C.Launches, 1u) << Rotation.str();
    EXPECT_EQ(C.BytesRead, 512 * 128 * 4u) << Rotation.str();
    EXPECT_EQ(C.SectorsWritten * 32, C.BytesWritten) << Rotation.str();
  }
}

TEST(TrafficTest, TotalAfterASoftmaxReadsOnce) {
  std::string Text = program("x: f32[N, 2048], t: f32[N, 2048]",
                             "return sum(t * log_softmax(x))");
  Counters C = checkProgram(Text, {.Sizes = {{"N", 600}}});
  EXPECT_LT(C.BytesRead, 2.01 * 600 * 2048 * 4);
}

TEST(TrafficTest, OverwrittenSliceIsAllThatMoves) {
  Counters C = checkProgram(
      program("cache: f32[4, 256, 64], new: f32[4, 2, 64]",
              "return update(cache, slice_scatter(cache, new, 1, 40, 42))"));
  EXPECT_EQ(C.BytesRead, 2048u);
  EXPECT_EQ(C.BytesWritten, 2048u);
}

TEST(TrafficTest, RowsThatAreReadAndWrittenAreAllThatMoves) {
  for (StringRef Body :
       {"return update(x, index_put(x, [i], take(x, i, 0) * 2))",
        "return take(x, i, 0) + 1, update(x, index_put(x, [i], 3))",
        "a = index_put(x, [i], x[7], max); return update(x, index_put(a, [i], "
        "a[9:5:-1], min))",
        "old = sum(x[:3]); y = index_put(x, [i], 3); return y[0] + old, "
        "update(x, y)"}) {
    std::string Text = program("x: f32[500, 64], i: i64[4]", Body);
    EXPECT_LT(checkRoundTrip(Text).BytesWritten, 500 * 64 * 4 / 10) << Text;
  }
}

TEST(SegmenterTest, OldContentThatIsWantedLaterSurvivesAScatter) {
  for (StringRef Result : {"y - x", "x", "y[:2] * x[0]", "x @ transpose(y)"})
    checkRoundTrip(program("x: f32[80, 16], i: i64[4]",
                           "y = index_put(x, [i], 3); return " + Result.str() +
                               ", update(x, y)"));
}

TEST(SegmenterTest, TheLibraryReadsAWindowBeforeAScatterOverwritesIt) {
  checkProgram(
      program("x: f32[256, 128], w: f32[128, 128], u: f32[128, 128]",
              "v = x[:128]; m = v @ (w @ u @ u); return m, v, update(x, "
              "index_put(x, [arange(4) * 2], 3, unique=true))"));
}

TEST(TrafficTest, CacheUpdateTouchesOnlyItsRows) {
  HostTensor Cache(DType::F32, {4, 256, 64}),
      New(DType::F32, {4, 2, 64}, std::vector<double>(512, 3));
  for (StringRef Rows : {"at", "arange(40, 42)"}) {
    std::string Text =
        program("cache: f32[4, 256, 64], new: f32[4, 2, 64], at: i64[2]",
                "return update(cache, index_put(cache, [none, " + Rows.str() +
                    "], new, unique=true))");
    Counters C = checkProgram(
        Text, {.Inputs = {Cache, New, HostTensor(DType::I64, {2}, {40, 41})}});
    EXPECT_EQ(C.Launches, 1u) << Text;
    EXPECT_EQ(C.BytesWritten, New.Bytes.size()) << Text;
    EXPECT_LT(C.SectorsRead * 32, 2 * New.Bytes.size()) << Text;
  }
}

TEST(TrafficTest, PickingFromARowDoesNotHoldIt) {
  // The row is too long to stay on chip, and yet is read once.
  Counters C =
      checkProgram(program("x: f32[2, 300000], t: i64[2, 1]",
                           "return take_along_axis(log_softmax(x, -1), t, 1)"),
                   {.Architecture = "sm_80"});
  EXPECT_LT(C.BytesRead, 2 * 300000 * 4 * 1.01);
  EXPECT_THAT(
      Compiled(program("x: bf16[4096, 32000], t: i64[4096, 1]",
                       "return take_along_axis(log_softmax(x, -1), t, 1)"))
          .emit("llvm"),
      HasSubstr("\nloop:"));
}

TEST(TrafficTest, CrossEntropyGradientHasNoOneHotTensor) {
  for (StringRef OneHot :
       {"astype(arange(1000) == target, f32)",
        "put_along_axis(zeros([8, 1000]), target, ones([8, 1]), 1, add)"}) {
    Counters C = checkProgram(program(
        "x: f32[8, 1000], target: i64[8, 1]",
        "p = log_softmax(x); return take_along_axis(p, target, 1), exp(p) - " +
            OneHot.str()));
    EXPECT_EQ(C.Launches, 1u) << OneHot.str();
    EXPECT_EQ(C.BytesWritten, (8 * 1000 + 8) * 4u) << OneHot.str();
  }
}

TEST(TrafficTest, RotationAfterANormReadsOnce) {
  Counters C = checkProgram(program(
      "x: f32[512, 128]", "n = x * rsqrt(mean(x * x, -1, true)); return n + "
                          "concatenate([-n[:, 64:], n[:, :64]], -1)"));
  EXPECT_EQ(C.Launches, 1u);
  EXPECT_EQ(C.BytesRead, 512 * 128 * 4u);
  EXPECT_EQ(C.BytesWritten, C.BytesRead);
}
