//===- Estimate.cpp - Error bounds of elementwise ops ---------------------===//
#include "Estimate.h"
#include <cfloat>

using namespace weft;
using namespace weft::trace;

/// \p Value, where a kernel has one in [Low, High], all rounded to the float
/// \p T.
static Estimate roundEstimate(double Value, double Low, double High, DType T) {
  Estimate Result{encodeFloat(Value, T)};
  if (std::isnan(Value) && std::isnan(Low) && std::isnan(High))
    return Result;
  for (double End : {Low, High})
    // Two zeros are no distance apart, but a sign can decide what follows.
    if (uint64_t Bits = encodeFloat(End, T); Bits != Result.Bits)
      Result.Slack =
          std::max({Result.Slack, distance(Bits, Result.Bits, T), DBL_MIN});
  return Result;
}

Estimate trace::around(double Value, double Error, DType T) {
  if (Error == Undecided || std::isnan(Error))
    return {encodeFloat(Value, T), Undecided};
  return roundEstimate(Value, Value - Error, Value + Error, T);
}

double trace::distance(uint64_t A, uint64_t B, DType T) {
  if (!isFloat(T))
    return std::fabs(double(toWhole(A, T) - toWhole(B, T)));
  double X = decodeFloat(A, T), Y = decodeFloat(B, T);
  if (X == Y || (std::isnan(X) && std::isnan(Y)))
    return 0;
  return std::isnan(X - Y) ? Undecided : std::fabs(X - Y);
}

Estimate trace::castEstimate(Estimate X, DType From, DType To) {
  Estimate Result{castBits(X.Bits, From, To)};
  if (!X.Slack)
    return Result;
  double Value = toReal(X.Bits, From), Low = Value - X.Slack,
         High = Value + X.Slack;
  if (!isFloat(From)) {
    // A double holds small integers exactly, and a bool is no more than 0 or 1.
    Low = std::max<double>(Low, rangeOf(From).first);
    High = std::min<double>(High, rangeOf(From).second);
    if (std::max(-Low, High) > 0x1p53 ||
        (isInteger(To) &&
         (Low < rangeOf(To).first || High > rangeOf(To).second)))
      return {Result.Bits, Undecided};
  } else if (X.Slack == Undecided && To != DType::Bool) {
    return {Result.Bits, Undecided};
  }
  if (isFloat(To))
    return roundEstimate(Value, Low, High, To);
  if (To == DType::Bool)
    return {Result.Bits, Low > 0 || High < 0 ? 0 : Undecided};
  for (double End : {Low, High})
    Result.Slack =
        std::max(Result.Slack, distance(fromReal(End, To), Result.Bits, To));
  return Result;
}

/// In units in the last place, at least what docs/numerics.md allows \p N.
static double ulpsOf(const Node &N) {
  Op O = N.Opcode;
  // A product may enter a reduction unrounded, as part of an fma.
  if (O == Op::Mul)
    return 1;
  if (O == Op::Rsqrt || (O == Op::Div && N.Bits))
    return 4;
  return O == Op::Pow || (O >= Op::Exp && O != Op::NextAfter) ? 10 : 0;
}

/// What a kernel's \p Value of \p N may be off by, before it is rounded to \p
/// T.
static double ownError(const Node &N, DType T, const double *X, double Value) {
  Op O = N.Opcode;
  bool Double = T == DType::F64;
  double Ulps = ulpsOf(N), Unit = std::fabs(Value),
         Least = Double ? DBL_MIN : FLT_MIN;
  if (!std::isfinite(Value) || (!Value && O != Op::Lgamma))
    return 0;
  if (O == Op::Exp && N.Bits && Unit < 2 * Least)
    return Unit;
  switch (O) {
  case Op::Mul:
    if (computeType(T) != T ||
        (Double ? !std::fma(X[0], X[1], -Value) : float(Value) == Value))
      return 0;
    if (!Double && Unit > FLT_MAX)
      return Undecided;
    break;
  case Op::FloorDiv:
  case Op::TruncDiv:
    // A quotient with hardly any fraction bits may round before it is cut.
    return Unit * epsilonOf(T) > 0.125 ? 4 * Unit * epsilonOf(T) : 0;
  case Op::Exp:
  case Op::Expm1:
  case Op::Sigmoid:
  case Op::Silu:
    Ulps += 2 * std::min(std::fabs(X[0]), 750.0);
    break;
  case Op::Gelu:
    Unit = std::fabs(X[0]);
    break;
  case Op::Lgamma:
    Unit = std::max(Unit, X[0] < 0 ? 16.0 : 0);
    break;
  default:
    break;
  }
  return Ulps * epsilonOf(T) * std::max(Unit, Least);
}

/// Whether \p O can take values within its operands' ranges that are not
/// bounded by its values at their ends and their middle.
static bool isErratic(Op O, const double *X, const Estimate *Operands) {
  double R = Operands[0].Slack, S = Operands[1].Slack;
  auto NearZero = [&](unsigned I) {
    return Operands[I].Slack && std::fabs(X[I]) <= Operands[I].Slack;
  };
  switch (O) {
  case Op::Reciprocal:
    return NearZero(0);
  case Op::Div:
  case Op::FloorDiv:
  case Op::TruncDiv:
    return NearZero(1);
  case Op::Remainder:
  case Op::Fmod: {
    double A = std::fabs(X[0]), B = std::fabs(X[1]);
    return A <= R || B <= S ||
           std::floor((A - R) / (B + S) * (1 - 4 * DBL_EPSILON)) !=
               std::floor((A + R) / (B - S) * (1 + 4 * DBL_EPSILON));
  }
  case Op::Pow:
    return NearZero(0) || (S && X[0] <= 0);
  case Op::Atan2:
    return NearZero(0) && X[1] <= S;
  case Op::Equal:
  case Op::NotEqual:
    return std::fabs(X[0] - X[1]) <= R + S;
  case Op::Tan:
    return R > 1 || std::tan(X[0] - R) > std::tan(X[0] + R);
  case Op::Lgamma:
    return R > 0.1 || (X[0] <= R && std::ceil(X[0] - R) <= X[0] + R);
  case Op::Asin:
  case Op::Acos:
  case Op::Atanh:
    return R >= 1;
  default:
    return false;
  }
}

static Estimate estimateReal(const Node &N, DType T, const Estimate *Operands,
                             bool Bound) {
  Op O = N.Opcode;
  double X[3] = {}, Widest = 0;
  unsigned Inexact = 0;
  for (unsigned I = 0; I < N.Operands.size(); ++I) {
    X[I] = decodeFloat(Operands[I].Bits, T);
    Inexact |= unsigned(Operands[I].Slack != 0) << I;
    Widest = std::max(Widest, Operands[I].Slack);
  }
  auto Evaluate = [&](const double *At) {
    if (O == Op::Fma && N.Bits)
      return roundTo(At[0] * At[1], T) + At[2];
    return evaluateReal(O, T, At[0], At[1], At[2]);
  };
  double Value = Evaluate(X);
  bool Compares = N.Type == DType::Bool;
  auto With = [&](double Slack) {
    return Estimate{fromReal(Value, N.Type), Slack};
  };
  if (!Bound ||
      (Compares && N.Operands[0] == N.Operands[1] && Widest != Undecided))
    return With(0);
  if (Widest == Undecided || (Inexact && isErratic(O, X, Operands)) ||
      (O == Op::CopySign && std::isnan(X[1])))
    return With(Undecided);

  double Low = Value, High = Value;
  if (Inexact &&
      (O == Op::Sin || O == Op::Cos || O == Op::Silu || O == Op::Gelu)) {
    // None of these has a slope above 1.13.
    Low -= 1.13 * Widest;
    High += 1.13 * Widest;
  } else if (Inexact) {
    // Each subset of the inexact operands takes its upper ends.
    for (unsigned Upper = Inexact, Done = false; !Done;
         Done = !Upper, Upper = (Upper - 1) & Inexact) {
      double Y[3] = {X[0], X[1], X[2]};
      for (unsigned I = 0; I < 3; ++I)
        if (Inexact >> I & 1)
          Y[I] = roundTo(X[I] + (Upper >> I & 1 ? 1 : -1) * Operands[I].Slack,
                         computeType(T));
      double End = Evaluate(Y);
      if (std::isnan(End) != std::isnan(Value))
        return With(Undecided);
      Low = End < Low || (End == Low && std::signbit(End)) ? End : Low;
      High = End > High || (End == High && !std::signbit(End)) ? End : High;
    }
  }
  if (Compares)
    return With(Low == High ? 0 : Undecided);
  if (double Error =
          ownError(N, T, X, std::fabs(Low) > std::fabs(High) ? Low : High)) {
    Low -= Error;
    High += Error;
  }
  return roundEstimate(Value, Low, High, T);
}

bool trace::addsSlack(const Node &N, DType From) {
  return isFloat(From) &&
         (ulpsOf(N) || llvm::is_contained({Op::Bitcast, Op::CopySign,
                                           Op::FloorDiv, Op::TruncDiv},
                                          N.Opcode));
}

Estimate trace::estimateElement(const Node &N, DType From,
                                const Estimate *Operands, bool Bound) {
  const Estimate &A = Operands[0], &B = Operands[1];
  switch (N.Opcode) {
  case Op::Copy:
    return A;
  case Op::Cast:
    return castEstimate(A, From, N.Type);
  case Op::Bitcast:
    // Which NaN an op gives is not specified.
    return {A.Bits, A.Slack || (Bound && std::isnan(toReal(A.Bits, From)))
                        ? Undecided
                        : 0};
  case Op::Select: {
    Estimate Taken = Operands[A.Bits ? 1 : 2], Other = Operands[A.Bits ? 2 : 1];
    if (A.Slack && (Other.Slack || Other.Bits != Taken.Bits))
      Taken.Slack =
          std::max({Taken.Slack, DBL_MIN,
                    distance(Taken.Bits, Other.Bits, From) + Other.Slack});
    return Taken;
  }
  default:
    if (isFloat(From))
      return estimateReal(N, From, Operands, Bound);
    return {fromWhole(evaluateWhole(N.Opcode, From, toWhole(A.Bits, From),
                                    toWhole(B.Bits, From)),
                      N.Type),
            A.Slack || B.Slack ? Undecided : 0};
  }
}
