//===- ReductionOps.cpp - Reductions, scans, selections and norms ---------===//
#include "OpTable.h"

using namespace weft;
using namespace weft::onnx;

static Integers reducedAxes(Tracer &T) {
  Integers Axes = T.axes();
  return Axes.empty() && !T->integer("noop_with_empty_axes", 0)
             ? axesBetween(0, T.rank(T[0]))
             : Axes;
}

static Tensor reduce(Tracer &T, const char *Name, const Tensor &X) {
  return Value::op(Name, {X, reducedAxes(T), bool(T->integer("keepdims", 1))});
}

template <OpName Name> static Value plain(Tracer &T) {
  return reduce(T, Name.Text, T[0]);
}

static Value mean(Tracer &T) {
  if (isFloat(T[0].dtype()))
    return plain<"mean">(T);
  return truncDivide(plain<"sum">(T), reduce(T, "sum", onesLike(T[0])));
}

static Value normL1(Tracer &T) { return reduce(T, "sum", abs(T[0])); }
static Value sumOfSquares(Tracer &T) {
  return reduce(T, "sum", square(widen(T[0])));
}
static Value normL2(Tracer &T) {
  return sqrt(reduce(T, "sum", square(asReal(T[0]))));
}
static Value logSum(Tracer &T) { return log(reduce(T, "sum", asReal(T[0]))); }
static Value logSumExp(Tracer &T) {
  return reduce(T, "logsumexp", asReal(T[0]));
}

/// The number of elements of a shape.
static std::optional<Known> foldProduct(Tracer &T) {
  if (!T.known(0)->Rank || reducedAxes(T).empty() || T[0].dtype() != DType::I64)
    return std::nullopt;
  double Estimate = 1;
  for (const Size &S : T.sizes(0))
    Estimate *= std::max(std::abs(double(T.hint(S))), 1.0);
  if (Estimate > 0x1p56)
    return std::nullopt;
  return Known{Shape(1, productOf(T.sizes(0))), T->integer("keepdims", 1) != 0};
}

template <OpName Name> static Value position(Tracer &T) {
  size_t Axis = axisIn(T->integer("axis", 0), T.rank(T[0]));
  bool Last = T->integer("select_last_index", 0);
  Tensor At = Value::op(Name.Text, {Last ? flip(T[0], Axis) : T[0], Axis,
                                    bool(T->integer("keepdims", 1))});
  return Last ? T.shape(T[0])[Axis] - 1 - At : At;
}

template <OpName Name> static Value alongAxis(Tracer &T) {
  return Value::op(Name.Text, {T[0], T->integer("axis", -1)});
}

static Value hardmax(Tracer &T) {
  Shape Extents = T.shape(T[0]);
  size_t Axis = axisIn(T->integer("axis", -1), Extents.size());
  if (T.equal(Extents[Axis], 0))
    return T[0];
  return argmax(T[0], Axis, true) ==
         along(arange(Extents[Axis]), Axis, Extents.size());
}

static Value cumSum(Tracer &T) {
  size_t Rank = T.rank(T[0]), Axis = axisIn(T.constants(1).at(0), Rank);
  bool Reverse = T->integer("reverse", 0);
  Tensor X = Reverse ? flip(T[0], Axis) : T[0];
  if (T->integer("exclusive", 0)) {
    std::vector<Integers> Widths(Rank, {0, 0});
    Widths[Axis] = {1, -1};
    X = pad(X, Widths);
  }
  return Reverse ? flip(cumsum(X, Axis), Axis) : cumsum(X, Axis);
}

static Value topK(Tracer &T) {
  return topK(T[0], T.sizes(1).at(0), T->integer("axis", -1),
              bool(T->integer("largest", 1)));
}

// Norms

/// Scales \p Y by input \p I, and shifts it by the next if \p HasBias.
static Tensor affine(Tracer &T, Tensor Y, size_t I, bool HasBias) {
  Y = Y * widen(T[I]);
  return HasBias && T.has(I + 1) ? Y + widen(T[I + 1]) : Y;
}

/// The same by inputs 1 and 2, which have an element for each channel.
static Tensor channelAffine(Tracer &T, const Tensor &Y) {
  size_t Rank = T.rank(Y);
  return Y * along(widen(T[1]), 1, Rank) + along(widen(T[2]), 1, Rank);
}

template <bool Center> static Value layerNorm(Tracer &T) {
  size_t Rank = T.rank(T[0]), Axis = axisIn(T->integer("axis", -1), Rank);
  Value Parts = normalize(T[0], axesBetween(Axis, Rank),
                          T->real("epsilon", 1e-5f), Center);
  Tensor Y = affine(T, Parts.item(0), 1, Center);
  return Center ? Value{Y, Parts.item(1), Parts.item(2)}
                : Value{Y, Parts.item(2)};
}

/// A norm of the input plus a skip connection and a bias.
template <bool Center> static Value skipLayerNorm(Tracer &T) {
  Tensor Sum = widen(T[0]) + widen(T[1]);
  if (size_t Bias = Center ? 4 : 3; T.has(Bias))
    Sum = Sum + widen(T[Bias]);
  Value Parts = normalize(Sum, -1, T->real("epsilon", 1e-12f), Center);
  return {affine(T, Parts.item(0), 2, Center), Parts.item(1), Parts.item(2),
          Sum};
}

static Value groupNorm(Tracer &T) {
  Shape Extents = T.shape(T[0]);
  Size Groups =
      T->attribute("num_groups") ? T->integer("num_groups") : Extents.at(1);
  Tensor X =
      reshape(T[0], {Extents.at(0), Groups, floorDivide(Extents.at(1), Groups),
                     productOf(Extents, 2)});
  Tensor Y = normalize(X, {2, 3}, T->real("epsilon", 1e-5f)).item(0);
  return channelAffine(T, reshape(Y, Extents));
}

static const char *declineScaleOfGroups(const Node &N) {
  return N.Version < 21 ? "before opset 21, its scales are those of groups"
                        : nullptr;
}

static Value batchNorm(Tracer &T) {
  Shape Extents = T.shape(T[0]);
  Tensor X = Extents.size() > 1 ? T[0] : expandDims(T[0], 1);
  size_t Rank = T.rank(X);
  Tensor Scale = rsqrt(widen(T[4]) + T->real("epsilon", 1e-5f));
  Tensor Y = (widen(X) - along(widen(T[3]), 1, Rank)) * along(Scale, 1, Rank);
  return reshape(channelAffine(T, Y), Extents);
}

static const char *declineStatistics(const Node &N) {
  return N.Outputs.size() > 1 ? "it is training" : nullptr;
}

static Value meanVarianceNorm(Tracer &T) {
  Tensor X = widen(T[0]);
  Value Moments = varMean(X, T->integers("axes", {0, 2, 3}), true);
  return (X - Moments.item(1)) / (sqrt(Moments.item(0)) + 1e-9);
}

static Value lpNorm(Tracer &T) {
  Tensor X = widen(T[0]);
  int64_t Axis = T->integer("axis", -1);
  Tensor Norm = T->integer("p", 2) == 1 ? sum(abs(X), Axis, true)
                                        : sqrt(sum(X * X, Axis, true));
  return where(Norm == 0, 0, X / Norm);
}

static constexpr const char *Reducing = "axes keepdims noop_with_empty_axes";
static constexpr const char *Selecting = "axis keepdims select_last_index";
static constexpr const char *Normalizing = "axis epsilon stash_type=1";

static constexpr OpInfo Ops[] = {
    {"ArgMax", Selecting, position<"argmax">},
    {"ArgMin", Selecting, position<"argmin">},
    {"BatchNormalization", "epsilon momentum training_mode=0", batchNorm,
     nullptr, declineStatistics},
    {"CumSum", "exclusive reverse", cumSum},
    {"GroupNormalization", "epsilon num_groups stash_type=1", groupNorm,
     nullptr, declineScaleOfGroups},
    {"Hardmax", "axis", hardmax},
    {"InstanceNormalization", "epsilon", groupNorm},
    {"LayerNormalization", Normalizing, layerNorm<true>},
    {"LogSoftmax", "axis", alongAxis<"log_softmax">},
    {"LpNormalization", "axis p=1|2", lpNorm},
    {"MeanVarianceNormalization", "axes", meanVarianceNorm},
    {"ReduceL1", Reducing, normL1},
    {"ReduceL2", Reducing, normL2},
    {"ReduceLogSum", Reducing, logSum},
    {"ReduceLogSumExp", Reducing, logSumExp},
    {"ReduceMax", Reducing, plain<"max">},
    {"ReduceMean", Reducing, mean},
    {"ReduceMin", Reducing, plain<"min">},
    {"ReduceProd", Reducing, plain<"prod">, foldProduct},
    {"ReduceSum", Reducing, plain<"sum">},
    {"ReduceSumSquare", Reducing, sumOfSquares},
    {"RMSNormalization", Normalizing, layerNorm<false>},
    {"SimplifiedLayerNormalization", Normalizing, layerNorm<false>},
    {"Softmax", "axis", alongAxis<"softmax">},
    {"TopK", "axis largest sorted", topK},
    {"com.microsoft.SkipLayerNormalization", "epsilon", skipLayerNorm<true>},
    {"com.microsoft.SkipSimplifiedLayerNormalization", "epsilon",
     skipLayerNorm<false>}};

Span<OpInfo> onnx::reductionOps() { return Ops; }
