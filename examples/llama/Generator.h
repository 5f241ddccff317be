//===- Generator.h - Prefill and decode -----------------------------------===//
#ifndef WEFT_EXAMPLES_LLAMA_GENERATOR_H
#define WEFT_EXAMPLES_LLAMA_GENERATOR_H

#include "Model.h"

namespace llama {
struct Request {
  std::vector<int64_t> Prompt;
  int64_t Steps = 0;
  Sampling How;
  /// The positions that the cache holds: at least the prompt and the steps.
  int64_t Room = 0;
  /// How many layers of a decoding step are traced into one function.
  int64_t LayersPerCall = 4;
  /// Bounds the activations of a long prompt, which take workspace.
  int64_t MaxChunk = 4096;
};

/// One generation. The tokens and the position stay on the device, so the host
/// enqueues every step without waiting for the one before.
class Generator {
public:
  /// Allocates the cache. All arguments must outlive the generator.
  Generator(const Config &C, const Weights &W, const Request &R,
            const weft::Context &Owner);

  /// Traces and compiles both phases, and captures a decoding step.
  void compile();
  size_t workspaceBytes() const { return Workspace->bytes(); }
  /// Fills the cache from the prompt but its last token, which the first step
  /// of decode() takes.
  void prefill();
  /// Returns the new tokens.
  std::vector<int64_t> decode();

private:
  /// The stages that take some consecutive tokens through the model.
  using Pass = std::vector<Stage>;
  Pass trace(int64_t Count, int64_t LayersPerCall, bool Samples) const;
  weft::Error enqueue(const Pass &Stages, void *Stream) const;
  void seek(int64_t To) const;
  weft::Array allocate(weft::DType Type, std::vector<int64_t> Shape) const;

  const Config &C;
  const Weights &W;
  const Request &R;
  const weft::Context &Owner;
  DLDevice Device = W.Embeddings.device;
  /// The number of tokens that prefill takes at once.
  int64_t Chunk;

  /// The token at each position, and the position of the next to be read.
  weft::Array Sequence, Cursor;
  weft::Array RoPETable, Seed;
  std::vector<Cache> Caches;

  Pass Prefill, Decode;
  std::optional<weft::Array> Workspace;
  std::optional<weft::Capture> Step;
};

/// The least power of two that is not below \p N.
inline int64_t powerOfTwoCeil(int64_t N) {
  int64_t Power = 1;
  while (Power < N)
    Power *= 2;
  return Power;
}
} // namespace llama

#endif // WEFT_EXAMPLES_LLAMA_GENERATOR_H
