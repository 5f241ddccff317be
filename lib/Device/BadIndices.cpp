//===- BadIndices.cpp - Indices out of range ------------------------------===//
#include "weft/Device/BadIndices.h"

using namespace weft;

/// Whether each element of \p N that depends on a NaN in its \p Operand is NaN.
/// power(NaN, 0) is not, but it is right whatever the NaN stands for.
static bool keepsNaN(const Node &N, size_t Operand) {
  if (!isFloat(N.Type))
    return false;
  switch (N.Opcode) {
  case Op::Bitcast:
  case Op::Custom:
    return false;
  case Op::CopySign:
    return Operand == 0;
  case Op::Reduce:
  case Op::Scan:
    return N.Combine != Combiner::ArgMin && N.Combine != Combiner::ArgMax;
  case Op::Sort:
    return N.Combine == Combiner::Max || N.Offsets[0] == N.Extents[N.Axes[0]];
  case Op::Scatter:
    return N.Combine == Combiner::Replace || N.Combine == Combiner::Sum;
  default:
    return true;
  }
}

bool weft::showsBadIndices(const Graph &G) {
  // Going backwards, this finds the values in which a mark would be lost on its
  // way to an output. The mark is NaN in a float, and -1 in a checked index.
  std::vector<unsigned> Uses = countUses(G, /*ThroughEmpty=*/true);
  std::vector<bool> Lost(G.size());
  for (const Output &O : G.Outputs)
    Lost[O.Value] = !isFloat(G[O.Value].Type);
  for (ValueId V = G.size(); V--;) {
    const Node &N = G[V];
    if (!Uses[V])
      continue;
    if (N.Opcode == Op::WrapIndex && Lost[V])
      return false;
    for (auto [Position, Operand] : llvm::enumerate(N.Operands)) {
      bool Kept = isFloat(G[Operand].Type)
                      ? keepsNaN(N, Position)
                      : isView(N.Opcode) ||
                            (N.Opcode == Op::Gather && Position && N.Bits);
      Lost[Operand] = Lost[Operand] || Lost[V] || !Kept;
    }
  }
  return true;
}

uint64_t BadIndexPolicy::tagFor(const Device &On, Stream Queue,
                                bool Intercepted) const {
  auto Traps = [&] {
    // The simulator reports the index before the call returns.
    if (On.isSimulator() || Action == BadIndexOptions::NeverTrap)
      return false;
    if (Action == BadIndexOptions::Report)
      return !Shows && (Intercepted || On.isCapturing(Queue));
    return !Shows || Action == BadIndexOptions::Trap;
  };
  return reinterpret_cast<uint64_t>(Label) + Traps();
}

Error weft::errorOfTag(uint64_t Tag) {
  if (!Tag)
    return Error::success();
  bool Trapped = Tag % 2;
  const auto *Label = reinterpret_cast<const std::string *>(Tag - Trapped);
  return makeError(ErrorCode::IndexOutOfRange,
                   "a gather or scatter in '" + *Label +
                       "' met an index that is out of range" +
                       (Trapped ? ", and has stopped the CUDA context" : ""));
}
