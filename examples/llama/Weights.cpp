//===- Weights.cpp - Loading and quantising a model's tensors -------------===//
#include "Weights.h"
#include <numeric>

using namespace llama;
using namespace weft;
using std::filesystem::path;
using Shape = std::vector<int64_t>;

static std::string shapeText(const Shape &Extents) {
  std::string Text;
  for (int64_t Extent : Extents)
    Text += (Text.empty() ? "" : ", ") + std::to_string(Extent);
  return "[" + Text + "]";
}

/// The memory of \p Of from byte \p Offset on, in another shape.
static Array viewOf(const Array &Of, const Shape &Extents, int64_t Offset = 0) {
  return {fromDLPack(Of.dtype), Extents, Of.as<char>() + Offset, Of.device};
}

/// Gives the nibbles and the scale of each row of \p Groups. The weight of the
/// greatest magnitude becomes the nibble 0, so that all 16 values are of use.
static Value quantize(const Tensor &Groups) {
  Tensor Wide = astype(Groups, DType::F32);
  Tensor Least = min(Wide, -1, /*KeepDims=*/true);
  Tensor Greatest = max(Wide, -1, /*KeepDims=*/true);
  Tensor Scale =
      astype(where(-Least > Greatest, Least, Greatest) / -8.0, Groups.dtype());
  // A scale of 0 gives NaN, which converts to 0.
  Tensor Nibbles = astype(clip(rint(Wide / Scale) + 8, 0, 15), DType::U8);
  Tensor Low = Nibbles[{"...", range(0, std::nullopt, 2)}];
  Tensor High = Nibbles[{"...", range(1, std::nullopt, 2)}];
  return {Low | (High << 4), Scale};
}

namespace {
/// The tensors of a folder: one file, or shards that an index lists.
class Checkpoint {
public:
  explicit Checkpoint(const path &Folder) : Folder(Folder) {
    path Whole = Folder / "model.safetensors";
    path Index = Folder / "model.safetensors.index.json";
    if (exists(symlink_status(Whole))) {
      Listing = Whole;
      for (const std::string &Name : shard(Whole.filename()).names())
        ShardOf[Name] = Whole.filename();
    } else if (exists(symlink_status(Index))) {
      Listing = Index;
      ShardOf = readIndex(Index);
    } else {
      throw std::runtime_error(Folder.string() +
                               " has neither model.safetensors nor "
                               "model.safetensors.index.json");
    }
  }

  bool has(const std::string &Name) const { return ShardOf.count(Name); }

  /// The tensor in host memory, which must be floats of the shape \p Wanted.
  Array read(const std::string &Name, const Shape &Wanted) {
    if (!has(Name))
      throw std::runtime_error(Listing.string() + ": the file has no tensor '" +
                               Name + "'");
    Array Found = check(shard(ShardOf[Name]).find(Name));
    std::string Subject =
        (Folder / ShardOf[Name]).string() + ": tensor '" + Name + "' has ";
    DType Type = fromDLPack(Found.dtype);
    if (Type != DType::F32 && Type != DType::F16 && Type != DType::BF16)
      throw std::runtime_error(Subject + "the type " + nameOf(Type) +
                               ", and must have f32, f16 or bf16");
    if (Found.extents() != Wanted)
      throw std::runtime_error(
          Subject + "the shape " + shapeText(Found.extents()) +
          ", but config.json implies " + shapeText(Wanted));
    return Found;
  }

private:
  const Safetensors &shard(const std::string &File) {
    if (!Shards.count(File))
      Shards.emplace(File, check(Safetensors::open(Folder / File)));
    return Shards.at(File);
  }

  path Folder, Listing;
  std::map<std::string, std::string> ShardOf;
  std::map<std::string, Safetensors> Shards;
};

class Loader {
public:
  Loader(const path &Folder, const Config &C, bool FourBit,
         const Context &Owner, DLDevice Device)
      : Files(Folder), C(C), FourBit(FourBit), Owner(Owner), Device(Device) {}

  Weights load() {
    // Of two tied tensors, a file may have either.
    std::string Table = "model.embed_tokens.weight", Head = "lm_head.weight";
    if (C.TiedEmbeddings && !Files.has(Head))
      Head = Table;
    if (C.TiedEmbeddings && !Files.has(Table))
      Table = Head;
    Type = fromDLPack(Files.read(Table, {C.Vocabulary, C.Width}).dtype);
    Array Embeddings = tensor(Table, {C.Vocabulary, C.Width});

    std::vector<Layer> Layers;
    for (int64_t I = 0; I < C.Layers; ++I)
      Layers.push_back(layer("model.layers." + std::to_string(I) + "."));
    return {
        Embeddings,
        Layers,
        tensor("model.norm.weight", {C.Width}),
        {Head == Table ? Embeddings : tensor(Head, {C.Vocabulary, C.Width})}};
  }

private:
  struct Projection {
    std::string Name;
    int64_t Outputs;
  };

  Layer layer(const std::string &Prefix) {
    std::string Attention = Prefix + "self_attn.", MLP = Prefix + "mlp.";
    int64_t Queries = C.Heads * C.HeadWidth, Keys = C.KVHeads * C.HeadWidth;
    return {tensor(Prefix + "input_layernorm.weight", {C.Width}),
            linear({{Attention + "q_proj", Queries},
                    {Attention + "k_proj", Keys},
                    {Attention + "v_proj", Keys}},
                   C.Width, C.AttentionBias),
            linear({{Attention + "o_proj", C.Width}}, Queries, C.AttentionBias),
            tensor(Prefix + "post_attention_layernorm.weight", {C.Width}),
            linear({{MLP + "gate_proj", C.InnerWidth}}, C.Width, C.MLPBias),
            linear({{MLP + "up_proj", C.InnerWidth}}, C.Width, C.MLPBias),
            linear({{MLP + "down_proj", C.Width}}, C.InnerWidth, C.MLPBias)};
  }

  /// One projection that gives the outputs of all \p Parts.
  Linear linear(const std::vector<Projection> &Parts, int64_t Inputs,
                bool HasBias) {
    std::vector<Array> Matrices, Biases;
    for (const auto &[Name, Outputs] : Parts) {
      Matrices.push_back(Files.read(Name + ".weight", {Outputs, Inputs}));
      if (HasBias)
        Biases.push_back(Files.read(Name + ".bias", {Outputs}));
    }
    if (FourBit && Inputs % 2)
      throw std::runtime_error("--four-bit needs rows of even length, and '" +
                               Parts[0].Name + "' has " +
                               std::to_string(Inputs));
    Array Matrix = upload(Matrices);
    Linear Result = FourBit ? toFourBits(Matrix) : Linear{Matrix};
    if (HasBias)
      Result.Bias = upload(Biases);
    return Result;
  }

  Linear toFourBits(const Array &Matrix) {
    int64_t Rows = Matrix.shape[0], Columns = Matrix.shape[1];
    int64_t Group = std::gcd(Columns, 128), Groups = Matrix.size() / Group;
    Array Nibbles = allocate(DType::U8, {Rows, Columns / 2});
    Array Scales = allocate(Type, {Rows, Columns / Group});
    check(Quantize.call(
        {{viewOf(Matrix, {Groups, Group})},
         {viewOf(Nibbles, {Groups, Group / 2}), viewOf(Scales, {Groups, 1})}}));
    check(Owner.wait(Device)); // The caller frees the matrix.
    return {Nibbles, Scales};
  }

  Array tensor(const std::string &Name, const Shape &Extents) {
    return upload({Files.read(Name, Extents)});
  }

  /// Concatenates \p Parts along their first axis, in the model's type.
  Array upload(const std::vector<Array> &Parts) {
    Shape Extents = Parts[0].extents();
    for (size_t I = 1; I < Parts.size(); ++I)
      Extents[0] += Parts[I].shape[0];
    Array Whole = allocate(Type, Extents);
    int64_t Offset = 0;
    for (const Array &Part : Parts) {
      Array Into = viewOf(Whole, Part.extents(), Offset);
      Offset += Into.bytes();
      if (fromDLPack(Part.dtype) == Type) {
        check(Owner.copyInto(Into, Part));
        continue;
      }
      Array Unconverted = check(Owner.copy(Part, Device));
      check(Convert.call({{Unconverted}, {Into}}));
      check(Owner.wait(Device));
    }
    return Whole;
  }

  Array allocate(DType Of, const Shape &Extents) const {
    return check(Owner.allocate(Array(Of, Extents, nullptr, Device)));
  }

  Checkpoint Files;
  const Config &C;
  bool FourBit;
  Context Owner;
  DLDevice Device;
  DType Type = DType::F32;
  /// With a symbol for the number of groups, matrices share a compilation.
  Jit Quantize = jit(quantize, {Owner, {}, {{0, 0, "Groups"}}, "quantize"});
  Jit Convert = jit([this](Tensor X) { return astype(X, Type); },
                    {Owner, {}, {}, "convert"});
};
} // namespace

Weights llama::loadWeights(const path &Folder, const Config &C, bool FourBit,
                           const Context &Owner, DLDevice Device) {
  return Loader(Folder, C, FourBit, Owner, Device).load();
}
