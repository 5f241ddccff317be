//===- ExprPrinter.cpp - Expressions as text ------------------------------===//
#include "weft/Support/Expr.h"
#include "llvm/ADT/StringExtras.h"

using namespace weft;

static std::string bracketed(const Expr &E) {
  const Atom *A = E.asAtom();
  bool Plain =
      A ? A->Kind <= Atom::Variable || A->Kind >= Atom::Min : E.isConstant();
  return Plain ? E.str() : "(" + E.str() + ")";
}

static std::string printAtom(const Atom &A) {
  ArrayRef<Expr> X = A.Operands;
  switch (A.Kind) {
  case Atom::Symbol:
    return A.Name;
  case Atom::Variable:
    return "i" + std::to_string(A.Id);
  case Atom::Product:
    return llvm::join(llvm::map_range(X, bracketed), " * ");
  case Atom::Div:
  case Atom::Mod:
    return bracketed(X[0]) + (A.Kind == Atom::Div ? " / " : " % ") +
           bracketed(X[1]);
  default:
    return (A.Kind == Atom::Min ? "min(" : "max(") + X[0].str() + ", " +
           X[1].str() + ")";
  }
}

std::string Expr::str() const {
  if (overflowed())
    return "<overflow>";
  std::string Text;
  auto Sign = [&](int64_t Of) {
    Text += Text.empty() ? (Of < 0 ? "-" : "") : (Of < 0 ? " - " : " + ");
  };
  for (bool Negative : {false, true})
    for (const Term &T : terms()) {
      if ((T.Coefficient < 0) != Negative)
        continue;
      Sign(T.Coefficient);
      if (std::abs(T.Coefficient) != 1)
        Text += std::to_string(std::abs(T.Coefficient)) + " * ";
      bool Bare = T.Coefficient == 1 || T.Of->Kind == Atom::Product;
      Text += Bare ? printAtom(*T.Of) : bracketed(of({1, T.Of}));
    }
  if (Constant || Text.empty()) {
    Sign(Constant);
    Text += std::to_string(std::abs(Constant));
  }
  return Text;
}

std::string weft::shapeText(ArrayRef<Expr> Extents) {
  auto Text = [](const Expr &E) { return E.str(); };
  return "[" + llvm::join(llvm::map_range(Extents, Text), ", ") + "]";
}

std::string Condition::str() const {
  Expr Plus, Minus;
  for (const Term &T : Value.terms())
    (T.Coefficient > 0 ? Plus : Minus) =
        T.Coefficient > 0 ? Plus + Expr::of(T) : Minus - Expr::of(T);
  const char *Equality = Kind == Zero ? " == " : " != ";
  if (Plus == 0)
    return Minus.str() + (Kind == NonNegative ? " <= " : Equality) +
           std::to_string(Value.constant());
  return Plus.str() + (Kind == NonNegative ? " >= " : Equality) +
         (Minus - Value.constant()).str();
}
