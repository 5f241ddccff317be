//===- SortRow.cpp - Sorting elements that have error bounds --------------===//
#include "Estimate.h"

using namespace weft;
using namespace weft::trace;

using Real = long double;

namespace {
/// An element, and the range in which a kernel's value for it lies.
struct Ranked {
  Real Value, Low, High;
  uint64_t Position;
};
} // namespace

/// A finite number that sorts as the element does, in ascending order.
static Real rankOf(uint64_t Bits, DType Type) {
  constexpr Real BeyondDoubles = 1e400L;
  if (!isFloat(Type))
    return toWhole(Bits, Type);
  Real Value = decodeFloat(Bits, Type);
  return std::isnan(Value) ? 2 * BeyondDoubles
                           : std::clamp(Value, -BeyondDoubles, BeyondDoubles);
}

/// The n-th element of a kernel's row lies between the n-th of the lower bounds
/// and the n-th of the upper bounds.
static void boundValues(ArrayRef<Ranked> Sorted,
                        llvm::MutableArrayRef<Estimate> Row) {
  std::vector<Real> Lows, Highs;
  for (const Ranked &R : Sorted) {
    Lows.push_back(R.Low);
    Highs.push_back(R.High);
  }
  llvm::sort(Lows);
  llvm::sort(Highs);
  for (auto [E, R, Low, High] : llvm::zip_equal(Row, Sorted, Lows, Highs))
    E.Slack = std::max<double>(
        {E.Slack, double(R.Value - Low), double(High - R.Value)});
}

/// A position is undecided if its element could change places with another one.
/// That takes ranges that meet, of which at least one is more than a point.
static void boundPositions(ArrayRef<Ranked> Sorted,
                           llvm::MutableArrayRef<Estimate> Row) {
  for (int Side : {1, -1}) {
    Real Reach = -INFINITY, InexactReach = -INFINITY;
    for (size_t Step = 0; Step < Row.size(); ++Step) {
      size_t I = Side > 0 ? Step : Row.size() - 1 - Step;
      auto [Near, Far] =
          std::minmax({Side * Sorted[I].Low, Side * Sorted[I].High});
      if ((Near < Far ? Reach : InexactReach) >= Near)
        Row[I].Slack = Undecided;
      Reach = std::max(Reach, Far);
      if (Near < Far)
        InexactReach = std::max(InexactReach, Far);
    }
  }
}

std::vector<Estimate> trace::sortRow(const Node &N, DType Type,
                                     ArrayRef<Estimate> Row) {
  std::vector<Ranked> Sorted;
  bool Inexact = false;
  for (auto [Position, E] : llvm::enumerate(Row)) {
    if (E.Slack == Undecided)
      return std::vector<Estimate>(Row.size(), {0, Undecided});
    Real Value = rankOf(E.Bits, Type) * (N.Combine == Combiner::Max ? -1 : 1);
    Sorted.push_back({Value, Value - E.Slack, Value + E.Slack, Position});
    Inexact |= E.Slack != 0;
  }
  std::ranges::stable_sort(Sorted, {}, &Ranked::Value);
  std::vector<Estimate> Result;
  for (const Ranked &R : Sorted)
    Result.push_back(N.Bits ? Estimate{R.Position} : Row[R.Position]);
  if (Inexact)
    (N.Bits ? boundPositions : boundValues)(Sorted, Result);
  return Result;
}
