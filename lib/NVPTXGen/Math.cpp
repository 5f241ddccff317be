//===- Math.cpp - Arithmetic on f32 and f64 -------------------------------===//
// A memory-bound kernel affords some twenty instructions an element, so the
// common f32 functions have short forms on the hardware's approximations. Their
// polynomials are minimax fits, listed from the constant term up.

#include "Math.h"
#include "Library.h"
#include "SlowPaths.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include <cmath>
#include <numbers>

using namespace llvm;
using namespace weft;
using std::numbers::ln2;
using std::numbers::log2e;

namespace {
/// A float value that emits what is computed from it, so that formulas read as
/// formulas. Name all but one operand of each operator: C++ leaves the order of
/// evaluation open, and with it that of the instructions.
struct Real {
  IRBuilder<> *B;
  Value *V;

  bool isF32() const { return V->getType()->isFloatTy(); }
  Real with(Value *Other) const { return {B, Other}; }
  Real number(double C) const { return with(ConstantFP::get(V->getType(), C)); }
  Real apply(Intrinsic::ID Id) const {
    return with(B->CreateIntrinsic(V->getType(), Id, {V}));
  }
  Real apply(Intrinsic::ID Id, Real Y) const {
    return with(B->CreateIntrinsic(V->getType(), Id, {V, Y.V}));
  }

  Real operator-() const { return with(B->CreateFNeg(V)); }
  Real operator+(Real Y) const { return with(B->CreateFAdd(V, Y.V)); }
  Real operator-(Real Y) const { return with(B->CreateFSub(V, Y.V)); }
  Real operator*(Real Y) const { return with(B->CreateFMul(V, Y.V)); }
  Real operator/(Real Y) const { return with(B->CreateFDiv(V, Y.V)); }
  Real operator+(double C) const { return *this + number(C); }
  Real operator-(double C) const { return *this - number(C); }
  Real operator*(double C) const { return *this * number(C); }
  /// False for NaN.
  Value *operator==(Real Other) const { return B->CreateFCmpOEQ(V, Other.V); }
  Value *operator<(double C) const { return B->CreateFCmpOLT(V, number(C).V); }
  Value *operator>(double C) const { return B->CreateFCmpOGT(V, number(C).V); }
  /// True for NaN.
  Value *operator!=(Real Other) const { return B->CreateFCmpUNE(V, Other.V); }
  Value *isNotAbove(Real Other) const { return B->CreateFCmpULE(V, Other.V); }
  Value *isZero() const { return B->CreateFCmpOEQ(V, number(0).V); }
};
} // namespace

static Real abs(Real X) { return X.apply(Intrinsic::fabs); }
static Real copySign(Real X, Real Sign) {
  return X.apply(Intrinsic::copysign, Sign);
}
static Real fma(Real X, Real Y, Real Z) {
  return X.with(X.B->CreateFMA(X.V, Y.V, Z.V));
}
static Real choose(Value *If, Real Then, Real Else) {
  return Then.with(Then.B->CreateSelect(If, Then.V, Else.V));
}
static Real withSlowPath(Value *Rare, Real Slow, Real Fast) {
  return Fast.with(withSlowPath(*Fast.B, Rare, Slow.V, Fast.V));
}
static Real polynomial(Real X, ArrayRef<float> Coefficients) {
  Real Sum = X.number(Coefficients.back());
  for (float C : reverse(Coefficients.drop_back()))
    Sum = fma(Sum, X, X.number(C));
  return Sum;
}

/// Calls OpenCL's function \p Name.
static Real libclc(StringRef Name, ArrayRef<Real> Operands) {
  auto Values = map_to_vector(Operands, [](Real X) { return X.V; });
  Real X = Operands[0];
  std::string Types(Values.size(), X.isF32() ? 'f' : 'd');
  return X.with(
      callLibrary(*X.B, "_Z" + Twine(Name.size()) + Name + Types, Values));
}

/// \p Of(X), for a function that is a multiple of an exponential below \p Least
/// and would underflow on the way. There it is \p Scale times the value at
/// X + \p Shift, so that only the last product is subnormal.
static Real keepingSubnormals(Real X, double Least, double Shift, double Scale,
                              function_ref<Real(Real)> Of) {
  Value *Low = X < Least;
  Real Result = Of(choose(Low, X + Shift, X));
  return choose(Low, Result * Scale, Result);
}

/// These are one instruction each, because they flush subnormals to zero.
static Real ex2(Real X) { return X.apply(Intrinsic::nvvm_ex2_approx_ftz); }
static Real rcp(Real X) { return X.apply(Intrinsic::nvvm_rcp_approx_ftz_f); }
static Real rsq(Real X) { return X.apply(Intrinsic::nvvm_rsqrt_approx_ftz_f); }

//===----------------------------------------------------------------------===//
// Correctly rounded quotients and roots
//===----------------------------------------------------------------------===//

/// A power of two whose product with \p Y is normal, as is the reciprocal of
/// that.
static Real scaleOfDivisor(Real Y) {
  Real Size = abs(Y);
  Real Down = choose(Size > 0x1p126, Y.number(0.25), Y.number(1));
  return choose(Size < 0x1p-126, Y.number(0x1p24), Down);
}

/// A product with the hardware's reciprocal.
static Real approximateQuotient(Real X, Real Y) {
  Real Scale = scaleOfDivisor(Y), Inverse = rcp(Y * Scale);
  return X * Scale * Inverse;
}

/// The correctly rounded quotient of any operands, found in f64, where nothing
/// underflows. An fdiv would call a subroutine, for which ptxas spills
/// registers on the fast path too.
static Real wideQuotient(Real X, Real Y) {
  IRBuilder<> &B = *X.B;
  auto Widen = [&](Real V) {
    return V.with(B.CreateFPExt(V.V, B.getDoubleTy()));
  };
  Real Scale = scaleOfDivisor(Y), Seed = Widen(rcp(Y * Scale));
  Real Inverse = Seed * Widen(Scale), Dividend = Widen(X), Negated = -Widen(Y);
  Real Quotient = Dividend * Inverse;
  // Each correction adds 23 bits. With zeros and infinities none is needed.
  for (int Step = 0; Step < 2; ++Step) {
    Real Residual = fma(Negated, Quotient, Dividend);
    Real Corrected = fma(Residual, Inverse, Quotient);
    Quotient = choose(abs(Residual) > 0, Corrected, Quotient);
  }
  return X.with(B.CreateFPTrunc(Quotient.V, B.getFloatTy()));
}

/// 1 / Y, correctly rounded by a step of Newton's method if both are normal
/// numbers. Otherwise it is 0, NaN or right.
static Real normalReciprocal(Real Y) {
  if (isa<Constant>(Y.V))
    return Y.number(1) / Y;
  Real Rough = rcp(Y);
  return fma(Rough, fma(-Y, Rough, Y.number(1)), Rough);
}

static Real reciprocal(Real Y) {
  Real Inverse = normalReciprocal(Y);
  Value *Rare = abs(Inverse).isNotAbove(Y.number(0x1p-126));
  return withSlowPath(Rare, wideQuotient(Y.number(1), Y), Inverse);
}

/// A product with the reciprocal, corrected by its residual. In f32, it rounds
/// to the right f16 or fp8: a quotient of those is a tie between two of them,
/// or more than an ulp of f32 away from one.
static Real faithfulQuotient(Real X, Real Y) {
  Real Inverse = isa<Constant>(Y.V) || !Y.isF32() ? Y.number(1) / Y : rcp(Y);
  Real Rough = X * Inverse, Residual = fma(-Y, Rough, X);
  Real Corrected = fma(Residual, Inverse, Rough);
  return choose(abs(Residual) > 0, Corrected, Rough);
}

/// Division by a whole number below 2^23, as in a mean, needs no slow path: the
/// quotient cannot overflow, and the residual is exact even if it is subnormal.
static Real divideByWhole(Real X, double Divisor) {
  Real Y = X.number(Divisor), Quotient = faithfulQuotient(X, Y);
  if (std::fmod(Divisor, 2) != 0)
    return Quotient;
  // An even divisor can give a tie between two subnormals, which the error of
  // the reciprocal would break.
  Real Rough = X * (Y.number(1) / Y), Residual = fma(-Y, Rough, X);
  Real Even = fma(copySign(X.number(0x1p-149), Residual),
                  X.number(std::copysign(0.5, Divisor)), Rough);
  return choose(abs(Residual) == X.number(std::abs(Divisor) * 0x1p-150), Even,
                Quotient);
}

/// A product with the correctly rounded reciprocal, corrected by its residual,
/// is the correctly rounded quotient. Elements that share a divisor share all
/// that depends on it alone.
static Real divide(Real X, Real Y) {
  auto *Known = dyn_cast<ConstantFP>(Y.V);
  if (Known) {
    float Divisor = Known->getValue().convertToFloat();
    if (isa<Constant>(X.V) || !std::isnormal(Divisor) ||
        std::abs(Divisor) > 0x1p126)
      return X / Y;
    if (Known->getValue().isInteger() && std::abs(Divisor) < 0x1p23)
      return divideByWhole(X, Divisor);
  }
  if (X.V == X.number(1).V)
    return reciprocal(Y);
  Real Inverse = normalReciprocal(Y);
  // Above this, neither the quotient nor the residual underflows. An overflow
  // makes NaN.
  Real Least = fma(abs(Inverse), X.number(0x1p-100), X.number(0x1p-124));
  // Zeros are common, so they stay on the fast path unless the reciprocal has
  // failed. The correction would lose their sign.
  Value *Counts = X != (Known ? X.number(0) : Inverse * 0);
  Real Rough = X * Inverse;
  Real Corrected = fma(fma(-Y, Rough, X), Inverse, Rough);
  Real Quotient = choose(Counts, Corrected, Rough);
  Value *Rare = X.B->CreateAnd(abs(Quotient).isNotAbove(Least), Counts);
  return withSlowPath(Rare, wideQuotient(X, Y), Quotient);
}

static Real divide(Real X, Real Y, DType Type) {
  if (Type == DType::F32)
    return divide(X, Y);
  // The error is too small to take a quotient of bf16s across a tie.
  return Type == DType::BF16 ? approximateQuotient(X, Y)
                             : faithfulQuotient(X, Y);
}

/// A step of Newton's method rounds correctly unless its residual underflows,
/// so small operands are scaled.
static Real squareRoot(Real X) {
  Value *Small = X < 0x1p-100;
  Real Scaled = choose(Small, X * 0x1p64, X), Inverse = rsq(Scaled);
  Real Rough = Scaled * Inverse, Half = Inverse * 0.5;
  Real Root = fma(fma(-Rough, Rough, Scaled), Half, Rough);
  Root = choose(Small, Root * 0x1p-32, Root);
  Value *Zero = Scaled.isZero(), *Infinite = Inverse.isZero();
  return choose(X.B->CreateOr(Zero, Infinite), Scaled, Root);
}

//===----------------------------------------------------------------------===//
// Short forms
//===----------------------------------------------------------------------===//

static Real fastExp2(Real X) {
  return keepingSubnormals(X, -126, 64, 0x1p-64, ex2);
}

/// log(1 + F) in the base whose natural logarithm is \p LnBase, given \p Log2,
/// the hardware's log2(1 + F). That has a fixed absolute error between 1/2 and
/// 2, so there this takes 2 atanh(S / 2) with S = F / (1 + F / 2).
static Real fastLog(Real F, Real Log2, double LnBase) {
  Real S = F * rcp(fma(F, F.number(0.5), F.number(1)));
  float Series[] = {1, 0.0833330229F, 0.012506702F, 0.00218771724F,
                    0.000547038275F};
  for (float &C : Series)
    C = float(C / LnBase);
  Real Near = S * polynomial(S * S, Series);
  Real Far = LnBase == ln2 ? Log2 : Log2 * (ln2 / LnBase);
  return choose(abs(Log2) < 1, Near, Far);
}

static Real fastLog(Real X, double LnBase) {
  Real Log2 = X.apply(Intrinsic::nvvm_lg2_approx_f);
  return fastLog(X - 1, Log2, LnBase);
}

/// log2(X) as a sum of two floats, to some 29 bits. Of 0 and of what is not
/// finite, the second is a small number that means nothing.
static std::pair<Real, Real> longLog2(Real X) {
  constexpr double HighLog2e = float(log2e);
  constexpr uint32_t RootOfHalf = 0x3f3504f3, ExponentBits = 0xff800000;
  IRBuilder<> &B = *X.B;
  Value *Tiny = X < 0x1p-126;
  Real Normal = choose(Tiny, X * 0x1p24, X);
  Value *Bits = B.CreateBitCast(Normal.V, B.getInt32Ty());
  Value *Scale =
      B.CreateAnd(B.CreateSub(Bits, B.getInt32(RootOfHalf)), ExponentBits);
  Real F =
      X.with(B.CreateBitCast(B.CreateSub(Bits, Scale), B.getFloatTy())) - 1;
  Real Bias = choose(Tiny, X.number(-24), X.number(0));
  Real Exponent = fma(X.with(B.CreateSIToFP(Scale, B.getFloatTy())),
                      X.number(0x1p-23), Bias);

  // The series of fastLog, and what S lacks of the exact quotient.
  Real Inverse = rcp(fma(F, X.number(0.5), X.number(1)));
  Real S = F * Inverse, Square = S * S, Gap = F - S;
  Real Lack = Inverse * fma(S * -0.5, F, Gap);
  Real High = fma(S, X.number(HighLog2e), Exponent);
  Real Low = fma(S, X.number(HighLog2e), Exponent - High);
  Low = fma(Lack, polynomial(Square, {log2e, log2e / 4}), Low);
  Low = fma(S,
            polynomial(Square, {log2e - HighLog2e, 0.120224588F, 0.018033836F,
                                0.00321650179F, 0.000664301275F}),
            Low);
  Real Sum = High + Low, Rough = Normal.apply(Intrinsic::nvvm_lg2_approx_ftz_f);
  Real Rest = High - Sum + Low;
  return {choose(abs(Rough) < INFINITY, Sum, Rough), Rest};
}

/// 2 to the power of Y log2 |X|, corrected for what that product loses.
static Real fastPow(Real X, Real Y) {
  IRBuilder<> &B = *X.B;
  Real Size = abs(X), Zero = X.number(0);
  auto [Log, Rest] = longLog2(Size);
  // A zero exponent and a base of magnitude 1 give 1, even if the other operand
  // is infinite or NaN.
  Log = choose(Y.isZero(), Zero, Log);
  Real Times = choose(Size == X.number(1), Zero, Y), Product = Times * Log;
  // Only the correction can tell whether the largest results overflow.
  Real Exponent = Product.apply(Intrinsic::minimum, X.number(0x1.fffffep6));
  Real Lost = fma(Times, Rest, fma(Times, Log, -Exponent)) * ln2;
  Real Rough = Exponent.apply(Intrinsic::nvvm_ex2_approx);
  Real Power = fma(Rough, choose(abs(Product) < 256, Lost, X.number(1)), Rough);

  auto IsWhole = [](Real V) { return V.apply(Intrinsic::roundeven) == V; };
  Value *Whole = IsWhole(Y), *Even = IsWhole(Y * 0.5);
  Value *Negative = X < 0, *Finite = Size < INFINITY;
  // A whole result is often cast to an integer, so it must not fall short.
  Value *WholeBase = IsWhole(X), *Grows = Y > 0;
  Real Rounded = choose(B.CreateAnd(WholeBase, Grows),
                        Power.apply(Intrinsic::roundeven), Power);
  Real Signed = choose(Even, Rounded, copySign(Rounded, X));
  return choose(Whole, Signed,
                choose(B.CreateAnd(Negative, Finite), X.number(NAN), Power));
}

static Real fastExpm1(Real X) {
  Real Near =
      X * polynomial(X, {1, 0.50000006F, 0.166666687F, 0.0416649543F,
                         0.00833285227F, 0.00140110299F, 0.000200864553F});
  Real Far = ex2(X * log2e) - 1;
  return choose(abs(X) < 0.5, Near, Far);
}

static Real fastTanh(Real X) {
  Real Near = X * polynomial(X * X, {1, -0.333325982F, 0.133131266F,
                                     -0.0522122309F, 0.0156131992F});
  Real Far = fma(rcp(ex2(X * (2 * log2e)) + 1), X.number(-2), X.number(1));
  return choose(abs(X) < 0.6, Near, Far);
}

/// sigmoid(X), or with \p Silu, X times that.
static Real fastSigmoid(Real X, bool Silu) {
  auto Gated = [&](Real Gate) { return Silu ? X * Gate : Gate; };
  Real Usual = Gated(rcp(ex2(X * -log2e) + 1));
  // For very negative X the sigmoid is exp(X), which is scaled so that only the
  // last product is subnormal.
  Real Tail = Gated(ex2(fma(X, X.number(log2e), X.number(64)))) * 0x1p-64;
  Value *Low = X < -83;
  return withSlowPath(Low, choose(Low, Tail, Usual), Usual);
}

/// x P(x), where P is the normal distribution. The polynomial is log2 P(-|x|),
/// and falls without bound.
static Real fastGelu(Real X) {
  Real Tail =
      ex2(polynomial(abs(X), {-1, -1.15110564F, -0.459202707F, -0.0525184125F,
                              0.00710422406F, -0.00017532779F, -0.000167096718F,
                              3.46394263e-05F, -2.3745979e-06F}));
  Real Rest = X.number(1) - Tail;
  return X * choose(X > 0, Rest, Tail);
}

/// The second polynomial is log2 erfc(t), and falls without bound.
static Real fastErf(Real X) {
  Real Near = X * polynomial(X * X, {1.12837911F, -0.376119792F, 0.112740539F,
                                     -0.026367791F, 0.00416477537F});
  Real T = abs(X);
  Real Tail =
      ex2(polynomial(T, {-0.00139738456F, -1.62107909F, -0.931457818F,
                         -0.136760384F, 0.0243356731F, -0.00205809181F}));
  Real Far = copySign(X.number(1) - Tail, X);
  return choose(T < 0.75, Near, Far);
}

/// The sine or the cosine where \p X is beyond \p Limit, and else \p Near.
static Real farSinCos(Real X, bool Cos, double Limit, Real Near) {
  return X.with(
      callLibrary(*X.B, "weft_far_sine",
                  {X.B->getInt1(Cos), X.V, X.number(Limit).V, Near.V}));
}

/// Takes off the nearest zero of the function, which leaves a sine of at most
/// a quarter turn. Three floats hold pi. That is too few for large operands,
/// which take a slow path.
static Real fastSinCos(Real X, bool Cos) {
  IRBuilder<> &B = *X.B;
  // Adding this leaves the rounded quotient in the low bits.
  constexpr double Rounder = 0x1.8p23;
  Real InversePi = X.number(std::numbers::inv_pi);
  Real Shifted = Cos ? fma(X, InversePi, X.number(0.5)) + Rounder
                     : fma(X, InversePi, X.number(Rounder));
  Real Halves = Cos ? Shifted - Rounder - 0.5 : Shifted - Rounder;
  // All parts are positive, so that -0 stays -0.
  Real R = X;
  for (double Part : {0x1.921fb4p+1, 0x1.4442dp-23, 0x1.84698ap-47})
    R = fma(Halves, X.number(-Part), R);
  // An odd count of half turns flips the sign.
  Value *Odd = B.CreateShl(B.CreateBitCast(Shifted.V, B.getInt32Ty()), 31);
  R.V = B.CreateBitCast(B.CreateAdd(B.CreateBitCast(R.V, B.getInt32Ty()), Odd),
                        B.getFloatTy());
  // The cube of -0 is +0 here, which again keeps its sign in the sum. The last
  // bits of the coefficients make the peak exactly 1.
  Real Square = R * R, Cube = fma(R, Square, X.number(0));
  Real Near = fma(Cube,
                  polynomial(Square, {-0.166666627F, 0.0083330879F,
                                      -0.00019808457F, 2.59946728e-06F}),
                  R);
  // Programs take 1 - cos(x) of small angles, where rounding errors would show.
  if (Cos)
    Near = choose(abs(X) < 0x1p-12, X.number(1), Near);
  constexpr double Limit = 1e5;
  Real Far = farSinCos(X, Cos, Limit, Near);
  return withSlowPath(abs(X) > Limit, Far, Near);
}

static std::optional<Real> emitShortForm(Op Opcode, DType Type, Real X,
                                         Real Y) {
  switch (Opcode) {
  case Op::Div:
    return divide(X, Y, Type);
  case Op::Reciprocal:
    return divide(X.number(1), X, Type);
  case Op::Sqrt:
    // The root of 8 bits or fewer is far from any tie.
    return Type == DType::F32 || Type == DType::F16
               ? squareRoot(X)
               : X.apply(Intrinsic::nvvm_sqrt_approx_f);
  case Op::Rsqrt:
    return X.apply(Intrinsic::nvvm_rsqrt_approx_f);
  case Op::Exp:
    return fastExp2(X * log2e);
  case Op::Exp2:
    return fastExp2(X);
  case Op::Expm1:
    return fastExpm1(X);
  case Op::Log:
    return fastLog(X, 1);
  case Op::Log2: {
    // The hardware's logarithm is not exact on every power of two.
    Real Rough = fastLog(X, ln2), Whole = Rough.apply(Intrinsic::rint);
    return choose(ex2(Whole) == X, Whole, Rough);
  }
  case Op::Log10:
    return fastLog(X, std::numbers::ln10);
  case Op::Log1p:
    return fastLog(X, (X + 1).apply(Intrinsic::nvvm_lg2_approx_ftz_f), 1);
  case Op::Pow:
    return fastPow(X, Y);
  case Op::Tanh:
    return fastTanh(X);
  case Op::Sigmoid:
  case Op::Silu:
    return fastSigmoid(X, Opcode == Op::Silu);
  case Op::Gelu:
    return fastGelu(X);
  case Op::Erf:
    return fastErf(X);
  case Op::Sin:
  case Op::Cos:
    return fastSinCos(X, Opcode == Op::Cos);
  default:
    return std::nullopt;
  }
}

//===----------------------------------------------------------------------===//
// Exact and library forms
//===----------------------------------------------------------------------===//

static Real fmod(Real X, Real Y) {
  return X.with(callLibrary(
      *X.B, "weft_fmod_f" + Twine(X.V->getType()->getScalarSizeInBits()),
      {X.V, Y.V}));
}

/// Whether truncating a quotient, with remainder \p Rest, rounded it up.
static Value *roundedUp(Real Rest, Real Y) {
  Value *Below = Rest < 0, *Above = Rest > 0;
  return Y.B->CreateSelect(Y < 0, Above, Below);
}

static Real remainder(Real X, Real Y) {
  Real Rest = fmod(X, Y);
  Real Wrapped = Rest + Y;
  return copySign(choose(roundedUp(Rest, Y), Wrapped, Rest), Y);
}

/// The quotient that goes with remainder(). Flooring X / Y would be one too
/// high where the division rounds up to an integer.
static Real floorDivide(Real X, Real Y) {
  Real Plain = X / Y;
  Real Rest = fmod(X, Y);
  Real Truncated = (X - Rest) / Y;
  Real Lower = Truncated - 1;
  Real Rough = choose(roundedUp(Rest, Y), Lower, Truncated);
  Real Floor = Rough.apply(Intrinsic::floor);
  Real Next = Floor + 1;
  Real Whole = copySign(choose(Rough - Floor > 0.5, Next, Floor), Plain);
  return choose(Y.isZero(), Plain, Whole);
}

static Real gelu(Real X) {
  Real Twice = libclc("erfc", X * (-std::numbers::sqrt2 / 2));
  return X * 0.5 * Twice;
}

/// \p Of(X), for a function that is a multiple of exp(X) where that underflows.
/// An f32 holds exp(-61) almost exactly.
static Real keepingSubnormals(Real X, function_ref<Real(Real)> Of) {
  double Least = X.isF32() ? -87 : -708;
  return keepingSubnormals(X, Least, 61, 3.2213402859925163e-27, Of);
}

// libclc's f32 exponentials give no subnormals.
static Real exp(Real X) {
  auto Plain = [](Real Of) { return libclc("exp", Of); };
  return X.isF32() ? keepingSubnormals(X, Plain) : Plain(X);
}
static Real exp2(Real X) {
  auto Plain = [](Real Of) { return libclc("exp2", Of); };
  return X.isF32() ? keepingSubnormals(X, -125, 64, 0x1p-64, Plain) : Plain(X);
}

/// libclc's f32 erfc gives no subnormals, so the tail takes the asymptotic
/// series.
static Real erfc(Real X) {
  Real Plain = libclc("erfc", X);
  if (!X.isF32())
    return Plain;
  Real T = X.apply(Intrinsic::minimum, X.number(11)), Square = T * T;
  Real Inverse = T.number(1) / T;
  Real Series =
      polynomial(Inverse * Inverse, {1, -0.5F, 0.75F, -1.875F, 6.5625F});
  Real Factor = Series * std::numbers::inv_sqrtpi * Inverse;
  // This makes up for the rounding of the square.
  Factor = fma(Factor, fma(-T, T, Square), Factor);
  Real Tail = keepingSubnormals(
      -Square, [&](Real Of) { return libclc("exp", Of) * Factor; });
  return choose(X > 9.25, Tail, Plain);
}

/// sigmoid(X), or with \p Silu, X times that.
static Real sigmoid(Real X, bool Silu) {
  return keepingSubnormals(X, [&](Real Of) {
    Real Small = libclc("exp", -abs(Of));
    Real Top = choose(Of < 0, Small, X.number(1)), Gate = Top / (Small + 1);
    return Silu ? X * Gate : Gate;
  });
}

/// libclc's f64 power overflows in the exponent. From 2^64 on, all exponents of
/// one sign give the same result.
static Real pow(Real X, Real Y) {
  Real Limit = copySign(Y.number(0x1p64), Y);
  return libclc("pow", {X, choose(abs(Y) > 0x1p64, Limit, Y)});
}

/// libclc fails on -inf and on tiny negative operands, where the sign does not
/// matter.
static Real lgamma(Real X) {
  Real Size = abs(X);
  Value *Tiny = Size < 0x1p-56, *Infinite = Size == X.number(INFINITY);
  return libclc("lgamma", choose(X.B->CreateOr(Tiny, Infinite), Size, X));
}

/// OpenCL has NumPy's names, with "a" for "arc".
static Real libclc(Op Opcode, ArrayRef<Real> Operands) {
  StringRef Name = nameOf(Opcode);
  return libclc(Name.consume_front("arc") ? "a" + Name.str() : Name.str(),
                Operands);
}

/// The ops that are exactly one intrinsic.
static constexpr std::pair<Op, Intrinsic::ID> Intrinsics[] = {
    {Op::Abs, Intrinsic::fabs},        {Op::CopySign, Intrinsic::copysign},
    {Op::Maximum, Intrinsic::maximum}, {Op::Minimum, Intrinsic::minimum},
    {Op::Floor, Intrinsic::floor},     {Op::Ceil, Intrinsic::ceil},
    {Op::Trunc, Intrinsic::trunc},     {Op::Rint, Intrinsic::roundeven},
    {Op::Sqrt, Intrinsic::sqrt},       {Op::Fma, Intrinsic::fma}};

static Real emitAccurateForm(Op Opcode, Real X, Real Y) {
  // From 2^16 on, libclc often takes off the wrong multiple of pi / 2.
  if ((Opcode == Op::Sin || Opcode == Op::Cos) && X.isF32())
    return farSinCos(X, Opcode == Op::Cos, 0x1.fffffep15, libclc(Opcode, X));
  switch (Opcode) {
  case Op::Add:
    return X + Y;
  case Op::Sub:
    return X - Y;
  case Op::Mul:
    return X * Y;
  case Op::Div:
    return X / Y;
  case Op::FloorDiv:
    return floorDivide(X, Y);
  case Op::TruncDiv:
    return (X / Y).apply(Intrinsic::trunc);
  case Op::Remainder:
    return remainder(X, Y);
  case Op::Fmod:
    return fmod(X, Y);
  case Op::Neg:
    return -X;
  case Op::Reciprocal:
    return X.number(1) / X;
  case Op::Rsqrt:
    return X.number(1) / X.apply(Intrinsic::sqrt);
  case Op::Exp:
    return exp(X);
  case Op::Exp2:
    return exp2(X);
  case Op::Sigmoid:
  case Op::Silu:
    return sigmoid(X, Opcode == Op::Silu);
  case Op::Erfc:
    return erfc(X);
  case Op::Gelu:
    return gelu(X);
  case Op::Pow:
    return pow(X, Y);
  case Op::Lgamma:
    return lgamma(X);
  case Op::Hypot:
  case Op::Atan2:
    return libclc(Opcode, {X, Y});
  case Op::Asin:
  case Op::Atan:
  case Op::Erf:
  case Op::Expm1:
  case Op::Sin:
  case Op::Tan: {
    // In f64, libclc loses the sign of zero.
    Real Result = libclc(Opcode, X);
    return choose(X.isZero(), X, Result);
  }
  default:
    return libclc(Opcode, X);
  }
}

Value *weft::emitFloatOp(IRBuilder<> &B, Op Opcode, DType Type,
                         ArrayRef<Value *> Operands, bool Strict) {
  Real X{&B, Operands.front()}, Y{&B, Operands.back()};
  switch (Opcode) {
  case Op::Equal:
    return B.CreateFCmpOEQ(X.V, Y.V);
  case Op::NotEqual:
    return B.CreateFCmpUNE(X.V, Y.V);
  case Op::Less:
    return B.CreateFCmpOLT(X.V, Y.V);
  case Op::LessEqual:
    return B.CreateFCmpOLE(X.V, Y.V);
  case Op::Div:
    if (auto *Known = dyn_cast<ConstantFP>(Y.V);
        Known && Known->getValue().getExactInverse(nullptr))
      return (X * (Y.number(1) / Y)).V;
    break;
  default:
    break;
  }
  if (!Strict && X.isF32())
    if (std::optional<Real> Short = emitShortForm(Opcode, Type, X, Y))
      return Short->V;
  for (auto [Known, Id] : Intrinsics)
    if (Known == Opcode)
      return B.CreateIntrinsic(X.V->getType(), Id, Operands);
  return emitAccurateForm(Opcode, X, Y).V;
}

Value *weft::emitFaithfulQuotient(IRBuilder<> &B, Value *X, Value *Y) {
  return faithfulQuotient({&B, X}, {&B, Y}).V;
}

Value *weft::emitApproximateQuotient(IRBuilder<> &B, Value *X, Value *Y) {
  return approximateQuotient({&B, X}, {&B, Y}).V;
}

Value *weft::emitFlushedExp(IRBuilder<> &B, Value *X) {
  return ex2(Real{&B, X} * log2e).V;
}
