//===- Weights.h - A model's tensors, on the device -----------------------===//
#ifndef WEFT_EXAMPLES_LLAMA_WEIGHTS_H
#define WEFT_EXAMPLES_LLAMA_WEIGHTS_H

#include "Config.h"
#include <weft/Weft.h>

namespace llama {
struct Linear {
  /// [outputs, inputs]. With Scales, each byte holds the weights of two inputs,
  /// the first in its low nibble.
  weft::Array Matrix;
  /// [outputs, groups]: a nibble n of a group stands for (n - 8) * scale.
  std::optional<weft::Array> Scales = {};
  std::optional<weft::Array> Bias = {};
};

struct Layer {
  weft::Array AttentionNorm;
  /// QKV has the rows of the query, key and value projections.
  Linear QKV, Out;
  weft::Array MLPNorm;
  Linear Gate, Up, Down;
};

/// All floats have the type of the embeddings.
struct Weights {
  weft::Array Embeddings;
  std::vector<Layer> Layers;
  weft::Array FinalNorm;
  Linear Head;
};

/// Copies the safetensors of \p Folder to \p Device. \p FourBit quantises the
/// layers' matrices. Throws std::runtime_error if a tensor does not fit \p C.
Weights loadWeights(const std::filesystem::path &Folder, const Config &C,
                    bool FourBit, const weft::Context &Owner, DLDevice Device);

/// Turn Weft's errors into exceptions.
inline void check(const weft::Error &Err) {
  if (Err)
    throw std::runtime_error(Err.message());
}
template <typename T> T check(weft::Expected<T> Result) {
  check(Result.error());
  return *std::move(Result);
}
} // namespace llama

#endif // WEFT_EXAMPLES_LLAMA_WEIGHTS_H
