//===- VerifierTest.cpp - Broken kernels are refused ----------------------===//
// Each test breaks a well-formed kernel in one way.
#include "weft/KernelIR/Kernel.h"
#include "gmock/gmock.h"

using namespace weft;
using namespace weft::ir;
using testing::EndsWith;

namespace {
/// Each of 32 threads loads four floats from p0, and stores one of them to p1.
class VerifierTest : public testing::Test {
protected:
  const Type F32 = {DType::F32};
  const Expr Thread = Expr::variable(ThreadId, 32);
  Kernel K = {.Threads = 32,
              .Parameters = {{LaunchArgument::Address, 16, false, 128},
                             {LaunchArgument::Address, 16, true, 32}}};
  Part &P = K.Parts.emplace_back();
  const StepId Vector =
      append({Load{{0, Thread * 4, {{}, {}, {}, {}}}}, {{DType::F32, 4}}});
  const StepId Lane = append({Extract{3}, {F32}, {{Vector}}});
  const StepId Write = append(store(Thread, Lane));

  void SetUp() override { ASSERT_EQ(failure(), ""); }

  StepId append(Step S) { return P.Body.emplace_back(P.add(std::move(S))); }
  static Step store(const Expr &Index, StepId Of) {
    return {Store{{1, Index, {Predicate()}}, DType::F32}, {}, {{Of}}};
  }
  Access &read() { return P[Vector].as<Load>()->From; }
  Access &written() { return P[Write].as<Store>()->To; }

  /// The verifier's message, which is empty for a well-formed kernel.
  std::string failure() const {
    std::string Message;
    handleAllErrors(verify(K), [&](const Diagnostic &D) {
      EXPECT_EQ(D.Code, ErrorCode::Internal);
      Message = D.Message;
    });
    return Message;
  }
};
} // namespace

TEST_F(VerifierTest, UseBeforeDefinitionNamesItsStep) {
  P.Body = {Vector, Write, Lane};
  EXPECT_EQ(failure(), "the kernel IR is broken: step 2 (store) uses a value "
                       "that is not defined there");
}

TEST_F(VerifierTest, UseOfAMissingStepOrResult) {
  for (Value Missing : {Value{99}, Value{Lane, 1}}) {
    P[Write].Operands = {Missing};
    EXPECT_THAT(failure(), EndsWith("a value that is not defined there"));
  }
}

TEST_F(VerifierTest, RepeatedStep) {
  P.Body.push_back(Lane);
  EXPECT_THAT(failure(), EndsWith("(extract) stands twice"));
}

TEST_F(VerifierTest, StoreWithoutAnOperand) {
  P[Write].Operands.clear();
  EXPECT_THAT(failure(), EndsWith("wrong number of operands or results"));
}

TEST_F(VerifierTest, VectorAsAScalarOperand) {
  P[Write].Operands = {{Vector}};
  EXPECT_THAT(failure(), EndsWith("(store) takes a vector"));
}

TEST_F(VerifierTest, LanePastTheEndOfItsVector) {
  P[Lane].as<Extract>()->Lane = 4;
  EXPECT_THAT(failure(), EndsWith("takes a lane that its operand lacks"));
}

TEST_F(VerifierTest, StoreOfAnotherType) {
  P[Write].as<Store>()->Element = DType::I32;
  EXPECT_THAT(failure(), EndsWith("stores a value of another type"));
}

TEST_F(VerifierTest, SelectOfAnotherType) {
  append({Select(), {{DType::F64}}, {{Lane}, {Lane}}});
  EXPECT_THAT(failure(), EndsWith("of another type than its results"));
}

TEST_F(VerifierTest, PackOfWideValues) {
  append({Pack(), {{DType::F32, 2}}, {{Lane}, {Lane}}});
  EXPECT_THAT(failure(), EndsWith("packs no pair of 16-bit values"));
}

TEST_F(VerifierTest, ComputeThatIsNotElementwise) {
  append({Compute{Op::Reduce}, {F32}, {{Lane}}});
  EXPECT_THAT(failure(), EndsWith("is not one elementwise op"));
}

TEST_F(VerifierTest, CombineOfAnIncompleteState) {
  append({Combine{Combiner::MaxSumExp}, {F32, F32}, {{Lane}, {Lane}, {Lane}}});
  EXPECT_THAT(failure(), EndsWith("has incomplete states"));
}

TEST_F(VerifierTest, MisalignedVectorMustBeShifted) {
  read().Index = Thread * 4 + 2;
  EXPECT_THAT(failure(), EndsWith("is a vector that may be misaligned"));
  P[Vector].as<Load>()->Shifted = true;
  EXPECT_EQ(failure(), "");
}

TEST_F(VerifierTest, VectorFromAMisalignedBuffer) {
  K.Parameters[0].Alignment = 8;
  EXPECT_THAT(failure(), EndsWith("is a vector that may be misaligned"));
}

TEST_F(VerifierTest, VectorOfAnImpossibleWidth) {
  for (unsigned Lanes : {3, 8}) {
    read().Lanes.resize(P[Vector].Results[0].Lanes = Lanes);
    EXPECT_THAT(failure(), EndsWith("has a width that no instruction has"));
  }
}

TEST_F(VerifierTest, LaneWithoutAPredicate) {
  read().Lanes.resize(2);
  EXPECT_THAT(failure(), EndsWith("lacks a predicate for each lane"));
}

TEST_F(VerifierTest, StoreToABufferThatDoesNotTakeIt) {
  written().Buffer = 0;
  EXPECT_THAT(failure(), EndsWith("writes a buffer that is only read"));
  written().Buffer = 2;
  EXPECT_THAT(failure(), EndsWith("names no buffer"));
  written().Buffer = SharedBuffer;
  EXPECT_THAT(failure(), EndsWith("but the kernel has none"));
  K.SharedBytes = 128;
  EXPECT_EQ(failure(), "");
}

TEST_F(VerifierTest, SizeMustBeAParameter) {
  written().Lanes[0] = {Condition::less(Thread, Expr::symbol("N"))};
  EXPECT_THAT(failure(), EndsWith("an unbound size or variable"));
  K.Parameters.push_back({LaunchArgument::Size, 0, false, Expr::symbol("N")});
  EXPECT_EQ(failure(), "");
}

TEST_F(VerifierTest, LoopVariableEndsWithItsLoop) {
  Expr I = Expr::variable(0, 8);
  append({Loop{I, 8, {P.add(store(I, Lane))}}});
  EXPECT_EQ(failure(), "");
  append(store(I, Lane));
  EXPECT_THAT(failure(), EndsWith("an unbound size or variable"));
}

TEST_F(VerifierTest, NestedLoopsWithOneVariable) {
  Expr I = Expr::variable(0, 8);
  append({Loop{I, 8, {P.add({Loop{I, 8}})}}});
  EXPECT_THAT(failure(), EndsWith("hides the variable of an outer loop"));
}

TEST_F(VerifierTest, VariableIsSetBeforeItIsRead) {
  append({Set{0}, {}, {{Lane}}});
  append({Get{0}, {F32}});
  EXPECT_EQ(failure(), "");
  append({Get{1}, {F32}});
  EXPECT_THAT(failure(), EndsWith("reads a variable that is not set"));
}

TEST_F(VerifierTest, OnlyYieldedValuesLeaveAVersion) {
  auto Zero = [&] { return P.add({Constant{0}, {F32}}); };
  StepId Inside = Zero(), Edge = Zero();
  StepId Both =
      append({Versions{{}, {{Inside}, {{Inside}}}, {{Edge}, {{Edge}}}}, {F32}});
  StepId Later = append(store(Thread, Both));
  EXPECT_EQ(failure(), "");
  P[Later].Operands = {{Edge}};
  EXPECT_THAT(failure(), EndsWith("a value that is not defined there"));
  P[Both].Results = {{DType::I32}};
  EXPECT_THAT(failure(), EndsWith("yields a value of another type"));
  P[Both].Results.clear();
  EXPECT_THAT(failure(), EndsWith("yields the wrong number of values"));
}

TEST_F(VerifierTest, ThreadsDoNotMeetInsideAVersion) {
  for (const Step &Meeting :
       {Step{Barrier()}, Step{ShuffleUp{1}, {F32}, {{Lane}}},
        Step{Combine{Combiner::MaxSumExp, 31}, {F32, F32}, {{Lane}, {Lane}}}}) {
    StepId Id = append(Meeting);
    EXPECT_EQ(failure(), "");
    P.Body.back() = P.add({Versions{.Edge = {{Id}}}});
    EXPECT_THAT(failure(), EndsWith("that may be in the other version"));
    P.Body.pop_back();
  }
}

TEST_F(VerifierTest, ReceiveOutsideACluster) {
  append({Receive{0, 4, 0}});
  EXPECT_THAT(failure(), EndsWith("needs a cluster and an mbarrier"));
  K.Cluster = 2;
  P.MBarriers = {{0}};
  EXPECT_EQ(failure(), "");
}

TEST_F(VerifierTest, EveryPartIsVerified) {
  Part Second = P;
  Second.Body.push_back(Write);
  K.Parts.push_back(std::move(Second));
  EXPECT_THAT(failure(), EndsWith("(store) stands twice"));
}
