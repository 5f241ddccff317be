//===- MachineState.h - What the simulated GPU holds ----------------------===//
#ifndef WEFT_LIB_SIMULATOR_MACHINESTATE_H
#define WEFT_LIB_SIMULATOR_MACHINESTATE_H

#include "Machine.h"
#include "SharedMemory.h"
#include "Traffic.h"
#include "weft/Trace/MatrixInstructions.h"
#include "llvm/ADT/DenseMap.h"
#include <boost/context/detail/fcontext.hpp>
#include <deque>

namespace weft::sim {
namespace fiber = boost::context::detail;
constexpr unsigned WarpSize = Target::WarpSize;

/// A place where a group of threads must all meet.
struct Rendezvous {
  unsigned Size = 0, Ended = 0;
  uint32_t Site = 0;
  std::vector<Thread *> Waiting;

  void reset(unsigned Threads) {
    Size = Threads;
    Ended = 0;
    Waiting.clear();
  }
};

struct Warp {
  Rendezvous Shuffle;
  /// No lane gets two shuffles ahead of another, so two sets take turns.
  uint32_t Values[2][WarpSize];
  unsigned Turn = 0;
  /// Each lane's part of the tiles that a matrix instruction multiplies.
  float Left[2][MatrixInstruction::Rows][2 * MatrixInstruction::Depth],
      Right[2][MatrixInstruction::Columns][2 * MatrixInstruction::Depth];
  /// The vector that each lane names for ldmatrix.
  uint16_t Vectors[2][WarpSize][8];
  Traffic Accesses;
};

/// For each warp of a block, a number of its groups of staged instructions.
using GroupCounts = std::array<uint32_t, Target::MaxBlock / WarpSize>;

struct MBarrier {
  uint64_t Offset;
  /// Who made it, in which epoch and after how many cluster barriers.
  uint32_t Maker, Epoch, ClusterArrivals;
  uint32_t Arrivals, Absent = Arrivals;
  uint32_t Round = 0;
  int64_t Missing = 0; ///< Bytes.
  bool Counted = false, Awaited = true;
  /// The groups that the arriving warps had awaited: in this round and the
  /// last.
  GroupCounts Releasing = {}, Released = {};
  llvm::AddressRanges Arriving = {}, Arrived = {};
  std::vector<Thread *> Waiting = {};
};

/// Eight lines of shared memory that hold part of a box.
struct BoxLines {
  /// The mbarrier that counts them, and the round in which it does.
  const MBarrier *Counter = nullptr;
  uint32_t Round = 0;
  GroupCounts LastReaders = {};
};

/// A thread's view of the staged instructions and their boxes.
struct StagedWork {
  uint32_t Committed = 0, Ended = 0; ///< Groups.
  bool IsOpen = false;
  /// The sums that no wait has handed over yet, with their groups.
  std::vector<std::pair<uint32_t, uint32_t>> Running;
  size_t HandedOver = 0;
  llvm::SmallDenseMap<const MBarrier *, uint32_t, 16> AwaitedRounds;
  GroupCounts KnownEnded = {};
};

struct Block {
  uint32_t Id = 0;
  SharedMemory Memory;
  Rendezvous Barrier;
  std::vector<Warp> Warps;
  std::deque<MBarrier> MBarriers;
  std::vector<BoxLines> Boxes;
  /// The groups that the warps had awaited by the last barrier.
  GroupCounts EndedByAll;
  /// Boxes may overwrite what was accessed before the epoch BoxHorizon. A
  /// barrier advances it if all threads have fenced, which Fences counts.
  uint32_t BoxHorizon, Fences;
};

struct Machine;

struct Thread {
  Machine *Owner;
  Block *Home;
  Observer View;
  /// While it waits: where it goes on, and what it waits for.
  fiber::fcontext_t Resume;
  const char *Awaiting;
  bool MayTouchGlobal;
  uint32_t ClusterArrivals, ClusterWaits;
  uint32_t Released; ///< The horizon that its next cluster wait gives it.
  uint32_t Commits;
  /// Asynchronous copies that it has not awaited, with their groups.
  SmallVector<std::pair<ByteRange, uint32_t>, 0> Copies;
  StagedWork Staged;

  unsigned lane() const { return View.Thread % WarpSize; }
  Warp &warp() const { return Home->Warps[View.Thread / WarpSize]; }
};

/// Runs one launch at a time, and keeps its memory for the next.
struct Machine {
  Error run(const KernelInfo &Kernel, ThreadFunction *Code, size_t FrameBytes,
            const Dispatch &D);

  const KernelInfo *Info;
  ThreadFunction *Entry;
  const Dispatch *Launch;
  std::string Fault;

  std::vector<Block> Blocks;
  std::vector<Thread> Threads;
  size_t Started;
  /// The last runs first, so that one warp or block gets as far ahead of the
  /// others as it can. That needs few fibers and brings out races.
  SmallVector<Thread *, 0> Ready;
  size_t ClusterArrivals; ///< Of all threads, in all rounds so far.
  std::vector<Thread *> ClusterWaiting;

  size_t StackBytes = 0;
  std::vector<std::unique_ptr<char[]>> Stacks;
  SmallVector<char *, 0> FreeStacks;
  fiber::fcontext_t Scheduler;

  void runCluster(uint32_t FirstBlock);
  void runThread(size_t Index);
  void switchTo(fiber::fcontext_t Fiber);
  void wake(std::vector<Thread *> &Waiting) {
    llvm::append_range(Ready, Waiting);
    Waiting.clear();
  }
};

/// Ends the launch. No destructor on any fiber's stack will run.
[[noreturn]] void fail(const Thread &T, const Twine &Cause);
void suspend(Thread &T, std::vector<Thread *> &Queue, const char *For);
void syncWarp(Thread &T, Site Where);
void checkGlobal(Thread &T, Site Where, uint64_t Address, bool Writes);
/// Fails if there is a hazard.
void check(Thread &T, ByteRange Bytes, SharedMemory::Hazard H);
/// The shared memory at an address of which assembly has only the low half.
ByteRange shortRange(Thread &T, uint32_t Address, unsigned Bytes);

/// The mbarrier at \p Address in the block \p In, which \p T may use by now.
MBarrier &findMBarrier(Thread &T, Block &In, uint32_t Address);
void countBytes(Thread &T, MBarrier &MBar, unsigned Bytes);
/// Lets \p T store to \p Bytes if a box has lain there that is no longer used.
void reclaimBox(Thread &T, ByteRange Bytes);
/// Records what a barrier shows about boxes. \p T is the last thread to arrive.
void passBoxesOn(Thread &T);

/// The parts of operations() in MBarriers.cpp and TensorCores.cpp.
ArrayRef<Import> mbarrierOperations();
ArrayRef<Import> tensorCoreOperations();
} // namespace weft::sim

#endif // WEFT_LIB_SIMULATOR_MACHINESTATE_H
