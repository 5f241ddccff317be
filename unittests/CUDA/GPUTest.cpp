//===- GPUTest.cpp - The driver and cuBLASLt on a real GPU ----------------===//
#include "../../lib/CUDA/Driver.h"
#include "Crowded.h"
#include "Support/Compiled.h"
#include "Support/Testing.h"
#include "weft/Interpreter/Interpreter.h"
#include "llvm/Support/FileSystem.h"
#include "gmock/gmock.h"
#include <thread>

using namespace weft;

namespace {
/// Takes two kernels and a workspace.
constexpr StringRef Centre =
    "func centre(x: f32[2048, 1024]) {\n return x - mean(x)\n}";

class GPUTest : public testing::Test {
protected:
  /// Has compiled nothing yet.
  std::shared_ptr<Context> Owner = std::make_shared<Context>(ContextOptions());
  Device *On = nullptr;
  cuda::Driver Driver = {};

  void SetUp() override {
    WEFT_REQUIRE_GPU();
    On = &cantFail(Owner->gpu());
    Driver = cantFail(cuda::Driver::open());
  }
  Function make(StringRef Text) { return {Owner, cantFail(parseModule(Text))}; }

  /// A function's random inputs and its row-major output.
  struct Work {
    const Graph &G;
    std::vector<HostTensor> Values;
    DeviceTensor In, Out;
    TensorRef Refs[2] = {In.ref(), Out.ref()};

    Work(const Function &F, Device &On, uint64_t Seed)
        : G(F.source().Function), Values(cantFail(randomInputs(G, {}, Seed))),
          In(On, Values[0]),
          Out(On, HostTensor(DType::F32, Values[0].Extents)) {}
    Arguments arguments() const { return {Refs[0], Refs[1]}; }
    std::string mismatch() const {
      return cantFail(compareWithInterpreter(G, Values, Out.read())).Mismatch;
    }
  };
};

TEST_F(GPUTest, DescribesTheCardAndItsKernels) {
  EXPECT_GE(On->target().SM, 80U);
  EXPECT_GE(On->target().SharedPerSM, 100 * 1024U);
  EXPECT_GE(On->l2Bytes(), 1U << 20);
  Function F = make(Centre);
  Work W(F, *On, 1);
  for (const LoadedKernel *K :
       cantFail(F.prepare(*On, W.arguments())).Kernels) {
    EXPECT_NE(K->Handle, nullptr);
    EXPECT_GT(K->Registers, 0U);
  }
}

TEST_F(GPUTest, LimitOnRegistersIsLiftedWhateverTheDriverHasCached) {
  for (int Time : {1, 2}) {
    Owner = std::make_shared<Context>(ContextOptions());
    On = &cantFail(Owner->gpu());
    Function F = make(Crowded);
    Work W(F, *On, 1);
    EXPECT_GT(cantFail(F.prepare(*On, W.arguments())).Kernels[0]->Registers,
              32U)
        << Time;
  }
}

TEST_F(GPUTest, ThreadsWithoutAContextCallOnTheirOwnStreams) {
  Function F = make(Centre);
  std::vector<std::jthread> Running;
  for (unsigned Id = 0; Id < 4; ++Id)
    Running.emplace_back([&, Id] {
      Work W(F, *On, Id);
      Stream Queue = cantFail(On->createStream());
      for (unsigned Round = 0; Round < 200; ++Round)
        ASSERT_TRUE(succeeds(F.call(*On, W.arguments(), {.Queue = Queue})));
      EXPECT_TRUE(succeeds(On->wait(Queue)));
      EXPECT_TRUE(cantFail(On->poll(Queue)));
      EXPECT_EQ(W.mismatch(), "");
      On->destroyStream(Queue);
      cuda::Handle Current = Queue;
      Driver.cuCtxGetCurrent(&Current);
      EXPECT_EQ(Current, nullptr);
    });
  Running.clear();
  EXPECT_EQ(Owner->statistics().Compiled, 1U);
}

TEST_F(GPUTest, AFirstCallMayBeCaptured) {
  for (StringRef Text :
       {Centre, StringRef("func f(x: f32[256, 256]) {\n return (x @ x) * 2\n}"),
        StringRef("func f(x: f32[256]) {\n"
                  " return take(x, astype(x > 0, i32))\n}")}) {
    Function F = make(Text);
    Work W(F, *On, 1);
    Stream Queue = cantFail(On->createStream());
    // The strictest mode, and the one that PyTorch uses.
    constexpr int GlobalCapture = 0;
    cuda::Handle Captured, Runnable;
    EXPECT_TRUE(succeeds(On->enter(false, [&](void *) {
      EXPECT_EQ(Driver.cuStreamBeginCapture(Queue, GlobalCapture), 0);
      EXPECT_TRUE(succeeds(F.call(*On, W.arguments(), {.Queue = Queue})));
      if (int Status = Driver.cuStreamEndCapture(Queue, &Captured))
        return Driver.check(Status, "end the capture");
      EXPECT_NE(W.mismatch(), "") << "nothing has run yet";
      EXPECT_EQ(Driver.cuGraphInstantiateWithFlags(&Runnable, Captured, 0), 0);
      for (unsigned Round = 0; Round < 2; ++Round)
        EXPECT_EQ(Driver.cuGraphLaunch(Runnable, Queue), 0);
      Error Err = On->wait(Queue);
      Driver.cuGraphExecDestroy(Runnable);
      Driver.cuGraphDestroy(Captured);
      return Err;
    })));
    EXPECT_EQ(W.mismatch(), "") << Text.str();
    On->destroyStream(Queue);
  }
}

TEST_F(GPUTest, TimesAGraph) {
  Function F = make(Centre);
  Work W(F, *On, 1);
  auto Call = [&](Stream Queue) {
    return F.call(*On, W.arguments(), {.Queue = Queue});
  };
  Expected<std::vector<double>> Seconds = On->time(Call, 3);
  ASSERT_TRUE(succeeds(Seconds.takeError()));
  EXPECT_THAT(*Seconds, testing::AllOf(testing::SizeIs(3),
                                       testing::Each(testing::Gt(0))));
  EXPECT_EQ(W.mismatch(), "");
}

TEST_F(GPUTest, SurvivesRunningOutOfMemory) {
  constexpr size_t Terabyte = size_t(1) << 40;
  EXPECT_TRUE(
      failsWith(On->allocate(Terabyte).takeError(), ErrorCode::OutOfMemory));
  EXPECT_TRUE(failsWith(On->allocateAsync(Terabyte, nullptr).takeError(),
                        ErrorCode::OutOfMemory));
  Function F = make(Centre);
  Work W(F, *On, 1);
  EXPECT_TRUE(succeeds(F.call(*On, W.arguments(), {})));
  EXPECT_EQ(W.mismatch(), "");
}

TEST_F(GPUTest, ABadIndexIsReportedOnceByAWaitAPollOrACall) {
  Function F = make("func f(x: f32[4]) {\n return take(x, astype(x, i32))\n}");
  DeviceTensor In(*On, HostTensor(DType::F32, {4}, {1, 2, 9, 0}));
  DeviceTensor Out(*On, HostTensor(DType::F32, {4}));
  auto Call = [&] { return F.call(*On, {{In.ref()}, {Out.ref()}}, {}); };
  for (std::function<Error()> Ask : std::vector<std::function<Error()>>{
           [&] { return On->wait(nullptr); },
           [&] { return On->poll(nullptr).takeError(); }, Call}) {
    ASSERT_TRUE(succeeds(Call()));
    EXPECT_THAT(Out.read().values(),
                testing::ElementsAre(2, 9, testing::IsNan(), 1));
    EXPECT_TRUE(failsWith(Ask(), ErrorCode::IndexOutOfRange, "in 'f'"));
    EXPECT_TRUE(succeeds(On->wait(nullptr)));
  }
}

TEST_F(GPUTest, CubinsComeBackFromDisk) {
  llvm::SmallString<64> Directory;
  ASSERT_FALSE(llvm::sys::fs::createUniqueDirectory("weft-cache", Directory));
  for (uint64_t FromDisk : {0, 1}) {
    Owner = std::make_shared<Context>(ContextOptions{Directory.str().str()});
    On = &cantFail(Owner->gpu());
    Function F = make(Centre);
    Work W(F, *On, 1);
    EXPECT_TRUE(succeeds(F.call(*On, W.arguments(), {})));
    EXPECT_EQ(W.mismatch(), "");
    EXPECT_EQ(Owner->statistics().FromDisk, FromDisk);
  }
  llvm::sys::fs::remove_directories(Directory);
}

TEST_F(GPUTest, TheLibraryMultipliesInEveryLayout) {
  if (!On->hasMatmul())
    GTEST_SKIP() << "cuBLASLt is not installed";
  for (std::string Type : {"f16", "bf16", "f32", "f64"})
    for (std::string A : {"", "order [0, 2, 1]"})
      for (std::string B : {"", "order [0, 2, 1]"})
        for (std::string C : {"[0, 1, 2]", "[0, 2, 1]"}) {
          std::string Text = "func f(a: " + Type + "[L, M, K] " + A +
                             ", b: " + Type + "[L, K, N] " + B +
                             ") {\n return layout(a @ b, order=" + C + ")\n}";
          Function F = make(Text);
          const Graph &G = F.source().Function;
          // Weft keeps the matmuls that have few rows or columns.
          for (auto [L, M, N, K] : {std::array<int64_t, 4>{3, 80, 72, 72},
                                    {1, 67, 65, 9},
                                    {2, 1, 5, 7},
                                    {2, 5, 1, 1},
                                    {2, 3, 4, 0},
                                    {2, 0, 4, 3}}) {
            SymbolValues Sizes = {{"L", L}, {"M", M}, {"N", N}, {"K", K}};
            auto In = cantFail(randomInputs(G, Sizes, 1));
            auto Out = runFunction(F, *On, In, Sizes);
            ASSERT_TRUE(succeeds(Out.takeError())) << Text << M;
            EXPECT_EQ(cantFail(compareWithInterpreter(G, In, *Out)).Mismatch,
                      "")
                << Text << M;
          }
        }
}

TEST_F(GPUTest, TheLibraryTakesInputsAtAnyAddress) {
  Function F = make("func f(a: f32[80, 24], b: f32[72, 24]) {\n"
                    " return a @ transpose(b)\n}");
  const Graph &G = F.source().Function;
  auto In = cantFail(randomInputs(G, {}, 1));
  for (size_t Offset : {1, 2, 4}) {
    DeviceTensor A(*On, In[0], {}, Offset), B(*On, In[1], {}, Offset),
        Out(*On, HostTensor(DType::F32, {80, 72}));
    ASSERT_TRUE(succeeds(F.call(*On, {{A.ref(), B.ref()}, {Out.ref()}}, {})));
    EXPECT_EQ(cantFail(compareWithInterpreter(G, In, Out.read())).Mismatch, "");
  }
}

TEST_F(GPUTest, TheLibraryKeepsEveryBitOfF32) {
  if (!On->hasMatmul())
    GTEST_SKIP() << "cuBLASLt is not installed";
  Function F = make("func f(a: f32[256, 256], b: f32[256, 256]) {\n"
                    " return a @ b\n}");
  auto In = cantFail(randomInputs(F.source().Function, {}, 1));
  for (int64_t I = 0; I < In[1].size(); ++I)
    In[1].setBits(I, encodeFloat(I % 257 == 0, DType::F32));
  EXPECT_EQ(cantFail(runFunction(F, *On, In))[0].values(), In[0].values());
  DeviceTensor A(*On, In[0]);
  EXPECT_THAT(cantFail(F.prepare(*On, {{A.ref(), A.ref()}})).Kernels,
              testing::IsEmpty());
}
} // namespace
