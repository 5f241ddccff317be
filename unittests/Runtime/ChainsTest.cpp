//===- ChainsTest.cpp - Short chains of exact ops, on hard operands -------===//
// The simplifier, LLVM and the driver's compiler each merge neighbouring ops. A
// wrong merge may show for one order of three ops and one operand alone.
#include "Numerics.h"
#include "Support/ElementwiseOps.h"
#include "weft/Interpreter/Interpreter.h"
#include "weft/Trace/Module.h"
#include "gmock/gmock.h"

using namespace weft;

namespace {
/// Draws trees of ops that are exact or correctly rounded.
struct ChainGenerator {
  static constexpr int64_t Length = 512;
  std::mt19937_64 Engine;
  VectorProgram P;
  std::map<std::pair<DType, unsigned>, ValueId> Inputs;

  bool oneIn(unsigned N) { return Engine() % N == 0; }
  template <typename T> T pick(const std::vector<T> &From) {
    return From[Engine() % From.size()];
  }
  ValueId add(Op Opcode, DType Type, SmallVector<ValueId, 3> Operands,
              uint64_t Bits = 0) {
    return P.G.add({Opcode, Type, {Length}, std::move(Operands), {}, {}, Bits});
  }
  ValueId leaf(DType Type);
  ValueId tree(DType Type, unsigned Depth);
};
} // namespace

ValueId ChainGenerator::leaf(DType Type) {
  std::vector<uint64_t> Special = specialBits(Type), Bits;
  if (oneIn(5))
    return add(Op::Constant, Type, {}, pick(Special));
  auto [Entry, New] = Inputs.try_emplace({Type, Engine() % 3});
  if (!New)
    return Entry->second;
  for (int64_t I = 0; I < Length; ++I)
    Bits.push_back(Type != DType::Bool && oneIn(3)
                       ? Engine() >> (64 - 8 * sizeOf(Type))
                       : pick(Special));
  return Entry->second = P.input(fromBits(Type, Bits));
}

ValueId ChainGenerator::tree(DType Type, unsigned Depth) {
  if (!Depth-- || oneIn(8))
    return leaf(Type);
  DType Other = pick(allTypes());
  if (Other != Type && oneIn(6)) {
    bool Reinterprets = sizeOf(Other) == sizeOf(Type) && isFloat(Type) &&
                        isInteger(Other) && oneIn(2);
    return add(Reinterprets ? Op::Bitcast : Op::Cast, Type,
               {tree(Other, Depth)});
  }
  if (oneIn(8)) {
    ValueId X = tree(Type, Depth), Y = tree(Type, Depth);
    // A choice between the values that it compares can become their maximum.
    ValueId Holds = oneIn(2) ? add(Op::Less, DType::Bool, {Y, X})
                             : tree(DType::Bool, Depth);
    return add(Op::Select, Type, {Holds, X, Y});
  }
  DType From = Type == DType::Bool && !oneIn(4) ? Other : Type;
  std::vector<TypedOp> Ops = opsOn(From);
  // Most merges are of the ops that are one instruction.
  bool Simple = !oneIn(4);
  std::erase_if(Ops, [&](const TypedOp &O) {
    bool Divides = O.Opcode >= Op::FloorDiv && O.Opcode <= Op::Pow;
    return O.Result != Type || O.Opcode == Op::Copy || O.Opcode > Op::Sqrt ||
           (Divides && (Simple || isFloat(From)));
  });
  TypedOp Chosen = pick(Ops);
  SmallVector<ValueId, 3> Operands;
  for (unsigned I = 0; I < Chosen.Arity; ++I)
    Operands.push_back(tree(From, Depth));
  return add(Chosen.Opcode, Type, Operands);
}

/// Each round of --gtest_repeat draws other programs.
TEST(ChainsTest, RandomChainsAgreeWithTheInterpreter) {
  static uint64_t Seed = 0;
  for (int Round = 0; Round < 2; ++Round)
    for (DType Type : allTypes()) {
      ChainGenerator Draw{std::mt19937_64(Seed++)};
      Graph &G = Draw.P.G;
      for (unsigned Count = 1 + Draw.Engine() % 12; Count--;)
        G.Outputs.push_back({.Value = Draw.tree(Type, 2 + Draw.Engine() % 3)});
      std::vector<HostTensor> Got =
          cantFail(Draw.P.run(bestDevice(), /*Strict=*/false));
      EXPECT_EQ(
          cantFail(compareWithInterpreter(G, Draw.P.Inputs, Got)).Mismatch, "")
          << "seed " << Seed - 1 << '\n'
          << printModule({G});
    }
}

TEST(ChainsTest, ExtremesKeepTheNegationsOfTheirOperands) {
  for (DType Type : {DType::I8, DType::I16, DType::I32, DType::I64}) {
    std::vector<HostTensor> Got =
        run("x: " + nameOf(Type).str() + "[3, 2]",
            "return max(-x[:, 0]), min(x[:, 1] * -1), "
            "maximum(maximum(x[1, 1], -x[1, 1]), x[0, 0])",
            HostTensor(Type, {3, 2}, {5, 7, 99, -100, 3, 1}));
    EXPECT_EQ(Got[0][0], -3);
    EXPECT_EQ(Got[1][0], -7);
    EXPECT_EQ(Got[2][0], 100);
  }
}

TEST(ChainsTest, TheLeastIntegerWrapsBeforeItIsWidenedOrCompared) {
  std::vector<HostTensor> Got =
      run("x: i16[1], y: i16[1], z: i16[1]",
          "return astype(-x, i32), astype(abs(y), i32), -z < 5",
          std::vector(3, HostTensor(DType::I16, {1}, {-32768})));
  EXPECT_EQ(Got[0][0], -32768);
  EXPECT_EQ(Got[1][0], -32768);
  EXPECT_EQ(Got[2][0], 1);
}
