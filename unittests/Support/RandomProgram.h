//===- RandomProgram.h - Seeded programs for property tests ---------------===//
#ifndef WEFT_UNITTESTS_SUPPORT_RANDOMPROGRAM_H
#define WEFT_UNITTESTS_SUPPORT_RANDOMPROGRAM_H

#include "weft/Support/Guards.h"
#include "weft/Trace/Module.h"

namespace weft {
/// The pieces of a .weft file, which a shrinker can take away one by one.
struct ProgramText {
  struct Definition {
    std::string Name, Text;
  };
  /// Name: Text, and Name = Text.
  std::vector<Definition> Parameters, Statements;
  std::vector<std::string> Results;
  std::optional<std::vector<std::string>> Schedule;
  /// Values for the symbols that meet the requirements.
  SymbolValues Sizes;

  /// Each command of the schedule takes a line, and the last line is its '}'.
  std::string str() const;
};

/// The names and numbers in \p Text.
SmallVector<StringRef> wordsOf(StringRef Text);

/// A valid program over all primitives, types and layouts, with awkward sizes.
/// With \p Scheduled it is small, and has a schedule that may not be valid.
ProgramText randomProgram(uint64_t Seed, bool Scheduled = false);
/// The same around matmuls, sums of group sums and attention, with their usual
/// neighbours. The schedule is one for a matrix instruction.
ProgramText randomProducts(uint64_t Seed, bool Scheduled = false);
} // namespace weft

#endif // WEFT_UNITTESTS_SUPPORT_RANDOMPROGRAM_H
