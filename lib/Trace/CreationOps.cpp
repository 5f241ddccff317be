//===- CreationOps.cpp - Ops that make tensors from nothing ---------------===//
#include "OpTable.h"
#include <cmath>
#include <numbers>

using namespace weft;
using namespace weft::trace;

static Tensor full(Composer &C, Shape Extents, Operand Value,
                   std::optional<DType> Type) {
  return C.convert(Value, Type ? *Type : C.promote(Value), Extents);
}

static Tensor fullOfBits(Composer &C, Shape Extents, int64_t Bits, DType Type) {
  if (Type == DType::Bool
          ? uint64_t(Bits) > 1
          : sizeOf(Type) < 8 && uint64_t(Bits) >> sizeOf(Type) * 8)
    C.fail("the bits do not fit " + nameOf(Type));
  return C.constant(Bits, Type, Extents);
}

static Tensor fullLike(Composer &C, Tensor X, Operand Value,
                       std::optional<DType> Type) {
  return C.convert(Value, Type.value_or(X.Type), X.Extents);
}

template <int Value>
static Tensor filled(Composer &C, Shape Extents, DType Type) {
  return full(C, Extents, Value, Type);
}

template <int Value>
static Tensor filledLike(Composer &C, Tensor X, std::optional<DType> Type) {
  return fullLike(C, X, Value, Type);
}

static Tensor arange(Composer &C, Operand Start, std::optional<Operand> End,
                     Operand Step, std::optional<DType> Wanted) {
  Operand Stop = End.value_or(Start);
  if (!End)
    Start = 0;
  // A quotient that is whole, or symbolic, counts as a size.
  auto IsReal = [](const Operand &X) {
    return X.Kind == Argument::Real ||
           (X.Rounded && X.constant() && X.constant() != X.Number.constant());
  };
  bool Real = IsReal(Start) || IsReal(Stop) || IsReal(Step);
  DType Type = Wanted.value_or(Real ? DType::F32 : DType::I64);
  if (Step.constant().value_or(0) == 0)
    return C.reject("the step must be a constant other than 0");

  Expr Count;
  if (Real) {
    double Steps = std::ceil(
        (Stop.constant().value_or(NAN) - Start.constant().value_or(NAN)) /
        *Step.constant());
    if (!(std::fabs(Steps) < 0x1p62))
      C.fail("a range of floats needs constant, finite bounds");
    Count = C.failed() ? 0 : int64_t(Steps);
  } else {
    Expr First, Last, By;
    read(C, Start, "start", First);
    read(C, Stop, "stop", Last);
    read(C, Step, "step", By);
    Count = By.constant() > 0 ? ceilDiv(Last - First, By)
                              : ceilDiv(First - Last, -By);
    Start = First;
    Step = By;
  }
  C.checkSize(Count);
  if (Count.max() <= 0)
    Count = 0;
  if (Start.constant() == 0 && Step.constant() == 1)
    return C.iota(Count, Type);

  DType Working = Real ? (isFloat(Type) ? computeType(Type) : DType::F64)
                       : (isInteger(Type) ? Type : DType::I64);
  if (Real && Step.constant() != 1 && Start.constant() != 0)
    return C.cast(C.apply(Op::Fma, {C.iota(Count, Working), Step, Start}),
                  Type);
  return C.cast(C.ramp(Count, Working, Step, Start), Type);
}

static Tensor sizeAsTensor(Composer &C, Expr Value, DType Type) {
  return C.add({.Opcode = Op::Size, .Type = Type, .Offsets = {Value}});
}

static Tensor randomBits(Composer &C, Tensor Seed, Shape Extents,
                         int64_t Stream) {
  if (!isInteger(Seed.Type) || product(Seed.Extents) != 1)
    C.fail("the seed must be one integer, not " + nameOf(Seed.Type) +
           shapeText(Seed.Extents));
  return C.add({.Opcode = Op::Random,
                .Type = DType::U32,
                .Extents = Extents,
                .Operands = {C.reshape(C.cast(Seed, DType::I64), {}).Id},
                .Bits = uint64_t(Stream)});
}

/// \p Count independent tensors of multiples of 2^-p in [0, 1), where p is the
/// precision of \p Type. They have the type in which \p Type computes.
static SmallVector<Tensor, 2> fractions(Composer &C, const Tensor &Seed,
                                        const Shape &Extents, DType Type,
                                        int64_t Stream, int Count) {
  if (!isFloat(Type)) {
    C.fail("the type must be a float, not " + nameOf(Type));
    Type = DType::F32;
  }
  int Each = Type == DType::F64 ? 2 : 1, Words = Count * Each;
  Shape Grouped = Extents;
  if (Words > 1)
    Grouped.push_back(Words);
  Tensor All = randomBits(C, Seed, Grouped, Stream);
  auto Word = [&](int I) {
    return Words > 1
               ? C.reshape(C.sliceAxis(All, Extents.size(), I, 1), Extents)
               : All;
  };
  SmallVector<Tensor, 2> Result;
  int Precision = precisionOf(Type);
  for (int I = 0; I < Words; I += Each) {
    Tensor Bits = Word(I);
    if (Each == 2)
      Bits = C.apply(Op::Or, {C.apply(Op::ShiftLeft,
                                      {C.cast(Word(I + 1), DType::U64), 32}),
                              C.cast(Bits, DType::U64)});
    Bits = C.apply(Op::ShiftRight, {Bits, 32 * Each - Precision});
    Result.push_back(C.apply(
        Op::Mul, {C.cast(Bits, computeType(Type)), std::ldexp(1, -Precision)}));
  }
  return Result;
}

static Tensor uniform(Composer &C, Tensor Seed, Shape Extents, DType Type,
                      int64_t Stream) {
  return C.cast(fractions(C, Seed, Extents, Type, Stream, 1)[0], Type);
}

/// The Box-Muller transform.
static Tensor normal(Composer &C, Tensor Seed, Shape Extents, DType Type,
                     int64_t Stream) {
  SmallVector<Tensor, 2> U =
      fractions(C, Seed, Extents, computeType(Type), Stream, 2);
  Tensor Log = C.apply(Op::Log, {C.apply(Op::Sub, {1, U[0]})});
  Tensor Radius =
      C.apply(Op::Sqrt, {C.apply(Op::Abs, {C.apply(Op::Mul, {Log, 2})})});
  Tensor Angle = C.apply(Op::Mul, {U[1], 2 * std::numbers::pi});
  return C.cast(C.apply(Op::Mul, {Radius, C.apply(Op::Cos, {Angle})}), Type);
}

static constexpr OpInfo Ops[] = {
    {"full", "shape, fill_value, dtype=none", "The value everywhere",
     rule<full>},
    {"full_of_bits", "shape, bits, dtype",
     "The bit pattern everywhere, such as a NaN with a payload",
     rule<fullOfBits>},
    {"zeros", "shape, dtype=f32", "0 everywhere", rule<filled<0>>},
    {"ones", "shape, dtype=f32", "1 everywhere", rule<filled<1>>},
    {"full_like", "a, fill_value, dtype=none",
     "`full` with the shape and type of `a`", rule<fullLike>},
    {"zeros_like", "a, dtype=none", "`full_like(a, 0)`", rule<filledLike<0>>},
    {"ones_like", "a, dtype=none", "`full_like(a, 1)`", rule<filledLike<1>>},
    {"arange", "start, stop=none, step=1, dtype=none",
     "From `start` to before `stop`, or from 0 to before `start`; `i64`, or "
     "`f32` for floats",
     rule<arange>},
    {"size", "value, dtype=i64", "A size, as a tensor of rank 0",
     rule<sizeAsTensor>},
    {"random_bits", "seed, shape, stream=0",
     "`u32`. Row-major element i is word i % 4 of Philox4x32-10 with the key "
     "`seed` and the counter (i / 4, `stream`)",
     rule<randomBits>},
    {"uniform", "seed, shape, dtype=f32, stream=0",
     "Random numbers in [0, 1). Equal seeds and streams give equal numbers",
     rule<uniform>},
    {"normal", "seed, shape, dtype=f32, stream=0",
     "Random numbers of mean 0 and variance 1", rule<normal>}};

ArrayRef<OpInfo> trace::creationOps() { return Ops; }
