//===- OpsTest.cpp - What each op computes --------------------------------===//
#include "Support/Programs.h"
#include "llvm/ADT/StringExtras.h"

using namespace weft;
using namespace weft::test;
using testing::HasSubstr;
using Table = std::initializer_list<std::pair<StringRef, StringRef>>;

static constexpr llvm::StringLiteral Parameters =
    "m: f32[2, 3], v: f32[4], i: i32[4], h: bf16[2], b: bool[2], s: f64[], k: "
    "i64[3]";

static std::string evaluate(StringRef Expression) {
  Module M = parse(function(Parameters, "return " + Expression.str()));
  if (M.Function.Inputs.empty())
    return "refused";
  expectReadsBack(M);
  HostTensor Inputs[] = {{DType::F32, {2, 3}, {1, 2, 3, 4, 5, 6}},
                         {DType::F32, {4}, {-1.5, 2.5, 0, 2.5}},
                         {DType::I32, {4}, {-7, 7, 0, 3}},
                         {DType::BF16, {2}, {0.1, 9}},
                         {DType::Bool, {2}, {1, 0}},
                         {DType::F64, {}, {0.5}},
                         {DType::I64, {3}, {2, -1, 0}}};
  Evaluation Result = cantFail(interpret(M.Function, Inputs));
  std::string Text;
  for (const HostTensor &T : Result.Outputs)
    Text += (Text.empty() ? "" : "; ") + show(T);
  return Text + (Result.IndexOutOfRange ? " (out of range)" : "");
}

static void expectValues(Table Cases) {
  for (auto [Expression, Wanted] : Cases)
    EXPECT_EQ(evaluate(Expression), Wanted.str()) << Expression.str();
}

TEST(OpsTest, PromotesAsPyTorch) {
  expectValues({{"i + 1", "i32[4] -6 8 1 4"},
                {"i * 0.5", "f32[4] -3.5 3.5 0 1.5"},
                {"i / 2", "f32[4] -3.5 3.5 0 1.5"},
                {"i * s", "f64[4] -3.5 3.5 0 1.5"},
                {"v * s", "f32[4] -0.75 1.25 0 1.25"},
                {"b + 1", "i64[2] 2 1"},
                {"b + b, b * true", "bool[2] 1 0; bool[2] 1 0"},
                {"astype(i, u8) + astype(i, i8)", "i16[4] 242 14 0 6"},
                {"astype(b, f16) + astype(b, bf16)", "f32[2] 2 0"},
                {"where(b, 1, 2.5)", "f32[2] 1 2.5"},
                {"floor(i)", "i32[4] -7 7 0 3"},
                {"sum(b), sum(i), mean(i)", "i64[] 1; i64[] 3; f32[] 0.75"}});
}

TEST(OpsTest, NarrowArithmeticKeepsScalarsInF32) {
  // With 0.1 rounded to bf16 first, the second product would be 0.902344.
  expectValues({{"h * 0.1", "bf16[2] 0.0100098 0.898438"},
                {"h * (s / 5)", "bf16[2] 0.0100098 0.898438"},
                {"h[0] % 0.1", "bf16[] 0"},
                {"h > 0.1", "bool[2] 0 1"}});
}

TEST(OpsTest, ATypeWithoutInfinitiesGetsNoNaNFromALiteral) {
  expectValues({{"astype(v, f8e4m3) < inf", "bool[4] 1 1 1 1"},
                {"clip(astype(v, f8e4m3), -1000, 1)", "f8e4m3[4] -1.5 1 0 1"},
                {"isfinite(astype(v * 200, f8e4m3))", "bool[4] 1 0 1 0"},
                {"max_pool(astype(-v, f8e4m3), 3, padding=1)[0]",
                 "f8e4m3[4] 1.5 1.5 -0 -0"}});
}

TEST(OpsTest, SymbolicSizesGiveTheTypesOfConstantOnes) {
  for (StringRef Parameter : {"x: f32[8]", "x: f32[N]"}) {
    Graph G =
        parse(function(Parameter,
                       "n = shape(x)[0]; require(n / 2 == 4); return n * 0.5, "
                       "x * broadcast_to(1.0 / n, [n]), stack([sqrt(n), 1.0])"))
            .Function;
    ASSERT_EQ(G.Outputs.size(), 3U);
    for (const Output &O : G.Outputs)
      EXPECT_EQ(G[O.Value].Type, DType::F32) << Parameter.str();
  }
}

TEST(OpsTest, LayoutsAddUp) {
  Module M = parse(
      function("x: f32[8]", "return layout(layout(-x, align=4), order=[0])"));
  EXPECT_EQ(M.Function.Outputs[0].Alignment, 4U);
}

TEST(OpsTest, MatmulGivesTheTypeThatIsAskedFor) {
  // Neither 81.0100 in bf16 nor the products of 70 in i8 would survive.
  expectValues({{"h @ h, matmul(h, h, f32)", "bf16[] 81; f32[] 81.01"},
                {"matmul(astype(i * 10, i8), astype(i * 10, i8), dtype=i32)",
                 "i32[] 10700"},
                {"matmul(m, k, i64)", "i64[2] 0 3"}});
}

TEST(OpsTest, LiteralsAndSizesFold) {
  expectValues(
      {{"v * (1 / 2)", "f32[4] -0.75 1.25 0 1.25"},
       {"3 / (3 / 4), 1 % (3 / 4), 2 ** (-1 / 2)",
        "f32[] 4; f32[] 0.25; f32[] 0.707107"},
       {"arange(0, 4, 3 / 2), arange(0, 1, 1 / 4), arange(4 / 2)",
        "f32[3] 0 1.5 3; f32[4] 0 0.25 0.5 0.75; i64[2] 0 1"},
       {"v[:5 / 2]", "f32[2] -1.5 2.5"},
       {"2 ** 10 - 7 % 4, -2 ** 2, 2 ** -1, 1 / sqrt(16)",
        "i64[] 1021; i64[] -4; f32[] 0.5; f32[] 0.25"},
       {"zeros([min(2, 3), shape(m)[-1] - 2], dtype(i))", "i32[2, 1] 0 0"},
       {"full([], 0xffffffffffffffff, u64) / 0xffffffffffffffff", "f32[] 1"},
       {"0xffffffffffffffff > 0, astype(i, u8) + 0xfffffffffffffff0 % 7",
        "bool[] 1; u8[4] 249 7 0 3"},
       {"full([], -9223372036854775808, i64) == 0x8000000000000000",
        "bool[] 1"}});
}

TEST(OpsTest, IntegersNeverTrap) {
  expectValues(
      {{"floor_divide(i, 2), i % 2", "i32[4] -4 3 0 1; i32[4] 1 1 0 1"},
       {"trunc_divide(i, 2), fmod(i, 2)", "i32[4] -3 3 0 1; i32[4] -1 1 0 1"},
       {"floor_divide(i, 0), i % 0", "i32[4] 0 0 0 0; i32[4] -7 7 0 3"},
       {"floor_divide(full([], -128, i8), -1)", "i8[] -128"},
       {"i << 32, i >> 40, i >> -1",
        "i32[4] 0 0 0 0; i32[4] -1 0 0 0; i32[4] -1 0 0 0"},
       {"power(arange(-2, 3), -3)", "i64[5] 0 -1 0 1 0"},
       {"astype(v * 100, i8), astype(v / 0, u8), astype(v, bool)",
        "i8[4] -128 127 0 127; u8[4] 0 255 0 255; bool[4] 1 1 0 1"},
       {"~i, ~b", "i32[4] 6 -8 -1 -4; bool[2] 0 1"}});
}

TEST(OpsTest, Elementwise) {
  expectValues(
      {{"rint(v), sign(v), relu(v)",
        "f32[4] -2 2 0 2; f32[4] -1 1 0 1; f32[4] 0 2.5 0 2.5"},
       {"v % 2, floor_divide(v, 2)", "f32[4] 0.5 0.5 0 0.5; f32[4] -1 1 0 1"},
       {"clip(v, -1, 1), round(v / 7, 1)",
        "f32[4] -1 1 0 1; f32[4] -0.2 0.4 0 0.4"},
       {"maximum(v / v, 0), fmax(v / v, 0)",
        "f32[4] 1 1 nan 1; f32[4] 1 1 0 1"},
       {"isnan(v / v), isinf(1 / v), isfinite(log(v))",
        "bool[4] 0 0 1 0; bool[4] 0 0 1 0; bool[4] 0 1 0 1"},
       {"signbit(-v), logical_xor(v, i > 0)",
        "bool[4] 0 1 1 1; bool[4] 1 0 0 0"},
       {"i ** 3, v ** -2, m[0] ** 0.5, v ** 0",
        "i32[4] -343 343 0 27; f32[4] 0.444444 0.16 inf 0.16; f32[3] 1 1.41421 "
        "1.73205; f32[4] 1 1 1 1"},
       {"gelu(m[0]), logaddexp(-inf, log(b))",
        "f32[3] 0.841345 1.9545 2.99595; f32[2] 0 -inf"},
       {"nextafter(h[1], 10)", "bf16[] 9.0625"},
       {"view(i[:1], u8), view(view(v, i16), f32)",
        "u8[4] 249 255 255 255; f32[4] -1.5 2.5 0 2.5"},
       {"view(h, u32), view(b, u8)", "u32[1] 1091583437; u8[2] 1 0"}});
}

TEST(OpsTest, Shapes) {
  expectValues(
      {{"transpose(m), moveaxis(m[none], 0, -1)",
        "f32[3, 2] 1 4 2 5 3 6; f32[2, 3, 1] 1 2 3 4 5 6"},
       {"reshape(m, [-1, 2])[..., none, -1]", "f32[3, 1] 2 4 6"},
       {"squeeze(expand_dims(v, [0, -1]), 0)", "f32[4, 1] -1.5 2.5 0 2.5"},
       {"pad(m, [[1, 0], [-1, 1]], 9)", "f32[3, 3] 9 9 9 2 3 9 5 6 9"},
       {"pad(k, 1), pad(k, [0, 2])", "i64[5] 0 2 -1 0 0; i64[5] 2 -1 0 0 0"},
       {"concatenate([m, m[:, :0], m[:, :1]], 1)", "f32[2, 4] 1 2 3 1 4 5 6 4"},
       {"stack([k, m[0]], -1)", "f32[3, 2] 2 1 -1 2 0 3"},
       {"split(v, 2)", "f32[2] -1.5 2.5; f32[2] 0 2.5"},
       {"split(k, [1, 5])", "i64[1] 2; i64[2] -1 0; i64[0]"},
       {"flip(m, 1), roll(m, 1), roll(m, -4, 1)",
        "f32[2, 3] 3 2 1 6 5 4; f32[2, 3] 6 1 2 3 4 5; f32[2, 3] 2 3 1 5 6 4"},
       {"tile(b, [2, 2]), repeat(b, 2)",
        "bool[2, 4] 1 0 1 0 1 0 1 0; bool[4] 1 1 0 0"},
       {"tril(m), triu(m, 1), diagonal(m, 1)",
        "f32[2, 3] 1 0 0 4 5 0; f32[2, 3] 0 2 3 0 0 6; f32[2] 2 6"},
       {"slice_scatter(i, k[:2], 0, 1, none, 2), slice_scatter(i, k[:2], 0, 2, "
        "0, -1)",
        "i32[4] -7 2 0 -1; i32[4] -7 -1 2 3"},
       {"arange(5, 0, -2), arange(0, 1, 0.25)",
        "i64[3] 5 3 1; f32[4] 0 0.25 0.5 0.75"}});
}

TEST(OpsTest, Windows) {
  expectValues(
      {{"windows(i, 2), windows(i, 2, 2)",
        "i32[3, 2] -7 7 7 0 0 3; i32[2, 2] -7 7 0 3"},
       {"windows(k, 2, 2, [[1, 2]], 2, fill_value=9)", "i64[2, 2] 9 -1 -1 9"},
       {"windows(m, [1, 1], [1, 2])", "f32[2, 2, 1, 1] 1 3 4 6"},
       {"sum_pool(m, [2, 2]), sum_pool(m, 2, 2, counts=2)",
        "f32[1, 2] 12 16; f32[2, 2] 3 3 9 6"},
       {"sum_pool(m, [6, 5], padding=[2, 1])", "f32[1, 1] 21"},
       {"max_pool(v, 3, padding=1)", "f32[4] 2.5 2.5 2.5 2.5; i32[4] 2 1 0 1"},
       {"max_pool(full([2], -inf), 2, padding=1)",
        "f32[3] -inf -inf -inf; i32[3] 1 0 0"},
       {"max_pool(full([2], -inf), 30, padding=14)", "f32[1] -inf; i32[1] 14"},
       {"window_counts([5], 3, 2, 1, counts=4)", "i64[4] 2 3 2 0"},
       {"window_counts([5], 3, 2, 1, counts=4, padded=true)", "i64[4] 3 3 3 1"},
       {"window_counts([4], 2, 1, 1, 2)", "i64[4] 1 2 2 1"},
       {"convolution(m[none], m[none, :, :2])", "f32[1, 1, 2] 46 58"},
       {"convolution(m[none], m[:, none, :2], groups=2)",
        "f32[1, 2, 2] 5 8 41 50"},
       {"normalize(m[:, ::2])",
        "f32[2, 2] -1 1 -1 1; f32[2, 1] 2 5; f32[2, 1] 1 1"},
       {"normalize(m[0, :2], epsilon=3 / 2, center=false)[0]",
        "f32[2] 0.5 1"}});
}

TEST(OpsTest, Resampling) {
  expectValues(
      {{"interpolate(m, [none, v[1:3] - 1])", "f32[2, 2] 2.5 1 5.5 4"},
       {"interpolate(m, [s, s])", "f32[1, 1] 3"},
       {"interpolate(m, [none, reshape(v[2:], [2, 1]) / 2])",
        "f32[2, 1] 1 5.25"},
       {"interpolate(m[0], s, cubic)", "f32[1] 1.40625"},
       {"interpolate(m[0], s, cubic, slope=-0.5)", "f32[1] 1.4375"},
       {"interpolate(m[0], s, cubic, exclude)", "f32[1] 1.37143"},
       {"interpolate(m[0], s, cubic, reflect)", "f32[1] 1.3125"},
       {"interpolate(m[0], v, edge=zero)", "f32[4] 0 1.5 1 1.5"},
       {"interpolate(m[0], v, edge=border)", "f32[4] 1 3 1 3"},
       {"interpolate(m[0], v, edge=reflect)", "f32[4] 2.5 2.5 1 2.5"},
       {"interpolate(m[0], v, edge=symmetric)", "f32[4] 1.5 3 1 3"},
       {"interpolate(i, v, nearest), interpolate(i, k, nearest, zero)",
        "i32[4] -7 0 -7 0; i32[3] 0 0 -7"},
       {"interpolate(m[0], nan, nearest, zero)", "f32[1] 0"},
       {"splat(m[0, :2], v[1:3] - 0.25, [4])", "f32[4] 2 0 0.75 0.25"},
       {"splat(m[0, :2], v[1:3] - 0.25, [3], edge=zero)", "f32[3] 1.5 0 0.75"},
       {"splat(m, [none, k], [2, 3], nearest)", "f32[2, 3] 5 0 1 11 0 4"},
       {"splat(8.0, [s, s / 2], [2, 2])", "f32[2, 2] 3 1 3 1"}});
}

TEST(OpsTest, SlicesAsPythonAtAnyLength) {
  constexpr int64_t None = 99;
  auto Text = [](int64_t Bound) {
    return Bound == None ? "" : std::to_string(Bound);
  };
  for (int64_t Start : {None, -6L, -2L, -1L, 0L, 1L, 3L, INT64_MAX})
    for (int64_t Stop : {None, INT64_MIN, -3L, -1L, 0L, 2L, 6L})
      for (int64_t Step : {1, 2, 3, -1, -2})
        for (int64_t Length : {0, 1, 2, 5})
          for (std::string Extent :
               {std::to_string(Length), std::string("N")}) {
            auto Clamp = [&](int64_t Bound, int64_t Default) {
              return Bound == None ? Default
                                   : std::clamp<int64_t>(
                                         Bound < 0 ? Bound + Length : Bound,
                                         -(Step < 0), Length - (Step < 0));
            };
            std::vector<double> Wanted;
            for (int64_t I = Clamp(Start, Step > 0 ? 0 : Length - 1),
                         End = Clamp(Stop, Step > 0 ? Length : -1);
                 Step > 0 ? I < End : I > End; I += Step)
              Wanted.push_back(I);
            std::string Body = "return arange(" + Extent + ")[" + Text(Start) +
                               ":" + Text(Stop) + ":" + Text(Step) + "]";
            Module M = parse(function("N: size", Body));
            Expected<Evaluation> Result =
                interpret(M.Function, {}, {{{"N", Length}}});
            ASSERT_TRUE(bool(Result)) << Body << toString(Result.takeError());
            ASSERT_EQ(Result->Outputs[0].values(), Wanted)
                << Body << " of " << Length;
            if (!Length)
              expectReadsBack(M);
          }
}

TEST(OpsTest, Reductions) {
  expectValues(
      {{"sum(m, 0), prod(m, -1, true), max(m), sum(m, [])",
        "f32[3] 5 7 9; f32[2, 1] 6 120; f32[] 6; f32[2, 3] 1 2 3 4 5 6"},
       {"argmax(v), argmin(v / v), argmax(m), argmin(m, 0)",
        "i64[] 1; i64[] 2; i64[] 5; i64[3] 0 0 0"},
       {"any(b), all(b), all(b[:0]), max(v[:0]), max(v / v)",
        "bool[] 1; bool[] 0; bool[] 1; f32[] -inf; f32[] nan"},
       {"var(m, 1), std(m, 0, ddof=1), var(m[0, 0], ddof=1)",
        "f32[2] 0.666667 0.666667; f32[3] 2.12132 2.12132 2.12132; f32[] nan"},
       {"var_mean(m + 1e6)", "f32[] 2.91667; f32[] 1e+06"},
       {"sum(ones([1000], bf16))", "bf16[] 1000"},
       {"softmax(m[0] + 1000), log_softmax(m[0])",
        "f32[3] 0.0900306 0.244728 0.665241; f32[3] -2.40761 -1.40761 "
        "-0.407606"},
       {"logsumexp(m, 1), logsumexp(log(0 * m)), logsumexp(m / 0)",
        "f32[2] 3.40761 6.40761; f32[] -inf; f32[] inf"},
       {"reduce(max_sum_exp, [m, 1.0], 1, component=1)",
        "f32[2] 1.50321 1.50321"},
       {"cumsum(m, 0), cumprod(m), cummax(i), cumsum(b)",
        "f32[2, 3] 1 2 3 5 7 9; f32[6] 1 2 6 24 120 720; i32[4] -7 7 7 7; "
        "i64[2] 1 1"},
       {"m @ transpose(m), m @ k, k @ k",
        "f32[2, 2] 14 32 32 77; f32[2] 0 3; i64[] 5"},
       {"m[:, none] @ m[:, :, none], m[:, none] @ m[0]",
        "f32[2, 1, 1] 14 77; f32[2, 1] 14 32"}});
}

TEST(OpsTest, Sorts) {
  expectValues(
      {{"sort(v), argsort(v)", "f32[4] -1.5 0 2.5 2.5; i64[4] 0 2 1 3"},
       {"argsort(v, descending=true)", "i64[4] 1 3 2 0"},
       {"argsort(v / abs(v)), argsort(v * 0)",
        "i64[4] 0 1 3 2; i64[4] 0 1 2 3"},
       {"sort(m, 0, true)", "f32[2, 3] 4 5 6 1 2 3"},
       {"top_k(i, 2)", "i32[2] 7 3; i64[2] 1 3"},
       {"top_k(b, 1, largest=false)", "bool[1] 0; i64[1] 1"},
       {"partial_sort(i, 1)", "i32[4] -7 0 0 0"}});
}

TEST(OpsTest, Gathers) {
  expectValues(
      {{"take(m, k), take(m, k, 1), m[1, k]",
        "f32[3] 3 6 1; f32[2, 3] 3 3 1 6 6 4; f32[3] 6 6 4"},
       {"embedding(m, k)", "f32[3, 3] nan nan nan 4 5 6 1 2 3 (out of range)"},
       {"take(v, k, wrap=false)", "f32[3] 0 nan -1.5 (out of range)"},
       {"take_along_axis(m, k[none, 1:], 1)", "f32[2, 2] 3 1 6 4"},
       {"m[k[1:, none], k]", "f32[2, 3] 6 6 4 3 3 1"},
       {"reshape(arange(12), [2, 2, 3])[k[1:], :, k[:2]]",
        "i64[2, 2] 8 11 2 5"}});
}

TEST(OpsTest, Scatters) {
  expectValues(
      {{"index_put(m, [none, k], m * 10)", "f32[2, 3] 30 2 20 60 5 50"},
       {"index_put(m[0], [k], m[1], add), index_put(m[0], [k], m[1], multiply)",
        "f32[3] 7 2 12; f32[3] 6 2 60"},
       {"index_put(astype(k, i8), [k], m[1], max), index_put(b, [1], true, "
        "add)",
        "i8[3] 6 -1 5; bool[2] 1 1"},
       {"put_along_axis(m, k[1:, none], 0, 1)", "f32[2, 3] 1 2 0 0 5 6"},
       {"index_put(v, [i], 9)", "f32[4] 9 2.5 0 9 (out of range)"}});
}

TEST(OpsTest, CollidingReplacementsAllHoldTheLastValue) {
  // Few indices compare in pairs, and many go through a table.
  for (int Rows : {4, 50}) {
    std::string Shape = "[" + std::to_string(Rows) + ", 3]";
    Module M = parse(function("", "n = reshape(arange(3 * " +
                                      std::to_string(Rows) + "), " + Shape +
                                      ")\nreturn index_put(zeros([2, 3, 2], "
                                      "i64), [none, n % 3, n % 2], n)"));
    double Last = 3 * Rows - 6;
    HostTensor Wanted(DType::I64, {2, 3, 2},
                      {Last, Last + 3, Last + 4, Last + 1, Last + 2, Last + 5,
                       Last, Last + 3, Last + 4, Last + 1, Last + 2, Last + 5});
    Comparison Result =
        cantFail(compareWithInterpreter(M.Function, {}, Wanted));
    EXPECT_EQ(Result.Mismatch, "");
    EXPECT_EQ(Result.Undecided, 0);
  }
}

TEST(OpsTest, RandomNumbers) {
  // The known answer of Philox4x32-10 for a key and a counter of zeros.
  expectValues(
      {{"random_bits(0, 4)",
        "u32[4] 1713891541 3781805453 3159862348 2600524760"},
       {"max(uniform(1, 5000, bf16)) < 1, round(mean(uniform(k[0], 50000, "
        "f64)), 2)",
        "bool[] 1; f64[] 0.5"},
       {"abs(round(stack(var_mean(normal(3, 50000))), 1))", "f32[2] 1 0"}});
}

TEST(OpsTest, NamedPrimitivesAreOneNode) {
  for (StringRef Call :
       {"sum(x, 1, keepdims=true)", "max(x)", "exp(x)", "expand_dims(x, 1)",
        "x[1:, ::2]", "transpose(x)", "x"})
    EXPECT_EQ(
        parse(function("x: bf16[4, N]", "y = " + Call.str() + "\nreturn y"))
            .Function.size(),
        Call == "x" ? 1u : 2u)
        << Call.str();
}

TEST(OpsTest, UnprovenExtentsBecomeRequirements) {
  auto Requirements = [](StringRef Body) {
    Module M = parse(function("x: f32[N], y: f32[M]", Body));
    std::string Text;
    for (const Condition &C : M.Function.Requirements)
      Text += C.str() + "; ";
    return Text;
  };
  EXPECT_THAT(Requirements("return x + y, y - x"),
              testing::AnyOf("N == M; ", "M == N; "));
  EXPECT_EQ(Requirements("return x[:N - 1]"), "N >= 1; ");
  EXPECT_EQ(
      Requirements("return x[1:], x[::2], x[N / 2:], flip(x), roll(x, 3)"), "");
  EXPECT_EQ(Requirements("require(N % 8 == 0)\nreturn reshape(x, [-1, 4])"),
            "N % 8 == 0; ");
}

TEST(OpsTest, MistakesNameTheCause) {
  Table Cases = {
      {"m + v", "add: shapes [2, 3] and [4] do not broadcast"},
      {"sum(m, 2)", "axis 2 is out of range for rank 2"},
      {"sum(m, [0, -2])", "axis 0 is given twice"},
      {"sum(m, 0.5)", "'axis' takes a constant integer, not a float"},
      {"reshape(m, [4, -1])", "cannot turn shape [2, 3] into [4, -1]"},
      {"reshape(m)", "'shape' is missing"},
      {"exp(m, m)", "too many arguments"},
      {"m[2]", "index 2 is out of range for an axis of 2"},
      {"m[0, 0, 0]", "too many subscripts"},
      {"m[b]", "apply a mask with where"},
      {"v[::0]", "a step cannot be 0"},
      {"v & v", "not defined on f32"},
      {"astype(i, u64) + i", "no type holds both"},
      {"pad(v, -3)", "the extent -2 is negative"},
      {"argmax(v[:0])", "axis 0 is empty"},
      {"m @ m", "do not multiply"},
      {"interpolate(i, v)", "only the mode 'nearest' takes"},
      {"interpolate(v, m)", "more items or axes than shape [4]"},
      {"interpolate(v, v, edge=linear)", "'edge' takes one of clamp"},
      {"slice(v, 2, 1, 3)", "the slice leaves axis 0"},
      {"update(exp(v), v)", "only an input can be updated"},
      {"update(v, v), update(v, 1)", "'v' is updated twice"},
      {"layout(v, strides=-1)", "negative stride -1"},
      {"layout(m, strides=[0, 1])", "several results at one address"}};
  for (auto [Expression, Message] : Cases)
    EXPECT_THAT(refusal(function(Parameters, "return " + Expression.str())),
                HasSubstr(Message.str()));
  EXPECT_THAT(refusal(function("x: f32[N]", "return x * (N / 2)")),
              HasSubstr("ambiguous"));
}

TEST(OpsTest, FailedCallLeavesTheGraphAlone) {
  Builder B;
  Argument X = cantFail(B.addInput({}, DType::I32, {Expr::symbol("N"), 3}));
  Argument Y = cantFail(B.addInput({}, DType::F32, {Expr::symbol("M"), 4}));
  EXPECT_THAT(toString(B.call("add", {X, Y}).takeError()),
              HasSubstr("do not broadcast"));
  EXPECT_THAT(toString(B.call("exp", tensorArgument(7)).takeError()),
              HasSubstr("another graph"));
  EXPECT_EQ(B.graph().size(), 2u);
  EXPECT_TRUE(B.graph().Requirements.empty());
}

TEST(OpsTest, AnyArgumentsAreRefusedOrGiveAGraphThatRuns) {
  constexpr StringRef Tensors[] = {"m",      "m",   "c",         "i",
                                   "j",      "b",   "s",         "e",
                                   "[m, m]", "[i]", "[none, i]", "[m, j]"};
  constexpr StringRef Others[] = {"0",
                                  "0",
                                  "1",
                                  "1",
                                  "-1",
                                  "2",
                                  "-3",
                                  "N",
                                  "N - 2",
                                  "-N",
                                  "N / 2",
                                  "N > 1",
                                  "0.5",
                                  "nan",
                                  "true",
                                  "none",
                                  "none",
                                  "9223372036854775806",
                                  "-9223372036854775808",
                                  "[]",
                                  "[0]",
                                  "[1, 0]",
                                  "[0, -1]",
                                  "[N, 2]",
                                  "[1, 1, 1]",
                                  "[[1, N], [0, -1]]",
                                  "[[]]",
                                  "bool",
                                  "u8",
                                  "f8e4m3",
                                  "f64",
                                  "max",
                                  "add",
                                  "argmax",
                                  "moments"};
  std::string Reference = describeOps();
  uint64_t State = 0;
  auto Draw = [&](size_t Count) { return (State = mixHash(State, 1)) % Count; };
  for (StringRef Row : llvm::drop_begin(llvm::split(Reference, "\n| `"))) {
    auto [Name, Rest] = Row.split('(');
    size_t Arity = Rest.split(')').first.count(',') + 1;
    for (size_t Round = 0; Round < 60 * Arity * Arity && !HasFailure();
         ++Round) {
      SmallVector<StringRef> Arguments;
      for (size_t I = 0, Count = Draw(2) ? Arity : 1 + Draw(Arity); I < Count;
           ++I)
        Arguments.push_back(Draw(2 + I * I) < 2 - !Draw(3)
                                ? Tensors[Draw(std::size(Tensors))]
                                : Others[Draw(std::size(Others))]);
      std::string Text = function(
          "m: f32[2, N], c: bf16[1, 2, 2], i: i64[2], j: i32[2, N], b: "
          "bool[N], s: u8[], e: f64[0]",
          "return " + Name.str() + "(" + llvm::join(Arguments, ", ") + ")");
      Expected<Module> M = parseModule(Text);
      if (!M) {
        consumeError(M.takeError());
        continue;
      }
      expectReadsBack(*M);
      std::vector<HostTensor> Inputs =
          cantFail(randomInputs(M->Function, {{"N", int64_t(Draw(4))}}, Round));
      EXPECT_THAT(toString(interpret(M->Function, Inputs).takeError()),
                  testing::AnyOf("", HasSubstr("break the requirement")))
          << Text;
    }
  }
}
