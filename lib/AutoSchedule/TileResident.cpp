//===- TileResident.cpp - Tilings whose blocks loop over the rows ---------===//
// Each thread keeps its columns while the rows go by. So it loads their
// operands once, and can keep their totals, as the gradient of a norm needs. A
// second kernel joins those of the blocks.
#include "Enumerator.h"
#include "llvm/Support/MathExtras.h"

using namespace weft;
using llvm::divideCeil;

/// What all rows share, such as a norm's weights, may match a long row in size,
/// and is dearer still off its alignment. A resident block loads it once.
void Enumerator::holdOperands(Tiling C) {
  constexpr double OddBytes = 24 * 1024, AlignedBytes = 1 << 20;
  if (C.Resident || !C.AlongInner || !Loops.Persistent || Loops.Scans ||
      Loops.References.size() > 1 || !C.Pieces.empty())
    return;
  double Shared = 0, Length = Model.extent(C.Inner);
  for (const Access &A : Loops.Accesses)
    if (!A.movesAlong(C.Outer))
      Shared += A.Bytes;
  bool Odd = Model.extent(C.Inner) % Model.Widest;
  C.Resident = 1;
  if (Shared > (Odd ? OddBytes : AlignedBytes) &&
      Shared >= Length * leadingAccess().ElementBytes)
    reductions(C);
}

/// A thread must keep its columns in all rows, but copies need not. So in odd
/// rows they can start at sectors and have whole vectors, at the price of two
/// barriers.
void Enumerator::shiftCopies(Tiling &C) {
  auto Lead = llvm::find_if(Loops.Accesses, [&](const Access &A) {
    return !A.IsStore && llvm::is_contained(C.Cached, A.Tensor);
  });
  if (Lead == Loops.Accesses.end() || C.Turns)
    return;
  Tiling Whole = C;
  Whole.Vector = Model.Widest;
  int64_t Most = Target::VectorBytes / Lead->ElementBytes;
  if (C.Vector < Whole.Vector && Model.width(*Lead, C.Inner, Most) < Most &&
      alignRows(Whole, *Lead)) {
    C.CopyWidth = Whole.Vector;
    C.CopyPitch = Whole.Pitch;
  }
}

/// The blocks of \p C divide the columns of rows of \p Length.
void Enumerator::divideColumns(Tiling C, int64_t Length) {
  constexpr int64_t LargeTile = 48 * 1024;
  if (C.Cluster > 1) {
    // With even shares only a thread's last vectors can be idle. Else the last
    // block checks all of them, and each round waits for it.
    C.InnerTile = std::min<int64_t>(
        C.innerStep(),
        llvm::alignTo(divideCeil(Length, C.Cluster), Target::WarpSize));
    // Few clusters fit, and so few phases.
    shiftCopies(C);
    if (C.Phases > 1 && !C.CopyPitch)
      return;
  }
  int64_t Bytes = 0;
  for (ValueId V : C.Cached)
    Bytes += sizeOf(F[V].Type) * C.outerStep() * C.innerStep();
  do
    resident(C);
  while (Bytes > LargeTile && ++C.Unprefetched <= C.Cached.size());
}

/// One wave of blocks loops over the rows, with any column totals in registers
/// and the next row on its way.
void Enumerator::resident(Tiling C) {
  int64_t Tiles =
      divideCeil(Model.extent(C.Outer), C.OuterThreads * C.OuterUnroll);
  int64_t Usable = multiprocessorsFor(C, T);
  for (Tiling::KeepTy Keep : {Tiling::Computed, Tiling::Shared}) {
    C.Keep = Keep;
    // The fewest blocks tell how many fit a multiprocessor.
    C.Resident = std::max<int64_t>(C.Phases, 2);
    if ((Keep == Tiling::Shared && !Loops.Persistent) || !add(C))
      continue;
    int64_t Most = C.BlocksPerSM;
    for (int64_t Blocks :
         {Usable / 4, Usable, Usable * (Most / 2), Usable * Most})
      if (int64_t Clusters =
              llvm::alignDown(std::min(Blocks / C.Cluster, Tiles), C.Phases);
          Clusters > C.Resident) {
        C.Resident = Clusters;
        add(C);
      }
  }
}
