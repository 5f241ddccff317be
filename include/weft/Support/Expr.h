//===- weft/Support/Expr.h - Integer expressions --------------------------===//
// Extents, strides and indices are all polynomials over variables, floor
// divisions, remainders, minima and maxima. Every operation returns a canonical
// form with a known range and divisibility, so one simplifier removes
// divisions, decides predicates and proves alignment.
#ifndef WEFT_SUPPORT_EXPR_H
#define WEFT_SUPPORT_EXPR_H

#include "weft/Support/LLVM.h"

namespace weft {

struct Atom;
struct Term {
  int64_t Coefficient;
  std::shared_ptr<const Atom> Of;
};

/// An immutable sum of a constant and terms. Cheap to copy and thread-safe.
///
/// Arithmetic that leaves (-Infinity, Infinity) gives an expression for which
/// overflowed() holds, as does everything computed from it.
class Expr {
public:
  static constexpr int64_t Infinity = INT64_MAX;

  Expr(int64_t Value = 0) : Constant(Value) {}
  /// A size that is known at launch. Symbols of one name are equal, whatever
  /// facts they carry.
  static Expr symbol(StringRef Name, int64_t Min = 0, int64_t Max = Infinity);
  /// A variable of a kernel in [0, Extent). Variables of one id are equal.
  static Expr variable(unsigned Id, const Expr &Extent);
  /// A variable about which nothing is known.
  static Expr unknown(unsigned Id);
  static Expr of(const Term &T);

  bool isConstant() const { return !Terms; }
  /// The constant term, which is the value if isConstant().
  int64_t constant() const { return Constant; }
  ArrayRef<Term> terms() const;
  /// The atom that this expression is, or null.
  const Atom *asAtom() const;
  bool overflowed() const;

  int64_t min() const;
  int64_t max() const;
  /// The largest known divisor; 0 for the constant 0.
  int64_t divisor() const;
  bool isNonNegative() const;
  uint64_t hash() const;

  /// Whether \p Test holds for some symbol or variable in the expression.
  bool mentions(llvm::function_ref<bool(const Atom &)> Test) const;
  bool mentions(const Expr &Variable) const;
  /// Takes the number of symbols and variables from \p Budget, and says whether
  /// it sufficed. It stops there, because an expression can be exponential.
  bool fitsBudget(int &Budget) const {
    return !mentions([&](const Atom &) { return --Budget < 0; });
  }
  /// Visits each occurrence of a symbol.
  void forEachSymbol(llvm::function_ref<void(const Atom &)> Visit) const;
  /// Whether it is the same for all threads and iterations.
  bool isUniform() const;
  using Replacer = llvm::function_ref<std::optional<Expr>(const Atom &)>;
  /// Replaces the symbols and variables for which \p With gives a value.
  Expr substitute(Replacer With) const;
  Expr substitute(const Expr &Variable, const Expr &Value) const;
  /// The same for atoms of every kind, outermost first.
  Expr substituteAtoms(Replacer With) const;

  /// In the text format's syntax: + - * / % min(a, b) max(a, b), where / and %
  /// round down.
  std::string str() const;

  friend Expr operator+(const Expr &A, const Expr &B);
  friend Expr operator*(const Expr &A, const Expr &B);
  friend bool operator==(const Expr &A, const Expr &B);

private:
  struct Sum;
  friend struct ExprBuilder;
  int64_t Constant;
  std::shared_ptr<const Sum> Terms;
};

struct Atom {
  enum KindTy : uint8_t { Symbol, Variable, Product, Div, Mod, Min, Max };
  KindTy Kind;
  unsigned Id = 0;  ///< Of a variable.
  std::string Name; ///< Of a symbol.
  /// A product's factors, a binary atom's operands, or a variable's extent. A
  /// remainder has its quotient as a third.
  SmallVector<Expr, 2> Operands;
  int64_t Lowest = 0, Highest = 0;
  uint64_t Hash = 0;

  /// The operands without a remainder's quotient.
  ArrayRef<Expr> arguments() const {
    return ArrayRef(Operands).drop_back(Kind == Mod);
  }
  /// This operation, which is no symbol or variable, on other \p Arguments.
  Expr apply(ArrayRef<Expr> Arguments) const;
};

inline bool operator==(const Term &A, const Term &B) {
  return A.Coefficient == B.Coefficient && A.Of->Hash == B.Of->Hash;
}

inline Expr operator-(const Expr &A) { return A * -1; }
inline Expr operator-(const Expr &A, const Expr &B) { return A + -B; }
/// Rounds down. \p B must be positive; a constant that is not overflows.
Expr operator/(const Expr &A, const Expr &B);
/// In [0, B), under the same condition.
Expr operator%(const Expr &A, const Expr &B);
Expr ceilDiv(const Expr &A, const Expr &B);
Expr minimum(const Expr &A, const Expr &B);
Expr maximum(const Expr &A, const Expr &B);
/// A / B, if that is known to leave no remainder.
std::optional<Expr> exactDiv(const Expr &A, const Expr &B);
Expr product(ArrayRef<Expr> Factors);

/// \p E with each variable replaced by what \p ValueOf gives for its id, if
/// that is anything. Symbols stay.
inline Expr
substituteVariables(const Expr &E,
                    llvm::function_ref<std::optional<Expr>(unsigned)> ValueOf) {
  return E.substitute([&](const Atom &A) {
    return A.Kind == Atom::Variable ? ValueOf(A.Id) : std::nullopt;
  });
}

using Shape = SmallVector<Expr, 4>;
/// Such as "[8, N]".
std::string shapeText(ArrayRef<Expr> Extents);

/// The sum of Index[i] * Strides[i], with quotients and remainders recombined.
Expr dot(ArrayRef<Expr> Index, ArrayRef<Expr> Strides);
/// The row-major position of \p Index in \p Extents, and its inverse. The
/// outermost coordinate is never wrapped, so an overhang stays visible.
Expr flatten(ArrayRef<Expr> Index, ArrayRef<Expr> Extents);
Shape unflatten(Expr Position, ArrayRef<Expr> Extents);

/// A comparison with zero, in a canonical form.
struct Condition {
  enum KindTy : uint8_t { NonNegative, Zero, NonZero };
  KindTy Kind = NonNegative;
  Expr Value;

  static Condition lessEqual(const Expr &A, const Expr &B);
  static Condition less(const Expr &A, const Expr &B) {
    return lessEqual(A + 1, B);
  }
  static Condition equal(const Expr &A, const Expr &B) { return {Zero, A - B}; }
  Condition operator!() const;
  /// The truth value, if it is the same for all values of the variables.
  std::optional<bool> decide() const;
  Condition substitute(Expr::Replacer With) const;
  /// In the text format's syntax, such as "N <= 4096" or "N % 8 == 0".
  std::string str() const;
  bool operator==(const Condition &) const = default;
};

struct ExprHash {
  size_t operator()(const Expr &E) const { return E.hash(); }
};
struct ShapeHash {
  size_t operator()(ArrayRef<Expr> List) const;
};
/// Mixes \p Value into \p Seed, the same way in every process.
uint64_t mixHash(uint64_t Seed, uint64_t Value);
} // namespace weft

#endif // WEFT_SUPPORT_EXPR_H
