//===- Fit.cpp - Least squares over the compiler's own cost model ---------===//
// The unknowns are the logarithms of the coefficients over their built-in
// values, so each keeps its sign and all have one scale. Gauss-Newton steps
// with numerical derivatives minimise the residuals.
#include "Fit.h"
#include <cmath>
#include <numeric>

using namespace weft;
using namespace weft::fit;
using Vector = std::vector<double>;

/// A program's mean error has this weight, beside 1 for the errors that remain
/// without it. It matters only for the decision to cut a kernel.
constexpr double MeanWeight = 0.05;
/// This weight holds coefficients that the data say little about in place.
constexpr double PriorWeight = 0.003;
/// A tiling's weight falls with this power of its time, since an error matters
/// most among the fastest.
constexpr double SlownessPower = 4;

ArrayRef<Parameter> fit::parameters() {
  static constexpr Parameter All[] = {
#define FITTED(Name, Value) {#Name, &Coefficients::Name},
#define FIXED(Name, Value)
#include "weft/AutoSchedule/Coefficients.def"
  };
  return All;
}

static double innerProduct(const Vector &A, const Vector &B) {
  return std::inner_product(A.begin(), A.end(), B.begin(), 0.0);
}

/// Returns log(estimated / measured) for each sample.
static Vector errorsOf(const Sweep &S, CostModel &Model) {
  Vector Errors;
  for (auto [C, Micros] : S.Samples) {
    Model.estimate(C);
    Errors.push_back(std::log(C.Micros / Micros));
  }
  return Errors;
}

Score fit::score(const Sweep &S, const Coefficients &K) {
  CostModel Model(*S.Problem, K);
  Vector Errors = errorsOf(S, Model);
  double Mean = std::reduce(Errors.begin(), Errors.end()) / Errors.size(),
         Squared = innerProduct(Errors, Errors) / Errors.size();
  Score Result = {Squared, Squared - Mean * Mean, 0, false};
  llvm::StringMap<double> Measured;
  for (const Sweep::Sample &One : S.Samples)
    Measured[nameOf(One.C)] = One.Micros;
  for (const Tiling &C : enumerateTilings(*S.Problem, K)) {
    if (double Micros = Measured.lookup(nameOf(C))) {
      Result.Regret = Micros / S.best();
      return Result;
    }
    Result.Unmeasured = true;
  }
  // Coefficients that rank no measured tiling highly get the worst time.
  Result.Regret =
      std::ranges::max(S.Samples, {}, &Sweep::Sample::Micros).Micros / S.best();
  return Result;
}

namespace {
class Objective {
public:
  explicit Objective(ArrayRef<const Sweep *> Training);
  const Coefficients &coefficientsAt(const Vector &Point);
  Vector residualsAt(const Vector &Point);

private:
  ArrayRef<const Sweep *> Training;
  /// The models refer to these, and keep what they know of the accesses.
  Coefficients K;
  std::deque<CostModel> Models;
  /// Those of each program's samples add up to 1.
  std::vector<Vector> Weights;
};
} // namespace

Objective::Objective(ArrayRef<const Sweep *> Training) : Training(Training) {
  for (const Sweep *S : Training) {
    Models.emplace_back(*S->Problem, K);
    Vector &Own = Weights.emplace_back();
    for (const Sweep::Sample &One : S->Samples)
      Own.push_back(std::pow(One.Micros, -SlownessPower));
    double Sum = std::reduce(Own.begin(), Own.end());
    for (double &Weight : Own)
      Weight /= Sum;
  }
}

const Coefficients &Objective::coefficientsAt(const Vector &Point) {
  K = {};
  for (auto [P, Logarithm] : llvm::zip_equal(parameters(), Point))
    K.*P.Value *= std::exp(Logarithm);
  return K;
}

Vector Objective::residualsAt(const Vector &Point) {
  coefficientsAt(Point);
  Vector Residuals;
  for (auto [S, Model, Own] : llvm::zip_equal(Training, Models, Weights)) {
    Vector Errors = errorsOf(*S, Model);
    double Mean = innerProduct(Errors, Own);
    for (auto [Off, Weight] : llvm::zip_equal(Errors, Own))
      Residuals.push_back(std::sqrt(Weight) * (Off - Mean));
    Residuals.push_back(std::sqrt(MeanWeight) * Mean);
  }
  for (double Logarithm : Point)
    Residuals.push_back(std::sqrt(PriorWeight) * Logarithm);
  return Residuals;
}

/// Returns the X for which the \p Columns times X come nearest to \p Goal. The
/// prior makes the normal equations positive definite, so they need no
/// pivoting.
static Vector leastSquares(const std::vector<Vector> &Columns,
                           const Vector &Goal) {
  size_t Size = Columns.size();
  std::vector<Vector> Rows(Size);
  for (auto [Row, Own] : llvm::zip_equal(Rows, Columns)) {
    for (const Vector &Other : Columns)
      Row.push_back(innerProduct(Own, Other));
    Row.push_back(innerProduct(Own, Goal));
  }
  for (size_t Pivot = 0; Pivot < Size; ++Pivot)
    for (size_t I = 0; I < Size; ++I) {
      double Multiple = I == Pivot ? 0 : Rows[I][Pivot] / Rows[Pivot][Pivot];
      for (size_t J = Pivot; J <= Size; ++J)
        Rows[I][J] -= Multiple * Rows[Pivot][J];
    }
  Vector X;
  for (auto [I, Row] : llvm::enumerate(Rows))
    X.push_back(Row.back() / Row[I]);
  return X;
}

Coefficients fit::fitCoefficients(ArrayRef<const Sweep *> Training) {
  constexpr unsigned Iterations = 8, Halvings = 8;
  constexpr double Delta = 1e-3;
  Objective Loss(Training);
  Vector Point(parameters().size()), Residuals = Loss.residualsAt(Point);
  for (unsigned I = 0; I < Iterations; ++I) {
    std::vector<Vector> Slopes;
    for (size_t J = 0; J < Point.size(); ++J) {
      Vector Near = Point;
      Near[J] += Delta;
      Slopes.push_back(Loss.residualsAt(Near));
      for (auto [Slope, Here] : llvm::zip_equal(Slopes.back(), Residuals))
        Slope = (Slope - Here) / Delta;
    }
    // The step is halved until it improves the fit.
    Vector Step = leastSquares(Slopes, Residuals);
    for (unsigned J = 0; J < Halvings; ++J) {
      Vector Next = Point;
      for (auto [Logarithm, Change] : llvm::zip_equal(Next, Step))
        Logarithm -= Change / (1 << J);
      Vector There = Loss.residualsAt(Next);
      if (innerProduct(There, There) < innerProduct(Residuals, Residuals)) {
        Point = Next;
        Residuals = There;
        break;
      }
    }
  }
  return Loss.coefficientsAt(Point);
}
