//===- SimulatorTest.cpp - Primitives and the simulator's checks ----------===//
// The kernels here are written by hand, so that they can be wrong. Those that
// are right must also pass ptxas, and give the same values on a GPU.
#include "Support/RunProgram.h"
#include "Support/Testing.h"
#include "weft/NVPTXGen/Backend.h"
#include "weft/NVPTXGen/Primitives.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/IR/Module.h"

using namespace weft;
using namespace weft::gpu;
using Words = std::vector<int32_t>;

namespace {
/// Builds `kernel(i32 *In, i32 *Out)`, where In[i] = i.
class SimulatorTest : public testing::Test {
protected:
  static constexpr unsigned Size = 4096;
  using Body = std::function<void()>;

  llvm::LLVMContext LLVM;
  Builder B{LLVM};
  KernelInfo Info = {"probe", 64, 1, 1024};
  unsigned Grid = 1;
  Value *In, *Out, *Tid, *Block, *Shared;
  Words Result;
  Counters Count;

  Value *k(int32_t X) { return B.getInt32(X); }
  Value *add(Value *X, int32_t Y) { return B.CreateAdd(X, k(Y)); }
  Value *mul(Value *X, int32_t Y) { return B.CreateMul(X, k(Y)); }
  Value *at(Value *Base, Value *Index) {
    return B.CreateGEP(B.getInt32Ty(), Base, Index);
  }
  Value *load(Value *Base, Value *Index) {
    return B.CreateLoad(B.getInt32Ty(), at(Base, Index));
  }
  void store(Value *Base, Value *Index, Value *V) {
    B.CreateStore(V, at(Base, Index));
  }
  Value *loadVector(Value *Base, Value *Index) {
    return B.CreateLoad(llvm::FixedVectorType::get(B.getInt32Ty(), 4),
                        at(Base, Index));
  }
  Value *global() { return B.CreateAdd(mul(Block, Info.Block), Tid); }
  Value *below(int32_t Bound) { return B.CreateICmpULT(Tid, k(Bound)); }
  void when(Value *Holds, const Body &Then) {
    llvm::Function *F = B.GetInsertBlock()->getParent();
    auto *Inside = llvm::BasicBlock::Create(LLVM, "", F);
    auto *After = llvm::BasicBlock::Create(LLVM, "", F);
    B.CreateCondBr(Holds, Inside, After);
    B.SetInsertPoint(Inside);
    Then();
    B.CreateBr(After);
    B.SetInsertPoint(After);
  }

  std::unique_ptr<llvm::Module> build(const Body &Emit) {
    std::unique_ptr<llvm::Module> M = createModule("test", LLVM);
    llvm::Type *Pointer = B.getPtrTy(GlobalSpace);
    llvm::Function *F = createKernel(*M, Info, {Pointer, Pointer}, 1);
    B.SetInsertPoint(llvm::BasicBlock::Create(LLVM, "", F));
    In = F->getArg(0);
    Out = F->getArg(1);
    Tid = threadId(B);
    Block = blockId(B);
    Shared = sharedMemory(B);
    Emit();
    B.CreateRetVoid();
    EXPECT_TRUE(succeeds(finishModule(*M)));
    return M;
  }

  Error run(Device &On, const Body &Emit) {
    Expected<std::string> Binary = On.compile(*build(Emit), Info);
    if (!Binary)
      return Binary.takeError();
    auto Loaded = On.load(*Binary, Info);
    if (!Loaded)
      return Loaded.takeError();
    HostTensor Values(DType::I32, {Size});
    DeviceTensor Output(On, Values);
    for (unsigned I = 0; I < Size; ++I)
      Values.setBits(I, I);
    DeviceTensor Input(On, Values);
    uint64_t From = uint64_t(Input.ref().Data),
             To = uint64_t(Output.ref().Data);
    Count = {};
    if (Error Err = On.enter(false, [&](void *) {
          return (*Loaded)->launch(
              {Grid,
               {From, To},
               {{From, From + 4 * Size, false}, {To, To + 4 * Size, true}},
               nullptr,
               &Count});
        }))
      return Err;
    std::vector<double> Found = Output.read().values();
    Result.assign(Found.begin(), Found.end());
    return On.wait(nullptr);
  }

  static Device &simulator() { return cantFail(testContext()->simulator()); }

  /// Out[i] must be Wanted(i) for each thread i of the grid.
  void expectValues(const Body &Emit, llvm::function_ref<int32_t(int)> Wanted) {
    Words Expected(Size);
    for (unsigned I = 0; I < Grid * Info.Block; ++I)
      Expected[I] = Wanted(I);
    bool Hopper = Info.Cluster > 1 || Info.EarlyLaunch;
    for (Device *On : {testGPU(), &simulator()})
      if (On && (!Hopper || On->target().MaxCluster == 16)) {
        ASSERT_TRUE(succeeds(run(*On, Emit))) << On->name().str();
        EXPECT_EQ(Result, Expected) << On->name().str();
      }
    WEFT_REQUIRE_TOOL(hasPtxas(), "ptxas");
    for (StringRef Architecture : {"sm_80", "sm_90", "sm_120"})
      if (!Hopper || Architecture != "sm_80") {
        Target T = cantFail(Target::get(Architecture));
        EXPECT_TRUE(
            ptxasAccepts(cantFail(emitPTX(*build(Emit), T)), Architecture));
      }
  }

  testing::AssertionResult faults(StringRef Cause, const Body &Emit) {
    return failsWith(run(simulator(), Emit), ErrorCode::Device, Cause);
  }

  /// Each block sends its id and the round to all others, and sums what it
  /// gets.
  struct Exchange {
    bool Barrier = true, Await = true;
    unsigned Rounds = 1, ExtraBytes = 0;
    bool Alternate = true;
  };
  void exchange(Exchange Steps) {
    auto MBarrier = [&](unsigned Which) { return at(Shared, k(2 * Which)); };
    when(below(1), [&] {
      initMBarrier(B, MBarrier(0));
      initMBarrier(B, MBarrier(1));
    });
    if (Steps.Barrier) {
      clusterArrive(B, /*Relaxed=*/true);
      clusterWait(B);
    }
    Value *Rank = B.CreateURem(Block, k(Info.Cluster)), *Sum = k(0);
    for (unsigned Round = 0; Round < Steps.Rounds; ++Round) {
      Value *Box = MBarrier(Round % 2);
      Value *Slots = at(Shared, k(Steps.Alternate && Round % 2 ? 64 : 32));
      when(below(1),
           [&] { expectBytes(B, Box, 8 * Info.Cluster + Steps.ExtraBytes); });
      when(below(Info.Cluster), [&] {
        send(B, B.CreateZExt(add(Block, Round), B.getInt64Ty()),
             at(Slots, mul(Rank, 2)), Box, Tid);
      });
      if (Steps.Await)
        awaitMBarrier(B, Box, k(Round / 2 % 2));
      for (unsigned From = 0; From < Info.Cluster; ++From)
        Sum = B.CreateAdd(Sum, load(Slots, k(2 * From)));
      barrier(B);
    }
    store(Out, global(), Sum);
  }
};

TEST_F(SimulatorTest, CountsBytesAndSectors) {
  Grid = 4;
  expectValues([&] { store(Out, global(), load(In, mul(global(), 8))); },
               [](int I) { return 8 * I; });
  EXPECT_EQ(Count.BytesRead, 256 * 4U);
  EXPECT_EQ(Count.BytesWritten, 256 * 4U);
  EXPECT_EQ(Count.SectorsRead, 256U);
  EXPECT_EQ(Count.SectorsWritten, 256 / 8U);
}

TEST_F(SimulatorTest, CountsEachTurnOfALoopApart) {
  expectValues(
      [&] {
        llvm::BasicBlock *Before = B.GetInsertBlock();
        auto *Loop = llvm::BasicBlock::Create(LLVM, "", Before->getParent());
        auto *After = llvm::BasicBlock::Create(LLVM, "", Before->getParent());
        B.CreateBr(Loop);
        B.SetInsertPoint(Loop);
        llvm::PHINode *Turn = B.CreatePHI(B.getInt32Ty(), 2);
        Value *Next = add(Turn, 1), *Last = load(In, Turn);
        Turn->addIncoming(k(0), Before);
        Turn->addIncoming(Next, Loop);
        B.CreateCondBr(B.CreateICmpULT(Next, k(5)), Loop, After);
        B.SetInsertPoint(After);
        store(Out, Tid, Last);
      },
      [](int) { return 4; });
  EXPECT_EQ(Count.SectorsRead, 2 * 5U);
}

TEST_F(SimulatorTest, ExchangesThroughSharedMemoryAndCountsBankConflicts) {
  Info.SharedBytes = 64 * 1024;
  Grid = 3;
  for (auto [Stride, Conflicts] :
       {std::pair(1, 0), {2, 1}, {32, 31}, {33, 0}}) {
    expectValues(
        [&] {
          store(Shared, mul(Tid, Stride), global());
          barrier(B);
          store(Out, global(), load(Shared, mul(B.CreateXor(Tid, 63), Stride)));
        },
        [](int I) { return I ^ 63; });
    EXPECT_EQ(Count.BankConflicts, Grid * 2 * 2 * Conflicts) << Stride;
  }
}

TEST_F(SimulatorTest, ShufflesEveryWidth) {
  for (llvm::Type *T :
       {B.getHalfTy(), B.getBFloatTy(), B.getFloatTy(), B.getDoubleTy()})
    expectValues(
        [&] {
          Value *V = shuffleXor(B, B.CreateSIToFP(Tid, T), 5);
          store(Out, Tid, B.CreateFPToSI(shuffleUp(B, V, 3), B.getInt32Ty()));
        },
        [](int I) { return (I % 32 < 3 ? I : I - 3) ^ 5; });
  expectValues(
      [&] {
        Value *V = shuffleXor(B, below(7), 1);
        store(Out, Tid, B.CreateZExt(V, B.getInt32Ty()));
      },
      [](int I) { return (I ^ 1) < 7; });
}

TEST_F(SimulatorTest, PermutesBytes) {
  expectValues(
      [&] {
        store(Out, Tid,
              B.CreateIntrinsic(
                  llvm::Intrinsic::nvvm_prmt,
                  {add(Tid, 0x11228300), k(0x55667788), k(0x7930)}));
      },
      [](int I) { return 0x55ff1100 + I; });
}

TEST_F(SimulatorTest, AtomicsWork) {
  Grid = 2;
  constexpr auto Order = llvm::AtomicOrdering::Monotonic;
  expectValues(
      [&] {
        Value *Counter = at(Out, B.CreateURem(Tid, k(4)));
        B.CreateAtomicRMW(llvm::AtomicRMWInst::Add, Counter, k(1), {}, Order);
        B.CreateAtomicCmpXchg(at(Out, k(5)), k(0), k(7), {}, Order, Order);
      },
      [](int I) { return I < 4    ? 32
                         : I == 5 ? 7
                                  : 0; });
  EXPECT_TRUE(faults("out of bounds", [&] {
    B.CreateAtomicRMW(llvm::AtomicRMWInst::Add, at(Out, k(Size)), k(1), {},
                      Order);
  }));
}

TEST_F(SimulatorTest, ReportsBadGlobalAccesses) {
  EXPECT_TRUE(faults("kernel 'probe', block 0, thread 63: a global load of 4 "
                     "bytes at offset 16384 of argument 0 (16384 bytes) is out "
                     "of bounds",
                     [&] { store(Out, Tid, load(In, add(Tid, Size - 63))); }));
  EXPECT_TRUE(faults("store of 4 bytes at offset -4",
                     [&] { store(Out, add(Tid, -1), Tid); }));
  EXPECT_TRUE(faults("misaligned",
                     [&] { store(Out, mul(Tid, 4), loadVector(In, Tid)); }));
  EXPECT_TRUE(faults("changes an input", [&] { store(In, Tid, Tid); }));
  EXPECT_TRUE(faults("out of bounds", [&] {
    store(Out, Tid, load(B.CreateSelect(below(3), In, Out), k(Size)));
  }));
}

TEST_F(SimulatorTest, ReportsBadSharedAccesses) {
  EXPECT_TRUE(faults("at offset 1024 is out of bounds",
                     [&] { store(Shared, add(Tid, 193), Tid); }));
  EXPECT_TRUE(faults("misaligned", [&] {
    store(Shared, add(mul(Tid, 4), 1), loadVector(In, k(0)));
  }));
  // What an earlier block left behind does not count.
  Grid = 2;
  EXPECT_TRUE(
      faults("block 1, thread 0: a shared access of 4 bytes at offset 0 "
             "reads what nobody has written",
             [&] {
               when(B.CreateIsNull(Block), [&] { store(Shared, Tid, Tid); });
               store(Out, Tid, load(Shared, Tid));
             }));
}

TEST_F(SimulatorTest, ReportsRaces) {
  EXPECT_TRUE(faults("races with a write by thread 0", [&] {
    store(Shared, Tid, Tid);
    store(Out, Tid, load(Shared, B.CreateLShr(Tid, 1)));
  }));
  EXPECT_TRUE(faults("races with a write", [&] { store(Shared, k(0), Tid); }));
  EXPECT_TRUE(faults("races with", [&] {
    store(Shared, Tid, Tid);
    barrier(B);
    store(Out, Tid, load(Shared, k(0)));
    store(Shared, Tid, k(9));
  }));
  // A shuffle orders no memory.
  EXPECT_TRUE(faults("races with a write", [&] {
    store(Shared, Tid, Tid);
    store(Out, Tid, load(Shared, shuffleXor(B, Tid, 1)));
  }));
}

TEST_F(SimulatorTest, WritingOneValueTwiceIsNoRace) {
  auto Write = [&] {
    store(Shared, B.CreateLShr(Tid, 1), B.CreateLShr(Tid, 1));
  };
  auto Read = [&] {
    store(Out, Tid, load(Shared, B.CreateLShr(shuffleXor(B, Tid, 1), 1)));
  };
  // This is the simulator's rule alone; racecheck warns of it on a GPU.
  ASSERT_TRUE(succeeds(run(simulator(), [&] { Write(), Read(); })));
  for (unsigned I = 0; I < Info.Block; ++I)
    EXPECT_EQ(Result[I], int(I / 2));
  EXPECT_TRUE(faults("races with a write", [&] {
    when(B.CreateIsNull(B.CreateAnd(Tid, 1)), Write);
    Read();
  }));
}

TEST_F(SimulatorTest, ReportsDivergence) {
  EXPECT_TRUE(faults("divergent barrier",
                     [&] { when(below(32), [&] { barrier(B); }); }));
  EXPECT_TRUE(faults("divergent barrier", [&] {
    when(B.CreateNot(below(32)), [&] { barrier(B); });
  }));
  EXPECT_TRUE(faults("waits at another", [&] {
    when(below(32), [&] { barrier(B); });
    when(B.CreateNot(below(32)), [&] { barrier(B); });
  }));
  EXPECT_TRUE(faults("divergent shuffle", [&] {
    when(below(16), [&] { store(Out, Tid, shuffleXor(B, Tid, 1)); });
  }));
  Info.Block = 32;
  EXPECT_TRUE(faults("deadlock", [&] {
    when(below(16), [&] { barrier(B); });
    store(Out, Tid, shuffleXor(B, Tid, 1));
  }));
}

TEST_F(SimulatorTest, AsynchronousCopiesArriveWhenAwaited) {
  Info.SharedBytes = 2048;
  auto Copy = [&](unsigned Bytes, unsigned Pending, unsigned Read, bool Peer) {
    return [=, this] {
      for (int Group : {0, 1}) {
        Value *Index = add(mul(Tid, 4), 256 * Group);
        copyAsync(B, at(Shared, Index), at(In, Index), Bytes, B.getTrue());
        commitCopies(B);
      }
      awaitCopies(B, Pending);
      Value *Of = Peer ? shuffleXor(B, Tid, 1) : Tid;
      store(Out, Tid, load(Shared, add(mul(Of, 4), 256 * Read)));
      awaitCopies(B, 0);
    };
  };
  for (unsigned Bytes : {4, 8, 16})
    expectValues(Copy(Bytes, 1, 0, false), [](int I) { return 4 * I; });
  EXPECT_EQ(Count.BytesRead, 2048U);
  EXPECT_EQ(Count.BankConflicts, 2 * 3U) << "only from the strided loads";
  EXPECT_TRUE(faults("nobody has awaited", Copy(16, 1, 1, false)));
  EXPECT_TRUE(faults("races with a write", Copy(16, 0, 0, true)));
  EXPECT_TRUE(faults("nobody has awaited", [&] {
    copyAsync(B, at(Shared, Tid), at(In, Tid), 4, B.getTrue());
    awaitCopies(B, 0);
    store(Out, Tid, load(Shared, Tid));
  })) << "a copy that is not committed";
}

TEST_F(SimulatorTest, CopyThatReadsNothingGivesZeros) {
  Info.SharedBytes = 2048;
  expectValues(
      [&] {
        // The odd threads' addresses are far out of bounds.
        Value *Odd = B.CreateAnd(Tid, 1);
        copyAsync(B, at(Shared, Tid),
                  at(In, B.CreateAdd(Tid, mul(Odd, 1 << 20))), 4,
                  B.CreateIsNull(Odd));
        commitCopies(B);
        awaitCopies(B, 0);
        store(Out, Tid, load(Shared, Tid));
      },
      [](int I) { return I % 2 ? 0 : I; });
}

TEST_F(SimulatorTest, ClustersExchangeThroughMBarriers) {
  for (int Cluster : {2, 16}) {
    Info.Cluster = Cluster;
    Grid = 2 * Cluster;
    expectValues([&] { exchange({.Rounds = 5}); },
                 [&](int I) {
                   int First = I / 64 / Cluster * Cluster;
                   return 5 * (First * Cluster + Cluster * (Cluster - 1) / 2) +
                          10 * Cluster;
                 });
  }
}

TEST_F(SimulatorTest, ReportsBrokenExchanges) {
  Grid = Info.Cluster = 4;
  EXPECT_TRUE(faults("no barrier", [&] { exchange({.Barrier = false}); }));
  EXPECT_TRUE(faults("a shared access", [&] { exchange({.Await = false}); }));
  EXPECT_TRUE(faults("deadlock: it waits for ever at the mbarrier",
                     [&] { exchange({.ExtraBytes = 8}); }));
  EXPECT_TRUE(faults("nobody has awaited",
                     [&] { exchange({.Rounds = 3, .Alternate = false}); }));
  EXPECT_TRUE(faults("without arriving", [&] { clusterWait(B); }));
}

TEST_F(SimulatorTest, OnlyAReleasingClusterBarrierOrdersMemory) {
  Grid = Info.Cluster = 2;
  auto Reverse = [&](bool Relaxed) {
    store(Shared, Tid, global());
    clusterArrive(B, Relaxed);
    clusterWait(B);
    store(Out, global(), load(Shared, B.CreateXor(Tid, 63)));
  };
  expectValues([&] { Reverse(false); }, [](int I) { return I ^ 63; });
  EXPECT_TRUE(faults("races with a write", [&] { Reverse(true); }));
}

TEST_F(SimulatorTest, AnEarlyKernelMustWaitForThePreviousOne) {
  Info.EarlyLaunch = true;
  auto Copy = [&] { store(Out, Tid, load(In, Tid)); };
  expectValues([&] { releaseNextKernel(B), awaitPreviousKernel(B), Copy(); },
               [](int I) { return I; });
  EXPECT_TRUE(faults("before the wait for the previous kernel", Copy));
}

TEST_F(SimulatorTest, RefusesWhatTheArchitectureLacks) {
  Info.Cluster = Grid = 2;
  EXPECT_TRUE(failsWith(run(cantFail(testContext()->simulator("sm_80")), [] {}),
                        ErrorCode::Device, "does not fit"));
  EXPECT_TRUE(failsWith(testContext()->simulator("sm_1").takeError(),
                        ErrorCode::Unsupported, "unknown architecture"));
  EXPECT_TRUE(
      failsWith(run(simulator(), [&] { B.CreateMemCpy(Out, {}, In, {}, 64); }),
                ErrorCode::Unsupported, "no meaning"));
}

TEST_F(SimulatorTest, GivesLargeFramesEnoughStack) {
  expectValues(
      [&] {
        Value *Local =
            B.CreateAlloca(llvm::ArrayType::get(B.getInt32Ty(), 1 << 15));
        for (int I : {0, (1 << 15) - 64})
          store(Local, add(Tid, I), add(Tid, I));
        barrier(B);
        store(Out, Tid, load(Local, load(In, Tid)));
      },
      [](int I) { return I; });
}
} // namespace
