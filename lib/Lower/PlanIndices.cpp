//===- PlanIndices.cpp - Tensors whose values are indices -----------------===//
#include "Planner.h"
#include <cmath>

using namespace weft;

/// Whether all parts of \p E fit a narrow index, and are fewer than \p Budget.
static bool isModest(const Expr &E, int &Budget) {
  return E.min() > -limits::NarrowIndex && E.max() < limits::NarrowIndex &&
         llvm::all_of(
             E.terms(),
             [&](const Term &T) {
               return --Budget > 0 &&
                      (T.Of->Kind <= Atom::Variable ||
                       llvm::all_of(T.Of->arguments(), [&](const Expr &Part) {
                         return isModest(Part, Budget);
                       }));
             });
}

static bool isModest(const Expr &E) {
  int Budget = 64;
  return isModest(E, Budget);
}

/// The value of a step that is an index expression of modest range.
std::optional<Expr> Planner::asIndex(StepId Id) const {
  const Step &S = Now.Plan.Steps[Id];
  Expr E = S.Kind == Step::Constant ? Expr(S.Bits) : S.Index;
  bool Known = S.Type == DType::I64 &&
               (S.Kind == Step::Constant || S.Kind == Step::Number);
  return Known && isModest(E) ? std::optional(E) : std::nullopt;
}

bool Planner::isWithin(StepId Id, const Expr &Extent) const {
  std::optional<Expr> E = asIndex(Id);
  return E && E->isNonNegative() && (Extent - *E - 1).isNonNegative();
}

/// Step \p Id as an index into an axis of \p Extent, or -1 if it is outside.
Expr Planner::position(StepId Id, const Expr &Extent) {
  bool Within = isWithin(Id, Extent);
  unsigned Number =
      Now.Positions.try_emplace({Id, Extent.hash()}, Now.Positions.size())
          .first->second;
  Now.Binders[Step::FirstPosition + Number] =
      add({Step::Position, DType::I64, {Id}, Extent, Within, Number});
  return Expr::variable(Step::FirstPosition + Number, Extent + !Within) -
         !Within;
}

static std::optional<Expr> applyToIndices(Op Opcode, const Expr &A,
                                          const Expr &B) {
  bool Divides = B.isConstant() && B.constant() > 0;
  switch (Opcode) {
  case Op::Add:
    return A + B;
  case Op::Sub:
    return A - B;
  case Op::Mul:
    return A.isConstant() || B.isConstant() ? std::optional(A * B)
                                            : std::nullopt;
  case Op::FloorDiv:
    return Divides ? std::optional(A / B) : std::nullopt;
  case Op::Remainder:
    return Divides ? std::optional(A % B) : std::nullopt;
  case Op::Neg:
    return -A;
  case Op::Abs:
    return maximum(maximum(A, -A), 0);
  case Op::Minimum:
    return minimum(A, B);
  case Op::Maximum:
    return maximum(A, B);
  default:
    return std::nullopt;
  }
}

constexpr int64_t FixedOne = 64;

/// A float that is computed from indices and never rounded, as a count of
/// 1 / FixedOne. Such are the positions at which an image is resampled.
std::optional<Expr> Planner::asFixedPoint(StepId Id, unsigned Depth) const {
  constexpr int64_t ExactInF32 = 1 << 24;
  const Step &S = Now.Plan.Steps[Id];
  if (S.Type < DType::F32 || !Depth)
    return std::nullopt;
  std::optional<Expr> E;
  if (S.Kind == Step::Constant) {
    double Count = decodeFloat(S.Bits, S.Type) * FixedOne;
    if (std::abs(Count) < ExactInF32 && Count == std::trunc(Count))
      E = int64_t(Count);
  } else if (S.Kind == Step::Number) {
    if (isModest(S.Index))
      E = S.Index * FixedOne;
  } else if (S.Kind == Step::Compute && S.Opcode == Op::Cast) {
    if ((E = asIndex(S.Operands[0])))
      E = *E * FixedOne;
  } else if (S.Kind == Step::Compute) {
    Shape In;
    for (StepId Operand : S.Operands)
      if (std::optional<Expr> Known = asFixedPoint(Operand, Depth - 1))
        In.push_back(*Known);
      else
        return std::nullopt;
    if (S.Opcode == Op::Mul || S.Opcode == Op::Fma) {
      if ((E = exactDiv(In[0] * In[1], FixedOne)) && S.Opcode == Op::Fma)
        E = *E + In[2];
    } else if (S.Opcode != Op::FloorDiv && !In.empty()) {
      E = applyToIndices(S.Opcode, In.front(), In.back());
    }
  }
  return E && E->min() > -ExactInF32 && E->max() < ExactInF32 ? E
                                                              : std::nullopt;
}

/// Keeps arithmetic on iotas in index expressions, where it takes 32 bits and
/// the lanes of a vector share it.
std::optional<StepId> Planner::foldIndices(const Step &S) {
  if (S.Opcode == Op::Cast && S.Type == DType::I64)
    if (std::optional<Expr> E = asFixedPoint(S.Operands[0], /*Depth=*/6);
        E && E->isNonNegative() && isModest(*E / FixedOne))
      return add({Step::Number, DType::I64, {}, *E / FixedOne});
  if (S.Operands.size() > 2 || S.Operands.empty() ||
      Now.Plan.Steps[S.Operands[0]].Type != DType::I64)
    return std::nullopt;
  std::optional<Expr> A = asIndex(S.Operands.front()),
                      B = asIndex(S.Operands.back());
  bool Equality = S.Opcode == Op::Equal || S.Opcode == Op::NotEqual;
  if (const std::optional<Expr> &Own = A ? A : B;
      Equality && !A != !B && !Own->isUniform() && Own->min() >= 0)
    (A ? B : A) = position(S.Operands[A.has_value()], limits::NarrowIndex);
  if (!A || !B)
    return std::nullopt;
  if (std::optional<Expr> E = applyToIndices(S.Opcode, *A, *B);
      E && isModest(*E))
    return add({Step::Number, DType::I64, {}, *E});
  if (!Equality && S.Opcode != Op::Less && S.Opcode != Op::LessEqual)
    return std::nullopt;
  Condition Test = Equality
                       ? Condition::equal(*A, *B)
                       : Condition::lessEqual(*A + (S.Opcode == Op::Less), *B);
  // Comparing a quotient multiplies the other side.
  if (Test.Value.min() < INT32_MIN || Test.Value.max() > INT32_MAX)
    return std::nullopt;
  return choose(
      only(Test),
      [&] { return constant(DType::Bool, S.Opcode != Op::NotEqual); },
      [&] { return constant(DType::Bool, S.Opcode == Op::NotEqual); });
}
