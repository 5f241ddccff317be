//===- weft/Trace/Guards.h - Sizes, and what was relied on ----------------===//
#ifndef WEFT_TRACE_GUARDS_H
#define WEFT_TRACE_GUARDS_H

#include "weft/Trace/Expr.h"
#include <map>
#include <vector>

namespace weft {
using SymbolValues = std::map<std::string, int64_t, std::less<>>;

/// The sizes that a compilation is tuned for. Whatever it relies on is
/// recorded here, and the launcher checks exactly that.
class Guards {
public:
  /// Stands in for a symbol that has no value.
  static constexpr int64_t DefaultHint = 4096;

  explicit Guards(SymbolValues Hints = {}) : Hints(std::move(Hints)) {}

  /// The value at the tuned-for sizes. Speed may depend on it, results not.
  int64_t hint(const Expr &E) const;
  bool hint(const Condition &C) const;
  /// Whether \p C holds at the tuned-for sizes. Records the answer.
  bool test(const Condition &C);
  /// Records \p C.
  void assume(const Condition &C);
  /// Whether \p C follows from what has been recorded.
  bool implies(const Condition &C) const;
  /// \p E, with the symbols that can have only one value replaced by it.
  Expr fold(const Expr &E) const;
  /// \p E, simplified with what has been recorded about its symbols.
  Expr refine(const Expr &E) const;
  ArrayRef<Condition> conditions() const { return Conditions; }

private:
  struct Facts {
    int64_t Min = 0, Max = Expr::Infinity, Multiple = 1;
  };
  SymbolValues Hints;
  std::map<std::string, Facts, std::less<>> Known;
  std::vector<Condition> Conditions;
};
} // namespace weft

#endif // WEFT_TRACE_GUARDS_H
