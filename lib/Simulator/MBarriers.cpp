//===- MBarriers.cpp - Barriers that count arrivals and bytes -------------===//
#include "MachineState.h"

using namespace weft;
using namespace weft::sim;

static void initMBarrier(Thread &T, Site, uint32_t Address, uint32_t Arrivals) {
  ByteRange Bytes = shortRange(T, Address, 8);
  for (const MBarrier &MBar : T.Home->MBarriers)
    if (MBar.Offset == Bytes.start())
      fail(T, "it initialises an mbarrier that is in use");
  check(T, Bytes, T.Home->Memory.reserve(T.View.Horizon, Bytes));
  T.Home->MBarriers.push_back({Bytes.start(), T.View.Thread, T.View.Epoch,
                               T.ClusterArrivals, Arrivals});
}

MBarrier &sim::findMBarrier(Thread &T, Block &In, uint32_t Address) {
  uint64_t Offset = shortRange(T, Address, 8).start();
  for (MBarrier &MBar : In.MBarriers) {
    bool Local = &In == T.Home &&
                 (MBar.Maker == T.View.Thread || MBar.Epoch < T.View.Horizon);
    if (MBar.Offset == Offset &&
        (Local || MBar.ClusterArrivals < T.ClusterWaits))
      return MBar;
  }
  fail(T, "no barrier lies between an mbarrier's initialisation and this use");
}

/// Ends the round if all that is expected has arrived.
static void completeRound(Thread &T, MBarrier &MBar) {
  if (MBar.Absent || MBar.Missing)
    return;
  ++MBar.Round;
  MBar.Absent = MBar.Arrivals;
  MBar.Released = MBar.Releasing;
  // Only a round that has brought data must be awaited.
  MBar.Awaited = !std::exchange(MBar.Counted, false);
  MBar.Arrived = MBar.Arriving;
  MBar.Arriving.clear();
  T.Owner->wake(MBar.Waiting);
}

static void expectBytes(Thread &T, Site, uint32_t Address, uint32_t Bytes) {
  MBarrier &MBar = findMBarrier(T, *T.Home, Address);
  if (!MBar.Absent--)
    fail(T, "an mbarrier is told twice in one round what to expect");
  MBar.Missing += Bytes;
  MBar.Releasing[T.View.Thread / WarpSize] = T.Staged.Ended;
  completeRound(T, MBar);
}

static void arrive(Thread &T, Site Where, uint32_t Address) {
  expectBytes(T, Where, Address, 0);
}

void sim::countBytes(Thread &T, MBarrier &MBar, unsigned Bytes) {
  MBar.Counted = true;
  MBar.Missing -= Bytes;
  completeRound(T, MBar);
}

template <typename ValueTy>
static void send(Thread &T, Site, ValueTy Value, uint32_t Address,
                 uint32_t MBarrierAddress, uint32_t Rank) {
  if (Rank >= T.Owner->Blocks.size())
    fail(T, "it sends to rank " + Twine(Rank) + ", outside the cluster");
  Block &To = T.Owner->Blocks[Rank];
  MBarrier &MBar = findMBarrier(T, To, MBarrierAddress);
  ByteRange Bytes = shortRange(T, Address, sizeof(Value));
  check(T, Bytes,
        To.Memory.startWrite(nullptr, Bytes, reinterpret_cast<char *>(&Value)));
  MBar.Arriving.insert(Bytes);
  countBytes(T, MBar, sizeof(Value));
}

static void awaitMBarrier(Thread &T, Site, uint32_t Address, uint32_t Parity) {
  MBarrier &MBar = findMBarrier(T, *T.Home, Address);
  while (MBar.Round % 2 == Parity % 2)
    suspend(T, MBar.Waiting, "mbarrier");
  T.Staged.AwaitedRounds[&MBar] = MBar.Round;
  for (auto [Known, Released] :
       llvm::zip_equal(T.Staged.KnownEnded, MBar.Released))
    Known = std::max(Known, Released);
  // The first thread to await the round ends the writes, and the others only
  // learn of them.
  bool First = !std::exchange(MBar.Awaited, true);
  for (ByteRange Bytes : MBar.Arrived)
    if (First)
      T.Home->Memory.finishWrite(T.View, Bytes);
    else
      T.View.Known.insert(Bytes);
}

ArrayRef<Import> sim::mbarrierOperations() {
  static const Import All[] = {
      {"mbarrier.init", (void *)initMBarrier},
      {"mbarrier.arrive.expect_tx", (void *)expectBytes},
      {"mbarrier.arrive.shared", (void *)arrive},
      {"mbarrier.try_wait.parity", (void *)awaitMBarrier},
      {"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32",
       (void *)send<uint32_t>},
      {"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64",
       (void *)send<uint64_t>}};
  return All;
}
