//===- InterpreterTest.cpp - Types, checks and random inputs --------------===//
#include "Support/Programs.h"
#include "Support/RandomProgram.h"

using namespace weft;
using namespace weft::test;
using testing::HasSubstr;

TEST(DTypeTest, NarrowFloatsRoundToNearestEven) {
  for (DType Type : {DType::F8E4M3, DType::F8E5M2, DType::F16, DType::BF16}) {
    uint64_t Sign = uint64_t(1) << (8 * sizeOf(Type) - 1);
    for (uint64_t Bits = 0; std::isfinite(decodeFloat(Bits + 1, Type));
         ++Bits) {
      double Low = decodeFloat(Bits, Type), High = decodeFloat(Bits + 1, Type);
      float Middle = (Low + High) / 2;
      ASSERT_EQ(encodeFloat(-Low, Type), Sign | Bits);
      ASSERT_EQ(encodeFloat(Middle, Type), Bits + (Bits & 1));
      ASSERT_EQ(encodeFloat(std::nextafterf(Middle, 0), Type), Bits);
      ASSERT_EQ(encodeFloat(std::nextafterf(Middle, INFINITY), Type), Bits + 1);
    }
  }
  EXPECT_EQ(decodeFloat(0x3C00, DType::F16), 1);
  EXPECT_EQ(decodeFloat(1, DType::F16), 0x1p-24);
}

TEST(DTypeTest, Fp8OverflowsAsPyTorch) {
  // The bits of torch.float8_e4m3fn and torch.float8_e5m2.
  std::tuple<double, uint64_t, uint64_t> Cases[] = {
      {448, 126, 95},   {464, 126, 95},       {465, 127, 95},
      {480, 127, 96},   {61439, 127, 123},    {61440, 127, 124},
      {-1e9, 255, 252}, {INFINITY, 127, 124}, {NAN, 127, 127}};
  for (auto [Value, E4M3, E5M2] : Cases) {
    EXPECT_EQ(encodeFloat(Value, DType::F8E4M3), E4M3) << Value;
    EXPECT_EQ(encodeFloat(Value, DType::F8E5M2), E5M2) << Value;
  }
}

TEST(InterpreterTest, SigmoidKeepsResultsThatAreSubnormal) {
  Module M = parse(
      function("", "x = full([], -730, f64); return sigmoid(x), silu(x)"));
  std::vector<HostTensor> Results = cantFail(interpret(M.Function, {})).Outputs;
  EXPECT_EQ(Results[0].values()[0], std::exp(-730.0));
  EXPECT_EQ(Results[1].values()[0], -730 * std::exp(-730.0));
}

/// Compares what \p Other computes with what \p Reference should.
static Comparison compare(StringRef Parameters, StringRef Reference,
                          StringRef Other) {
  Graph G = parse(function(Parameters, Reference)).Function;
  std::vector<HostTensor> Inputs = cantFail(randomInputs(G, {}, 1));
  Evaluation Found =
      cantFail(interpret(parse(function(Parameters, Other)).Function, Inputs));
  return cantFail(compareWithInterpreter(G, Inputs, Found.Outputs));
}

TEST(ComparisonTest, AdmitsWhatKernelsMayDo) {
  std::pair<StringRef, StringRef> Cases[] = {
      {"return sum(stack([x * x, -x]), 0)", "return fma(x, x, -x)"},
      {"return exp(x) - 1", "return exp2(x * 1.44269504) - 1"},
      {"return sum(x, 1)", "return sum(sum(reshape(x, [8, 64, 64]), 1), 1)"},
      {"return astype(approximate_divide(x, 3), bf16)",
       "return astype(x * (1.0 / 3), bf16)"},
      {"return floor(approximate_divide(rint(x * 9) * 7, 7))",
       "return floor(rint(x * 9) * 7 * 0.14285713)"},
      {"return where(approximate_divide(x * x, x) < x, 1, 2)",
       "return where(x * x * (1 / x) < x, 1, 2)"},
      {"return top_k(approximate_divide(rint(x * 9) * 7, 7), 99)",
       "return top_k(rint(x * 9) * (1 + astype(x > rint(x), f32) * 1e-7), 99)"},
      {"return softmax(x)", "return exp(x) * (1 / sum(exp(x), 1, true))"}};
  for (auto [Reference, Other] : Cases)
    EXPECT_EQ(compare("x: f32[8, 4096]", Reference, Other).Mismatch, "")
        << Other.str();
}

TEST(ComparisonTest, CatchesSmallFaults) {
  std::pair<StringRef, StringRef> Cases[] = {
      {"return x + 1", "return nextafter(x + 1, 9)"},
      {"return x * x - x", "return fma(x, x, -x)"},
      {"return x / 3", "return x * (1.0 / 3)"},
      {"return exp(x - 92)", "return where(x < 4, 0, exp(x - 92))"},
      {"return exp(x)", "return exp(x) * 1.00001"},
      {"return sum(x, 1)", "return sum(x[:, 1:], 1)"},
      {"return softmax(x)", "return exp(x) / sum(exp(x[:, 1:]), 1, true)"},
      {"return var(x, 1)", "return var(x, 1, ddof=2)"},
      {"return var(x + 1000, 1)",
       "y = x + 1000\nreturn mean(y * y, 1) - mean(y, 1) ** 2"},
      {"return astype(astype(x, bf16), f32) * 3", "return x * 3"},
      {"return argmax(rint(x), 1)",
       "return 4095 - argmax(flip(rint(x), 1), 1)"},
      {"return argsort(rint(x))", "return 4095 - argsort(flip(rint(x), 1))"},
      {"return argsort(exp(x))", "return argsort(astype(x, bf16))"},
      {"return sort(exp(x))", "return sort(exp(x) * 1.00001)"},
      {"return x @ transpose(x)", "return x[:, 1:] @ transpose(x[:, 1:])"},
      {"return exp(x)", "return exp(x) + nan"},
      {"return x", "return astype(x, f64)"}};
  for (auto [Reference, Other] : Cases)
    EXPECT_THAT(compare("x: f32[8, 4096]", Reference, Other).Mismatch,
                HasSubstr("output 0"))
        << Other.str();
  EXPECT_EQ(
      compare("", "return arange(4)", "return minimum(arange(4), 1)").Mismatch,
      "output 0 at [2] is 1, not 2 (2 of 4 elements are wrong)");
}

TEST(ComparisonTest, FewElementsOfRandomProgramsAreUndecided) {
  int64_t Elements = 0, Undecided = 0;
  for (uint64_t Seed = 0; Seed < 200; ++Seed) {
    ProgramText P = randomProgram(Seed);
    Graph G = parse(P.str()).Function;
    std::vector<HostTensor> Inputs = cantFail(randomInputs(G, P.Sizes, Seed));
    Evaluation Found = cantFail(interpret(G, Inputs, {P.Sizes}));
    Comparison Result =
        cantFail(compareWithInterpreter(G, Inputs, Found.Outputs, {P.Sizes}));
    EXPECT_EQ(Result.Mismatch, "") << P.str();
    Elements += Result.Elements;
    Undecided += Result.Undecided;
  }
  EXPECT_LT(Undecided, Elements / 20);
}

TEST(InterpreterTest, LargeTensorsGiveTheSameOnAllCores) {
  Graph G =
      parse(function(
                "",
                "return sum(transpose(reshape(arange(1 << 21), [-1, 4])), 1)"))
          .Function;
  EXPECT_EQ(show(cantFail(interpret(G, {})).Outputs[0]),
            "i64[4] 549754765312 549755289600 549755813888 549756338176");
}

TEST(InterpreterTest, RefusesInputsThatDoNotFit) {
  Graph G = parse(function("x: f32[2 * N], y: f32[N]",
                           "require(N > 1)\nreturn x, zeros([N, 1 << 50])"))
                .Function;
  auto Refusal = [&](int64_t X, int64_t Y) {
    return toString(
        interpret(G, {HostTensor(DType::F32, {X}), HostTensor(DType::F32, {Y})})
            .takeError());
  };
  EXPECT_EQ(Refusal(6, 2), "input 'y' must be f32[3], not f32[2]");
  EXPECT_EQ(Refusal(2, 1), "the sizes break the requirement N >= 2");
  EXPECT_THAT(Refusal(4, 2), HasSubstr("MiB of memory"));
}

TEST(InterpreterTest, CallsBackForCustomOps) {
  Graph G = parse("custom same = \"\"\nfunc f() { return custom(same, "
                  "[arange(3)]) + 1 }")
                .Function;
  EXPECT_THAT(toString(interpret(G, {}).takeError()),
              HasSubstr("custom op 'same'"));
  auto First = [](const CustomOp &, ArrayRef<HostTensor> Operands, DType) {
    return Operands[0];
  };
  EXPECT_EQ(
      show(cantFail(interpret(G, {}, {.EvaluateCustom = First})).Outputs[0]),
      "i64[3] 1 2 3");
}

TEST(RandomInputsTest, SuitTheProgram) {
  Graph G = parse(function("t: f32[N, 2], i: i32[500], v: f32[500], r: u8[3, "
                           "2] strides [0, 1]",
                           "return t[i[:, none] + arange(3)], isnan(sqrt(0.9 * "
                           "v + 1e-8)), r"))
                .Function;
  std::vector<HostTensor> Inputs = cantFail(randomInputs(G, {{"N", 10}}, 7));
  Evaluation Result = cantFail(interpret(G, Inputs));
  EXPECT_FALSE(Result.IndexOutOfRange);
  EXPECT_THAT(Inputs[1].values(), testing::Contains(7));
  EXPECT_THAT(Result.Outputs[1].values(), testing::Each(0));
  EXPECT_EQ(Inputs[3][1], Inputs[3][5]);
  EXPECT_NE(Inputs[0].Bytes,
            cantFail(randomInputs(G, {{"N", 10}}, 8))[0].Bytes);
  EXPECT_EQ(toString(randomInputs(G, {}, 7).takeError()),
            "the size 'N' has no value");
}
