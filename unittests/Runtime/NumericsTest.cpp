//===- NumericsTest.cpp - The values that kernels compute -----------------===//
#include "Support/Compiled.h"
#include "Support/ElementwiseOps.h"
#include "Support/RunProgram.h"
#include "Support/Testing.h"
#include "weft/Interpreter/Interpreter.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MemoryBuffer.h"
#include "gmock/gmock.h"
#include <cmath>
#include <random>

using namespace weft;
using llvm::cantFail;

namespace {
/// A program on vectors of one length, which it runs on given values.
class VectorProgram {
public:
  ValueId input(HostTensor Values) {
    Node N;
    N.Opcode = Op::Input;
    N.Type = Values.Type;
    N.Extents = {Expr(Values.size())};
    N.Bits = Inputs.size();
    Inputs.push_back(std::move(Values));
    G.Inputs.push_back(
        {.Name = "in" + std::to_string(N.Bits), .Value = G.add(N)});
    return G.Inputs.back().Value;
  }

  void output(Op Opcode, DType Type, ArrayRef<ValueId> Operands) {
    Node N;
    N.Opcode = Opcode;
    N.Type = Type;
    N.Extents = G[0].Extents;
    N.Operands.assign(Operands.begin(), Operands.end());
    G.Outputs.push_back({.Value = G.add(N)});
  }

  Expected<std::vector<HostTensor>> run(Device &On, bool Strict) const {
    Function F(testContext(), Module{G, std::nullopt}, {.Strict = Strict});
    return runFunction(F, On, Inputs);
  }

  Graph G;
  std::vector<HostTensor> Inputs;
};

} // namespace

static Device &bestDevice() {
  return testGPU() ? *testGPU() : cantFail(testContext()->simulator());
}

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

static HostTensor fromBits(DType Type, ArrayRef<uint64_t> Bits) {
  HostTensor T(Type, {int64_t(Bits.size())});
  for (auto [I, Pattern] : llvm::enumerate(Bits))
    T.setBits(I, Pattern);
  return T;
}

/// The edges of \p Type and of the types that it is cast to, in both signs.
static std::vector<uint64_t> specialBits(DType Type) {
  if (Type == DType::Bool)
    return {0, 1};
  const unsigned Width = 8 * sizeOf(Type);
  const uint64_t Sign = uint64_t(1) << (Width - 1), Mask = Sign | (Sign - 1);
  std::vector<uint64_t> Bits;
  if (isInteger(Type)) {
    for (uint64_t N : std::initializer_list<uint64_t>{
             0, 1, 2, 3, 7, 100, Width - 1, Width, Sign - 1, Sign, 465, 65520,
             0x1010001, 0x4000004000000001})
      Bits.insert(Bits.end(), {N & Mask, -N & Mask});
    return Bits;
  }
  Bits = {1, 3, encodeFloat(INFINITY, Type) - 1};
  for (double X : std::initializer_list<double>{
           0,        0.1,   0.5,   1,        1.5,       2,
           2.5,      3,     7,     100,      128,       255.5,
           464,      61440, 65520, 0x1p31,   0x1p32,    0x1p63,
           0x1p64,   1e38,  1e-20, 0x1p-126, 0x1p-1022, 1 + 0x1p-8 + 0x1p-40,
           INFINITY, NAN})
    Bits.push_back(encodeFloat(X, Type));
  for (size_t I = 0, N = Bits.size(); I < N; ++I)
    Bits.push_back(Bits[I] ^ Sign);
  return Bits;
}

/// Three operands that start with every pair of special values, and go on with
/// \p Random patterns and as many values of everyday size.
static std::array<HostTensor, 3> operands(DType Type, unsigned Random) {
  std::vector<uint64_t> Special = specialBits(Type), Bits[3];
  std::mt19937_64 Engine;
  for (uint64_t X : Special)
    for (uint64_t Y : Special) {
      Bits[0].push_back(X);
      Bits[1].push_back(Y);
      Bits[2].push_back(Special[Engine() % Special.size()]);
    }
  for (std::vector<uint64_t> &List : Bits)
    for (unsigned I = 0; I < Random && Type != DType::Bool; ++I) {
      List.push_back(Engine() >> (64 - 8 * sizeOf(Type)));
      int Exponent = int(Engine() % 12) - 3;
      double X = std::ldexp(double(int64_t(Engine())), Exponent - 63);
      List.push_back(isFloat(Type) ? encodeFloat(X, Type) : int64_t(X));
    }
  return {fromBits(Type, Bits[0]), fromBits(Type, Bits[1]),
          fromBits(Type, Bits[2])};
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

static std::vector<HostTensor> run(StringRef Parameters, StringRef Body,
                                   ArrayRef<HostTensor> Inputs) {
  Function F(testContext(), parsed(program(Parameters, Body)), {});
  return cantFail(runFunction(F, bestDevice(), Inputs));
}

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

TEST(NumericsTest, ScatteredProductsLoseNoFactor) {
  for (DType Type : {DType::I32, DType::I64, DType::F32, DType::F64}) {
    HostTensor Factors(Type, {3}, {1, -1, 2}), Row(DType::I64, {1}, {1});
    HostTensor Got =
        run("x: " + nameOf(Type).str() + "[3], row: i64[1]",
            "i = arange(4098); factors = where(i % 200 == 0, x[2], x[1]); "
            "return index_put(broadcast_to(x[0], [2]), [broadcast_to(row, "
            "[4098])], factors, op=multiply)",
            {Factors, Row})[0];
    EXPECT_THAT(Got.values(), testing::ElementsAre(1, -(1 << 21)));
  }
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

//===----------------------------------------------------------------------===//
// The manual's error bounds
//===----------------------------------------------------------------------===//

using Exact = long double;

static std::optional<Exact> reference(Op Opcode, Exact X, Exact Y) {
  switch (Opcode) {
#define REFERENCE(Id, Value)                                                   \
  case Op::Id:                                                                 \
    return Value;
    REFERENCE(Div, X / Y)
    REFERENCE(Reciprocal, 1 / X)
    REFERENCE(Sqrt, sqrtl(X))
    REFERENCE(Rsqrt, 1 / sqrtl(X))
    REFERENCE(Exp, expl(X))
    REFERENCE(Exp2, exp2l(X))
    REFERENCE(Expm1, expm1l(X))
    REFERENCE(Log, logl(X))
    REFERENCE(Log2, log2l(X))
    REFERENCE(Log10, log10l(X))
    REFERENCE(Log1p, log1pl(X))
    REFERENCE(Tanh, tanhl(X))
    REFERENCE(Sigmoid, 1 / (1 + expl(-X)))
    REFERENCE(Silu, X / (1 + expl(-X)))
    REFERENCE(Gelu, X / 2 * erfcl(-X / sqrtl(2)))
    REFERENCE(Erf, erfl(X))
    REFERENCE(Erfc, erfcl(X))
    REFERENCE(Sin, sinl(X))
    REFERENCE(Cos, cosl(X))
    REFERENCE(Tan, tanl(X))
    REFERENCE(Asin, asinl(X))
    REFERENCE(Acos, acosl(X))
    REFERENCE(Atan, atanl(X))
    REFERENCE(Atan2, atan2l(X, Y))
    REFERENCE(Sinh, sinhl(X))
    REFERENCE(Cosh, coshl(X))
    REFERENCE(Asinh, asinhl(X))
    REFERENCE(Acosh, acoshl(X))
    REFERENCE(Atanh, atanhl(X))
    REFERENCE(Hypot, hypotl(X, Y))
    // glibc's powl(-inf, -2^63) is inf.
    REFERENCE(Pow, std::isinf(X) ? pow(double(X), double(Y)) : powl(X, Y))
    REFERENCE(Lgamma, lgammal(X))
#undef REFERENCE
  default:
    return std::nullopt;
  }
}

namespace {
struct Format {
  int Precision, MaxExponent;

  explicit Format(DType Type)
      : Precision(Type == DType::F64   ? 53
                  : Type == DType::F32 ? 24
                  : Type == DType::F16 ? 11
                                       : 8),
        MaxExponent(Type == DType::F64   ? 1023
                    : Type == DType::F16 ? 15
                                         : 127) {}
  Exact leastNormal() const { return ldexpl(1, 1 - MaxExponent); }
  Exact ulp(Exact X) const {
    return ldexpl(1, std::clamp(ilogbl(X), 1 - MaxExponent, MaxExponent) + 1 -
                         Precision);
  }
  /// Infinity counts as the next value after the largest.
  Exact saturate(Exact X) const {
    Exact Limit = ldexpl(1, MaxExponent + 1);
    return std::clamp(X, -Limit, Limit);
  }
};

/// What the manual promises of a function in one type and mode.
struct Bound {
  double Ulps = 0, Slope = 0;
  StringRef Note;

  Bound(StringRef Manual, Op Opcode, DType Type, bool Strict) {
    StringRef Row = Manual.split("## Error bounds")
                        .second.split(("\n| `" + nameOf(Opcode) + "` |").str())
                        .second;
    SmallVector<StringRef> Cells;
    Row.split('\n').first.split(Cells, '|');
    Cells.resize(4);
    auto [Fixed, Growing] = Cells[Type == DType::F64 ? 2 : Strict].split('+');
    EXPECT_TRUE(llvm::to_float(Fixed.trim(), Ulps)) << nameOf(Opcode).str();
    Slope = std::atof(Growing.str().c_str());
    Note = Cells[3].trim();
  }
};

struct Measure {
  /// In ulps of the result's type, less the part that grows with the operand.
  double Error = 0;
  bool Allowed = true;
};
} // namespace

static Measure measure(const Bound &B, DType Type, Exact X, Exact Got,
                       Exact Want) {
  auto Verdict = [](bool Right) {
    return Measure{Right ? 0 : INFINITY, Right};
  };
  if (std::isnan(Want) || std::isnan(Got))
    return Verdict(std::isnan(Want) && std::isnan(Got));
  if (std::isinf(Want) || (std::isinf(X) && Want == truncl(Want)) || Want == 0)
    return Verdict(Got == Want && std::signbit(Got) == std::signbit(Want));

  const Format Result(Type), Computed(computeType(Type));
  Exact Distance = fabsl(Result.saturate(Got) - Result.saturate(Want));
  Exact Scale = B.Note == "ulp of x"             ? X
                : B.Note == "ulp of 16" && X < 0 ? fmaxl(fabsl(Want), 16)
                                                 : Want;
  // Beyond 128 the functions whose error grows have long been constant.
  Distance -= B.Slope * fminl(fabsl(X), 128) * Computed.ulp(Scale);
  Exact Rounding = Type == computeType(Type) ? 0 : Result.ulp(Got) / 2;
  return {double(Distance / Result.ulp(Scale)),
          Distance <= B.Ulps * Computed.ulp(Scale) + Rounding};
}

/// Fills the end of \p X with operands whose results are subnormal or nearly
/// so, and with angles of very many turns.
static void sweepHardRanges(HostTensor &X) {
  constexpr int Steps = 2048;
  int64_t At = X.size();
  for (auto [Low, High] : {std::pair(-152.0, -124.0),
                           {-110, -85},
                           {-752, -705},
                           {9, 10.2},
                           {26, 27.4},
                           {6e4, 9e6}})
    for (int I = 0; I < Steps; ++I)
      X.setBits(--At,
                encodeFloat(std::lerp(Low, High, double(I) / Steps), X.Type));
}

TEST(NumericsTest, FunctionsKeepTheManualsBounds) {
  auto Manual = llvm::MemoryBuffer::getFile("docs/numerics.md");
  ASSERT_TRUE(bool(Manual));
  Device &On = bestDevice();
  std::map<Op, std::string> Report;
  for (DType Type : {DType::F16, DType::BF16, DType::F32, DType::F64}) {
    bool Dense = Type == DType::F32 && !On.isSimulator();
    auto In = operands(Type, Dense ? 1 << 19 : 1 << 15);
    if (sizeOf(Type) == 2)
      for (int64_t I = 0; I < 0x10000; ++I)
        In[0].setBits(In[0].size() - 1 - I, I);
    else
      sweepHardRanges(In[0]);
    VectorProgram P;
    ValueId Operands[] = {P.input(In[0]), P.input(In[1])};
    for (auto [Opcode, Arity, Result] : opsOn(Type))
      if (reference(Opcode, 1, 1))
        P.output(Opcode, Result, {Operands, Arity});
    std::vector<std::vector<HostTensor>> Modes;
    for (bool Strict : {false, true}) {
      if (Strict && Type == DType::F64)
        continue;
      auto Outputs = P.run(On, Strict);
      ASSERT_TRUE(bool(Outputs)) << toString(Outputs.takeError());
      Modes.push_back(std::move(*Outputs));
    }

    std::vector<double> X = In[0].values(), Y = In[1].values();
    for (auto [K, O] : llvm::enumerate(P.G.Outputs)) {
      Op Opcode = P.G[O.Value].Opcode;
      std::vector<Exact> Want;
      for (auto [First, Second] : llvm::zip(X, Y))
        Want.push_back(*reference(Opcode, First, Second));
      for (auto [Strict, Outputs] : llvm::enumerate(Modes)) {
        Bound B((*Manual)->getBuffer(), Opcode, Type, Strict);
        double Worst = 0;
        int Failures = 0;
        for (auto [I, Got] : llvm::enumerate(Outputs[K].values())) {
          Measure M = measure(B, Type, X[I], Got, Want[I]);
          Worst = std::max(Worst, M.Error);
          if (!M.Allowed && ++Failures <= 2)
            ADD_FAILURE() << std::setprecision(17) << nameOf(Opcode).str()
                          << (Strict ? ", strict," : "") << " in "
                          << nameOf(Type).str() << " at " << X[I] << ", "
                          << Y[I] << " is " << Got << ", not " << Want[I];
        }
        llvm::raw_string_ostream(Report[Opcode])
            << llvm::format("%8.3f", Worst);
      }
    }
  }
  llvm::outs() << "Worst errors in ulps on " << On.name() << '\n'
               << "                 f16  strict    bf16  strict     f32  "
                  "strict     f64\n";
  for (const auto &[Opcode, Line] : Report)
    llvm::outs() << llvm::left_justify(nameOf(Opcode), 12) << Line << '\n';
  llvm::outs().flush();
}

TEST(NumericsTest, SinesPeakAtExactlyOne) {
  constexpr int64_t Count = 1 << 14;
  HostTensor Right(DType::F32, {Count}), Small(DType::F32, {Count});
  for (int64_t I = 0; I < Count; ++I) {
    Right.setBits(I, encodeFloat(M_PI_2, DType::F32) + I - Count / 2);
    Small.setBits(I, encodeFloat(0x1p-26 * (I - Count / 2.0), DType::F32));
  }
  std::vector<HostTensor> Got =
      run("x: f32[N], y: f32[N]", "return sin(x), cos(y)", {Right, Small});
  EXPECT_EQ(Got[0][Count / 2], 1);
  EXPECT_THAT(Got[0].values(), testing::Each(testing::Le(1)));
  EXPECT_THAT(Got[1].values(), testing::Each(1));
}

TEST(NumericsTest, HugeAnglesKeepTheirPrecisionBesideAZero) {
  // The first is the f32 that lies nearest to a multiple of pi / 2.
  std::vector<double> Angles;
  for (double Angle : {0x1.f37c8ap95, 0x1.47d0fep34, 0x1.fffffep127, 0x1p23})
    Angles.insert(Angles.end(), {Angle, -Angle, float(Angle / 2)});
  Angles.push_back(0x1.f37c8ap96);
  HostTensor X(DType::F32, {int64_t(Angles.size())}, Angles);
  std::vector<HostTensor> Got = run("x: f32[N]", "return sin(x), cos(x)", X);
  for (auto [I, Angle] : llvm::enumerate(Angles)) {
    EXPECT_FLOAT_EQ(Got[0][I], std::sin(Angle)) << Angle;
    EXPECT_FLOAT_EQ(Got[1][I], std::cos(Angle)) << Angle;
  }
}

TEST(NumericsTest, PowerKeepsItsBoundWhereTheLogarithmIsMagnified) {
  // Bases near 1, and exponents that reach from below the subnormals to both
  // sides of the largest number.
  std::mt19937_64 Engine;
  std::uniform_real_distribution<double> Base(0.7, 1.43), Log(-152, 129);
  std::vector<double> X, Y;
  for (int I = 0; I < 1 << 16; ++I) {
    X.push_back(float(Base(Engine)));
    Y.push_back(float((I % 8 ? Log(Engine) : 128) / std::log2(X.back())));
  }
  VectorProgram P;
  P.output(Op::Pow, DType::F32,
           {P.input({DType::F32, {1 << 16}, X}),
            P.input({DType::F32, {1 << 16}, Y})});
  auto Manual = llvm::MemoryBuffer::getFile("docs/numerics.md");
  ASSERT_TRUE(bool(Manual));
  Bound B((*Manual)->getBuffer(), Op::Pow, DType::F32, /*Strict=*/false);
  HostTensor Got = cantFail(P.run(bestDevice(), /*Strict=*/false))[0];
  double Worst = 0;
  for (int64_t I = 0; I < Got.size(); ++I) {
    Measure M = measure(B, DType::F32, X[I], Got[I], powl(X[I], Y[I]));
    ASSERT_TRUE(M.Allowed) << std::setprecision(9) << X[I] << ", " << Y[I];
    Worst = std::max(Worst, M.Error);
  }
  llvm::outs() << llvm::format("Worst error in ulps: %.3f\n", Worst);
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
