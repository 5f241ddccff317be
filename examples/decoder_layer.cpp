//===- decoder_layer.cpp - A Llama-style layer in one trace ---------------===//
// The sequence length is symbolic, so one trace serves every length. Each
// result is checked against the interpreter.
#include <cmath>
#include <random>
#include <weft/Weft.h>

using namespace weft;

static constexpr int Heads = 4, KVHeads = 2, HeadSize = 16, Hidden = 96;
static constexpr int Width = Heads * HeadSize;

static Tensor rmsNorm(const Tensor &X, const Tensor &Weight) {
  return X * rsqrt(mean(X * X, -1, /*KeepDims=*/true) + 1e-6) * Weight;
}

/// Rotary embedding of [heads, sequence, HeadSize].
static Tensor rotate(const Tensor &X) {
  Tensor Position = astype(arange(X.shape(1)), DType::F32);
  Tensor Frequency = exp(astype(arange(HeadSize / 2), DType::F32) *
                         (-2 * std::log(10000.0) / HeadSize));
  Tensor Angle = expandDims(Position, -1) * Frequency;
  Value Halves = split(X, 2, -1);
  Tensor Low = Halves.item(0), High = Halves.item(1);
  return concatenate({Low * cos(Angle) - High * sin(Angle),
                      High * cos(Angle) + Low * sin(Angle)},
                     -1);
}

/// Causal attention, in which groups of query heads share keys and values.
static Tensor attend(const Tensor &QKV) {
  Size Length = QKV.shape(0);
  Tensor ByHead = transpose(
      reshape(QKV, {Length, Heads + 2 * KVHeads, HeadSize}), {1, 0, 2});
  Value Parts = split(ByHead, {Heads, Heads + KVHeads});
  Tensor Q = rotate(Parts.item(0));
  Tensor K = repeat(rotate(Parts.item(1)), Heads / KVHeads, 0);
  Tensor V = repeat(Parts.item(2), Heads / KVHeads, 0);

  Tensor Scores = matmul(Q, swapaxes(K, 1, 2)) / std::sqrt(double(HeadSize));
  Tensor Visible = arange(Length) <= expandDims(arange(Length), -1);
  Tensor Mixed = matmul(softmax(where(Visible, Scores, -INFINITY)), V);
  return reshape(transpose(Mixed, {1, 0, 2}), {Length, Width});
}

static Tensor layer(Tensor X, Tensor AttentionNorm, Tensor ToQKV, Tensor Out,
                    Tensor MLPNorm, Tensor GateAndUp, Tensor Down) {
  X = X + matmul(attend(matmul(rmsNorm(X, AttentionNorm), ToQKV)), Out);
  Value Halves = split(matmul(rmsNorm(X, MLPNorm), GateAndUp), 2, -1);
  return X + matmul(silu(Halves.item(0)) * Halves.item(1), Down);
}

int main() {
  JitOptions Options;
  Options.Symbolic = {{/*Input=*/0, /*Axis=*/0, "Length"}};
  Jit Layer = jit(layer, Options);
  const Context &Owner = Layer.context();
  DLDevice Device = Owner.bestDevice();

  std::mt19937 Generator(1);
  auto Random = [&](std::vector<int64_t> Shape, float Scale) {
    std::vector<float> Values(Array(DType::F32, Shape).size());
    for (float &V : Values)
      V = std::normal_distribution<float>(0, Scale)(Generator);
    return exitOnError(
        Owner.copy(Array(DType::F32, Shape, Values.data()), Device));
  };
  std::vector<Array> Inputs = {
      Random({1, Width}, 1),
      Random({Width}, 1),
      Random({Width, (Heads + 2 * KVHeads) * HeadSize}, 0.1f),
      Random({Width, Width}, 0.1f),
      Random({Width}, 1),
      Random({Width, 2 * Hidden}, 0.1f),
      Random({Hidden, Width}, 0.1f)};

  for (int Length : {24, 17, 1}) {
    Inputs[0] = Random({Length, Width}, 1);
    Function Traced = exitOnError(Layer.trace(views(Inputs)));
    exitOnError(Traced.check(Call(views(Inputs))));
    std::printf(
        "length %d matches the interpreter; %zu specialisations so far\n",
        Length, Traced.describe().NumSpecializations);
  }
}
