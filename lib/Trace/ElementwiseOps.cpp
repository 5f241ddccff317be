//===- ElementwiseOps.cpp - Ops on single elements ------------------------===//
#include "OpTable.h"
#include "Syntax.h"
#include "weft/Trace/Scalar.h"
#include <cmath>

using namespace weft;
using namespace weft::trace;

/// Small constant exponents need no logarithm.
static Operand power(Composer &C, ArrayRef<Operand> Operands) {
  const Operand &Base = Operands[0];
  double Exponent = Operands[1].constant().value_or(NAN);
  DType Type = C.promote(Operands);
  bool Root = std::fabs(Exponent) == 0.5;
  bool Small = Exponent == std::floor(Exponent) && Exponent <= 8 &&
               Exponent >= (isFloat(Type) ? -2 : 0);
  if (Base.isLiteral() || Type == DType::Bool || !(Root || Small))
    return C.evaluate(Op::Pow, Operands);

  Tensor X = C.cast(C.tensor(Base), Type);
  if (Root)
    return C.apply(Exponent > 0 ? Op::Sqrt : Op::Rsqrt, {X});
  auto Count = unsigned(std::fabs(Exponent));
  if (!Count)
    return C.convert(1, Type, X.Extents);
  // A result of several steps still rounds to a narrow type only once.
  if (Exponent > 2 || Exponent < -1)
    X = C.cast(X, computeType(Type));
  Tensor Y = X;
  for (unsigned Bit = llvm::bit_floor(Count) / 2; Bit; Bit /= 2) {
    Y = C.apply(Op::Mul, {Y, Y});
    if (Count & Bit)
      Y = C.apply(Op::Mul, {Y, X});
  }
  return C.cast(Exponent < 0 ? C.apply(Op::Reciprocal, {Y}) : Y, Type);
}

static Operand applyPrimitive(Composer &C, Op Opcode,
                              ArrayRef<Argument> Arguments) {
  SmallVector<Operand, 3> Operands;
  for (const Argument &A : Arguments)
    read(C, A, A.Keyword, Operands.emplace_back());
  if (C.failed())
    return {};
  return Opcode == Op::Pow ? power(C, Operands) : C.evaluate(Opcode, Operands);
}

template <Op Opcode> static Operand swapped(Composer &C, Operand A, Operand B) {
  return C.evaluate(Opcode, {B, A});
}

template <Op Opcode> static Tensor logical(Composer &C, Tensor A, Tensor B) {
  return C.apply(Opcode, {C.cast(A, DType::Bool), C.cast(B, DType::Bool)});
}

static Tensor isNaN(Composer &C, Tensor X) {
  return C.apply(Op::NotEqual, {X, X});
}

/// Compares the magnitude with infinity, which f8e4m3 lacks.
template <Op Opcode> static Tensor compareWithInfinity(Composer &C, Tensor X) {
  if (!isFloat(X.Type))
    return C.convert(Opcode == Op::Less, DType::Bool, X.Extents);
  return C.apply(Opcode, {C.apply(Op::Abs, {X}), double(INFINITY)});
}

template <Op Opcode>
static Tensor ignoringNaN(Composer &C, Operand A, Operand B) {
  Tensor Both = C.apply(Opcode, {A, B});
  if (!isFloat(Both.Type))
    return Both;
  Tensor X = C.convert(A, Both.Type, Both.Extents);
  Tensor Y = C.convert(B, Both.Type, Both.Extents);
  return C.where(isNaN(C, X), Y, C.where(isNaN(C, Y), X, Both));
}

static Tensor logAddExp(Composer &C, Operand A, Operand B) {
  DType Type = isFloat(C.promote({A, B})) ? C.promote({A, B}) : DType::F32;
  Shape Extents = C.commonShape({A, B});
  Tensor X = C.convert(A, computeType(Type), Extents);
  Tensor Y = C.convert(B, computeType(Type), Extents);
  // Equal infinities have no difference.
  Tensor Gap = C.where(C.apply(Op::Equal, {X, Y}), 0,
                       C.apply(Op::Abs, {C.apply(Op::Sub, {X, Y})}));
  Tensor Rest =
      C.apply(Op::Log1p, {C.apply(Op::Exp, {C.apply(Op::Neg, {Gap})})});
  return C.cast(C.apply(Op::Add, {C.apply(Op::Maximum, {X, Y}), Rest}), Type);
}

Tensor trace::approximateDivide(Composer &C, Operand A, Operand B) {
  DType Type = isFloat(C.promote({A, B})) ? C.promote({A, B}) : DType::F32;
  if (Type != DType::F32)
    return C.apply(Op::Div, {A, B});
  Shape Extents = C.commonShape({A, B});
  return C.add({.Opcode = Op::Div,
                .Type = Type,
                .Extents = Extents,
                .Operands = {C.convert(A, Type, Extents).Id,
                             C.convert(B, Type, Extents).Id},
                .Bits = 1});
}

static Tensor approximateExp(Composer &C, Tensor X) {
  if (X.Type != DType::F32)
    return C.apply(Op::Exp, {X});
  return C.add({.Opcode = Op::Exp,
                .Type = X.Type,
                .Extents = X.Extents,
                .Operands = {X.Id},
                .Bits = 1});
}

static Tensor sign(Composer &C, Tensor X) {
  if (X.Type == DType::Bool)
    return X;
  return C.where(C.apply(Op::Less, {0, X}), 1,
                 C.where(C.apply(Op::Less, {X, 0}), -1, X));
}

static Tensor signBit(Composer &C, Tensor X) {
  return C.apply(Op::Less,
                 {isFloat(X.Type) ? C.apply(Op::CopySign, {1, X}) : X, 0});
}

static Operand clip(Composer &C, Operand X, std::optional<Operand> Least,
                    std::optional<Operand> Most) {
  if (Least)
    X = C.evaluate(Op::Maximum, {X, *Least});
  return Most ? C.evaluate(Op::Minimum, {X, *Most}) : X;
}

static Tensor roundDecimals(Composer &C, Tensor X, int64_t Decimals) {
  if (!Decimals || (Decimals > 0 && !isFloat(X.Type)))
    return C.apply(Op::Rint, {X});
  double Scale = std::pow(10, std::fabs(Decimals));
  Tensor Y = C.cast(X, isFloat(X.Type) ? computeType(X.Type) : DType::F64);
  Y = C.apply(Op::Rint,
              {C.apply(Decimals > 0 ? Op::Mul : Op::Div, {Y, Scale})});
  return C.cast(C.apply(Decimals > 0 ? Op::Div : Op::Mul, {Y, Scale}), X.Type);
}

static Tensor asType(Composer &C, Operand X, DType Type) {
  if (X.Kind != Argument::Tensor)
    return C.convert(X, Type, {});
  return C.add({Op::Cast, Type, C[X.Value].Extents, {X.Value}});
}

static Tensor bitcast(Composer &C, Tensor X, DType Type) {
  if (sizeOf(X.Type) != sizeOf(Type) || X.Type == DType::Bool ||
      Type == DType::Bool)
    C.fail("cannot turn " + nameOf(X.Type) + " into " + nameOf(Type) +
           "; use view");
  return C.add({Op::Bitcast, Type, X.Extents, {X.Id}});
}

static DType bitsOf(DType T) {
  return DType(unsigned(DType::U8) + llvm::countr_zero(sizeOf(T)));
}

static Tensor view(Composer &C, Tensor X, DType Type) {
  auto As = [&](const Tensor &Y, DType To) {
    return isFloat(Y.Type) != isFloat(To) || (isFloat(To) && Y.Type != To)
               ? bitcast(C, Y, To)
               : C.cast(Y, To);
  };
  int From = sizeOf(X.Type), To = sizeOf(Type);
  if (From == To && X.Type != DType::Bool && Type != DType::Bool)
    return As(X, Type);
  if (From != To && !X.rank())
    return C.reject("types of different widths need an axis to resize");
  Tensor Bits = As(X, bitsOf(X.Type));
  if (From > To) {
    Shape Extents = X.Extents;
    Extents.back() = Extents.back() * (From / To);
    Tensor Counts = C.apply(Op::Mul, {C.iota(From / To, Bits.Type), To * 8});
    Tensor Parts =
        C.apply(Op::ShiftRight, {C.insertAxis(Bits, X.rank()), Counts});
    Bits = C.reshape(C.cast(Parts, bitsOf(Type)), Extents);
  } else if (From < To) {
    const Expr &Length = X.Extents.back();
    int Pieces = To / From;
    C.require(Condition::equal(Length % Pieces, 0), [&] {
      return "the last extent, " + Length.str() + ", is no multiple of " +
             std::to_string(Pieces);
    });
    auto Piece = [&](int I) {
      return C.cast(C.sliceAxis(Bits, X.rank() - 1, I, Length / Pieces, Pieces),
                    bitsOf(Type));
    };
    Tensor Whole = Piece(0);
    for (int I = 1; I < Pieces; ++I)
      Whole = C.apply(
          Op::Or, {Whole, C.apply(Op::ShiftLeft, {Piece(I), I * From * 8})});
    Bits = Whole;
  }
  return As(Bits, Type);
}

static Tensor custom(Composer &C, std::string Name,
                     std::vector<Tensor> Operands, std::optional<DType> Type) {
  SmallVector<StringRef> Names;
  for (const CustomOp &Known : C.graph().CustomOps)
    Names.push_back(Known.Name);
  uint64_t Position = llvm::find(Names, Name) - Names.begin();
  if (Position == Names.size())
    C.fail("'" + Name + "' is not defined" + suggest(Name, Names));
  if (Operands.empty())
    return C.reject("there must be an operand");
  Node N{.Opcode = Op::Custom,
         .Type = Type.value_or(Operands[0].Type),
         .Extents = C.commonShape(llvm::to_vector_of<Operand>(Operands)),
         .Bits = Position};
  for (const Tensor &X : Operands)
    N.Operands.push_back(C.expand(X, N.Extents).Id);
  return C.add(std::move(N));
}

static Tensor where(Composer &C, Operand Test, Operand X, Operand Y) {
  return C.where(Test, X, Y);
}
static Tensor logicalNot(Composer &C, Tensor X) {
  return C.apply(Op::Not, {C.cast(X, DType::Bool)});
}
static Operand relu(Composer &C, Operand X) {
  return C.evaluate(Op::Maximum, {X, 0});
}
static Operand square(Composer &C, Operand X) {
  return C.evaluate(Op::Mul, {X, X});
}

template <Op Opcode>
static Operand primitive(Composer &C, ArrayRef<Argument> Arguments) {
  return applyPrimitive(C, Opcode, Arguments);
}

static constexpr llvm::StringLiteral ByArity[] = {"", "x", "x1, x2",
                                                  "x1, x2, x3"};

static constexpr OpInfo Ops[] = {
// A primitive with a rule of its own has another entry.
#define ELEMENTWISE(Id, Name, Arity, Rule, Cost, Real, Whole, Summary)         \
  {Name, ByArity[Arity], Summary,                                              \
   TypeRule::Rule == TypeRule::Own ? nullptr : primitive<Op::Id>},
#include "weft/Trace/Ops.def"
    {"greater", "x1, x2", "`x1 > x2`", rule<swapped<Op::Less>>},
    {"greater_equal", "x1, x2", "`x1 >= x2`", rule<swapped<Op::LessEqual>>},
    {"logical_and", "x1, x2", "Whether both are not zero",
     rule<logical<Op::And>>},
    {"logical_or", "x1, x2", "Whether either is not zero",
     rule<logical<Op::Or>>},
    {"logical_xor", "x1, x2", "Whether just one is not zero",
     rule<logical<Op::Xor>>},
    {"logical_not", "x", "Whether it is zero", rule<logicalNot>},
    {"isnan", "x", "Whether it is NaN", rule<isNaN>},
    {"isinf", "x", "Whether it is infinite",
     rule<compareWithInfinity<Op::Equal>>},
    {"isfinite", "x", "Whether it is neither",
     rule<compareWithInfinity<Op::Less>>},
    {"signbit", "x", "Whether the sign is set", rule<signBit>},
    {"sign", "x", "-1 or 1; zero and NaN stay", rule<sign>},
    {"fmax", "x1, x2", "The greater; NaN loses",
     rule<ignoringNaN<Op::Maximum>>},
    {"fmin", "x1, x2", "The lesser; NaN loses", rule<ignoringNaN<Op::Minimum>>},
    {"logaddexp", "x1, x2", "`log(exp(x1) + exp(x2))`, without overflow",
     rule<logAddExp>},
    {"approximate_divide", "x1, x2",
     "A cheaper `divide`, [within 3 ulp](numerics.md#division-and-square-root) "
     "in `f32`",
     rule<approximateDivide>},
    {"approximate_exp", "x",
     "A cheaper `exp`, which may give 0 for a subnormal result in `f32`",
     rule<approximateExp>},
    {"relu", "x", "`maximum(x, 0)`", rule<relu>},
    {"square", "x", "`x * x`", rule<square>},
    {"clip", "a, min=none, max=none", "`minimum(maximum(a, min), max)`",
     rule<clip>},
    {"round", "a, decimals=0", "Rounds to that many decimals, ties to even",
     rule<roundDecimals>},
    {"where", "condition, x, y", "`x` where the condition holds, else `y`",
     rule<where>},
    {"astype", "x, dtype",
     "Converts. Integers wrap; a float saturates an integer, and NaN gives 0; "
     "a bool is `x != 0`",
     rule<asType>},
    {"bitcast", "x, dtype", "The same bits, as a type of the same width",
     rule<bitcast>},
    {"view", "x, dtype",
     "The same bytes, lowest first, as any type; the last axis grows or "
     "shrinks",
     rule<view>},
    {"custom", "name, operands, dtype=none",
     "A [custom op](#custom-ops), by default of its first operand's type. "
     "Operands broadcast, and keep their types",
     rule<custom>}};

ArrayRef<OpInfo> trace::elementwiseOps() { return Ops; }
