//===- Machine.cpp - The simulated GPU ------------------------------------===//
#include "MachineState.h"
#include "llvm/Support/MathExtras.h"

using namespace weft;
using namespace weft::sim;

//===----------------------------------------------------------------------===//
// Fibers
//===----------------------------------------------------------------------===//

static void setFault(const Thread &T, const Twine &Cause) {
  T.Owner->Fault = ("block " + Twine(T.Home->Id) + ", thread " +
                    Twine(T.View.Thread) + ": " + Cause)
                       .str();
}

void sim::fail(const Thread &T, const Twine &Cause) {
  setFault(T, Cause);
  fiber::jump_fcontext(T.Owner->Scheduler, nullptr);
  llvm_unreachable("a failed thread was resumed");
}

void sim::suspend(Thread &T, std::vector<Thread *> &Queue, const char *For) {
  Queue.push_back(&T);
  T.Awaiting = For;
  T.Owner->Scheduler = fiber::jump_fcontext(T.Owner->Scheduler, &T).fctx;
  T.Awaiting = nullptr;
}

/// Starts threads, one after another, while no waiting one can go on.
static void runFiber(fiber::transfer_t From) {
  auto &M = *static_cast<Machine *>(From.data);
  M.Scheduler = From.fctx;
  char *Stack = M.FreeStacks.pop_back_val();
  while (M.Ready.empty() && M.Started < M.Threads.size())
    M.runThread(M.Started++);
  M.FreeStacks.push_back(Stack);
  fiber::jump_fcontext(M.Scheduler, nullptr);
}

void Machine::switchTo(fiber::fcontext_t Fiber) {
  fiber::transfer_t Back = fiber::jump_fcontext(Fiber, this);
  if (auto *Suspended = static_cast<Thread *>(Back.data))
    Suspended->Resume = Back.fctx;
}

void Machine::runThread(size_t Index) {
  Thread &T = Threads[Index];
  T.View.Epoch = T.View.Horizon = T.Released = 1;
  T.View.Known.clear();
  T.Awaiting = nullptr;
  T.MayTouchGlobal = !Info->EarlyLaunch;
  T.ClusterArrivals = T.ClusterWaits = T.Commits = 0;
  T.Copies.clear();
  T.Staged = StagedWork();
  Entry(&T, Launch->Arguments.data());

  Warp &W = T.warp();
  if (!T.Home->Barrier.Waiting.empty())
    fail(T, "divergent barrier: it ends while others wait");
  if (!W.Shuffle.Waiting.empty())
    fail(T, "divergent shuffle: it ends while others wait");
  if (T.Staged.IsOpen || T.Staged.Ended < T.Staged.Committed)
    fail(T, "it ends while a staged instruction is running");
  ++T.Home->Barrier.Ended;
  if (++W.Shuffle.Ended == W.Shuffle.Size && Launch->Count)
    W.Accesses.drain(*Launch->Count);
}

void Machine::runCluster(uint32_t FirstBlock) {
  for (Block &B : Blocks) {
    B.Id = FirstBlock++;
    B.Memory.reset(Info->SharedBytes);
    B.Barrier.reset(Info->Block);
    B.MBarriers.clear();
    B.Boxes.assign(Info->SharedBytes / MatrixInstruction::BlockBytes, {});
    B.EndedByAll = {};
    B.BoxHorizon = 1;
    B.Fences = 0;
    for (auto [I, W] : llvm::enumerate(B.Warps)) {
      W.Shuffle.reset(std::min<unsigned>(WarpSize, Info->Block - I * WarpSize));
      W.Accesses.clear();
    }
  }
  Started = ClusterArrivals = 0;
  while (Fault.empty() && (!Ready.empty() || Started < Threads.size())) {
    if (!Ready.empty()) {
      switchTo(Ready.pop_back_val()->Resume);
      continue;
    }
    if (FreeStacks.empty())
      FreeStacks.push_back(Stacks.emplace_back(new char[StackBytes]).get());
    switchTo(fiber::make_fcontext(FreeStacks.back() + StackBytes, StackBytes,
                                  runFiber));
  }

  for (auto [Rank, B] : llvm::enumerate(Blocks)) {
    if (!Fault.empty())
      return;
    ArrayRef<Thread> Own =
        ArrayRef(Threads).slice(Rank * Info->Block, Info->Block);
    if (B.Barrier.Ended < B.Barrier.Size) {
      const Thread &T = *llvm::find_if(Own, std::mem_fn(&Thread::Awaiting));
      setFault(T, Twine("deadlock: it waits for ever at the ") + T.Awaiting);
    } else if (llvm::any_of(B.MBarriers, [](const MBarrier &MBar) {
                 return !MBar.Awaited || MBar.Counted;
               })) {
      setFault(Own[0], "the block ends without awaiting its mbarrier");
    }
  }
}

Error Machine::run(const KernelInfo &Kernel, ThreadFunction *Code,
                   size_t FrameBytes, const Dispatch &D) {
  Info = &Kernel;
  Entry = Code;
  Launch = &D;
  Fault.clear();
  Ready.clear();
  ClusterWaiting.clear();

  // The margin is for the machine's own calls. Its odd size spreads the stacks'
  // tops over the sets of the host's cache.
  constexpr size_t Step = 32 * 1024, Margin = 48 * 1024 + 320;
  if (size_t Needed = llvm::alignTo(FrameBytes, Step) + Margin;
      Needed > StackBytes) {
    Stacks.clear();
    StackBytes = Needed;
  }
  FreeStacks.clear();
  for (const auto &Stack : llvm::reverse(Stacks))
    FreeStacks.push_back(Stack.get());

  Blocks.resize(Kernel.Cluster);
  for (Block &B : Blocks)
    B.Warps.resize(llvm::divideCeil(Kernel.Block, WarpSize));
  Threads.resize(Kernel.Cluster * Kernel.Block);
  for (auto [I, T] : llvm::enumerate(Threads)) {
    T.Owner = this;
    T.Home = &Blocks[I / Kernel.Block];
    T.View.Thread = I % Kernel.Block;
  }

  if (D.Grid % Kernel.Cluster)
    Fault = "the grid is no multiple of the cluster";
  for (uint64_t B = 0; B < D.Grid && Fault.empty(); B += Kernel.Cluster)
    runCluster(B);
  if (Fault.empty())
    return Error::success();
  return makeError(ErrorCode::Device, "kernel '" + Kernel.Name + "', " + Fault);
}

//===----------------------------------------------------------------------===//
// Ids, barriers and shuffles
//===----------------------------------------------------------------------===//

static uint32_t threadId(Thread &T) { return T.View.Thread; }
static uint32_t blockId(Thread &T) { return T.Home->Id; }
static void ignore(Thread &) {}
static void awaitPreviousKernel(Thread &T) { T.MayTouchGlobal = true; }

/// Waits for the others. The last to come gets true, and runs before the rest.
static bool meet(Thread &T, Rendezvous &Place, Site Where, const char *Kind) {
  if (Place.Ended)
    fail(T, Twine("divergent ") + Kind + ": another thread has ended");
  if (!Place.Waiting.empty() && Place.Site != Where.Index)
    fail(T, Twine("divergent ") + Kind + ": thread " +
                Twine(Place.Waiting[0]->View.Thread) + " waits at another");
  Place.Site = Where.Index;
  if (Place.Waiting.size() + 1 < Place.Size) {
    suspend(T, Place.Waiting, Kind);
    return false;
  }
  T.Owner->wake(Place.Waiting);
  return true;
}

static void barrier(Thread &T, Site Where) {
  if (meet(T, T.Home->Barrier, Where, "barrier")) {
    passBoxesOn(T);
    if (Counters *Count = T.Owner->Launch->Count)
      for (Warp &W : T.Home->Warps)
        W.Accesses.drain(*Count);
  }
  T.View.Horizon = ++T.View.Epoch;
  T.View.Known.clear();
}

static uint32_t shuffle(Thread &T, Site Where, uint32_t Value, unsigned From) {
  Warp &W = T.warp();
  uint32_t *Values = W.Values[W.Turn];
  Values[T.lane()] = Value;
  if (meet(T, W.Shuffle, Where, "shuffle")) {
    W.Turn ^= 1;
    if (Counters *Count = T.Owner->Launch->Count)
      W.Accesses.drain(*Count);
  }
  // A lane that does not exist gives an undefined value: here, a NaN.
  return From < W.Shuffle.Size ? Values[From] : 0x7ffa7ffa;
}

static uint32_t shuffleXor(Thread &T, Site Where, uint32_t /*Members*/,
                           uint32_t Value, uint32_t Mask) {
  return shuffle(T, Where, Value, (T.lane() ^ Mask) % WarpSize);
}

static uint32_t shuffleUp(Thread &T, Site Where, uint32_t /*Members*/,
                          uint32_t Value, uint32_t Distance) {
  return shuffle(T, Where, Value,
                 T.lane() - (T.lane() < Distance ? 0 : Distance));
}

static uint32_t shuffleFrom(Thread &T, Site Where, uint32_t /*Members*/,
                            uint32_t Value, uint32_t Lane) {
  return shuffle(T, Where, Value, Lane);
}

/// Threads run one at a time, so each is the only active lane of its warp.
static uint32_t activeLanes(Thread &T) { return 1U << T.lane(); }

static uint32_t anyLane(Thread &T, Site Where, uint32_t Members,
                        uint32_t Holds) {
  if (Members == activeLanes(T))
    return Holds;
  ArrayRef All(T.warp().Values[T.warp().Turn], T.warp().Shuffle.Size);
  shuffle(T, Where, Holds, 0);
  return llvm::is_contained(All, 1);
}

void sim::syncWarp(Thread &T, Site Where) { shuffle(T, Where, 0, 0); }

static void clusterArriveRelaxed(Thread &T) {
  Machine &M = *T.Owner;
  if (T.ClusterArrivals++ != T.ClusterWaits)
    fail(T, "it arrives at the cluster barrier twice without waiting");
  if (++M.ClusterArrivals % M.Threads.size() == 0)
    M.wake(M.ClusterWaiting);
}

static void clusterArrive(Thread &T) {
  T.Released = ++T.View.Epoch;
  clusterArriveRelaxed(T);
}

static void clusterWait(Thread &T) {
  if (++T.ClusterWaits != T.ClusterArrivals)
    fail(T, "it waits at the cluster barrier without arriving");
  if (T.Owner->ClusterArrivals < T.ClusterWaits * T.Owner->Threads.size())
    suspend(T, T.Owner->ClusterWaiting, "cluster barrier");
  T.View.Horizon = std::max(T.View.Horizon, T.Released);
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

[[noreturn]] static void failGlobal(Thread &T, Site Where, uint64_t Address,
                                    bool Writes, const char *Cause) {
  const char *Access = Writes ? "a global store of " : "a global load of ";
  if (Where.Argument == Site::AnyArgument)
    fail(T, Access + Twine(unsigned(Where.Bytes)) + " bytes " + Cause);
  const Region &R = T.Owner->Launch->Regions[Where.Argument];
  fail(T, Access + Twine(unsigned(Where.Bytes)) + " bytes at offset " +
              Twine(int64_t(Address - R.Begin)) + " of argument " +
              Twine(Where.Argument) + " (" + Twine(R.End - R.Begin) +
              " bytes) " + Cause);
}

void sim::checkGlobal(Thread &T, Site Where, uint64_t Address, bool Writes) {
  const Dispatch &Launch = *T.Owner->Launch;
  ArrayRef<Region> Regions = Launch.Regions;
  if (Where.Argument != Site::AnyArgument)
    Regions = Regions.slice(Where.Argument, 1);
  const char *Cause = "is out of bounds";
  bool MayChange = false;
  for (const Region &R : Regions)
    if (Cause && R.Begin <= Address && Address < R.End &&
        Where.Bytes <= R.End - Address) {
      Cause = Writes && !R.Writable ? "changes an input" : nullptr;
      MayChange = R.Writable;
    }
  if (!Cause && Address & (Where.Alignment - 1))
    Cause = "is misaligned";
  if (!Cause && !T.MayTouchGlobal && MayChange)
    Cause = "comes before the wait for the previous kernel";
  if (Cause)
    failGlobal(T, Where, Address, Writes, Cause);
}

template <Traffic::KindTy Kind>
static void accessGlobal(Thread &T, Site Where, uint64_t Address) {
  checkGlobal(T, Where, Address, /*Writes=*/Kind == Traffic::GlobalWrite);
  if (T.Owner->Launch->Count)
    T.warp().Accesses.record(Kind, Where, T.lane(), Address);
}

static void loadOnce(Thread &T, Site Where, char *Result, const char *From) {
  Where.Bytes = Where.Alignment = Target::VectorBytes;
  accessGlobal<Traffic::GlobalRead>(T, Where, reinterpret_cast<uint64_t>(From));
  std::memcpy(Result, From, Target::VectorBytes);
}

static uint64_t createPolicy() { return 0; }

static void updateGlobal(Thread &T, Site Where, uint64_t Address) {
  accessGlobal<Traffic::GlobalWrite>(T, Where, Address);
  accessGlobal<Traffic::GlobalRead>(T, Where, Address);
}

static float addScalar(Thread &T, Site Where, float *To, float Term) {
  Where.Bytes = Where.Alignment = sizeof(float);
  updateGlobal(T, Where, reinterpret_cast<uint64_t>(To));
  return std::exchange(*To, addFlushed(*To, Term));
}

/// Gives the old elements in \p Result.
static void fetchAndAddVector(Thread &T, Site Where, char *Result, float *To,
                              float X, float Y, float Z, float W) {
  Where.Bytes = Where.Alignment = Target::VectorBytes;
  updateGlobal(T, Where, reinterpret_cast<uint64_t>(To));
  std::memcpy(Result, To, Target::VectorBytes);
  for (auto [Lane, Term] : llvm::enumerate(std::array{X, Y, Z, W}))
    To[Lane] = addFlushed(To[Lane], Term);
}

static void addVector(Thread &T, Site Where, float *To, float X, float Y,
                      float Z, float W) {
  char Unused[Target::VectorBytes];
  fetchAndAddVector(T, Where, Unused, To, X, Y, Z, W);
}

static char *sharedMemory(Thread &T) { return T.Home->Memory.data(); }

static void checkAt(Thread &T, int64_t Offset, unsigned Bytes,
                    SharedMemory::Hazard H) {
  if (H)
    fail(T, "a shared access of " + Twine(Bytes) + " bytes at offset " +
                Twine(Offset) + " " + H.Cause +
                (H.Other < 0 ? Twine() : " by thread " + Twine(H.Other)));
}

void sim::check(Thread &T, ByteRange Bytes, SharedMemory::Hazard H) {
  checkAt(T, Bytes.start(), Bytes.size(), H);
}

static ByteRange sharedRange(Thread &T, int64_t Offset, unsigned Bytes,
                             unsigned Alignment) {
  if (Offset < 0 || Offset > int64_t(T.Home->Memory.size()) - Bytes)
    checkAt(T, Offset, Bytes, {"is out of bounds"});
  if (Offset & (Alignment - 1))
    checkAt(T, Offset, Bytes, {"is misaligned"});
  return ByteRange(Offset, Offset + Bytes);
}

static ByteRange accessShared(Thread &T, Site Where, const char *Address) {
  ByteRange Bytes =
      sharedRange(T, Address - sharedMemory(T), Where.Bytes, Where.Alignment);
  if (T.Owner->Launch->Count)
    T.warp().Accesses.record(Traffic::Shared, Where, T.lane(), Bytes.start());
  return Bytes;
}

static void loadShared(Thread &T, Site Where, const char *Address) {
  ByteRange Bytes = accessShared(T, Where, Address);
  check(T, Bytes, T.Home->Memory.read(T.View, Bytes));
}

template <bool Transposed>
static void loadTiles(Thread &T, Site Where, uint16_t *Results,
                      const char *Address) {
  if (T.warp().Shuffle.Size < WarpSize)
    fail(T, "ldmatrix runs in part of a warp");
  Where.Bytes = Where.Alignment = Target::VectorBytes;
  loadShared(T, Where, Address);
  auto &Vectors = T.warp().Vectors[T.warp().Turn];
  std::memcpy(Vectors[T.lane()], Address, Target::VectorBytes);
  syncWarp(T, Where);
  for (unsigned I = 0; I < 8; ++I) {
    unsigned Row = T.lane() / 4, Column = T.lane() % 4 * 2 + I % 2;
    if (Transposed)
      std::swap(Row, Column);
    Results[I] = Vectors[I / 2 * 8 + Row][Column];
  }
}

static void storeShared(Thread &T, Site Where, char *Address,
                        const char *Value) {
  ByteRange Bytes = accessShared(T, Where, Address);
  reclaimBox(T, Bytes);
  check(T, Bytes, T.Home->Memory.write(T.View, Bytes, Value));
}

template <unsigned Size>
static void copyAsync(Thread &T, Site Where, char *To, const char *From,
                      uint32_t Read) {
  static constexpr char Zeros[Size] = {};
  assert((!Read || Read == Size) && "no kernel copies a part");
  Where.Bytes = Where.Alignment = Size;
  if (Read)
    accessGlobal<Traffic::GlobalRead>(T, Where,
                                      reinterpret_cast<uint64_t>(From));
  ByteRange Bytes = accessShared(T, Where, To);
  reclaimBox(T, Bytes);
  check(T, Bytes,
        T.Home->Memory.startWrite(&T.View, Bytes, Read ? From : Zeros));
  T.Copies.push_back({Bytes, T.Commits});
}

static void commitCopies(Thread &T) { ++T.Commits; }

static void awaitCopies(Thread &T, Site, uint32_t Pending) {
  auto *Copy = T.Copies.begin();
  for (; Copy != T.Copies.end() && Copy->second + Pending < T.Commits; ++Copy)
    T.Home->Memory.finishWrite(T.View, Copy->first);
  T.Copies.erase(T.Copies.begin(), Copy);
}

ByteRange sim::shortRange(Thread &T, uint32_t Address, unsigned Bytes) {
  auto Base = uint32_t(reinterpret_cast<uintptr_t>(sharedMemory(T)));
  return sharedRange(T, int32_t(Address - Base), Bytes, Bytes);
}

ArrayRef<Import> sim::operations() {
  // A function leaves out the last operands if it has no use for them.
  static const Import Own[] = {
      {"global.load", (void *)accessGlobal<Traffic::GlobalRead>},
      {"global.store", (void *)accessGlobal<Traffic::GlobalWrite>},
      {"global.atomic", (void *)updateGlobal},
      {"shared.base", (void *)sharedMemory},
      {"shared.load", (void *)loadShared},
      {"shared.store", (void *)storeShared},
      {"nvvm.read.ptx.sreg.tid.x", (void *)threadId},
      {"nvvm.read.ptx.sreg.ctaid.x", (void *)blockId},
      {"nvvm.barrier.cta.sync.aligned.all", (void *)barrier},
      {"nvvm.bar.warp.sync", (void *)syncWarp},
      {"nvvm.shfl.sync.bfly.i32", (void *)shuffleXor},
      {"nvvm.activemask", (void *)activeLanes},
      {"nvvm.vote.any.sync", (void *)anyLane},
      {"nvvm.shfl.sync.idx.i32", (void *)shuffleFrom},
      {"nvvm.shfl.sync.up.i32", (void *)shuffleUp},
      {"relaxed.gpu.global.add.f32", (void *)addScalar},
      {"red.relaxed.gpu.global.add.v4.f32", (void *)addVector},
      {"atom.relaxed.gpu.global.add.v4.f32", (void *)fetchAndAddVector},
      {"nvvm.ldmatrix.sync.aligned.m8n8.x4.b16.p3", (void *)loadTiles<false>},
      {"nvvm.ldmatrix.sync.aligned.m8n8.x4.trans.b16.p3",
       (void *)loadTiles<true>},
      {"createpolicy.fractional", (void *)createPolicy},
      {"ld.global.L1::no_allocate", (void *)loadOnce},
      {"nvvm.cp.async.ca.shared.global.4.s", (void *)copyAsync<4>},
      {"nvvm.cp.async.ca.shared.global.8.s", (void *)copyAsync<8>},
      {"nvvm.cp.async.cg.shared.global.16.s", (void *)copyAsync<16>},
      {"nvvm.cp.async.commit.group", (void *)commitCopies},
      {"nvvm.cp.async.wait.group", (void *)awaitCopies},
      {"nvvm.barrier.cluster.arrive", (void *)clusterArrive},
      {"nvvm.barrier.cluster.arrive.relaxed", (void *)clusterArriveRelaxed},
      {"nvvm.barrier.cluster.wait", (void *)clusterWait},
      {"nvvm.griddepcontrol.launch.dependents", (void *)ignore},
      {"nvvm.prefetch.global.L2", (void *)ignore},
      {"nvvm.griddepcontrol.wait", (void *)awaitPreviousKernel}};
  static const auto All = llvm::to_vector<0>(llvm::concat<const Import>(
      ArrayRef(Own), mbarrierOperations(), tensorCoreOperations()));
  return All;
}
