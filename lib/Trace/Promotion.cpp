//===- Promotion.cpp - Operands of elementwise ops ------------------------===//
// PyTorch's type promotion, and arithmetic on literals and sizes.
#include "Composer.h"
#include "weft/Trace/Scalar.h"
#include <cmath>

using namespace weft;
using namespace weft::trace;

std::optional<double> Operand::constant() const {
  if (Kind == Real || (Rounded && !std::isnan(Float)))
    return Float;
  if (Kind == Test)
    return Holds.decide();
  if (Kind == Tensor || Rounded || !Number.isConstant())
    return std::nullopt;
  return toWhole(Number.constant(), Unsigned ? DType::U64 : DType::I64);
}

static unsigned kindOf(DType T) { return isFloat(T) ? 2 : isInteger(T); }

/// The narrowest type that holds both.
static std::optional<DType> commonType(DType A, DType B) {
  if (A > B)
    std::swap(A, B);
  if (A == B || kindOf(A) != kindOf(B))
    return B;
  if (isFloat(A) && sizeOf(A) == sizeOf(B))
    return sizeOf(A) == 1 ? DType::F16 : DType::F32;
  if (isSigned(A) == isSigned(B))
    return B;
  for (DType T : {A, DType::I16, DType::I32, DType::I64})
    if (sizeOf(T) > sizeOf(B))
      return T;
  return std::nullopt;
}

DType Composer::promote(ArrayRef<Operand> Operands) {
  // The common types of the tensors with axes, of those without, and of the
  // literals.
  DType Types[3] = {DType::Bool, DType::Bool, DType::Bool};
  for (const Operand &X : Operands) {
    DType T = X.Kind == Argument::Tensor              ? (*this)[X.Value].Type
              : X.Kind == Argument::Real || X.Rounded ? DType::F32
              : X.Kind == Argument::Integer           ? DType::I64
                                                      : DType::Bool;
    if (X.Weak && isFloat(T))
      T = DType::F32;
    DType &Into = Types[X.isLiteral() ? 2 : !(*this)[X.Value].rank()];
    std::optional<DType> Both = commonType(Into, T);
    if (!Both)
      fail("no type holds both " + nameOf(Into) + " and " + nameOf(T) +
           "; use astype");
    Into = Both.value_or(T);
  }
  return *llvm::max_element(
      Types, [](DType A, DType B) { return kindOf(A) < kindOf(B); });
}

Shape Composer::commonShape(ArrayRef<Operand> Operands) {
  Shape Extents;
  for (const Operand &X : Operands)
    if (X.Kind == Argument::Tensor)
      Extents = broadcastShapes(Extents, (*this)[X.Value].Extents);
  return Extents;
}

Tensor Composer::where(const Operand &Test, const Operand &Then,
                       const Operand &Else) {
  DType Type = promote({Then, Else});
  Shape Extents = commonShape({Test, Then, Else});
  return add(
      {Op::Select,
       Type,
       Extents,
       {convert(Test, DType::Bool, Extents).Id, convert(Then, Type, Extents).Id,
        convert(Else, Type, Extents).Id}});
}

/// Integer arithmetic that may involve symbols.
std::optional<Operand> Composer::foldSizes(Op Opcode,
                                           ArrayRef<Operand> Operands) {
  const Expr &A = Operands.front().Number, &B = Operands.back().Number;
  if (typeRuleOf(Opcode) == TypeRule::Compare) {
    Condition Holds = Opcode == Op::Less        ? Condition::less(A, B)
                      : Opcode == Op::LessEqual ? Condition::lessEqual(A, B)
                      : Opcode == Op::Equal     ? Condition::equal(A, B)
                                                : !Condition::equal(A, B);
    checkSize(Holds.Value);
    return Argument{.Kind = Argument::Test, .Holds = Holds};
  }
  if (Opcode == Op::Div)
    Opcode = Op::FloorDiv;
  if ((Opcode == Op::FloorDiv || Opcode == Op::Remainder) && B == 0)
    fail("division of integers by zero");

  if (A.isConstant() && B.isConstant()) {
    if (typeRuleOf(Opcode) == TypeRule::Float ||
        (Opcode == Op::Pow && B.constant() < 0))
      return std::nullopt;
    Wide Value = evaluateWhole(Opcode, DType::I64, A.constant(), B.constant());
    if (Value != int64_t(Value) ||
        (Opcode == Op::Pow &&
         std::fabs(std::pow(A.constant(), B.constant())) > 0x1p64))
      fail("the result overflows 64 bits", ErrorCode::LimitExceeded);
    return Expr(int64_t(Value));
  }

  Expr Value = 1;
  switch (Opcode) {
  case Op::Add:
  case Op::Sub:
    Value = Opcode == Op::Add ? A + B : A - B;
    break;
  case Op::Mul:
  case Op::Neg:
    Value = A * (Opcode == Op::Mul ? B : -1);
    break;
  case Op::Minimum:
    Value = minimum(A, B);
    break;
  case Op::Maximum:
  case Op::Abs:
    Value = maximum(A, Opcode == Op::Abs ? -A : B);
    break;
  case Op::FloorDiv:
  case Op::Remainder: {
    Expr Sign = B.max() < 0 ? -1 : 1;
    require(Condition::less(0, B * Sign),
            [&] { return "the divisor " + B.str() + " is not positive"; });
    Value = Opcode == Op::FloorDiv ? A * Sign / (B * Sign)
                                   : A * Sign % (B * Sign) * Sign;
    break;
  }
  case Op::Pow:
    if (!B.isConstant() || B.constant() < 0 || B.constant() > 8)
      return std::nullopt;
    for (int64_t I = 0; I < B.constant() && !failed(); ++I)
      checkSize(Value = Value * A);
    break;
  default:
    return std::nullopt;
  }
  checkSize(Value);
  return Value;
}

std::optional<Operand> Composer::fold(Op Opcode, DType Type,
                                      ArrayRef<Operand> Operands) {
  double Values[3] = {};
  bool Constant = true, Sizes = true, Rounded = false;
  for (auto [X, Value] : llvm::zip(Operands, Values)) {
    Value = X.constant().value_or(NAN);
    Constant &= X.constant().has_value();
    Sizes &= X.Kind == Argument::Integer;
    Rounded |= X.Rounded;
  }
  auto Real = [&] {
    return evaluateReal(Opcode, DType::F64, Values[0], Values[1], Values[2]);
  };
  TypeRule Rule = typeRuleOf(Opcode);
  // Quotients of literals are right as numbers, even where as sizes they would
  // compare wrongly, divide by zero or overflow.
  const Expr &First = Operands.front().Number, &Last = Operands.back().Number;
  if (Constant && Rounded && Rule != TypeRule::Compare &&
      (std::isnan(Real()) ||
       (Last == 0 &&
        llvm::is_contained({Op::Div, Op::FloorDiv, Op::Remainder}, Opcode)) ||
       std::fabs(evaluateReal(Opcode, DType::F64, First.constant(),
                              Last.constant())) >= 0x1p62))
    return Real();
  if (Sizes && !(Rule == TypeRule::Compare && Constant && Rounded))
    if (std::optional<Operand> Size = foldSizes(Opcode, Operands)) {
      if (Opcode == Op::Div)
        Rounded |=
            Constant || Size->Number * Operands[1].Number != Operands[0].Number;
      if (Rounded && Size->Kind == Argument::Integer) {
        Size->Rounded = true;
        Size->Float = Constant ? Real() : NAN;
      }
      return Size;
    }
  if (!Constant)
    return std::nullopt;
  if (Rule == TypeRule::Compare)
    return booleanArgument(Real());
  if (isFloat(Type) || Sizes)
    return Real();
  auto Whole = [](const Operand &X) -> Wide {
    return X.Kind == Argument::Test ? Wide(*X.constant()) : X.Number.constant();
  };
  int64_t Value = evaluateWhole(Opcode, Type, Whole(Operands.front()),
                                Whole(Operands.back()));
  return Type == DType::Bool ? booleanArgument(Value) : integerArgument(Value);
}

Operand Composer::evaluate(Op Opcode, ArrayRef<Operand> Operands) {
  DType Type = promote(Operands);
  TypeRule Rule = typeRuleOf(Opcode);
  if (Opcode >= Op::Floor && Opcode <= Op::Rint && !isFloat(Type))
    return Operands[0];
  if (Rule == TypeRule::Float && !isFloat(Type))
    Type = DType::F32;
  if (Type == DType::Bool && (Opcode == Op::Add || Opcode == Op::Mul))
    return evaluate(Opcode == Op::Add ? Op::Or : Op::And, Operands);
  if (Type == DType::Bool && Opcode == Op::Abs)
    return Operands[0];
  if (Type == DType::Bool
          ? Rule == TypeRule::Number || Rule == TypeRule::Integer
          : isFloat(Type) &&
                (Rule == TypeRule::Bits || Rule == TypeRule::Integer)) {
    fail("not defined on " + nameOf(Type));
    return convert(0, Type, commonShape(Operands));
  }

  bool Weak = llvm::all_of(Operands, std::mem_fn(&Operand::isLiteral));
  // Folding works on signed sizes, so literals of 2^63 or more are not folded,
  // and become u64 tensors.
  if (Weak && isInteger(Type) &&
      llvm::any_of(Operands, std::mem_fn(&Operand::Unsigned)))
    Type = DType::U64;
  else if (Weak)
    if (std::optional<Operand> Folded = fold(Opcode, Type, Operands))
      return *Folded;
  // A negative power of a size is a fraction, so the type depends on the sign.
  if (Weak && Opcode == Op::Pow && isInteger(Type) &&
      Operands[1].Kind == Argument::Integer) {
    const Expr &Exponent = Operands[1].Number;
    if (!proves(Exponent) && proves(-Exponent))
      Type = DType::F64;
    else
      require(Condition::lessEqual(0, Exponent),
              [&] { return "the sign of " + Exponent.str() + " is unknown"; });
  }
  if (Weak && isFloat(Type))
    Type = DType::F64;

  // Arithmetic on a narrow float takes scalars at the precision it computes in.
  auto IsFiner = [&](const Operand &X) {
    if (std::optional<double> Value = X.constant())
      return std::isfinite(*Value) &&
             roundTo(*Value, Type) != roundTo(*Value, DType::F32);
    return X.Kind != Argument::Tensor ||
           (!(*this)[X.Value].rank() && (*this)[X.Value].Type != Type &&
            (*this)[X.Value].Type != DType::Bool);
  };
  bool Widen = computeType(Type) != Type &&
               llvm::is_contained({Op::Add, Op::Sub, Op::Mul, Op::Fma, Op::Div,
                                   Op::FloorDiv, Op::TruncDiv, Op::Pow},
                                  Opcode) &&
               llvm::any_of(Operands, IsFiner);
  // A literal that a type without infinities cannot hold must not become NaN.
  Widen |= isFloat(Type) && llvm::any_of(Operands, [&](const Operand &X) {
             double Value = X.constant().value_or(NAN);
             return !std::isnan(Value) && std::isnan(roundTo(Value, Type));
           });
  DType Working = Widen ? DType::F32 : Type;

  Node N{Opcode, Rule == TypeRule::Compare ? DType::Bool : Working,
         commonShape(Operands)};
  for (const Operand &X : Operands) {
    bool RoundFirst = Widen && X.Kind == Argument::Tensor && !IsFiner(X);
    N.Operands.push_back(
        convert(RoundFirst ? Operand(cast(tensor(X), Type)) : X, Working,
                N.Extents)
            .Id);
  }
  Tensor Y = add(std::move(N));
  Operand Result = Widen && Rule != TypeRule::Compare ? cast(Y, Type) : Y;
  Result.Weak = Weak;
  return Result;
}
