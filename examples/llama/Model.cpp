//===- Model.cpp - Llama in tensor ops ------------------------------------===//
// These are the ops of the model's definition. What fuses with what is left to
// the compiler.
#include "Model.h"
#include <cmath>

using namespace llama;
using namespace weft;

static constexpr std::nullopt_t None = std::nullopt;

static Tensor dequantize(const Tensor &Bytes, const Tensor &Scales) {
  Size Rows = Scales.shape(0), Groups = Scales.shape(1);
  Tensor Nibbles =
      reshape(stack({Bytes & 15, Bytes >> 4}, -1), {Rows, Groups, -1});
  return reshape((astype(Nibbles, Scales.dtype()) - 8) * expandDims(Scales, -1),
                 {Rows, -1});
}

static Tensor linear(Stage &S, const std::string &Name, const Linear &L,
                     const Tensor &X) {
  Tensor Matrix = S.read(Name, L.Matrix);
  if (L.Scales)
    Matrix = dequantize(Matrix, S.read(Name + "_scales", *L.Scales));
  Tensor Y = matmul(X, transpose(Matrix));
  return L.Bias ? Y + S.read(Name + "_bias", *L.Bias) : Y;
}

static Tensor rmsNorm(const Config &C, const Tensor &X, const Tensor &Gain) {
  Tensor Wide = astype(X, DType::F32);
  Tensor Scale = rsqrt(mean(square(Wide), -1, /*KeepDims=*/true) + C.Epsilon);
  return astype(Wide * Scale, X.dtype()) * Gain;
}

/// RoPE on [tokens, heads, HeadWidth]. It pairs the halves of each head.
static Tensor rotate(const Tensor &X, const Tensor &Turns) {
  Value Angles = split(expandDims(Turns, 1), 2, -1);
  Value Halves = split(astype(X, DType::F32), 2, -1);
  Tensor Cos = Angles.item(0), Sin = Angles.item(1);
  Tensor Low = Halves.item(0), High = Halves.item(1);
  return astype(
      concatenate({Low * Cos - High * Sin, High * Cos + Low * Sin}, -1),
      X.dtype());
}

/// Writes \p New, [tokens, KVHeads, HeadWidth], into a cache, and gives all of
/// the cache.
static Tensor remember(Stage &S, const char *Name, const Array &Memory,
                       const Tensor &Positions, const Tensor &New) {
  Tensor Old = S.read(Name, Memory);
  Tensor All = indexPut(Old, {None, Positions}, swapaxes(New, 0, 1),
                        Value(true).as("unique"));
  S.write(Memory, update(Old, All));
  return All;
}

/// Attends over the whole cache, with a mask for what lies after each token.
/// No shape depends on the position, so one CUDA graph serves every step.
static Tensor attend(const Config &C, const Tensor &Queries, const Tensor &Keys,
                     const Tensor &Values, const Tensor &Positions) {
  Size Tokens = Queries.shape(0), Room = Keys.shape(1);
  // The queries that share a key head are the rows of one matrix.
  Tensor Grouped = reshape(Queries, {Tokens, C.KVHeads, -1, C.HeadWidth});
  Tensor Rows = reshape(swapaxes(Grouped, 0, 1), {C.KVHeads, -1, C.HeadWidth});
  Tensor Scores = astype(matmul(Rows, swapaxes(Keys, 1, 2)), DType::F32) *
                  (1 / std::sqrt(double(C.HeadWidth)));

  Tensor Visible = arange(Room) <= reshape(Positions, {Tokens, 1, 1});
  Scores = reshape(Scores, {C.KVHeads, Tokens, -1, Room});
  Tensor Shares =
      astype(softmax(where(Visible, Scores, -INFINITY)), Queries.dtype());

  Tensor Mixed = matmul(reshape(Shares, {C.KVHeads, -1, Room}), Values);
  Mixed = reshape(Mixed, {C.KVHeads, Tokens, -1, C.HeadWidth});
  return reshape(swapaxes(Mixed, 0, 1), {Tokens, -1});
}

Tensor llama::traceLayer(Stage &S, const Config &C, const Layer &L,
                         const Cache &Past, Tensor X, const Tensor &Positions,
                         const Tensor &Turns) {
  Tensor Normed = rmsNorm(C, X, S.read("attention_norm", L.AttentionNorm));
  Tensor Heads =
      reshape(linear(S, "qkv", L.QKV, Normed), {X.shape(0), -1, C.HeadWidth});
  Value QKV = split(Heads, {C.Heads, C.Heads + C.KVHeads}, 1);
  Tensor Queries = rotate(QKV.item(0), Turns);
  Tensor Keys =
      remember(S, "keys", Past.Keys, Positions, rotate(QKV.item(1), Turns));
  Tensor Values = remember(S, "values", Past.Values, Positions, QKV.item(2));
  X = X + linear(S, "out", L.Out, attend(C, Queries, Keys, Values, Positions));

  Normed = rmsNorm(C, X, S.read("mlp_norm", L.MLPNorm));
  Tensor Gate = silu(linear(S, "gate", L.Gate, Normed));
  return X + linear(S, "down", L.Down, Gate * linear(S, "up", L.Up, Normed));
}

Tensor llama::traceHead(Stage &S, const Config &C, const Weights &W,
                        const Tensor &X) {
  Tensor Normed = rmsNorm(C, X, S.read("final_norm", W.FinalNorm));
  return astype(linear(S, "head", W.Head, Normed), DType::F32);
}

/// The position of the greatest logit after Gumbel noise is added has the
/// distribution softmax(Logits / Temperature).
static Tensor draw(const Tensor &Logits, double Temperature,
                   const Tensor &Key) {
  Tensor Noise = -log(-log(uniform(Key, Logits.shape())));
  return argmax(Logits + Noise * Temperature, -1);
}

Tensor llama::traceSampler(const Sampling &How, const Tensor &Logits,
                           const Tensor &Key) {
  if (How.Temperature == 0)
    return argmax(Logits, -1);
  int64_t Vocabulary = *Logits.shape(-1).constant();
  int64_t Kept = How.TopK ? std::min(How.TopK, Vocabulary) : Vocabulary;
  if (Kept == Vocabulary && How.TopP == 1)
    return draw(Logits, How.Temperature, Key);

  Value Likeliest = topK(Logits, Kept);
  Tensor Sorted = Likeliest.item(0), Tokens = Likeliest.item(1);
  if (How.TopP < 1) {
    Tensor Shares = softmax(Sorted / How.Temperature);
    Tensor Before = cumsum(Shares, -1) - Shares;
    Sorted = where(Before < How.TopP, Sorted, -INFINITY);
  }
  Tensor Rank = expandDims(draw(Sorted, How.Temperature, Key), -1);
  return squeeze(takeAlongAxis(Tokens, Rank), -1);
}
