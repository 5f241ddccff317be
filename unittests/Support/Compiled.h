//===- Compiled.h - What the compiler decides for a program ---------------===//
#ifndef WEFT_UNITTESTS_SUPPORT_COMPILED_H
#define WEFT_UNITTESTS_SUPPORT_COMPILED_H

#include "Support/RunProgram.h"

namespace weft {
/// The module in \p Text. What goes wrong fails the test.
Module parsed(StringRef Text);

/// A function whose statements start on line 2.
std::string program(StringRef Inputs, StringRef Body);
/// \p Function with a schedule block. Statements may be separated by "; ".
std::string scheduled(StringRef Function, StringRef Commands);

Expected<Compilation> tryCompile(StringRef Text,
                                 const RunOptions &Options = {});

/// A program that is compiled but not run. If it is refused the test fails, and
/// all answers are empty.
class Compiled {
public:
  explicit Compiled(StringRef Text, const RunOptions &Options = {});

  const LaunchPlan &plan() const { return Plan; }
  size_t launches() const { return Plan.Launches.size(); }
  std::string emit(StringRef Stage) const;
  /// The report's entry at a path such as "kernels/0/block", as JSON.
  std::string report(const llvm::Twine &Path) const;
  /// Where the first kernel keeps \p Tensor, such as "8 in register".
  std::string storage(StringRef Tensor) const;

private:
  std::optional<Compilation> Done;
  LaunchPlan Plan;
};

/// checkProgram(), which also checks that the printed schedule gives the same
/// code.
Counters checkRoundTrip(StringRef Text, const RunOptions &Options = {});
} // namespace weft

#endif // WEFT_UNITTESTS_SUPPORT_COMPILED_H
