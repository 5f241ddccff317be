//===- ReductionOps.cpp - Reductions, scans and matmul --------------------===//
#include "OpTable.h"
#include <cmath>

using namespace weft;
using namespace weft::trace;
using Axes = std::optional<AxisList>;

static Expr countOf(const Tensor &X, ArrayRef<int64_t> Over) {
  Expr Count = 1;
  for (int64_t D : Over)
    Count = Count * X.Extents[D];
  return Count;
}

static DType floatType(const Tensor &X) {
  return isFloat(X.Type) ? X.Type : DType::F32;
}

/// The type of a sum or a product.
static DType totalType(const Tensor &X, std::optional<DType> Wanted) {
  return Wanted.value_or(isFloat(X.Type) || X.Type == DType::U64 ? X.Type
                                                                 : DType::I64);
}

/// Bools have no arithmetic: they add as `any` and multiply as `all`.
static Combiner forType(Combiner Combine, DType Type) {
  if (Type != DType::Bool || Combine > Combiner::Prod)
    return Combine;
  return Combine == Combiner::Sum ? Combiner::Max : Combiner::Min;
}

static Tensor reduce(Composer &C, Combiner Combine, const Tensor &X,
                     const AxisList &Over, bool KeepDims, DType Type) {
  if (Over.empty())
    return C.cast(X, Type);
  return C.reduce(forType(Combine, X.Type), X, Over, KeepDims, Type);
}

template <Combiner Combine>
static Tensor total(Composer &C, Tensor X, Axes Axis, bool KeepDims,
                    std::optional<DType> Wanted) {
  DType Type = totalType(X, Wanted);
  return reduce(C, Combine, C.cast(X, Type), C.axisSet(Axis, X.rank()),
                KeepDims, Type);
}

template <Combiner Combine>
static Tensor extreme(Composer &C, Tensor X, Axes Axis, bool KeepDims) {
  return reduce(C, Combine, X, C.axisSet(Axis, X.rank()), KeepDims, X.Type);
}

template <Combiner Combine>
static Tensor logical(Composer &C, Tensor X, Axes Axis, bool KeepDims) {
  return extreme<Combine>(C, C.cast(X, DType::Bool), Axis, KeepDims);
}

template <Combiner Combine>
static Tensor position(Composer &C, Tensor X, Axes Axis, bool KeepDims) {
  AxisList Over = C.axisSet(Axis, X.rank());
  if (Over.empty())
    return C.convert(0, DType::I64, X.Extents);
  Shape Aligned(X.rank(), 1);
  for (int64_t D : Over) {
    Aligned[D] = X.Extents[D];
    C.require(Condition::less(0, Aligned[D]),
              [&] { return "axis " + std::to_string(D) + " is empty"; });
  }
  Expr Count = countOf(X, Over);
  Tensor Index = C.reshape(C.iota(Count, C.indexType(Count)), Aligned);
  return C.reduce(Combine, {X, C.expand(Index, X.Extents)}, Over, KeepDims,
                  DType::I64, 1);
}

static Tensor mean(Composer &C, Tensor X, Axes Axis, bool KeepDims,
                   std::optional<DType> Wanted) {
  DType Type = Wanted.value_or(floatType(X));
  if (!isFloat(Type))
    C.fail("the type must be a float, not " + nameOf(Type));
  AxisList Over = C.axisSet(Axis, X.rank());
  Tensor Sum = reduce(C, Combiner::Sum, C.cast(X, Type), Over, KeepDims,
                      computeType(Type));
  return C.cast(C.apply(Op::Div, {Sum, countOf(X, Over)}), Type);
}

/// The variance and the mean, in the type that floatType(X) computes in.
static std::pair<Tensor, Tensor> moments(Composer &C, Tensor X,
                                         const Axes &Axis, bool KeepDims,
                                         const Operand &Correction) {
  X = C.cast(X, floatType(X));
  DType Type = computeType(X.Type);
  AxisList Over = C.axisSet(Axis, X.rank());
  Expr Count = countOf(X, Over);
  if (Over.empty()) {
    Over = {X.rank()};
    X = C.insertAxis(X, X.rank());
    KeepDims = false;
  }
  Tensor State[] = {C.convert(1, X.Type, X.Extents), X,
                    C.convert(0, X.Type, X.Extents)};
  Tensor Squares = C.reduce(Combiner::Moments, State, Over, KeepDims, Type, 2);
  Tensor Mean = C.reduce(Combiner::Moments, State, Over, KeepDims, Type, 1);
  Operand Divisor = C.evaluate(Op::Sub, {Count, Correction});
  if (Divisor.Kind != Argument::Integer || Divisor.Rounded ||
      !C.proves(Divisor.Number))
    Divisor = C.evaluate(Op::Maximum, {Divisor, 0});
  return {C.apply(Op::Div, {Squares, Divisor}), Mean};
}

template <bool Root>
static Tensor variance(Composer &C, Tensor X, Axes Axis, bool KeepDims,
                       Operand Correction) {
  Tensor Y = moments(C, X, Axis, KeepDims, Correction).first;
  return C.cast(Root ? C.apply(Op::Sqrt, {Y}) : Y, floatType(X));
}

static Operand varianceAndMean(Composer &C, Tensor X, Axes Axis, bool KeepDims,
                               Operand Correction) {
  auto [Variance, Mean] = moments(C, X, Axis, KeepDims, Correction);
  // The state of an empty reduction has the mean 0.
  if (Expr Count = countOf(X, C.axisSet(Axis, X.rank())); Count == 0)
    Mean = C.convert(double(NAN), Mean.Type, Mean.Extents);
  else if (!C.proves(Count - 1))
    Mean = C.where(C.evaluate(Op::Equal, {Count, 0}), double(NAN), Mean);
  return listOf({C.cast(Variance, floatType(X)), C.cast(Mean, floatType(X))});
}

static Operand normalize(Composer &C, Tensor X, Axes Axis, Operand Epsilon,
                         bool Center) {
  X = C.cast(X, computeType(floatType(X)));
  Tensor Variance, Mean;
  if (Center) {
    std::tie(Variance, Mean) = moments(C, X, Axis, true, 0);
    X = C.apply(Op::Sub, {X, Mean});
  } else {
    Variance = mean(C, C.apply(Op::Mul, {X, X}), Axis, true, X.Type);
    Mean = C.convert(0, X.Type, Variance.Extents);
  }
  Tensor Scale = C.apply(Op::Rsqrt, {C.apply(Op::Add, {Variance, Epsilon})});
  return listOf({C.apply(Op::Mul, {X, Scale}), Mean, Scale});
}

template <bool Log> static Tensor softmax(Composer &C, Tensor X, Axes Axis) {
  AxisList Over = C.axisSet(Axis, X.rank());
  Tensor Y = C.cast(X, computeType(floatType(X)));
  Y = C.apply(Op::Sub, {Y, reduce(C, Combiner::Max, Y, Over, true, Y.Type)});
  Tensor Exp = C.apply(Op::Exp, {Y});
  Tensor Sum = reduce(C, Combiner::Sum, Exp, Over, true, Y.Type);
  // No term is above 1 and no sum is below 1, so even an approximate quotient
  // stays in range.
  Y = Log ? C.apply(Op::Sub, {Y, C.apply(Op::Log, {Sum})})
          : approximateDivide(C, Exp, Sum);
  return C.cast(Y, floatType(X));
}

static Tensor logSumExp(Composer &C, Tensor X, Axes Axis, bool KeepDims) {
  AxisList Over = C.axisSet(Axis, X.rank());
  Tensor Y = C.cast(X, computeType(floatType(X)));
  Tensor Max = reduce(C, Combiner::Max, Y, Over, true, Y.Type);
  Tensor Exp = C.apply(Op::Exp, {C.apply(Op::Sub, {Y, Max})});
  Tensor Sum = reduce(C, Combiner::Sum, Exp, Over, true, Y.Type);
  // An infinite maximum is the result, and makes the sum NaN.
  Tensor Infinite =
      C.apply(Op::Equal, {C.apply(Op::Abs, {Max}), double(INFINITY)});
  Y = C.where(Infinite, Max, C.apply(Op::Add, {C.apply(Op::Log, {Sum}), Max}));
  Y = C.cast(Y, floatType(X));
  return KeepDims ? Y : squeeze(C, Y, Over);
}

/// Checks that \p State is what \p Combine takes, and returns the component.
static Tensor checkState(Composer &C, Combiner Combine,
                         std::vector<Tensor> &State, int64_t Component) {
  unsigned Count = componentsOf(Combine);
  if (Combine == Combiner::Replace)
    C.fail("only a scatter can replace");
  if (State.size() != Count)
    C.fail(nameOf(Combine) + " combines " + Twine(Count) + " operands, not " +
           Twine(State.size()));
  if (Component < 0 || Component >= Count)
    C.fail(nameOf(Combine) + " has no component " + Twine(Component));
  if (C.failed())
    return {};
  Shape Extents = C.commonShape(llvm::to_vector_of<Operand>(State));
  for (Tensor &X : State) {
    X = C.expand(X, Extents);
    if (Combine >= Combiner::Moments &&
        (!isFloat(X.Type) || X.Type != State[0].Type))
      C.fail(nameOf(Combine) + " combines floats of one type");
  }
  if (Combine <= Combiner::Prod && State[0].Type == DType::Bool)
    C.fail(nameOf(Combine) + " is not defined on bool");
  if ((Combine == Combiner::ArgMin || Combine == Combiner::ArgMax) &&
      !isInteger(State[1].Type))
    C.fail(nameOf(Combine) + " combines a value and an integer");
  return State[Component];
}

static Tensor reduceState(Composer &C, Combiner Combine,
                          std::vector<Tensor> State, Axes Axis, bool KeepDims,
                          int64_t Component, std::optional<DType> Type) {
  Tensor X = checkState(C, Combine, State, Component);
  AxisList Over = C.axisSet(Axis, X.rank());
  return C.failed() ? X
                    : C.reduce(Combine, State, Over, KeepDims,
                               Type.value_or(X.Type), Component);
}

static Tensor scanState(Composer &C, Combiner Combine,
                        std::vector<Tensor> State, int64_t Axis,
                        int64_t Component, std::optional<DType> Type,
                        bool Reverse) {
  Tensor X = checkState(C, Combine, State, Component);
  Node N{
      Op::Scan, Type.value_or(X.Type), X.Extents, {}, {C.axis(Axis, X.rank())},
      {},       uint64_t(Component),   Combine};
  for (const Tensor &Operand : State)
    N.Operands.push_back(Operand.Id);
  if (Reverse)
    N.Offsets = {-1};
  return C.add(std::move(N));
}

template <Combiner Combine>
static Tensor running(Composer &C, Tensor X, std::optional<int64_t> Axis) {
  return scanState(C, forType(Combine, X.Type), {Axis ? X : C.ravel(X)},
                   Axis.value_or(0), 0, X.Type, /*Reverse=*/false);
}

template <Combiner Combine>
static Tensor runningTotal(Composer &C, Tensor X, std::optional<int64_t> Axis,
                           std::optional<DType> Wanted) {
  return running<Combine>(C, C.cast(X, totalType(X, Wanted)), Axis);
}

Tensor trace::matmul(Composer &C, Tensor A, Tensor B,
                     std::optional<DType> Wanted) {
  auto Misfit = [&] {
    return "shapes " + shapeText(A.Extents) + " and " + shapeText(B.Extents) +
           " do not multiply";
  };
  if (!A.rank() || !B.rank())
    return C.reject(Misfit());
  DType Type = Wanted ? *Wanted : C.promote({A, B});
  // No instruction takes other integers, so those are a plain sum at once.
  bool Bytes = Type == DType::I32 && A.Type == DType::I8 && B.Type == DType::I8;
  DType Each = Bytes ? DType::I8 : Type;
  Tensor X = C.cast(A.rank() == 1 ? C.insertAxis(A, 0) : A, Each);
  Tensor Y = C.cast(B.rank() == 1 ? C.insertAxis(B, 1) : B, Each);
  Expr Rows = X.Extents.end()[-2], Depth = X.Extents.back(),
       Columns = Y.Extents.back();
  C.require(Condition::equal(Depth, Y.Extents.end()[-2]), Misfit);
  Shape Batch = C.broadcastShapes(ArrayRef(X.Extents).drop_back(2),
                                  ArrayRef(Y.Extents).drop_back(2));
  Shape Extents = Batch;
  if (A.rank() > 1)
    Extents.push_back(Rows);
  if (B.rank() > 1)
    Extents.push_back(Columns);

  // One large product is faster than a batch that shares a matrix.
  if (Y.rank() == 2 && X.rank() > 2) {
    Rows = Rows * product(Batch);
    X = C.reshape(X, {Rows, Depth});
    Batch.clear();
  }
  auto Batched = [&](std::initializer_list<Expr> Inner) {
    Shape All = Batch;
    All.append(Inner);
    return All;
  };
  X = C.expand(X, Batched({Rows, Depth}));
  Y = C.expand(Y, Batched({Depth, Columns}));
  if (isFloat(Type) || Bytes)
    return C.reshape(
        C.add({Op::Matmul, Type, Batched({Rows, Columns}), {X.Id, Y.Id}}),
        Extents);
  Tensor Terms = C.apply(
      Op::Mul, {C.insertAxis(X, X.rank()), C.insertAxis(Y, Batch.size())});
  return C.reshape(reduce(C, Combiner::Sum, Terms, {X.rank() - 1}, false, Type),
                   Extents);
}

static constexpr llvm::StringLiteral Plain = "a, axis=none, keepdims=false";
static constexpr llvm::StringLiteral Typed =
    "a, axis=none, keepdims=false, dtype=none";
static constexpr llvm::StringLiteral Corrected =
    "a, axis=none, keepdims=false, ddof=0";

static constexpr OpInfo Ops[] = {
    {"sum", Typed, "The sum. Bools and integers give `i64`, but `u64` stays",
     rule<total<Combiner::Sum>>},
    {"prod", Typed, "The product, likewise", rule<total<Combiner::Prod>>},
    {"mean", Typed, "The mean, a float", rule<mean>},
    {"max", Plain,
     "The greatest; NaN wins, and of nothing it is the type's least",
     rule<extreme<Combiner::Max>>},
    {"min", Plain, "The least, likewise", rule<extreme<Combiner::Min>>},
    {"any", Plain, "Whether some element is not zero",
     rule<logical<Combiner::Max>>},
    {"all", Plain, "Whether no element is zero", rule<logical<Combiner::Min>>},
    {"argmax", Plain,
     "The row-major position of the first maximum or NaN, an `i64`",
     rule<position<Combiner::ArgMax>>},
    {"argmin", Plain, "The same for the minimum",
     rule<position<Combiner::ArgMin>>},
    {"var", Corrected,
     "The sum of squared deviations, divided by the count less `ddof`",
     rule<variance<false>>},
    {"std", Corrected, "Its square root", rule<variance<true>>},
    {"var_mean", Corrected, "The list of `var` and `mean`, from one pass",
     rule<varianceAndMean>},
    {"normalize", "x, axis=-1, epsilon=0, center=true",
     "The list of `(x - mean) * scale`, `mean` and `scale`, which is "
     "`rsqrt(var + epsilon)`. With `center=false` the mean is taken as 0. "
     "Narrow floats give `f32`",
     rule<normalize>},
    {"logsumexp", Plain, "`log(sum(exp(a)))`, without overflow",
     rule<logSumExp>},
    {"softmax", "x, axis=-1", "`exp(x) / sum(exp(x))`, without overflow",
     rule<softmax<false>>},
    {"log_softmax", "x, axis=-1", "Its logarithm", rule<softmax<true>>},
    {"cumsum", "a, axis=none, dtype=none",
     "The running sum; without an axis, of `ravel(a)`",
     rule<runningTotal<Combiner::Sum>>},
    {"cumprod", "a, axis=none, dtype=none", "The running product",
     rule<runningTotal<Combiner::Prod>>},
    {"cummax", "a, axis=none", "The running maximum",
     rule<running<Combiner::Max>>},
    {"cummin", "a, axis=none", "The running minimum",
     rule<running<Combiner::Min>>},
    {"matmul", "x1, x2, dtype=none",
     "The matrix product of the last two axes; the others broadcast. With "
     "`dtype`, both are converted to it first, so `bf16` can give `f32` and "
     "`i8` can give `i32`",
     rule<trace::matmul>},
    {"reduce",
     "join, operands, axis=none, keepdims=false, component=0, dtype=none",
     "One component of a [combined tuple](#tuples)", rule<reduceState>},
    {"scan", "join, operands, axis, component=0, dtype=none, reverse=false",
     "The same up to each position, or with `reverse` from each position on",
     rule<scanState>}};

ArrayRef<OpInfo> trace::reductionOps() { return Ops; }
