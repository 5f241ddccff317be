//===- Numerics.h - Hard operands, and ways to run ops on them ------------===//
#ifndef WEFT_UNITTESTS_RUNTIME_NUMERICS_H
#define WEFT_UNITTESTS_RUNTIME_NUMERICS_H

#include "Support/Compiled.h"
#include "Support/Testing.h"
#include <cmath>
#include <random>

namespace weft {
/// A program on vectors of one length, which it runs on given values.
class VectorProgram {
public:
  ValueId input(HostTensor Values) {
    Node N;
    N.Opcode = Op::Input;
    N.Type = Values.Type;
    N.Extents = {Expr(Values.size())};
    N.Bits = Inputs.size();
    Inputs.push_back(std::move(Values));
    G.Inputs.push_back(
        {.Name = "in" + std::to_string(N.Bits), .Value = G.add(N)});
    return G.Inputs.back().Value;
  }

  void output(Op Opcode, DType Type, ArrayRef<ValueId> Operands) {
    Node N;
    N.Opcode = Opcode;
    N.Type = Type;
    N.Extents = G[0].Extents;
    N.Operands.assign(Operands.begin(), Operands.end());
    G.Outputs.push_back({.Value = G.add(N)});
  }

  Expected<std::vector<HostTensor>> run(Device &On, bool Strict) const {
    Function F(testContext(), Module{G, std::nullopt}, {.Strict = Strict});
    return runFunction(F, On, Inputs);
  }

  Graph G;
  std::vector<HostTensor> Inputs;
};

inline Device &bestDevice() {
  return testGPU() ? *testGPU() : cantFail(testContext()->simulator());
}

inline HostTensor fromBits(DType Type, ArrayRef<uint64_t> Bits) {
  HostTensor T(Type, {int64_t(Bits.size())});
  for (auto [I, Pattern] : llvm::enumerate(Bits))
    T.setBits(I, Pattern);
  return T;
}

/// The edges of \p Type and of the types that it is cast to, in both signs.
inline std::vector<uint64_t> specialBits(DType Type) {
  if (Type == DType::Bool)
    return {0, 1};
  const unsigned Width = 8 * sizeOf(Type);
  const uint64_t Sign = uint64_t(1) << (Width - 1), Mask = Sign | (Sign - 1);
  std::vector<uint64_t> Bits;
  if (isInteger(Type)) {
    for (uint64_t N : std::initializer_list<uint64_t>{
             0, 1, 2, 3, 7, 100, Width - 1, Width, Sign - 1, Sign, 465, 65520,
             0x1010001, 0x4000004000000001})
      Bits.insert(Bits.end(), {N & Mask, -N & Mask});
    return Bits;
  }
  Bits = {1, 3, encodeFloat(INFINITY, Type) - 1};
  for (double X : std::initializer_list<double>{
           0,        0.1,   0.5,   1,        1.5,       2,
           2.5,      3,     7,     100,      128,       255.5,
           464,      61440, 65520, 0x1p31,   0x1p32,    0x1p63,
           0x1p64,   1e38,  1e-20, 0x1p-126, 0x1p-1022, 1 + 0x1p-8 + 0x1p-40,
           INFINITY, NAN})
    Bits.push_back(encodeFloat(X, Type));
  for (size_t I = 0, N = Bits.size(); I < N; ++I)
    Bits.push_back(Bits[I] ^ Sign);
  return Bits;
}

/// Three operands that start with every pair of special values, and go on with
/// \p Random patterns and as many values of everyday size.
inline std::array<HostTensor, 3> operands(DType Type, unsigned Random) {
  std::vector<uint64_t> Special = specialBits(Type), Bits[3];
  std::mt19937_64 Engine;
  for (uint64_t X : Special)
    for (uint64_t Y : Special) {
      Bits[0].push_back(X);
      Bits[1].push_back(Y);
      Bits[2].push_back(Special[Engine() % Special.size()]);
    }
  for (std::vector<uint64_t> &List : Bits)
    for (unsigned I = 0; I < Random && Type != DType::Bool; ++I) {
      List.push_back(Engine() >> (64 - 8 * sizeOf(Type)));
      int Exponent = int(Engine() % 12) - 3;
      double X = std::ldexp(double(int64_t(Engine())), Exponent - 63);
      List.push_back(isFloat(Type) ? encodeFloat(X, Type) : int64_t(X));
    }
  return {fromBits(Type, Bits[0]), fromBits(Type, Bits[1]),
          fromBits(Type, Bits[2])};
}

inline std::vector<HostTensor> run(StringRef Parameters, StringRef Body,
                                   ArrayRef<HostTensor> Inputs) {
  Function F(testContext(), parsed(program(Parameters, Body)), {});
  return cantFail(runFunction(F, bestDevice(), Inputs));
}
} // namespace weft

#endif // WEFT_UNITTESTS_RUNTIME_NUMERICS_H
