//===- NumericsBoundsTest.cpp - The manual's error bounds -----------------===//
#include "Numerics.h"
#include "Support/ElementwiseOps.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MemoryBuffer.h"
#include "gmock/gmock.h"

using namespace weft;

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

TEST(NumericsBoundsTest, FunctionsKeepTheManualsBounds) {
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

TEST(NumericsBoundsTest, SinesPeakAtExactlyOne) {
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

TEST(NumericsBoundsTest, HugeAnglesKeepTheirPrecisionBesideAZero) {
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

TEST(NumericsBoundsTest, PowerKeepsItsBoundWhereTheLogarithmIsMagnified) {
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
