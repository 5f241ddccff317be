//===- Ops.cpp - Names and meanings of ops --------------------------------===//
#include "weft/Trace/Scalar.h"
#include "llvm/Support/ErrorHandling.h"
#include <algorithm>
#include <cmath>
#include <numbers>

using namespace weft;
using namespace weft::trace;

namespace {
struct Primitive {
  llvm::StringLiteral Name;
  TypeRule Rule = TypeRule::Own;
  unsigned Cost = 0;
};
} // namespace

static constexpr Primitive Primitives[] = {
#define ELEMENTWISE(Id, Name, Arity, Rule, Cost, ...)                          \
  {Name, TypeRule::Rule, Cost},
#define STRUCTURAL(Id, Name) {Name},
#include "weft/Trace/Ops.def"
};

llvm::StringRef weft::nameOf(Op O) { return Primitives[unsigned(O)].Name; }
unsigned weft::costOf(Op O) { return Primitives[unsigned(O)].Cost; }
TypeRule trace::typeRuleOf(Op O) { return Primitives[unsigned(O)].Rule; }

namespace {
enum Identity { Zero, One, Lowest, Highest };
struct CombinerRow {
  llvm::StringLiteral Name;
  Op Scalar, OnBools;
  std::initializer_list<Identity> Identities;
};
} // namespace

static constexpr CombinerRow Combiners[] = {
#define COMBINER(Id, Name, Scalar, OnBools, ...)                               \
  {Name, Op::Scalar, Op::OnBools, {__VA_ARGS__}},
#include "weft/Trace/Ops.def"
};

llvm::StringRef weft::nameOf(Combiner C) { return Combiners[unsigned(C)].Name; }

unsigned weft::componentsOf(Combiner C) {
  return Combiners[unsigned(C)].Identities.size();
}

Op weft::scalarOpOf(Combiner C, DType Type) {
  const CombinerRow &Row = Combiners[unsigned(C)];
  return Type == DType::Bool ? Row.OnBools : Row.Scalar;
}

uint64_t weft::identityBits(Combiner C, unsigned Component, DType Type) {
  Identity Which = Combiners[unsigned(C)].Identities.begin()[Component];
  if (Which <= One)
    return fromWhole(Which == One, Type);
  // The type f8e4m3 has no infinity.
  if (double Most = Type == DType::F8E4M3 ? 448 : INFINITY; isFloat(Type))
    return encodeFloat(Which == Lowest ? -Most : Most, Type);
  auto [Least, Most] = rangeOf(Type);
  return fromWhole(Which == Lowest ? Least : Most, Type);
}

std::pair<Wide, Wide> trace::rangeOf(DType T) {
  Wide Count = T == DType::Bool ? 2 : Wide(1) << sizeOf(T) * 8;
  Wide Least = isSigned(T) ? -Count / 2 : 0;
  return {Least, Least + Count - 1};
}

Wide trace::toWhole(uint64_t Bits, DType T) {
  unsigned Unused = 64 - sizeOf(T) * 8;
  return isSigned(T) ? Wide(int64_t(Bits << Unused) >> Unused) : Wide(Bits);
}

double trace::toReal(uint64_t Bits, DType T) {
  return isFloat(T)    ? decodeFloat(Bits, T)
         : isSigned(T) ? double(int64_t(toWhole(Bits, T)))
                       : double(Bits);
}

uint64_t trace::fromWhole(Wide Value, DType T) {
  if (isFloat(T))
    return encodeFloat(T == DType::F64 ? double(Value) : float(Value), T);
  if (T == DType::Bool)
    return Value != 0;
  return uint64_t(Value) & (UINT64_MAX >> (64 - sizeOf(T) * 8));
}

uint64_t trace::fromReal(double Value, DType T) {
  if (isFloat(T))
    return encodeFloat(Value, T);
  if (T == DType::Bool)
    return Value != 0;
  auto [Least, Most] = rangeOf(T);
  Wide Whole = std::isnan(Value) ? 0 : Wide(std::clamp(Value, -0x1p65, 0x1p65));
  return fromWhole(std::clamp(Whole, Least, Most), T);
}

uint64_t trace::castBits(uint64_t Bits, DType From, DType To) {
  if (From == To)
    return Bits;
  return isFloat(From) ? fromReal(decodeFloat(Bits, From), To)
                       : fromWhole(toWhole(Bits, From), To);
}

double trace::roundTo(double Value, DType T) {
  if (T == DType::F32 || T == DType::F64)
    return T == DType::F32 ? float(Value) : Value;
  return toReal(fromReal(Value, T), T);
}

static double fused(double A, double B, double C, DType T) {
  return T == DType::F64 ? std::fma(A, B, C) : std::fmaf(A, B, C);
}

static double greaterOf(double A, double B) {
  return std::isnan(A) || A > B || (A == B && std::signbit(B)) ? A : B;
}

static double floorRemainder(double A, double B) {
  double Rest = std::fmod(A, B);
  return std::copysign(Rest != 0 && (Rest < 0) != (B < 0) ? Rest + B : Rest, B);
}

static double floorDivide(double A, double B) {
  if (B == 0)
    return A / B;
  double Rest = std::fmod(A, B);
  double Quotient =
      std::rint((A - Rest) / B) - (Rest != 0 && (Rest < 0) != (B < 0));
  return Quotient == 0 ? std::copysign(0, A / B) : Quotient;
}

static double nextAfter(double A, double B, DType T) {
  if (std::isnan(A) || std::isnan(B) || A == B)
    return std::isnan(A) ? A : B;
  if (A == 0)
    return std::copysign(decodeFloat(1, T), B);
  return decodeFloat(encodeFloat(A, T) + ((A < B) == (A > 0) ? 1 : -1), T);
}

/// Unlike lgamma(), writes no global.
static double logGamma(double A) {
  int Sign = 0;
  return lgamma_r(A, &Sign);
}

double trace::evaluateReal(Op O, DType T, double A, double B, double C) {
  using namespace std;
  switch (O) {
#define ELEMENTWISE(Id, Name, Arity, Rule, Cost, Real, ...)                    \
  case Op::Id:                                                                 \
    return Real;
#include "weft/Trace/Ops.def"
  default:
    llvm_unreachable("not an elementwise op");
  }
}

static Wide multiply(Wide A, Wide B) { return __uint128_t(A) * __uint128_t(B); }

static Wide floorRemainder(Wide A, Wide B) {
  Wide Rest = A % B;
  return Rest && (Rest < 0) != (B < 0) ? Rest + B : Rest;
}

static Wide power(Wide Base, Wide Exponent) {
  if (Exponent < 0)
    return Base == 1 || Base == -1 ? power(Base, -Exponent) : 0;
  Wide Result = 1;
  for (; Exponent; Exponent >>= 1, Base = multiply(Base, Base))
    if (Exponent & 1)
      Result = multiply(Result, Base);
  return Result;
}

/// A shift by 64 leaves nothing of any type.
static unsigned shiftCount(Wide Count) {
  return Count < 0 || Count > 64 ? 64 : Count;
}

Wide trace::evaluateWhole(Op O, DType T, Wide A, Wide B) {
  using std::max, std::min;
  switch (O) {
#define ELEMENTWISE(Id, Name, Arity, Rule, Cost, Real, Whole, ...)             \
  case Op::Id:                                                                 \
    return Whole;
#include "weft/Trace/Ops.def"
  default:
    llvm_unreachable("not an elementwise op");
  }
}
