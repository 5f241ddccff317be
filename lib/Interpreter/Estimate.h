//===- Estimate.h - Elements with error bounds ----------------------------===//
// A kernel may differ from exact arithmetic by what docs/numerics.md allows.
// Carrying that allowance along with each element tells a wrong result from an
// unlucky one, also after cancellation and at discontinuities.
#ifndef WEFT_LIB_INTERPRETER_ESTIMATE_H
#define WEFT_LIB_INTERPRETER_ESTIMATE_H

#include "weft/Trace/Graph.h"
#include "weft/Trace/Scalar.h"
#include <cmath>

namespace weft::trace {
struct Estimate {
  uint64_t Bits = 0;
  /// How far a correct kernel's value can be from that of Bits. Undecided
  /// admits anything, NaN too.
  double Slack = 0;
};
constexpr double Undecided = INFINITY;

/// The spacing of the numbers just above 1 in the type that \p T computes in.
constexpr double epsilonOf(DType T) {
  return T == DType::F64 ? 0x1p-52 : 0x1p-23;
}

/// \p Value, where a kernel has one within \p Error of it, all rounded to the
/// float \p T. An error of NaN leaves it undecided.
Estimate around(double Value, double Error, DType T);
Estimate castEstimate(Estimate X, DType From, DType To);
/// How far apart two values are: 0 for two NaNs, and Undecided for one.
double distance(uint64_t A, uint64_t B, DType T);

/// One element of \p N, which is neither Custom nor WrapIndex. \p From is the
/// type of its last operand. Without \p Bound, the slack is 0.
Estimate estimateElement(const Node &N, DType From, const Estimate *Operands,
                         bool Bound);
/// Whether \p N can have slack when its operands have none.
bool addsSlack(const Node &N, DType From);

/// What the order of \p Count additions in the float type \p T can change,
/// given their sum and the sum of their magnitudes.
double summationError(double Count, double Sum, double Magnitudes, DType T);

/// One row of the sort \p N, whose operand has \p Type, whatever its count.
std::vector<Estimate> sortRow(const Node &N, DType Type,
                              ArrayRef<Estimate> Row);

/// Combines tuples, more precisely than any kernel and in no order that
/// matters.
class Accumulator {
public:
  /// \p Types are those of the components.
  Accumulator(Combiner Combine, ArrayRef<DType> Types)
      : Combine(Combine), Types(Types) {}
  void add(const Estimate *Tuple);
  Estimate result(unsigned Component, DType To) const;

private:
  using Real = long double;
  void addExtreme(const Estimate *Tuple);
  Estimate extreme(unsigned Component) const;
  Estimate product() const;
  Estimate moments(unsigned Component) const;

  Combiner Combine;
  ArrayRef<DType> Types;
  int64_t Count = 0;
  bool Unknown = false;

  // Of the terms of a sum. For a product they are instead the value, that of
  // the factors above 1 and below 1, and that of the upper bounds.
  Real Total = Combine == Combiner::Prod, Magnitudes = Total, Small = 1,
       Slacks = Total;
  bool Whole = true, Finite = true;
  uint64_t Wrapped = Combine == Combiner::Prod;

  // Of moments: the count, the sum of squared deviations, and of squared values
  // and slacks.
  Real Weight = 0, Deviations = 0, Squares = 0, SquaredSlacks = 0;

  // Of an extreme, negated for a minimum: the winner, and the most that the
  // exact and the inexact losers can be.
  Estimate Winner, WinnerIndex;
  Real Best = -INFINITY, ExactRival = -INFINITY, InexactRival = -INFINITY;
};
} // namespace weft::trace

#endif // WEFT_LIB_INTERPRETER_ESTIMATE_H
