//===- SearchPersistent.cpp - Blocks that loop over the rows --------------===//
// Each thread keeps the same columns in all rows. So it loads their operands
// once, and can hold their totals in registers, as the gradient of a norm
// needs. A second kernel combines the blocks' totals.
#include "Search.h"

using namespace weft;

/// A thread must compute the same columns in all rows, but it may copy any to
/// shared memory. So the copies of a misaligned row can start at a sector and
/// have whole vectors, at the price of two barriers.
static void shiftCopies(CostModel &Model, Tiling &C) {
  auto Lead = llvm::find_if(Model.Loops.Accesses, [&](const Access &A) {
    return !A.IsStore && llvm::is_contained(C.Cached, A.Tensor);
  });
  if (Lead == Model.Loops.Accesses.end() || C.Crosswise)
    return;
  Tiling Whole = C;
  Whole.Vector = Model.Widest;
  int64_t Most = Target::VectorBytes / Lead->ElementBytes;
  if (C.Vector < Whole.Vector && Model.width(*Lead, C.Inner, Most) < Most &&
      alignRows(Model, Whole, *Lead)) {
    C.CopyWidth = Whole.Vector;
    C.CopyPitch = Whole.Pitch;
  }
}

void weft::searchPersistentColumns(Candidates &Found, Tiling C,
                                   int64_t Length) {
  constexpr int64_t LargeTile = 48 * 1024;
  if (C.Cluster > 1) {
    // If the blocks have equal shares, only a thread's last vectors need a
    // bounds check. Otherwise the last block checks all, and each round waits
    // for it.
    C.InnerTile = std::min<int64_t>(
        C.innerStep(),
        llvm::alignTo(divideCeil(Length, C.Cluster), Target::WarpSize));
    shiftCopies(Found.Model, C);
    // A GPU holds only a few clusters at once, and each alignment class needs
    // one. So clusters have classes only with shifted copies, which allow
    // narrow vectors and thus few classes.
    if (C.AlignmentClasses > 1 && !C.CopyPitch)
      return;
  }
  int64_t Bytes = 0;
  for (ValueId V : C.Cached)
    Bytes += sizeOf(Found.Model.F[V].Type) * C.outerStep() * C.innerStep();
  do
    searchPersistent(Found, C);
  while (Bytes > LargeTile && ++C.Unprefetched <= C.Cached.size());
}

void weft::searchPersistent(Candidates &Found, Tiling C) {
  const CostModel &Model = Found.Model;
  int64_t Tiles =
      divideCeil(Model.extent(C.Outer), C.OuterThreads * C.OuterUnroll);
  int64_t Usable = multiprocessorsFor(C, Model.T, Model.K);
  for (Tiling::KeepTy Keep : {Tiling::Computed, Tiling::Shared}) {
    C.Keep = Keep;
    // An estimate with the fewest blocks tells how many fit a multiprocessor.
    C.Persistent = std::max<int64_t>(C.AlignmentClasses, 2);
    if ((Keep == Tiling::Shared && !Model.Loops.KeepsRows) || !Found.add(C))
      continue;
    int64_t Most = C.BlocksPerSM;
    for (int64_t Blocks :
         {Usable / 4, Usable, Usable * (Most / 2), Usable * Most})
      if (int64_t Clusters = llvm::alignDown(
              std::min(Blocks / C.Cluster, Tiles), C.AlignmentClasses);
          Clusters > C.Persistent) {
        C.Persistent = Clusters;
        Found.add(C);
      }
  }
}
