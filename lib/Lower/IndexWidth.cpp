//===- IndexWidth.cpp - Whether a kernel's indices fit 32 bits ------------===//
// Small tensors are not enough. An idle iteration can take an index far beyond
// its tensor, and so can arithmetic on sizes, as in `N * 90 / 100`.

#include "KernelBuilder.h"

using namespace weft;

static Expr extreme(const Expr &E, bool Upper);

static Expr extreme(const Term &Of, bool Upper) {
  const Atom &A = *Of.Of;
  if (Expr Alone = Expr::of({1, Of.Of}); Alone.isUniform())
    return Alone;
  ArrayRef<Expr> X = A.Operands;
  switch (A.Kind) {
  case Atom::Variable:
    return Upper ? extreme(X[0], true) - 1 : 0;
  case Atom::Mod:
    return Upper ? extreme(X[1], true) - 1 : 0;
  case Atom::Div:
    return extreme(X[0], Upper) / X[1];
  case Atom::Min:
  case Atom::Max:
    return A.apply({extreme(X[0], Upper), extreme(X[1], Upper)});
  default:
    Expr Largest = 1;
    for (const Expr &Factor : X)
      Largest = Largest *
                (Factor.min() >= 0
                     ? extreme(Factor, true)
                     : maximum(extreme(Factor, true), -extreme(Factor, false)));
    return Upper ? Largest : A.Lowest >= 0 ? 0 : -Largest;
  }
}

/// A bound on \p E over all threads and iterations, in terms of the sizes.
static Expr extreme(const Expr &E, bool Upper) {
  Expr Total = E.constant();
  for (const Term &T : E.terms())
    Total = Total + extreme(T, Upper == (T.Coefficient > 0)) * T.Coefficient;
  return Total;
}

void lower::KernelBuilder::fitIndices(const Expr &E, bool IsAddress) {
  // Limits are rounded to this, so that the points of a loop share a guard.
  constexpr int64_t Grain = limits::NarrowIndex / 16;
  Code.WideIndices |=
      std::abs(E.constant()) > (IsAddress ? limits::NarrowIndex : INT32_MAX);
  if (Code.WideIndices)
    return;
  for (const Term &T : E.terms())
    if (T.Of->Kind > Atom::Variable)
      for (const Expr &Operand : T.Of->arguments())
        fitIndices(Operand);
  if (IsAddress)
    return;

  // A comparison takes the constant apart from the terms.
  for (int Sign : {1, -1}) {
    int64_t Constant = Sign * E.constant(),
            Limit = INT32_MAX - std::max<int64_t>(Constant, 0);
    if ((Sign > 0 ? E.max() : -E.min()) <= Limit + Constant)
      continue;
    Expr Reach = extreme(E - E.constant(), Sign > 0) * Sign;
    Limit = llvm::divideFloorSigned(Limit - Reach.constant(), Grain) * Grain;
    Condition Fits = Condition::lessEqual(Reach - Reach.constant(), Limit);
    Code.WideIndices |= Fits.Value.overflowed();
    if (!llvm::is_contained(NarrowIf, Fits)) {
      NarrowIf.push_back(Fits);
      Code.WideIndices |=
          !S.sizes().holds(Fits) || S.sizes().isUnconstrained(Fits.Value);
    }
  }
}
