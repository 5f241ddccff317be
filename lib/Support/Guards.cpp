//===- Guards.cpp - Sizes, and what was relied on -------------------------===//
#include "weft/Support/Guards.h"
#include "weft/Support/Limits.h"
#include "llvm/ADT/DenseSet.h"
#include "llvm/Support/MathExtras.h"
#include <numeric>

using namespace weft;

Guards::Guards(SymbolValues Values, OpenSymbols Open, int64_t Default)
    : Values(std::move(Values)), Open(std::move(Open)), Default(Default) {
  for (const auto &[Name, Symbol] : this->Open)
    assume(Condition::equal(Expr::symbol(Name) % Symbol.Multiple, 0));
}

int64_t Guards::evaluate(const Expr &E, bool Typical) const {
  Expr Value = E.substitute([&](const Atom &A) -> std::optional<Expr> {
    if (A.Kind != Atom::Symbol)
      return 0;
    if (auto Found = Open.find(A.Name); Typical && Found != Open.end())
      return Found->second.Typical;
    if (auto Found = Values.find(A.Name); Found != Values.end())
      return Found->second;
    auto Found = Known.find(A.Name);
    Facts F = Found == Known.end() ? Facts() : Found->second;
    return std::min<int64_t>(
        llvm::alignTo(std::max(Default, F.Min), F.Multiple),
        F.Max / F.Multiple * F.Multiple);
  });
  return Value.overflowed() ? Expr::Infinity : Value.constant();
}

bool Guards::holds(const Condition &C) const {
  int64_t Value = value(C.Value);
  return C.Kind == Condition::NonNegative
             ? Value >= 0
             : (Value == 0) == (C.Kind == Condition::Zero);
}

bool Guards::isOpen(const Expr &E) const {
  return !Open.empty() &&
         E.mentions([&](const Atom &A) { return Open.contains(A.Name); });
}

bool Guards::isUnconstrained(const Expr &E) const {
  return !Open.empty() && E.mentions([&](const Atom &A) {
    auto Found = Open.find(A.Name);
    return Found != Open.end() && Found->second.Unconstrained;
  });
}

bool Guards::test(const Condition &C) {
  if (isUnconstrained(C.Value))
    return implies(C);
  bool Holds = holds(C);
  assume(Holds ? C : !C);
  return Holds;
}

bool Guards::implies(const Condition &C) const {
  Expr Value = refine(C.Value);
  if (Condition{C.Kind, Value}.decide().value_or(false))
    return true;
  // Only a condition that shares a symbol can help. To keep compile time
  // linear, a symbol that many conditions have counts only if it is the rarest.
  constexpr size_t FewConditions = 32;
  SmallVector<ArrayRef<unsigned>> Lists;
  C.Value.forEachSymbol([&](const Atom &A) {
    auto Found = Mentions.find(A.Name);
    Lists.push_back(Found == Mentions.end() ? ArrayRef<unsigned>()
                                            : Found->second);
  });
  std::ranges::stable_sort(Lists, {}, &ArrayRef<unsigned>::size);
  llvm::SmallDenseSet<unsigned> Tried;
  for (auto [Rank, List] : llvm::enumerate(Lists))
    for (unsigned At : List.take_back(Rank ? FewConditions : List.size())) {
      const Condition &Given = Conditions[At];
      if (Tried.insert(At).second &&
          (Given == C ||
           (C.Kind == Condition::NonNegative && Given.Kind == C.Kind &&
            (Value - refine(Given.Value)).min() >= 0)))
        return true;
    }
  return false;
}

int64_t Guards::boundOf(const Expr &E) const {
  if (E.isConstant())
    return E.constant();
  for (int64_t Bound = 1; Bound <= limits::Elements; Bound *= 2)
    if (implies(Condition::lessEqual(E, Bound)))
      return Bound;
  return Expr::Infinity;
}

void Guards::assume(const Condition &C) {
  if (implies(C))
    return;
  C.Value.forEachSymbol([&](const Atom &A) {
    SmallVector<unsigned> &List = Mentions[A.Name];
    if (List.empty() || List.back() != Conditions.size())
      List.push_back(Conditions.size());
  });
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

void Guards::assumeZero(const Expr &Extent) {
  Expr E = fold(Extent);
  if (E.isConstant())
    return;
  E = E / E.divisor();
  // Solving for a clamp or a quotient keeps the symbols in the program.
  for (bool Symbols : {false, true})
    for (const Term &T : E.terms()) {
      if (std::abs(T.Coefficient) != 1 || T.Of->Kind == Atom::Product ||
          (T.Of->Kind == Atom::Symbol) != Symbols)
        continue;
      Expr Rest = (Expr::of(T) - E) * T.Coefficient;
      bool Recurs = false;
      Rest.substituteAtoms([&](const Atom &A) {
        Recurs |= A.Hash == T.Of->Hash;
        return std::nullopt;
      });
      if (Recurs)
        continue;
      assume(Condition::equal(E, 0));
      Solved[T.Of->Hash] = Rest;
      return;
    }
  E.forEachSymbol([&](const Atom &A) {
    Expr Symbol = Expr::symbol(A.Name);
    assume(Condition::equal(Symbol, value(Symbol)));
  });
}

Expr Guards::fold(const Expr &E) const {
  Expr Folded = E.substituteAtoms([&](const Atom &A) -> std::optional<Expr> {
    if (auto Found = Known.find(A.Name);
        Found != Known.end() && Found->second.Min == Found->second.Max)
      return Found->second.Min;
    auto Found = Solved.find(A.Hash);
    return Found == Solved.end() ? std::nullopt : std::optional(Found->second);
  });
  // A solution may have atoms that were solved for later.
  return Solved.empty() || Folded == E ? Folded : fold(Folded);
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
