//===- Config.cpp - A model's config.json ---------------------------------===//
#include "Config.h"
#include <cmath>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>

using namespace llama;
using nlohmann::json;
using std::filesystem::path;

namespace {
/// The fields of a JSON object. One that is null counts as absent.
class Fields {
public:
  Fields(const json &Object, std::string Place)
      : Object(Object), Place(std::move(Place)) {
    if (!Object.is_object())
      fail("it is not a JSON object");
  }
  [[noreturn]] void fail(const std::string &Cause) const {
    throw std::runtime_error(Place + ": " + Cause);
  }

  bool has(const std::string &Key) const {
    return Object.contains(Key) && !Object[Key].is_null();
  }
  Fields object(const std::string &Key) const {
    if (!has(Key))
      fail("'" + Key + "' is missing");
    return {Object[Key], Place + ": '" + Key + "'"};
  }
  int64_t extent(const std::string &Key,
                 std::optional<int64_t> Default = {}) const {
    return get(Key, Default, "a whole number from 1 to 2^24", [](auto &Value) {
      return Value.is_number_integer() && Value >= 1 && Value <= MaxExtent;
    });
  }
  double positive(const std::string &Key,
                  std::optional<double> Default = {}) const {
    return get(Key, Default, "a positive number",
               [](auto &Value) { return Value.is_number() && Value > 0; });
  }
  bool flag(const std::string &Key) const {
    return get<bool>(Key, false, "true or false",
                     [](auto &Value) { return Value.is_boolean(); });
  }
  std::string text(const std::string &Key,
                   std::optional<std::string> Default = {}) const {
    return get(Key, Default, "a string",
               [](auto &Value) { return Value.is_string(); });
  }
  /// Refuses any value but \p Supported.
  void expect(const std::string &Key, const json &Supported) const {
    if (has(Key) && Object[Key] != Supported)
      fail("'" + Key + "' is " + show(Object[Key]) + ", and only " +
           Supported.dump() + " is supported");
  }

private:
  static std::string show(const json &Value) {
    if (Value.is_array() && Value.size() == 1 && Value[0].is_primitive())
      return Value.dump();
    return Value.is_primitive() ? Value.dump()
                                : std::string("an ") + Value.type_name();
  }
  template <typename T>
  T get(const std::string &Key, const std::optional<T> &Default,
        const char *Wanted, bool (*IsValid)(const json &)) const {
    if (!has(Key) && !Default)
      fail("'" + Key + "' is missing");
    if (has(Key) && !IsValid(Object[Key]))
      fail("'" + Key + "' must be " + Wanted + ", not " + show(Object[Key]));
    return has(Key) ? Object[Key].get<T>() : *Default;
  }

  const json &Object;
  std::string Place;
};
} // namespace

static json readJSON(const path &File) {
  std::ifstream Stream(File, std::ios::binary);
  if (!Stream)
    throw std::runtime_error(File.string() +
                             ": cannot read the file: " + std::strerror(errno));
  try {
    return json::parse(Stream);
  } catch (const std::exception &Failure) {
    throw std::runtime_error(File.string() +
                             ": it is not JSON: " + Failure.what());
  }
}

/// Llama 3 slows the pairs that turned only a few times over its original
/// context, keeps those that turned often, and interpolates between the two.
static void scaleAsLlama3(const Fields &RoPE, Config &C) {
  double Factor = RoPE.positive("factor");
  double Few = RoPE.positive("low_freq_factor");
  double Many = RoPE.positive("high_freq_factor");
  double Original =
      RoPE.extent("original_max_position_embeddings", C.TrainedPositions);
  if (Many < Few)
    RoPE.fail("'high_freq_factor' is less than 'low_freq_factor'");
  for (float &Frequency : C.Frequencies) {
    double Turns = Original * Frequency / (2 * M_PI);
    double Kept = Turns <= Few    ? 0
                  : Turns >= Many ? 1
                                  : (Turns - Few) / (Many - Few);
    Frequency *= Kept + (1 - Kept) / Factor;
  }
}

/// transformers 5 has all of RoPE in `rope_parameters`. Version 4 has the base
/// at the top and the rest in `rope_scaling`, with the type under either name.
static void readRoPE(const Fields &Top, Config &C) {
  const char *Key =
      Top.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  Fields RoPE = Top.has(Key) ? Top.object(Key) : Top;
  Top.expect("partial_rotary_factor", 1);
  RoPE.expect("partial_rotary_factor", 1);
  double Base = RoPE.positive("rope_theta", Top.positive("rope_theta", 10000));
  for (int64_t I = 0; I < C.HeadWidth; I += 2)
    C.Frequencies.push_back(std::pow(Base, -double(I) / C.HeadWidth));

  std::string Type = RoPE.text("rope_type", RoPE.text("type", "default"));
  if (Type == "linear") {
    double Factor = RoPE.positive("factor");
    for (float &Frequency : C.Frequencies)
      Frequency /= Factor;
    C.TrainedPositions =
        std::min<double>(C.TrainedPositions * Factor, MaxExtent);
  } else if (Type == "llama3") {
    scaleAsLlama3(RoPE, C);
  } else if (Type != "default") {
    RoPE.fail("the RoPE type '" + Type +
              "' is not supported; default, linear and llama3 are");
  }
}

Config llama::readConfig(const path &File) {
  json Document = readJSON(File);
  Fields Top(Document, File.string());
  Top.expect("architectures", json::array({"LlamaForCausalLM"}));
  Top.expect("model_type", "llama");
  Top.expect("hidden_act", "silu");
  if (Top.has("quantization_config"))
    Top.fail("a model with a 'quantization_config' is not supported");

  Config C;
  C.Vocabulary = Top.extent("vocab_size");
  C.Layers = Top.extent("num_hidden_layers");
  C.Width = Top.extent("hidden_size");
  C.InnerWidth = Top.extent("intermediate_size");
  C.Heads = Top.extent("num_attention_heads");
  C.KVHeads = Top.extent("num_key_value_heads", C.Heads);
  C.HeadWidth = Top.extent("head_dim", C.Width / C.Heads);
  C.TrainedPositions = Top.extent("max_position_embeddings", 2048);
  C.Epsilon = Top.positive("rms_norm_eps", 1e-6);
  C.TiedEmbeddings = Top.flag("tie_word_embeddings");
  C.AttentionBias = Top.flag("attention_bias");
  C.MLPBias = Top.flag("mlp_bias");
  if (C.Heads % C.KVHeads)
    Top.fail("'num_attention_heads' is no multiple of 'num_key_value_heads'");
  if (C.HeadWidth % 2 || !C.HeadWidth)
    Top.fail("RoPE needs an even and positive 'head_dim', not " +
             std::to_string(C.HeadWidth));
  readRoPE(Top, C);
  return C;
}

std::map<std::string, std::string> llama::readIndex(const path &File) {
  json Document = readJSON(File);
  Fields Map = Fields(Document, File.string()).object("weight_map");
  std::map<std::string, std::string> Shards;
  for (const auto &Entry : Document["weight_map"].items())
    Shards[Entry.key()] = Map.text(Entry.key());
  return Shards;
}
