//===- Config.h - A model's config.json -----------------------------------===//
#ifndef WEFT_EXAMPLES_LLAMA_CONFIG_H
#define WEFT_EXAMPLES_LLAMA_CONFIG_H

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace llama {
/// Bounds every extent. Up to here a position is exact in f32.
constexpr int64_t MaxExtent = 1 << 24;

struct Config {
  int64_t Vocabulary, Layers, Width, InnerWidth;
  /// Each key and value head serves Heads / KVHeads query heads.
  int64_t Heads, KVHeads, HeadWidth;
  int64_t TrainedPositions;
  double Epsilon;
  bool TiedEmbeddings, AttentionBias, MLPBias;
  /// The angle by which one position turns each pair of a head's elements.
  std::vector<float> Frequencies;
};

// These throw std::runtime_error, with a message that names the file.

/// Reads config.json, as transformers 4 or 5 writes it.
Config readConfig(const std::filesystem::path &File);
/// Reads model.safetensors.index.json: the name of each tensor's shard.
std::map<std::string, std::string> readIndex(const std::filesystem::path &File);
} // namespace llama

#endif // WEFT_EXAMPLES_LLAMA_CONFIG_H
