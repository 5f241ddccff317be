//===- FoldIndices.cpp - Tensors whose values are indices -----------------===//
// Arithmetic on `arange` stays in index expressions, where it takes 32 bits and
// the lanes of a vector share it.
#include "StepBuilder.h"
#include "weft/IdModel/Dependence.h"

using namespace weft;
using namespace weft::lower;

/// Whether all parts of \p E fit a narrow index, and are fewer than \p Budget.
static bool isSmall(const Expr &E, int &Budget) {
  return E.min() > -limits::NarrowIndex && E.max() < limits::NarrowIndex &&
         llvm::all_of(
             E.terms(),
             [&](const Term &T) {
               return --Budget > 0 &&
                      (T.Of->Kind <= Atom::Variable ||
                       llvm::all_of(T.Of->arguments(), [&](const Expr &Part) {
                         return isSmall(Part, Budget);
                       }));
             });
}

static bool isSmall(const Expr &E) {
  int Budget = 64;
  return isSmall(E, Budget);
}

std::optional<Expr> StepBuilder::asIndex(Value V) const {
  std::optional<Expr> E;
  if (auto *Number = definedBy<ir::Constant>(V))
    E = Number->Bits;
  else if (auto *Index = definedBy<ir::IndexValue>(V))
    E = Index->Of;
  return E && typeOf(V) == DType::I64 && isSmall(*E) ? E : std::nullopt;
}

/// How many steps of a clamp are looked through.
constexpr unsigned ClampDepth = 3;

/// Whether \p V is at least \p Bound, or with a \p Sign of -1, at most. A clamp
/// proves that of any value.
bool StepBuilder::isBounded(Value V, const Expr &Bound, int Sign,
                            unsigned Depth) const {
  if (std::optional<Expr> E = asIndex(V))
    return ((*E - Bound) * Sign).isNonNegative();
  const ir::Step &S = Result[V.Of];
  if (!Depth || typeOf(V) != DType::I64 ||
      (!S.computes(Op::Maximum) && !S.computes(Op::Minimum)))
    return false;
  int Bounded = llvm::count_if(S.Operands, [&](Value Operand) {
    return isBounded(Operand, Bound, Sign, Depth - 1);
  });
  return Bounded >= (S.computes(Op::Maximum) == (Sign > 0) ? 1 : 2);
}

bool StepBuilder::isWithin(Value V, const Expr &Extent) const {
  return isBounded(V, 0, 1, ClampDepth) &&
         isBounded(V, Extent - 1, -1, ClampDepth);
}

/// The i32 that is nearest to \p V, if that is a float's whole part or a clamp
/// of one. Conversions to 64 bits are slow, and so are comparisons there.
std::optional<Value> StepBuilder::saturate(Value V, unsigned Depth) {
  if (std::optional<Expr> E = asIndex(V))
    return add(ir::IndexValue{*E}, DType::I32);
  auto *Computed = definedBy<ir::Compute>(V);
  if (!Computed || !Depth)
    return std::nullopt;
  Op Opcode = Computed->Opcode;
  SmallVector<Value, 3> Operands = Result[V.Of].Operands;
  if (Opcode == Op::Cast && isFloat(typeOf(Operands[0])))
    return cast(Operands[0], DType::I32);
  if (Opcode != Op::Maximum && Opcode != Op::Minimum)
    return std::nullopt;
  for (Value &Operand : Operands)
    if (std::optional<Value> Narrow = saturate(Operand, Depth - 1))
      Operand = *Narrow;
    else
      return std::nullopt;
  return compute(Opcode, DType::I32, Operands);
}

Expr StepBuilder::asPosition(Value V, const Expr &Extent) {
  bool Within = isWithin(V, Extent);
  unsigned Number =
      Bound.try_emplace({V.Of, V.Result, Extent}, Bound.size()).first->second;
  if (!asIndex(V) && (Within || Extent.max() <= limits::NarrowIndex))
    V = saturate(V, ClampDepth).value_or(V);
  Value Binder = add(ir::BindIndex{ir::FirstBoundId + Number, Extent, Within},
                     DType::I64, V);
  Binders.resize(Bound.size());
  Binders[Number] = Binder;
  return Expr::variable(ir::FirstBoundId + Number, Extent + !Within) - !Within;
}

/// If \p V is a float that is computed from indices without rounding, this
/// gives it in units of 1 / FixedOne.
std::optional<Expr> StepBuilder::asFixedPoint(Value V, unsigned Depth) const {
  if (typeOf(V) < DType::F32 || !Depth)
    return std::nullopt;
  if (auto *Number = definedBy<ir::Constant>(V))
    return weft::asFixedPoint(decodeFloat(Number->Bits, typeOf(V)));
  if (auto *Index = definedBy<ir::IndexValue>(V); Index && isSmall(Index->Of))
    return applyToFixedPoint(Op::Cast, Index->Of);
  auto *Computed = definedBy<ir::Compute>(V);
  if (!Computed)
    return std::nullopt;
  Shape In;
  for (Value Operand : Result[V.Of].Operands)
    if (std::optional<Expr> Known = Computed->Opcode == Op::Cast
                                        ? asIndex(Operand)
                                        : asFixedPoint(Operand, Depth - 1))
      In.push_back(*Known);
    else
      return std::nullopt;
  return applyToFixedPoint(Computed->Opcode, In);
}

std::optional<Value> StepBuilder::foldIndices(Op Opcode, DType Type,
                                              ArrayRef<Value> Operands) {
  constexpr unsigned Depth = 8;
  if (Opcode == Op::Cast && Type == DType::I64)
    if (std::optional<Expr> Fixed = asFixedPoint(Operands[0], Depth))
      if (std::optional<Expr> E = truncateFixedPoint(*Fixed); E && isSmall(*E))
        return add(ir::IndexValue{*E}, DType::I64);
  // The lanes of a vector often lie at fixed fractions past an element. Equal
  // numbers differ by +0, as a number and its floor have the same sign.
  if (Opcode == Op::Sub)
    if (const ir::Step &Whole = Result[Operands[1].Of];
        Whole.computes(Op::Floor) && Whole.Operands[0] == Operands[0])
      if (std::optional<Expr> E = asFixedPoint(Operands[0], Depth);
          E && (*E % FixedOne).isConstant())
        return constant(
            Type,
            encodeFloat((*E % FixedOne).constant() / double(FixedOne), Type));
  if (Operands.size() > 2 || Operands.empty() ||
      typeOf(Operands[0]) != DType::I64)
    return std::nullopt;
  std::optional<Expr> A = asIndex(Operands.front()),
                      B = asIndex(Operands.back());
  if (A && Opcode == Op::Cast && Type == DType::F32)
    return add(ir::IndexValue{*A}, Type);
  bool Equality = Opcode == Op::Equal || Opcode == Op::NotEqual;
  if (const std::optional<Expr> &Own = A ? A : B;
      Equality && !A != !B && !Own->isUniform() && Own->min() >= 0)
    (A ? B : A) = asPosition(Operands[A.has_value()], limits::NarrowIndex);
  if (!A || !B)
    return std::nullopt;
  if (std::optional<Expr> E = applyToIndices(Opcode, *A, *B); E && isSmall(*E))
    return add(ir::IndexValue{*E}, DType::I64);
  if (!Equality && Opcode != Op::Less && Opcode != Op::LessEqual)
    return std::nullopt;
  Condition Test = Equality
                       ? Condition::equal(*A, *B)
                       : Condition::lessEqual(*A + (Opcode == Op::Less), *B);
  // A comparison with a quotient multiplies the other side, which may then
  // leave 32 bits.
  if (Test.Value.min() < INT32_MIN || Test.Value.max() > INT32_MAX)
    return std::nullopt;
  return select(
      only(Test), [&] { return constant(DType::Bool, Opcode != Op::NotEqual); },
      [&] { return constant(DType::Bool, Opcode == Op::NotEqual); });
}
