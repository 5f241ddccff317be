//===- NumericsTest.cpp - The values that kernels compute -----------------===//
#include "Numerics.h"
#include "Support/ElementwiseOps.h"
#include "weft/Interpreter/Interpreter.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "gmock/gmock.h"
#include <cmath>
#include <random>

using namespace weft;
using llvm::cantFail;

/// With sm_80, whose fp8 casts are integer code.
static std::vector<Device *> devices() {
  return {&bestDevice(), &cantFail(testContext()->simulator("sm_80"))};
}

/// Compares each output on its own, so that one fault hides no other.
static void expectInterpreted(const VectorProgram &P, Device &On, bool Strict) {
  auto Outputs = P.run(On, Strict);
  ASSERT_TRUE(bool(Outputs)) << toString(Outputs.takeError());
  for (auto [O, Got] : llvm::zip(P.G.Outputs, *Outputs)) {
    Node N = P.G[O.Value];
    Graph One;
    One.Inputs = P.G.Inputs;
    for (const Input &I : One.Inputs)
      One.add(P.G[I.Value]);
    One.Outputs = {{.Value = One.add(N)}};
    EXPECT_EQ(cantFail(compareWithInterpreter(One, P.Inputs, Got)).Mismatch, "")
        << nameOf(N.Opcode).str() << " from "
        << nameOf(P.G[N.Operands.back()].Type).str() << " to "
        << nameOf(N.Type).str() << (Strict ? ", strict," : "") << " on "
        << On.name().str();
  }
}

TEST(NumericsTest, EveryOpAgreesWithTheInterpreter) {
  for (DType Type : allTypes()) {
    VectorProgram P;
    std::vector<ValueId> In;
    for (HostTensor &T : operands(Type, 256))
      In.push_back(P.input(std::move(T)));
    HostTensor Mask(DType::Bool, P.Inputs[0].Extents);
    for (int64_t I = 0; I < Mask.size(); I += 3)
      Mask.setBits(I, 1);
    P.output(Op::Select, Type, {P.input(Mask), In[0], In[1]});
    for (auto [Opcode, Arity, Result] : opsOn(Type))
      P.output(Opcode, Result, ArrayRef(In).take_front(Arity));
    expectInterpreted(P, bestDevice(), /*Strict=*/false);
    if (Type == DType::F32)
      expectInterpreted(P, bestDevice(), /*Strict=*/true);
  }
}

TEST(NumericsTest, EveryCastAgreesWithTheInterpreter) {
  for (DType From : allTypes()) {
    VectorProgram P;
    ValueId X = P.input(operands(From, 512)[1]);
    for (DType To : allTypes()) {
      if (To == From)
        continue;
      P.output(Op::Cast, To, X);
      if (sizeOf(To) == sizeOf(From) && To != DType::Bool &&
          From != DType::Bool)
        P.output(Op::Bitcast, To, X);
    }
    for (Device *On : devices())
      expectInterpreted(P, *On, /*Strict=*/false);
  }
}

TEST(NumericsTest, NoCastOfAChainIsDropped) {
  RunOptions Options = {.Inputs = {operands(DType::F64, 512)[1]}};
  checkProgram(R"(func chain(x: f64[N]) {
    s = astype(x, f32)
    return astype(astype(s, bf16), f64), astype(astype(s, f16), f64),
           astype(s, f16), astype(astype(astype(s, bf16), f16), f32)
  })",
               Options);
}

TEST(NumericsTest, CastsTakeInRoundingsAndClamps) {
  std::vector<uint64_t> Bits;
  for (uint32_t Top = 0; Top < 0x10000; ++Top)
    Bits.push_back(Top << 16);
  RunOptions Options = {.Inputs = {fromBits(DType::F32, Bits)}};
  for (std::string Type :
       {"i8", "u8", "i16", "u16", "i32", "u32", "f8e4m3", "f8e5m2"}) {
    std::string Results;
    for (const char *Value :
         {"rint(x)", "clip(rint(x), -127, 127)", "clip(rint(x), 3, 300)",
          "clip(rint(x), -2.5, 3.5)", "clip(x, -448, 448)", "minimum(x, 448)",
          "clip(x, -480, 480)", "clip(x, -57344, 61440)"})
      Results += "astype(" + (Value + (", " + Type)) + "), ";
    checkProgram("func quantize(x: f32[N]) { return " + Results + "}", Options);
  }
}

TEST(NumericsTest, FP8CastsAreExactAroundEveryTie) {
  // Each tie is a bf16, so these are all of them with both neighbours.
  std::vector<uint64_t> Bits, Codes;
  for (uint32_t Top = 0; Top < 0x10000; Top += 8)
    for (int Step : {-1, 0, 1}) {
      Codes.push_back(Bits.size() % 256);
      Bits.push_back(uint32_t((Top << 16) + Step));
    }
  for (DType Type : {DType::F8E4M3, DType::F8E5M2}) {
    VectorProgram P;
    ValueId Wide = P.input(fromBits(DType::F32, Bits));
    ValueId Narrow = P.input(fromBits(Type, Codes));
    P.output(Op::Cast, Type, Wide);
    P.output(Op::Cast, DType::F32, Narrow);
    for (Device *On : devices()) {
      expectInterpreted(P, *On, /*Strict=*/false);
      // PyTorch keeps the sign of NaN, which the comparison ignores.
      HostTensor Got = cantFail(P.run(*On, false))[0];
      for (int64_t I = 0; I < Got.size(); ++I)
        if (std::isnan(Got[I]))
          ASSERT_EQ(Got.bits(I), Bits[I] >> 24 | 0x7f) << Bits[I];
    }
  }
}

TEST(NumericsTest, Log2AndExp2AreExactOnPowersOfTwo) {
  std::vector<double> Exponents, Powers;
  for (int Exponent = -126; Exponent <= 127; ++Exponent) {
    Exponents.push_back(Exponent);
    Powers.push_back(std::ldexp(1, Exponent));
  }
  VectorProgram P;
  ValueId Exponent = P.input({DType::F32, {254}, Exponents});
  ValueId Power = P.input({DType::F32, {254}, Powers});
  P.output(Op::Log2, DType::F32, Power);
  P.output(Op::Exp2, DType::F32, Exponent);
  for (bool Strict : {false, true}) {
    std::vector<HostTensor> Outputs = cantFail(P.run(bestDevice(), Strict));
    EXPECT_EQ(Outputs[0].values(), Exponents);
    EXPECT_EQ(Outputs[1].values(), Powers);
  }
}

TEST(NumericsTest, SmallPowersOfWholeNumbersAreExact) {
  std::vector<double> X, Y, Want;
  for (int Base = -1000; Base <= 1000; ++Base)
    for (int Exponent = 0, Power = 1;
         Exponent <= 19 && std::abs(Power) < 1 << 19;
         ++Exponent, Power *= Base) {
      X.push_back(Base);
      Y.push_back(Exponent);
      Want.push_back(Power);
    }
  VectorProgram P;
  int64_t Count = X.size();
  P.output(
      Op::Pow, DType::F32,
      {P.input({DType::F32, {Count}, X}), P.input({DType::F32, {Count}, Y})});
  EXPECT_EQ(cantFail(P.run(bestDevice(), /*Strict=*/false))[0].values(), Want);
}

TEST(NumericsTest, CustomOpsBranchLoopAndNeverTrap) {
  VectorProgram P;
  P.G.CustomOps = {{"gcd", R"(
    define i32 @gcd(i32 %x, i32 %y) {
    entry:
      br label %loop
    loop:
      %a = phi i32 [%x, %entry], [%b, %loop]
      %b = phi i32 [%y, %entry], [%rest, %loop]
      %rest = srem i32 %a, %b
      %done = icmp eq i32 %b, 0
      br i1 %done, label %exit, label %loop
    exit:
      ret i32 %a
    })"}};
  ValueId X = P.input({DType::I32, {4}, {12, 7, 0, -0x1p31}});
  ValueId Y = P.input({DType::I32, {4}, {18, 0, 5, -1}});
  P.output(Op::Custom, DType::I32, {X, Y});
  auto Outputs = P.run(bestDevice(), false);
  ASSERT_TRUE(bool(Outputs)) << toString(Outputs.takeError());
  EXPECT_EQ((*Outputs)[0].values(), (std::vector<double>{6, 7, 5, -1}));
}

//===----------------------------------------------------------------------===//
// Exact results
//===----------------------------------------------------------------------===//

/// Checks the one output of \p Body against the host's IEEE 754 arithmetic,
/// whose f64 results round to the right value of any narrower type.
static void
expectCorrectlyRounded(StringRef Body, const HostTensor &X, const HostTensor &Y,
                       llvm::function_ref<double(double, double)> Exact) {
  std::string Type = nameOf(X.Type).str();
  HostTensor Got =
      run("x: " + Type + "[N], y: " + Type + "[N]", Body, {X, Y})[0];
  for (int64_t I = 0; I < X.size(); ++I) {
    double Want = Exact(X[I], Y[I]);
    ASSERT_TRUE(std::isnan(Want) ? std::isnan(Got[I])
                                 : Got.bits(I) == encodeFloat(Want, X.Type))
        << Body.str() << " in " << Type << std::hexfloat << " at " << X[I]
        << ", " << Y[I] << " is " << Got[I];
  }
}

TEST(NumericsTest, QuotientsAndRootsAreCorrectlyRounded) {
  for (DType Type : {DType::F16, DType::BF16, DType::F32}) {
    auto [X, Y, Unused] = operands(Type, 1 << 15);
    expectCorrectlyRounded("return x / y", X, Y,
                           [](double A, double B) { return A / B; });
    expectCorrectlyRounded("return x / -7", X, Y,
                           [](double A, double) { return A / -7; });
    expectCorrectlyRounded("return 1 / x", X, Y,
                           [](double A, double) { return 1 / A; });
    expectCorrectlyRounded("return sqrt(x)", X, Y,
                           [](double A, double) { return std::sqrt(A); });
  }
}

TEST(NumericsTest, QuotientsByConstantsAreCorrectlyRounded) {
  HostTensor X = operands(DType::F32, 1 << 14)[0];
  // Among the subnormals an even divisor gives ties.
  for (int64_t I = 0; I < 4096; ++I)
    X.setBits(X.size() - 1 - I, I * 3 | (I % 3 ? 0 : 0x80000000));
  for (double Divisor : {8.0, 6.0, -98.0, 768.0, 8388606.0, 16777215.0, 0.375,
                         0x1.8p-127, 0x1.8p126})
    expectCorrectlyRounded(llvm::formatv("return x / {0:e16}", Divisor).str(),
                           X, X, [&](double A, double) { return A / Divisor; });
}

TEST(NumericsTest, EveryNarrowDividendGivesTheRightQuotient) {
  for (DType Type : {DType::BF16, DType::F16, DType::I16, DType::U8}) {
    HostTensor X(Type, {1 << 16});
    for (int64_t I = 0; I < X.size(); ++I)
      X.setBits(I, I % (1 << 8 * sizeOf(Type)));
    for (float Divisor : {0.7F, -11.3137F, 255.0F, 3e-30F, 3e30F}) {
      HostTensor Got =
          run(("x: " + nameOf(Type) + "[65536]").str(),
              llvm::formatv("return astype(x, f32) / {0:e16}", double(Divisor))
                  .str(),
              X)[0];
      for (int64_t I = 0; I < X.size(); ++I)
        ASSERT_TRUE(std::isnan(X[I])
                        ? std::isnan(Got[I])
                        : Got.bits(I) ==
                              encodeFloat(X[I] / Divisor, DType::F32))
            << X[I] << " / " << Divisor;
    }
  }
}

TEST(NumericsTest, WholeQuotientsAreWhole) {
  HostTensor Got = run(
      "", "n = arange(1.0, 513.0); return n[:, none] * n / n[:, none]", {})[0];
  for (int64_t I = 0; I < Got.size(); ++I)
    ASSERT_EQ(Got[I], I % 512 + 1) << "divided by " << I / 512 + 1;
}

TEST(NumericsTest, ApproximateQuotientsKeepTheirBound) {
  auto [X, Y, Unused] = operands(DType::F32, 1 << 15);
  HostTensor Got =
      run("x: f32[N], y: f32[N]", "return approximate_divide(x, y)", {X, Y})[0];
  for (int64_t I = 0; I < Got.size(); ++I) {
    auto Want = float(X[I] / Y[I]);
    int64_t Steps = Got.bits(I) - encodeFloat(Want, DType::F32);
    ASSERT_TRUE(std::isnan(Want) ? std::isnan(Got[I]) : std::abs(Steps) <= 2)
        << std::hexfloat << X[I] << " / " << Y[I] << " is " << Got[I];
  }
}

TEST(NumericsTest, SoftmaxIsExactInExactCases) {
  for (int64_t Length : {64, 32768}) {
    HostTensor X(DType::F32, {2, Length});
    std::vector<double> Want(Length, 1.0 / Length);
    Want.resize(2 * Length);
    for (int64_t I = 0; I < X.size(); ++I)
      X.setBits(I, encodeFloat(I < Length || I == Length + 5 ? 33 : -INFINITY,
                               X.Type));
    Want[Length + 5] = 1;
    EXPECT_EQ(run("x: f32[2, N]", "return softmax(x)", X)[0].values(), Want);
  }
}

TEST(NumericsTest, ExponentialsOfAMaskedRowAddUpToNaNAtAnyLength) {
  for (int64_t Length : {8, 40000}) {
    std::string Body = llvm::formatv(
        "y = x[:, none] + zeros([{}]); return sum(exp(y - max(y, 1, true)), 1)",
        Length);
    HostTensor Got =
        run("x: f32[2]", Body, HostTensor(DType::F32, {2}, {-INFINITY, 1}))[0];
    EXPECT_TRUE(std::isnan(Got[0]));
    EXPECT_EQ(Got[1], Length);
  }
}

TEST(NumericsTest, PaddedTokensMultiplyNoInfinity) {
  Function F(
      testContext(),
      parsed(program(
          "v: f32[1, 8]",
          "k = reshape(arange(640.0), [40, 16]) / 640; return softmax(k[:2] @ "
          "transpose(k)) @ broadcast_to(v + inf, [40, 8])")),
      {.LibraryMatmul = false});
  HostTensor Got =
      cantFail(runFunction(F, bestDevice(), HostTensor(DType::F32, {1, 8})))[0];
  EXPECT_EQ(Got[0], INFINITY);
}

TEST(NumericsTest, APositionsProductRoundsBeforeItsSum) {
  checkProgram(program("", "return astype(floor(astype(arange(400), f32) * "
                           "1000.015625 - 262000.0), i64)"));
}

TEST(NumericsTest, EqualProductsCancel) {
  for (DType Type : {DType::F32, DType::F64}) {
    HostTensor X(Type, {4}, {0.1, 0.3, 0.7, 1.1});
    std::string Shape = nameOf(Type).str() + "[4]";
    EXPECT_THAT(run("a: " + Shape + ", b: " + Shape,
                    "return sqrt(a * a - b * b)", {X, X})[0]
                    .values(),
                testing::Each(0));
  }
}

TEST(NumericsTest, SubnormalResultsReachLaterOps) {
  std::vector<HostTensor> Got = run("x: f32[2]",
                                    "return log(exp(x)), log(softmax(x)), "
                                    "log(sigmoid(x)), log(log1p(exp(x)))",
                                    HostTensor(DType::F32, {2}, {0, -90}));
  for (const HostTensor &Logarithm : Got)
    EXPECT_NEAR(Logarithm[1], -90, 1e-4);
}

TEST(NumericsTest, ScatteredSumsKeepSubnormals) {
  // By columns: subnormal terms, zeros onto a subnormal, normal terms that
  // cancel to a subnormal, and ordinary ones. All partial sums are exact.
  constexpr double Tiny = 0x1p-149, Least = 0x1p-126;
  HostTensor Table(DType::F32, {4}, {0, -3 * Tiny, Least + Tiny, 5});
  HostTensor Terms(DType::F32, {2, 4}, {Tiny, 0, 0, 1, 2 * Tiny, -0.0, 0, 2});
  HostTensor Once(DType::F32, {4}, {0, 0, -Least, 0});
  HostTensor Row(DType::I64, {1}, {1});
  // Only the first layout allows vector instructions.
  for (std::string Strides : {"[4, 1]", "[1, 3]"}) {
    HostTensor Got =
        run("table: f32[4], terms: f32[2, 4], once: f32[4], row: i64[1]",
            "many = reshape(broadcast_to(terms, [1024, 2, 4]), [-1, 4]); "
            "sums = index_put(broadcast_to(table, [3, 4]), [broadcast_to(row, "
            "[2049])], concatenate([many, once[none]]), op=add); "
            "return layout(sums, strides=" +
                Strides + ")",
            {Table, Terms, Once, Row})[0];
    EXPECT_THAT(ArrayRef(Got.values()).slice(4, 4),
                testing::ElementsAre(3072 * Tiny, -3 * Tiny, Tiny, 3077));
  }
}

TEST(NumericsTest, ScatteredProductsStartFromTheTarget) {
  // The factors alone would overflow.
  HostTensor Table(DType::F32, {2}, {0, 0x1p-100}),
      Rows(DType::I64, {2}, {0, 1});
  HostTensor Got =
      run("table: f32[2], rows: i64[2]",
          "return index_put(table, [ravel(broadcast_to(rows, [200, 2]))], "
          "2 * ones([400]), op=multiply)",
          {Table, Rows})[0];
  EXPECT_THAT(Got.values(), testing::ElementsAre(0, 0x1p100));
}

TEST(NumericsTest, EqualValuesAreTheirMeanAndHaveNoVariance) {
  for (int64_t Length : {5, 77, 768, 100003}) {
    HostTensor X(DType::F32, {3}, {0.1, 1e30, -3e38});
    std::vector<HostTensor> Got =
        run("x: f32[3]",
            "return var_mean(broadcast_to(x[:, none], [3, " +
                std::to_string(Length) + "]), 1)",
            X);
    EXPECT_THAT(Got[0].values(), testing::Each(0)) << Length;
    EXPECT_EQ(Got[1].values(), X.values()) << Length;
  }
}

TEST(NumericsTest, MomentsOfNothingAreNaN) {
  for (StringRef Parameter : {"x: f32[2, 0]", "x: f32[2, N]"})
    for (const HostTensor &Moment : run(Parameter, "return var_mean(x, 1)",
                                        HostTensor(DType::F32, {2, 0})))
      EXPECT_THAT(Moment.values(), testing::Each(testing::IsNan()));
}

TEST(NumericsTest, SizesServeAsNumbers) {
  std::vector<HostTensor> Got =
      run("x: f32[N, N]",
          "return x * 2 ** -N, x * N ** -1, x - x[:1], diagonal(x, N / 2), "
          "diagonal(x, -(N / 2))",
          HostTensor(DType::F32, {2, 2}, {1, 2, 4, 4}));
  using testing::ElementsAre;
  EXPECT_THAT(Got[0].values(), ElementsAre(0.25, 0.5, 1, 1));
  EXPECT_THAT(Got[1].values(), ElementsAre(0.5, 1, 2, 2));
  EXPECT_THAT(Got[2].values(), ElementsAre(0, 0, 3, 2));
  EXPECT_THAT(Got[3].values(), ElementsAre(2));
  EXPECT_THAT(Got[4].values(), ElementsAre(4));
}

TEST(NumericsTest, AtomicExtremesOrderEverySpecialValue) {
  for (DType Type : {DType::F32, DType::F64})
    for (StringRef Combine : {"max", "min"}) {
      auto [Table, First, Second] = operands(Type, 64);
      std::string Inputs = llvm::formatv(
          "t: {0}[{1}], a: {0}[{1}], b: {0}[{1}]", nameOf(Type), Table.size());
      std::string Body = llvm::formatv("return index_put(t, [arange({0}) % "
                                       "{1}], concatenate([a, b]), op={2})",
                                       2 * Table.size(), Table.size(), Combine);
      checkProgram(program(Inputs, Body), {.Inputs = {Table, First, Second}});
    }
}

TEST(NumericsTest, FunctionsReadNoTableFromConstantMemory) {
  // The lanes of a warp would take turns.
  EXPECT_THAT(Compiled(program("x: f64[64]", "return log(x)")).emit("ptx"),
              testing::AllOf(testing::HasSubstr(".global .align"),
                             testing::Not(testing::HasSubstr(".const"))));
  EXPECT_THAT(Compiled(program("x: f32[64]", "return x ** 2.2")).emit("ptx"),
              testing::Not(testing::HasSubstr("call")));
}
