//===- Model.h - Llama in tensor ops --------------------------------------===//
#ifndef WEFT_EXAMPLES_LLAMA_MODEL_H
#define WEFT_EXAMPLES_LLAMA_MODEL_H

#include "Stage.h"

namespace llama {
/// The keys and values of one layer, each [KVHeads, positions, HeadWidth].
struct Cache {
  weft::Array Keys, Values;
};

/// Traces one layer on the tokens \p X, [tokens, Width], and writes their keys
/// and values at their \p Positions of the cache. \p Turns has the cosines and
/// then the sines of RoPE for each token.
weft::Tensor traceLayer(Stage &S, const Config &C, const Layer &L,
                        const Cache &Past, weft::Tensor X,
                        const weft::Tensor &Positions,
                        const weft::Tensor &Turns);

/// The logits of the last layer's result, as f32.
weft::Tensor traceHead(Stage &S, const Config &C, const Weights &W,
                       const weft::Tensor &X);

struct Sampling {
  /// 0 takes the likeliest token.
  double Temperature = 0;
  /// Keeps that many of the likeliest tokens. 0 keeps all.
  int64_t TopK = 0;
  /// Of those, keeps the fewest whose probabilities reach this share.
  double TopP = 1;
  uint32_t Seed = 0;
};

/// Draws a token from each row of \p Logits. \p Key, one integer, determines
/// the random numbers.
weft::Tensor traceSampler(const Sampling &How, const weft::Tensor &Logits,
                          const weft::Tensor &Key);
} // namespace llama

#endif // WEFT_EXAMPLES_LLAMA_MODEL_H
