//===- Accumulator.cpp - Reductions with error bounds ---------------------===//
#include "Estimate.h"
#include <cfloat>

using namespace weft;
using namespace weft::trace;

static double greatestOf(DType T) {
  return T == DType::F64 ? DBL_MAX : FLT_MAX;
}
static double leastOf(DType T) { return T == DType::F64 ? DBL_MIN : FLT_MIN; }

/// The likely total error of \p Count roundings, in units of one rounding. They
/// mostly cancel, and the worst case would hide a missing element of a long
/// row.
static double driftOf(double Count) { return 8 + std::sqrt(Count) / 2; }

double trace::summationError(double Count, double Sum, double Magnitudes,
                             DType T) {
  // Equal terms round the same way each time, for as long as one thread adds.
  constexpr double LongestRun = 16384;
  double Likely = driftOf(Count) * Magnitudes +
                  std::min(Count, LongestRun) / 2 * std::fabs(Sum);
  // An fma does not round its product, so a subnormal term may differ by the
  // least subnormal number.
  return epsilonOf(T) / 2 * std::min(Likely, Count * Magnitudes) +
         Count * leastOf(T) * epsilonOf(T);
}

static bool seeksLeast(Combiner Combine) {
  return Combine == Combiner::Min || Combine == Combiner::ArgMin;
}

void Accumulator::addExtreme(const Estimate *Tuple) {
  DType T = Types[0];
  Estimate Loser = Tuple[0];
  Real Value =
      isFloat(T) ? decodeFloat(Loser.Bits, T) : Real(toWhole(Loser.Bits, T));
  if (seeksLeast(Combine))
    Value = -Value;
  bool Indexed = Combine == Combiner::ArgMin || Combine == Combiner::ArgMax;
  bool Ties = Value == Best || (std::isnan(Value) && std::isnan(Best));
  bool Wins = !Ties     ? Value > Best || std::isnan(Value)
              : Indexed ? toWhole(Tuple[1].Bits, Types[1]) <
                              toWhole(WinnerIndex.Bits, Types[1])
                        : !std::signbit(Value);
  if (Wins || Count == 1) {
    std::swap(Value, Best);
    std::swap(Loser, Winner);
    if (Indexed)
      WinnerIndex = Tuple[1];
  }
  Unknown |= Indexed && Tuple[1].Slack;
  Real &Rival = Loser.Slack ? InexactRival : ExactRival;
  Rival = std::max(Rival, Value + Loser.Slack);
}

Estimate Accumulator::extreme(unsigned Component) const {
  DType T = Types[Component];
  if (!Count) {
    double Identity = Component || seeksLeast(Combine) ? INFINITY : -INFINITY;
    return {T == DType::Bool ? Identity > 0
                             : fromReal(Identity, computeType(T))};
  }
  Real Least = Best - Winner.Slack;
  bool Contested = (InexactRival >= Least && std::isfinite(Least)) ||
                   (Winner.Slack && ExactRival >= Least);
  if (Component)
    return {WinnerIndex.Bits, Contested ? Undecided : 0};
  Estimate Result = Winner;
  if (Contested && isFloat(T))
    Result.Slack =
        std::max<double>({Winner.Slack, double(InexactRival - Best), DBL_MIN});
  else if (Contested)
    Result.Slack = Undecided;
  return castEstimate(Result, T, computeType(T));
}

void Accumulator::add(const Estimate *Tuple) {
  ++Count;
  DType T = Types[0];
  for (size_t I = 0; I < Types.size(); ++I)
    Unknown |= Tuple[I].Slack == Undecided;
  if (Combine >= Combiner::Min && Combine <= Combiner::ArgMax)
    return addExtreme(Tuple);
  if (!isFloat(T)) {
    Wrapped = Combine == Combiner::Sum ? Wrapped + Tuple[0].Bits
                                       : Wrapped * Tuple[0].Bits;
    Unknown |= Tuple[0].Slack != 0;
    return;
  }

  double X = decodeFloat(Tuple[0].Bits, T), Size = std::fabs(X),
         Slack = Tuple[0].Slack;
  switch (Combine) {
  case Combiner::Sum:
    Total += X;
    Magnitudes += std::isfinite(X) ? Size : 0;
    Slacks += Slack;
    Whole = Whole && X == std::floor(X);
    return;
  case Combiner::Prod:
    Total *= X;
    Slacks *= Size + Slack;
    Finite &= std::isfinite(X);
    if (std::isfinite(X) && Size + Slack > 1)
      Magnitudes *= Size + Slack;
    if (Size + Slack && Size - Slack < 1)
      Small *= std::max(Size - Slack, 0.0);
    return;
  case Combiner::Moments: {
    Real Mean = decodeFloat(Tuple[1].Bits, T), Gap = Mean - Total;
    Unknown |= Slack || Tuple[2].Slack || std::isinf(Mean) || X < 0;
    Deviations += decodeFloat(Tuple[2].Bits, T);
    if (!X)
      return;
    Deviations += Gap * Gap * Weight * X / (Weight + X);
    Total += Gap * X / (Weight += X);
    Magnitudes += X * std::fabs(Mean);
    Squares += X * Mean * Mean;
    Slacks += X * Tuple[1].Slack;
    SquaredSlacks += Real(X) * Tuple[1].Slack * Tuple[1].Slack;
    return;
  }
  default: {
    Real Old = Best;
    addExtreme(Tuple);
    if (X == -INFINITY)
      return;
    double Rescale = std::exp(double(Old - Best)),
           Scale = std::exp(double(X - Best));
    double Term = decodeFloat(Tuple[1].Bits, T);
    Total = Total * Rescale + Term * Scale;
    Magnitudes =
        Magnitudes * Rescale + (std::fabs(Term) + Tuple[1].Slack) * Scale;
    Slacks = Slacks * Rescale + Tuple[1].Slack * Scale;
    SquaredSlacks = std::max<Real>(SquaredSlacks, Slack * Slack);
    Weight += std::fabs(Term);
  }
  }
}

Estimate Accumulator::product() const {
  DType T = computeType(Types[0]);
  // In some order, part of the product may overflow or underflow.
  bool Underflows = Small < leastOf(T);
  if (Magnitudes > greatestOf(T) / 2 || (Underflows && !Finite))
    return around(Total, Undecided, T);
  if (!Finite || Count < 1)
    return {encodeFloat(Total, T)};
  return around(Total,
                Slacks * (1 + Count * epsilonOf(T)) - std::fabs(Total) +
                    Underflows * Magnitudes * leastOf(T),
                T);
}

Estimate Accumulator::moments(unsigned Component) const {
  DType T = computeType(Types[0]);
  Real Value = Component == 0 ? Weight : Component == 1 ? Total : Deviations;
  if (Component == 0 || !Weight)
    return around(Value, summationError(Count, Value, std::fabs(Value), T), T);
  if (std::isnan(Total))
    return {encodeFloat(NAN, T), Component == 2 && Count == 1 ? Undecided : 0};
  if (Squares > greatestOf(T) / 4)
    return around(Value, Undecided, T);
  double Drift = driftOf(Count) * epsilonOf(T) / 2;
  if (Component == 1)
    return around(Value,
                  (Slacks + Drift * Magnitudes +
                   summationError(Count, Total * Weight, Magnitudes, T)) /
                      Weight,
                  T);
  // Moving the values by a vector moves the root of their squared deviations
  // by no more than its length. An error in the mean is such a move.
  Real Move = std::sqrt(SquaredSlacks) + Drift * std::sqrt(Squares);
  return around(Value,
                Move * (2 * std::sqrt(std::fabs(Value)) + Move) +
                    2 * Drift * std::fabs(Value) +
                    summationError(Count, Value, std::fabs(Value), T),
                T);
}

Estimate Accumulator::result(unsigned Component, DType To) const {
  DType T = computeType(Types[Component]);
  Estimate Result;
  if (Combine == Combiner::MaxSumExp && Component) {
    double Rescaling =
        64 * epsilonOf(T) + std::expm1(2 * std::sqrt(double(SquaredSlacks)));
    double Error = Slacks + Magnitudes * Rescaling + Weight * leastOf(T) +
                   summationError(Count, Total, Magnitudes, T);
    Result = around(Total, std::isnan(Total) ? 0 : Error, T);
  } else if (Combine == Combiner::Moments) {
    Result = moments(Component);
  } else if (Combine > Combiner::Prod) {
    Result = extreme(Component);
  } else if (!isFloat(T)) {
    Result = {fromWhole(Wrapped, T)};
  } else if (Combine == Combiner::Prod) {
    Result = product();
  } else if (Magnitudes + Slacks > greatestOf(T) / 2) {
    Result = around(Total, Undecided, T);
  } else if (!std::isfinite(Total) ||
             (Whole && !Slacks && Magnitudes * epsilonOf(T) <= 2)) {
    // Small integers add exactly, but the sign of a zero is open.
    Result = {encodeFloat(Total, T), Total ? 0 : DBL_MIN};
  } else {
    Result = around(
        Total, Slacks + summationError(Count, Total, Magnitudes + Slacks, T),
        T);
  }
  if (Unknown)
    Result.Slack = Undecided;
  return castEstimate(Result, T, To);
}
