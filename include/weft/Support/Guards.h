//===- weft/Support/Guards.h - Sizes, and what was relied on --------------===//
#ifndef WEFT_SUPPORT_GUARDS_H
#define WEFT_SUPPORT_GUARDS_H

#include "weft/Support/Expr.h"
#include <map>
#include <vector>

namespace weft {
using SymbolValues = std::map<std::string, int64_t, std::less<>>;

/// A symbol whose values are too many to compile for each class of them.
struct OpenSymbol {
  int64_t Typical; ///< The value to tune for.
  /// If set, the code assumes nothing about the symbol. Otherwise it may still
  /// rely on tensors having elements, and on indices fitting 32 bits.
  bool Unconstrained;
  int64_t Multiple = 1; ///< The code relies on this dividing the symbol.
};
using OpenSymbols = std::map<std::string, OpenSymbol, std::less<>>;

/// The sizes that a compilation is for. Whatever it relies on is recorded here,
/// and the launcher checks exactly that.
class Guards {
public:
  /// \p Default stands in for the symbols that \p Values lacks.
  explicit Guards(SymbolValues Values = {}, OpenSymbols Open = {},
                  int64_t Default = DefaultSize);
  static constexpr int64_t DefaultSize = 4096;

  /// The value at the sizes to tune for. Speed may depend on it, results not.
  int64_t hint(const Expr &E) const { return evaluate(E, /*Typical=*/true); }
  /// The hint of an extent, as if its tensor had elements.
  int64_t extentHint(const Expr &E) const {
    return std::max<int64_t>(hint(E), 1);
  }
  /// The value in the call that is being compiled.
  int64_t value(const Expr &E) const { return evaluate(E, /*Typical=*/false); }
  bool holds(const Condition &C) const;

  bool hasOpenSymbols() const { return !Open.empty(); }
  /// Whether \p E has an open symbol, so that no tuning may constrain it.
  bool isOpen(const Expr &E) const;
  bool isUnconstrained(const Expr &E) const;
  /// Whether the code must be right where the extent \p E is 0. Every other
  /// extent is assumed to be positive, or is folded to the constant 0.
  bool mayBeEmpty(const Expr &E) const {
    return isUnconstrained(E) && !implies(Condition::less(0, E));
  }

  /// Whether the code may rely on \p C. Records the answer for this call,
  /// unless \p C is about an unconstrained symbol.
  bool test(const Condition &C);
  /// Records \p C.
  void assume(const Condition &C);
  /// Records that \p E is 0, in such a way that fold() gives 0 for it.
  void assumeZero(const Expr &E);
  /// Whether \p C follows from what has been recorded.
  bool implies(const Condition &C) const;
  /// \p E if it is a constant, and else the least power of two that it is known
  /// not to exceed, or Expr::Infinity.
  int64_t boundOf(const Expr &E) const;
  /// \p E, with the atoms that equalities determine replaced by their values.
  Expr fold(const Expr &E) const;
  /// \p E, simplified with what has been recorded about its symbols.
  Expr refine(const Expr &E) const;
  ArrayRef<Condition> conditions() const { return Conditions; }

private:
  struct Facts {
    int64_t Min = 0, Max = Expr::Infinity, Multiple = 1;
  };
  SymbolValues Values;
  OpenSymbols Open;
  int64_t Default;
  std::map<std::string, Facts, std::less<>> Known;
  std::vector<Condition> Conditions;
  /// For each symbol, the positions of the conditions that have it.
  std::map<std::string, SmallVector<unsigned>, std::less<>> Mentions;
  /// What assumeZero() has solved for, by the atom's hash.
  std::map<uint64_t, Expr> Solved;

  int64_t evaluate(const Expr &E, bool Typical) const;
};
} // namespace weft

#endif // WEFT_SUPPORT_GUARDS_H
