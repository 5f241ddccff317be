//===- Fit.h - Fits the cost model to measured times ----------------------===//
#ifndef WEFT_TOOLS_WEFT_FIT_FIT_H
#define WEFT_TOOLS_WEFT_FIT_FIT_H

#include "weft/AutoSchedule/CostModel.h"
#include "llvm/ADT/StringMap.h"
#include <deque>

namespace weft::fit {
/// The measured tilings of one program.
struct Sweep {
  std::string Name;
  Target T;
  /// The parts of the tiling problem, which only refers to them.
  Fragment F;
  std::optional<Frame> Loops;
  Guards Sizes;
  std::optional<TilingProblem> Problem;

  struct Sample {
    Tiling C;
    double Micros;
  };
  std::vector<Sample> Samples;

  /// Programs that differ only in their shapes are one family.
  StringRef family() const { return StringRef(Name).split('/').first; }
  double best() const;
};

struct Dataset {
  std::deque<Sweep> Sweeps;
  /// The programs with several tiling problems, whose times cannot be told
  /// apart, and the measured tilings that the search does not propose any more.
  unsigned SkippedPrograms = 0, StaleSamples = 0;

  /// Adds the contents of a file from `weft-bench --record`.
  Error read(StringRef Text);
};

/// The report's choice, without the estimates.
std::string nameOf(const Tiling &C);

struct Parameter {
  StringRef Name;
  double Coefficients::*Value;
};
/// The coefficients that a fit may change.
ArrayRef<Parameter> parameters();

/// Returns the coefficients that best predict \p Training, starting from the
/// built-in ones.
Coefficients fitCoefficients(ArrayRef<const Sweep *> Training);

/// How well some coefficients serve one program.
struct Score {
  /// The mean square of log(estimated / measured), and that of the same less
  /// its mean. Only the latter can change which tiling wins.
  double SquaredError, SquaredRankingError;
  /// The measured time of the model's choice over that of the best tiling.
  double Regret;
  /// Whether the model's real choice was never measured. Regret is then that of
  /// its choice among the measured tilings.
  bool Unmeasured;
};
Score score(const Sweep &S, const Coefficients &K);
} // namespace weft::fit

#endif // WEFT_TOOLS_WEFT_FIT_FIT_H
