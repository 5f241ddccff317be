//===- Generator.cpp - Prefill and decode ---------------------------------===//
#include "Generator.h"
#include <cmath>
#include <future>

using namespace llama;
using namespace weft;

/// The cosines and then the sines for each position.
static std::vector<float> tabulateRoPE(const Config &C, int64_t Positions) {
  std::vector<float> Table;
  for (int64_t Position = 0; Position < Positions; ++Position) {
    for (float Frequency : C.Frequencies)
      Table.push_back(std::cos(Position * Frequency));
    for (float Frequency : C.Frequencies)
      Table.push_back(std::sin(Position * Frequency));
  }
  return Table;
}

/// Copies \p Values to the start of \p To, and zeros to the rest.
template <typename T>
static void fill(const Context &Owner, const Array &To, std::vector<T> Values) {
  Values.resize((To.bytes() + sizeof(T) - 1) / sizeof(T));
  check(Owner.copyInto(
      To, Array(fromDLPack(To.dtype), To.extents(), Values.data())));
}

Generator::Generator(const Config &C, const Weights &W, const Request &R,
                     const Context &Owner)
    : C(C), W(W), R(R), Owner(Owner),
      // Prompts of similar lengths share a compilation in the disk cache.
      Chunk(
          std::min({powerOfTwoCeil(R.Prompt.size() - 1), R.MaxChunk, R.Room})),
      Sequence(allocate(DType::I64, {R.Room})),
      Cursor(allocate(DType::I64, {1})),
      RoPETable(allocate(DType::F32, {R.Room, C.HeadWidth})),
      Seed(allocate(DType::I64, {1})) {
  fill(Owner, Sequence, R.Prompt);
  fill(Owner, RoPETable, tabulateRoPE(C, R.Room));
  fill<int64_t>(Owner, Seed, {R.How.Seed});
  // A masked position has the weight 0, and 0 times a leftover NaN is NaN.
  auto Zeros = [&] {
    Array Memory = allocate(fromDLPack(W.Embeddings.dtype),
                            {C.KVHeads, R.Room, C.HeadWidth});
    fill<char>(Owner, Memory, {});
    return Memory;
  };
  while (Caches.size() < W.Layers.size())
    Caches.push_back({Zeros(), Zeros()});
}

Array Generator::allocate(DType Type, std::vector<int64_t> Shape) const {
  return check(Owner.allocate(Array(Type, std::move(Shape), nullptr, Device)));
}

Generator::Pass Generator::trace(int64_t Count, int64_t LayersPerCall,
                                 bool Samples) const {
  DType Type = fromDLPack(W.Embeddings.dtype);
  Array Hidden = allocate(Type, {Count, C.Width});
  Array Turns = allocate(DType::F32, {Count, C.HeadWidth});
  Pass Stages;
  {
    Stage &S = Stages.emplace_back("embed");
    Tensor At = S.read("cursor", Cursor) + arange(Count);
    Tensor Tokens = take(S.read("sequence", Sequence), At);
    S.write(Hidden, embedding(S.read("embeddings", W.Embeddings), Tokens));
    S.write(Turns, embedding(S.read("rope_table", RoPETable), At));
  }
  for (int64_t First = 0; First < C.Layers; First += LayersPerCall) {
    Stage &S = Stages.emplace_back("layers");
    // From positions in this form, Weft sees which tiles the mask excludes.
    Tensor At = S.read("cursor", Cursor) + arange(Count);
    Tensor X = S.read("x", Hidden);
    Tensor Angles = S.read("turns", Turns);
    for (int64_t I = First; I < std::min(First + LayersPerCall, C.Layers); ++I)
      X = traceLayer(S, C, W.Layers[I], Caches[I], X, At, Angles);
    Hidden = allocate(Type, {Count, C.Width});
    S.write(Hidden, X);
  }
  if (Samples) {
    Stage &S = Stages.emplace_back("sample");
    Tensor Logits = traceHead(S, C, W, S.read("x", Hidden));
    Tensor Now = S.read("cursor", Cursor), Next = Now + 1;
    Tensor Key = (S.read("seed", Seed) << 32) | Next;
    Tensor Token = traceSampler(R.How, Logits, Key);
    Tensor Old = S.read("sequence", Sequence);
    S.write(Sequence, update(Old, indexPut(Old, {Next}, Token)));
    S.write(Cursor, update(Now, Next));
  }
  return Stages;
}

void Generator::compile() {
  // The kernels of one function overlap best. That matters little to prefill,
  // which compiles one layer and calls it for each.
  Decode = trace(1, R.LayersPerCall, /*Samples=*/true);
  if (R.Prompt.size() > 1)
    Prefill = trace(Chunk, 1, /*Samples=*/false);

  std::vector<std::future<size_t>> Needs;
  for (Pass *Stages : {&Decode, &Prefill})
    for (Stage &S : *Stages)
      Needs.push_back(
          std::async(std::launch::async, [&] { return S.compile(Owner); }));
  size_t Bytes = 0;
  for (std::future<size_t> &Need : Needs)
    Bytes = std::max(Bytes, Need.get());
  // A workspace of its own keeps allocations out of the CUDA graph.
  Workspace = allocate(DType::U8, {int64_t(Bytes)});
  Step = check(Capture::create(
      Owner, Device, [this](void *Stream) { return enqueue(Decode, Stream); }));
}

Error Generator::enqueue(const Pass &Stages, void *Stream) const {
  for (const Stage &S : Stages)
    if (Error Err = S.enqueue(*Workspace, Stream))
      return Err;
  return {};
}

void Generator::seek(int64_t To) const { fill<int64_t>(Owner, Cursor, {To}); }

void Generator::prefill() {
  // The last chunk may run past the prompt. Decoding overwrites those positions
  // before the mask shows them. At the cache's end it steps back instead.
  for (int64_t At = 0; At + 1 < int64_t(R.Prompt.size()); At += Chunk) {
    seek(std::min(At, R.Room - Chunk));
    check(enqueue(Prefill, /*Stream=*/nullptr));
  }
  check(Owner.wait(Device));
}

std::vector<int64_t> Generator::decode() {
  seek(R.Prompt.size() - 1);
  for (int64_t I = 0; I < R.Steps; ++I)
    check(Step->replay());
  Array Tokens = check(Owner.copy(Sequence, Host));
  const int64_t *New = Tokens.as<int64_t>() + R.Prompt.size();
  return {New, New + R.Steps};
}
