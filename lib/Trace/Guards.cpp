//===- Guards.cpp - Sizes, and what was relied on -------------------------===//
#include "weft/Trace/Guards.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/MathExtras.h"
#include <numeric>

using namespace weft;

int64_t Guards::hint(const Expr &E) const {
  Expr Value = E.substitute([&](const Atom &A) -> std::optional<Expr> {
    if (A.Kind != Atom::Symbol)
      return 0;
    if (auto Found = Hints.find(A.Name); Found != Hints.end())
      return Found->second;
    auto Found = Known.find(A.Name);
    Facts F = Found == Known.end() ? Facts() : Found->second;
    return std::min<int64_t>(
        llvm::alignTo(std::max(DefaultHint, F.Min), F.Multiple),
        F.Max / F.Multiple * F.Multiple);
  });
  return Value.overflowed() ? Expr::Infinity : Value.constant();
}

bool Guards::hint(const Condition &C) const {
  int64_t Value = hint(C.Value);
  return C.Kind == Condition::NonNegative
             ? Value >= 0
             : (Value == 0) == (C.Kind == Condition::Zero);
}

bool Guards::test(const Condition &C) {
  bool Holds = hint(C);
  assume(Holds ? C : !C);
  return Holds;
}

bool Guards::implies(const Condition &C) const {
  Expr Value = refine(C.Value);
  return Condition{C.Kind, Value}.decide().value_or(false) ||
         llvm::any_of(Conditions, [&](const Condition &Given) {
           return Given == C ||
                  (C.Kind == Condition::NonNegative && Given.Kind == C.Kind &&
                   (Value - refine(Given.Value)).min() >= 0);
         });
}

void Guards::assume(const Condition &C) {
  if (implies(C))
    return;
  Conditions.push_back(C);
  if (C.Value.terms().size() != 1 || C.Kind == Condition::NonZero)
    return;
  auto [Scale, Of] = C.Value.terms()[0];
  int64_t Constant = C.Value.constant();
  if (Of->Kind == Atom::Mod && C.Kind == Condition::Zero && !Constant) {
    const Atom *Dividend = Of->Operands[0].asAtom();
    const Expr &By = Of->Operands[1];
    if (Dividend && Dividend->Kind == Atom::Symbol && By.isConstant() &&
        By.constant() <= INT32_MAX) {
      int64_t &Multiple = Known[Dividend->Name].Multiple;
      if (Multiple <= INT32_MAX)
        Multiple = std::lcm(Multiple, By.constant());
    }
  }
  if (Of->Kind != Atom::Symbol)
    return;
  Facts &F = Known[Of->Name];
  if (Scale > 0 || C.Kind == Condition::Zero)
    F.Min = std::max(F.Min, llvm::divideCeilSigned(-Constant, Scale));
  if (Scale < 0 || C.Kind == Condition::Zero)
    F.Max = std::min(F.Max, llvm::divideFloorSigned(-Constant, Scale));
}

Expr Guards::fold(const Expr &E) const {
  return E.substitute([&](const Atom &A) -> std::optional<Expr> {
    auto Found = Known.find(A.Name);
    if (Found == Known.end() || Found->second.Min != Found->second.Max)
      return std::nullopt;
    return Found->second.Min;
  });
}

Expr Guards::refine(const Expr &E) const {
  return E.substitute([&](const Atom &A) -> std::optional<Expr> {
    auto Found = Known.find(A.Name);
    if (A.Kind != Atom::Symbol || Found == Known.end())
      return std::nullopt;
    // Written as M * (N / M), a multiple shows its divisor to the simplifier.
    auto [Min, Max, Multiple] = Found->second;
    Min = Min < INT64_MAX / 2 ? llvm::alignTo(Min, Multiple) : Min;
    return Expr::symbol(A.Name, Min, std::max(Min, Max)) / Multiple * Multiple;
  });
}
