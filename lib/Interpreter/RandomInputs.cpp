//===- RandomInputs.cpp - Inputs that suit a program ----------------------===//
#include "Walk.h"
#include "weft/Interpreter/HostTensor.h"
#include "weft/Trace/Scalar.h"

using namespace weft;
using namespace weft::trace;

namespace {
/// What the readers of a value need of it.
struct Demand {
  int64_t Below = INT64_MAX; ///< An index is in [0, Below).
  bool Positive = false;
};
} // namespace

/// The greatest element of \p V, if it is a view of a constant or an iota.
static std::optional<int64_t> greatestOf(const Graph &G, ValueId V,
                                         const Guards &Sizes) {
  while (isView(G[V].Opcode) || G[V].Opcode == Op::Cast)
    V = G[V].Operands[0];
  if (G[V].Opcode == Op::Iota)
    return Sizes.hint(G[V].Extents[0]) - 1;
  if (G[V].Opcode == Op::Size)
    return Sizes.hint(G[V].Offsets[0]);
  if (G[V].Opcode == Op::Constant)
    return toWhole(castBits(G[V].Bits, G[V].Type, DType::I64), DType::I64);
  return std::nullopt;
}

static std::vector<Demand> findDemands(const Graph &G, const Guards &Sizes) {
  std::vector<Demand> Demands(G.size());
  for (ValueId V = G.size(); V--;) {
    const Node &N = G[V];
    ArrayRef<ValueId> Operands = N.Operands;
    Demand Own = Demands[V];
    auto Ask = [&](ArrayRef<ValueId> Of, Demand D) {
      for (ValueId X : Of)
        Demands[X] = {std::min(Demands[X].Below, std::max<int64_t>(D.Below, 1)),
                      Demands[X].Positive || D.Positive};
    };
    switch (N.Opcode) {
    case Op::WrapIndex:
      Ask(Operands, {Sizes.hint(N.Offsets[0])});
      break;
    case Op::Gather:
    case Op::Scatter: {
      size_t Next = N.Opcode == Op::Gather ? 1 : 2;
      Ask(Operands.take_front(Next), Own);
      for (auto [Axis, Extent] :
           llvm::zip_equal(N.Axes, G[Operands[0]].Extents))
        if (Axis < 0)
          Ask(Operands[Next++], {Sizes.hint(Extent)});
      break;
    }
    case Op::Sqrt:
    case Op::Rsqrt:
    case Op::Log:
    case Op::Log2:
    case Op::Log10:
    case Op::Log1p:
    case Op::Pow:
      Ask(Operands[0], {.Positive = true});
      break;
    case Op::Add:
    case Op::Mul:
      for (unsigned I : {0, 1}) {
        Demand D{.Positive = Own.Positive && Operands[0] != Operands[1]};
        if (Own.Below != INT64_MAX) {
          std::optional<int64_t> Other = greatestOf(G, Operands[1 - I], Sizes);
          int64_t Known = std::max<int64_t>(Other.value_or(0), 0);
          D.Below = N.Opcode == Op::Mul
                        ? (Known ? Own.Below / Known : 1)
                        : (Other ? Own.Below - Known : Own.Below / 2);
        }
        Ask(Operands[I], D);
      }
      break;
    case Op::Select:
      Ask(Operands.drop_front(), Own);
      break;
    default:
      if (isView(N.Opcode) ||
          llvm::is_contained({Op::Copy, Op::Cast, Op::Sub, Op::Maximum,
                              Op::Minimum, Op::Pad, Op::Concatenate},
                             N.Opcode))
        Ask(Operands, Own);
    }
  }
  return Demands;
}

static uint64_t drawElement(uint64_t Random, DType Type, const Demand &D) {
  if (isFloat(Type)) {
    // The sum of four uniform numbers is close to normal.
    double Sum = 0;
    for (unsigned Shift = 0; Shift < 64; Shift += 16)
      Sum += (Random >> Shift & 0xFFFF) - 32767.5;
    double Value = Sum / 37837.2;
    return fromReal(D.Positive ? std::abs(Value) + 0.125 : Value, Type);
  }
  auto [Least, Most] = rangeOf(Type);
  if (isSigned(Type))
    Most = std::min<Wide>(Most, D.Below == INT64_MAX ? 1000 : D.Below);
  if (D.Below != INT64_MAX)
    Most = std::min<Wide>(Most, D.Below - 1);
  Least = D.Below != INT64_MAX || D.Positive ? 0 : std::max(Least, -Most - 1);
  return fromWhole(Least + Wide(__uint128_t(Random) * (Most - Least + 1) >> 64),
                   Type);
}

Expected<std::vector<HostTensor>>
weft::randomInputs(const Graph &G, const SymbolValues &Symbols, uint64_t Seed,
                   int64_t MaxElements) {
  std::vector<Demand> Demands = findDemands(G, Guards(Symbols));
  std::vector<HostTensor> Tensors;
  double Bytes = 0;
  for (const Input &Declared : G.Inputs) {
    const Node &N = G[Declared.Value];
    Integers Extents, Strides;
    if (Error Err = evaluateSizes(N.Extents, Symbols).moveInto(Extents))
      return Err;
    if (Error Err =
            evaluateSizes(stridesOf(G, Declared), Symbols).moveInto(Strides))
      return Err;
    if (llvm::any_of(Extents, [](int64_t Extent) { return Extent < 0; }))
      return invalidArgument("the sizes give input '" + Declared.Name +
                             "' a negative extent");
    double Count = llvm::product_of(Extents, 1.0);
    if (Count > MaxElements) {
      Extents = {MaxElements};
      Strides = {1};
      Count = MaxElements;
    }
    if (Error Err = checkHostMemory(Bytes += Count * sizeOf(N.Type)))
      return Err;

    uint64_t Stream = mixHash(mixHash(1, Seed), Tensors.size());
    HostTensor &T = Tensors.emplace_back(N.Type, Extents);
    trace::inParallel(T.size(), 1, [&](int64_t Begin, int64_t End) {
      Walk At(Extents, Strides, Begin);
      for (int64_t I = Begin; I < End; ++I, At.next())
        T.setBits(I, drawElement(mixHash(Stream, At.Offset), N.Type,
                                 Demands[Declared.Value]));
    });
  }
  return Tensors;
}
