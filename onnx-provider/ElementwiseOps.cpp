//===- ElementwiseOps.cpp - Ops on single elements ------------------------===//
#include "OpTable.h"
#include <cmath>
#include <numbers>

using namespace weft;
using namespace weft::onnx;

/// An op that Weft has under another name.
template <OpName Name> static Value direct(Tracer &T) {
  return Value::op(Name.Text, T.inputs());
}

/// The same for any number of inputs.
template <OpName Name> static Value chain(Tracer &T) {
  Tensor Result = widen(T[0]);
  for (size_t I = 1; I < T->Inputs.size(); ++I)
    Result = Value::op(Name.Text, {Result, widen(T[I])});
  return Result;
}

static Value mean(Tracer &T) { return chain<"add">(T) / T->Inputs.size(); }

static Value divide(Tracer &T) {
  return isFloat(T[0].dtype()) ? T[0] / T[1] : truncDivide(T[0], T[1]);
}

static Value modulo(Tracer &T) {
  return T->integer("fmod", 0) ? fmod(T[0], T[1]) : T[0] % T[1];
}

static Value power(Tracer &T) {
  const Variable &Exponent = *T->input(1);
  bool IsReal = isFloat(Exponent.Type) || isFloat(T[0].dtype());
  Tensor Base = IsReal ? asReal(T[0]) : astype(T[0], DType::I64);
  // A small literal exponent needs no logarithm.
  if (Exponent.Elements && Exponent.Elements->size() == 1 && IsReal &&
      Exponent.Extents->size() <= T.rank(Base)) {
    // Weft takes a root for these exponents, while ONNX Runtime calls pow. The
    // two differ at -inf and -0, so those lose their signs first.
    if (std::fabs(T.reals(1)[0]) == 0.5)
      Base = where((Base == -HUGE_VAL) | (Base == 0), abs(Base), Base);
    return power(Base, T.reals(1)[0]);
  }
  if (IsReal && Exponent.Type == DType::F64)
    Base = astype(Base, DType::F64);
  return power(Base, astype(T[1], Base.dtype()));
}

static Value bitShift(Tracer &T) {
  return T->text("direction", "") == "LEFT" ? T[0] << T[1] : T[0] >> T[1];
}

static Value isInfinite(Tracer &T) {
  Tensor X = widen(T[0]);
  return ((X == HUGE_VAL) & bool(T->integer("detect_positive", 1))) |
         ((X == -HUGE_VAL) & bool(T->integer("detect_negative", 1)));
}

static Value clip(Tracer &T) {
  // ONNX Runtime also takes a bound of the shape [1].
  auto Bound = [&](size_t I) -> Value {
    if (!T.has(I))
      return std::nullopt;
    return T.rank(T[I]) ? reshape(T[I], Shape()) : T[I];
  };
  return clip(T[0], Bound(1), Bound(2));
}

/// The tracer casts every result.
static Value cast(Tracer &T) { return saturate(T, T[0], T->output(0)->Type); }

static Value dropout(Tracer &T) { return {T[0], onesLike(T[0], DType::Bool)}; }

static const char *declineTraining(const Node &N) {
  return N.input(2) && N.input(2)->Elements != Integers{0}
             ? "it may be training, and so draw random numbers"
             : nullptr;
}

// Activations

static Value elu(Tracer &T) {
  Tensor X = widen(T[0]);
  return where(X < 0, expm1(X) * T->real("alpha", 1), X);
}

static Value celu(Tracer &T) {
  Tensor X = widen(T[0]);
  double Alpha = T->real("alpha", 1);
  return relu(X) + minimum(expm1(X / Alpha) * Alpha, 0);
}

static Value selu(Tracer &T) {
  Tensor X = widen(T[0]);
  return where(X > 0, X, expm1(X) * T->real("alpha", 1.67326319217681885)) *
         T->real("gamma", 1.05070102214813232);
}

static Value leakyRelu(Tracer &T) {
  return where(T[0] < 0, T[0] * T->real("alpha", 0.01f), T[0]);
}

static Value parametricRelu(Tracer &T) {
  return where(T[0] < 0, T[0] * T[1], T[0]);
}

static Value thresholdedRelu(Tracer &T) {
  return where(widen(T[0]) > T->real("alpha", 1), T[0], 0);
}

static Value shrink(Tracer &T) {
  Tensor X = asReal(T[0]);
  double Limit = T->real("lambd", 0.5), Bias = T->real("bias", 0);
  return where(X < -Limit, X + Bias, where(X > Limit, X - Bias, 0));
}

static Value hardSigmoid(Tracer &T) {
  return clip(widen(T[0]) * T->real("alpha", 0.2f) + T->real("beta", 0.5), 0,
              1);
}

static Value hardSwish(Tracer &T) {
  Tensor X = widen(T[0]);
  return X * clip(X / 6 + 0.5, 0, 1);
}

static Value softplus(Tracer &T) { return logaddexp(widen(T[0]), 0); }
static Value softsign(Tracer &T) {
  return widen(T[0]) / (abs(widen(T[0])) + 1);
}
static Value mish(Tracer &T) { return widen(T[0]) * tanh(softplus(T)); }

static Tensor scaledSilu(const Tensor &X, double Alpha) {
  return Alpha == 1 ? silu(X) : X * sigmoid(X * Alpha);
}
static Value swish(Tracer &T) {
  return scaledSilu(widen(T[0]), T->real("alpha", 1));
}
static Value quickGelu(Tracer &T) {
  return scaledSilu(widen(T[0]), T->real("alpha", 1.702f));
}

static Tensor withBias(Tracer &T) {
  return T.has(1) ? widen(T[0]) + widen(T[1]) : widen(T[0]);
}
static Value fastGelu(Tracer &T) {
  Tensor X = withBias(T);
  double Slope = std::sqrt(2 / std::numbers::pi);
  return X * 0.5 * (tanh((X + X * X * X * 0.044715) * Slope) + 1);
}
static Value gelu(Tracer &T) {
  return T->text("approximate", "") == "tanh" ? fastGelu(T) : gelu(withBias(T));
}

// The same ops on sizes

/// Whether a size is far from where i32 wraps, as Weft's sizes do not.
static bool isModest(Tracer &T, const Size &S) {
  int64_t Number = T.hint(S);
  return Number > INT32_MIN && Number < INT32_MAX;
}

/// Applies \p Map to the inputs' elements at each position.
template <std::optional<Size> (*Map)(Tracer &, const Shape &)>
static std::optional<Known> each(Tracer &T) {
  Known Result{{}, 0};
  size_t Count = 1;
  for (size_t I = 0; I < T->Inputs.size(); ++I) {
    size_t Own = T.known(I)->Items.size();
    if (Own != 1 && Count != 1 && Own != Count)
      return std::nullopt;
    Count = Own == 1 ? Count : Own;
    Result.Rank = std::max(Result.Rank, T.known(I)->Rank);
  }
  for (size_t At = 0; At < Count; ++At) {
    Shape Operands;
    for (size_t I = 0; I < T->Inputs.size(); ++I)
      Operands.push_back(T.known(I)->Items[At % T.known(I)->Items.size()]);
    std::optional<Size> Element = Map(T, Operands);
    if (!Element)
      return std::nullopt;
    Result.Items.push_back(*Element);
  }
  return Result;
}

template <OpName Name>
static std::optional<Size> arithmetic(Tracer &T, const Shape &X) {
  for (const Size &S : X)
    if (!isModest(T, S))
      return std::nullopt;
  Size Result = Value::op(Name.Text, X);
  return isModest(T, Result) ? std::optional(Result) : std::nullopt;
}

/// All kinds of rounding agree unless something is negative.
template <OpName Name>
static std::optional<Size> division(Tracer &T, const Shape &X) {
  return !T.less(X[0], 0) && T.less(0, X[1]) ? arithmetic<Name>(T, X)
                                             : std::nullopt;
}

template <bool Greatest>
static std::optional<Size> extreme(Tracer &T, const Shape &X) {
  Size Best = X[0];
  for (const Size &S : X)
    Best = T.less(Best, S) == Greatest ? S : Best;
  return Best;
}

template <bool Swapped, bool Negated>
static std::optional<Size> isLess(Tracer &T, const Shape &X) {
  return int(T.less(X[Swapped], X[!Swapped]) != Negated);
}

static std::optional<Size> isEqual(Tracer &T, const Shape &X) {
  return int(T.equal(X[0], X[1]));
}

static std::optional<Size> isZero(Tracer &T, const Shape &X) {
  return int(T.equal(X[0], 0));
}

static std::optional<Size> choose(Tracer &T, const Shape &X) {
  return T.equal(X[0], 0) ? X[2] : X[1];
}

static std::optional<Size> convert(Tracer &T, const Shape &X) {
  DType Type = T->output(0)->Type;
  if (Type == DType::Bool)
    return int(!T.equal(X[0], 0));
  return Type == DType::I64 || isModest(T, X[0]) ? std::optional(X[0])
                                                 : std::nullopt;
}

static constexpr OpInfo Ops[] = {
    {"Abs", "", direct<"abs">, each<arithmetic<"abs">>},
    {"Acos", "", direct<"arccos">},
    {"Acosh", "", direct<"arccosh">},
    {"Add", "", direct<"add">, each<arithmetic<"add">>},
    {"And", "", direct<"bitwise_and">, each<extreme<false>>},
    {"Asin", "", direct<"arcsin">},
    {"Asinh", "", direct<"arcsinh">},
    {"Atan", "", direct<"arctan">},
    {"Atanh", "", direct<"arctanh">},
    {"BitShift", "direction=LEFT|RIGHT", bitShift},
    {"BitwiseAnd", "", direct<"bitwise_and">},
    {"BitwiseNot", "", direct<"invert">},
    {"BitwiseOr", "", direct<"bitwise_or">},
    {"BitwiseXor", "", direct<"bitwise_xor">},
    {"Cast", "to saturate round_mode", cast, each<convert>},
    {"CastLike", "saturate round_mode", cast},
    {"Ceil", "", direct<"ceil">},
    {"Celu", "alpha", celu},
    {"Clip", "", clip},
    {"Cos", "", direct<"cos">},
    {"Cosh", "", direct<"cosh">},
    {"Div", "", divide, each<division<"floor_divide">>},
    {"Dropout", "seed", dropout, nullptr, declineTraining},
    {"Elu", "alpha", elu},
    {"Equal", "", direct<"equal">, each<isEqual>},
    {"Erf", "", direct<"erf">},
    {"Exp", "", direct<"exp">},
    {"Floor", "", direct<"floor">},
    {"Gelu", "approximate=none|tanh", gelu},
    {"Greater", "", direct<"greater">, each<isLess<true, false>>},
    {"GreaterOrEqual", "", direct<"greater_equal">, each<isLess<false, true>>},
    {"HardSigmoid", "alpha beta", hardSigmoid},
    {"HardSwish", "", hardSwish},
    {"Identity", "", cast, each<convert>},
    {"IsInf", "detect_negative detect_positive", isInfinite},
    {"IsNaN", "", direct<"isnan">},
    {"LeakyRelu", "alpha", leakyRelu},
    {"Less", "", direct<"less">, each<isLess<false, false>>},
    {"LessOrEqual", "", direct<"less_equal">, each<isLess<true, true>>},
    {"Log", "", direct<"log">},
    {"Max", "", chain<"maximum">, each<extreme<true>>},
    {"Mean", "", mean},
    {"Min", "", chain<"minimum">, each<extreme<false>>},
    {"Mish", "", mish},
    {"Mod", "fmod", modulo, each<division<"remainder">>},
    {"Mul", "", direct<"multiply">, each<arithmetic<"multiply">>},
    {"Neg", "", direct<"negative">, each<arithmetic<"negative">>},
    {"Not", "", direct<"invert">, each<isZero>},
    {"Or", "", direct<"bitwise_or">, each<extreme<true>>},
    {"Pow", "", power},
    {"PRelu", "", parametricRelu},
    {"Reciprocal", "", direct<"reciprocal">},
    {"Relu", "", direct<"relu">},
    {"Round", "", direct<"rint">},
    {"Selu", "alpha gamma", selu},
    {"Shrink", "bias lambd", shrink},
    {"Sigmoid", "", direct<"sigmoid">},
    {"Sign", "", direct<"sign">},
    {"Sin", "", direct<"sin">},
    {"Sinh", "", direct<"sinh">},
    {"Softplus", "", softplus},
    {"Softsign", "", softsign},
    {"Sqrt", "", direct<"sqrt">},
    {"Sub", "", direct<"subtract">, each<arithmetic<"subtract">>},
    {"Sum", "", chain<"add">},
    {"Swish", "alpha", swish},
    {"Tan", "", direct<"tan">},
    {"Tanh", "", direct<"tanh">},
    {"ThresholdedRelu", "alpha", thresholdedRelu},
    {"Where", "", direct<"where">, each<choose>},
    {"Xor", "", direct<"bitwise_xor">},
    {"com.microsoft.BiasGelu", "", gelu},
    {"com.microsoft.FastGelu", "", fastGelu},
    {"com.microsoft.Gelu", "", gelu},
    {"com.microsoft.QuickGelu", "alpha", quickGelu}};

Span<OpInfo> onnx::elementwiseOps() { return Ops; }
