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
  if (Other != Type && oneIn(6))
    return add(Op::Cast, Type, {tree(Other, Depth)});
  if (Other != Type && sizeOf(Other) == sizeOf(Type) && Type != DType::Bool &&
      Other != DType::Bool && !oneIn(4)) {
    // The bits of a NaN are not specified, so floats come from integers.
    if (!isFloat(Other))
      return add(Op::Bitcast, Type, {tree(Other, Depth)});
    if (Other != DType::F8E4M3)
      return add(Op::Bitcast, Type,
                 {add(Op::Cast, Other, {tree(DType::I32, Depth)})});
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
  EXPECT_EQ(run("x: u32[4]",
                "return maximum(maximum(x[0], -(x[1] + x[2])), x[3])",
                HostTensor(DType::U32, {4}, {5, 1, 2, 7}))[0][0],
            0x1p32 - 3);
}

TEST(ChainsTest, TheLeastIntegerWrapsBeforeItIsWidenedOrCompared) {
  for (DType Type : {DType::I8, DType::I16, DType::I32, DType::I64}) {
    double Least = -std::ldexp(1, 8 * sizeOf(Type) - 1);
    std::vector<HostTensor> Got =
        run("x: " + nameOf(Type).str() + "[4]",
            "return astype(-x[0], i64), astype(abs(x[1]), i64), -x[2] < 5, "
            "abs(x[3]) < 0",
            HostTensor(Type, {4}, std::vector(4, Least)));
    EXPECT_EQ(Got[0][0], Least);
    EXPECT_EQ(Got[1][0], Least);
    EXPECT_EQ(Got[2][0], 1);
    EXPECT_EQ(Got[3][0], 1);
  }
}

TEST(ChainsTest, AMaskAppliesToBothOfTwoRoundedNeighbours) {
  for (std::string Type : {"f16", "bf16"}) {
    HostTensor Got =
        run("x: f32[512]",
            "return bitcast(bitcast(astype(x, " + Type + "), i16) & -256, " +
                Type + ")",
            HostTensor(DType::F32, {512}, std::vector(512, 2.125)))[0];
    EXPECT_THAT(Got.values(), testing::Each(2));
  }
}

TEST(ChainsTest, TheLowBitsOfAFloatAreStoredAsTheyAre) {
  std::vector<HostTensor> Got =
      run("x: f32[1]",
          "return astype(bitcast(astype(x, f16), u16), u8), "
          "astype(bitcast(x + 1, u32), u16), "
          "astype(bitcast(astype(x, f64), u64), u32)",
          HostTensor(DType::F32, {1}, {6}));
  for (const HostTensor &Low : Got)
    EXPECT_EQ(Low[0], 0);
}

TEST(ChainsTest, ASignSurvivesAReinterpretation) {
  EXPECT_EQ(
      run("x: i32[1]",
          "return copysign(ones([1], f16), bitcast(astype(x, bf16), f16))",
          HostTensor(DType::I32, {1}, {-3}))[0][0],
      -1);
}
