//===- SearchRowStorage.cpp - Where rows wait, and their blocks -----------===//
#include "Search.h"

using namespace weft;

namespace {
/// Chooses where a row waits for its reduction, and how blocks divide it.
struct StorageSearch {
  Candidates &Found;
  CostModel &Model = Found.Model;
  const Fragment &F = Model.F;
  const Frame &Loops = Model.Loops;
  const Target &T = Model.T;

  void stream(Tiling C);
  void prefetch(Tiling C);
  void spreadOverBlocks(Tiling C, int64_t Tiles, int64_t Steps);
  void persist(Tiling C);
  SmallVector<ValueId> cacheableInputs() const;
  int64_t copyWidth(const Tiling &C);
  void keep(Tiling C);
};
} // namespace

/// Tries tilings that walk the inner axis in a serial loop, and keep none of
/// it.
void StorageSearch::stream(Tiling C) {
  int64_t Vectors =
      divideCeil(Model.extent(C.Inner), C.innerVector()) + (C.innerSlack() > 0);
  int64_t Each = divideCeil(Vectors, C.InnerThreads);
  int64_t Tiles =
      divideCeil(Model.extent(C.Outer) + C.outerSlack(), C.outerStep());
  C.Splits = C.AlignmentClasses;
  for (int64_t Unroll : powersOfTwo(
           1, std::min<int64_t>(nextPowerOfTwo(Each), C.Vector > 2 ? 8 : 16))) {
    C.InnerUnroll = std::min(Unroll, Each);
    if (!Found.add(C))
      continue;
    if (Loops.Scans && Each > C.InnerUnroll)
      prefetch(C);
    else if (!Loops.Scans && (Unroll > 1 || !C.Pieces.empty() || Each <= 8))
      spreadOverBlocks(C, Tiles, divideCeil(Each, C.InnerUnroll));
  }
}

/// The warps of a scan meet at a barrier in each iteration, so they all wait
/// for memory together. With few lines there are no other blocks to fill that
/// time.
void StorageSearch::prefetch(Tiling C) {
  if (C.Blocks > C.BlocksPerSM * T.Multiprocessors ||
      llvm::any_of(Model.Buffers, [](auto &B) { return B.InPlace; }))
    return;
  C.Prefetches = true;
  Found.add(C);
}

/// Where \p Tiles of the outer axis do not fill the GPU, several blocks divide
/// the \p Steps of the serial loop among them.
void StorageSearch::spreadOverBlocks(Tiling C, int64_t Tiles, int64_t Steps) {
  int64_t Slots = C.BlocksPerSM * T.Multiprocessors;
  if (Tiles >= 4 * Slots)
    return;
  // One wave must fit even if ptxas takes half as many registers again.
  int64_t Registers =
      C.Registers * 3 / 2 * llvm::alignTo(C.block(), Target::WarpSize);
  int64_t Wave = std::clamp<int64_t>(Target::RegistersPerSM / Registers, 1,
                                     C.BlocksPerSM) *
                 T.Multiprocessors;
  // The blocks of a cluster need no second kernel.
  if (Tiles * 2 <= Slots && C.Splits == 1)
    for (int64_t Cluster :
         powersOfTwo(2, std::min<int64_t>(T.MaxCluster, Steps))) {
      C.Cluster = Cluster;
      Found.add(C);
    }
  C.Cluster = 1;
  if (!Model.MaySplit || !Loops.canSplit())
    return;
  for (int64_t Blocks : {Wave / 2, Wave, 4 * Slots})
    if (int64_t Splits = llvm::alignDown(std::min(Blocks / Tiles, Steps),
                                         C.AlignmentClasses);
        Splits > C.Splits) {
      C.Splits = Splits;
      Found.add(C);
    }
}

/// Returns the inputs that have all factors and are worth a copy in shared
/// memory, because they are kept or can be prefetched.
SmallVector<ValueId> StorageSearch::cacheableInputs() const {
  std::vector<bool> Kept = findKeptTensors(F, Loops);
  SmallVector<ValueId> Inputs;
  for (const Access &A : Loops.Accesses) {
    bool Wanted = Loops.LateReductions ? !Loops.Roles[A.Tensor].Recomputed
                                       : Kept[A.Tensor];
    if (!A.IsStore && Wanted && !llvm::is_contained(Inputs, A.Tensor) &&
        isSameSet(Loops.Ids.factors(A.Tensor), Loops.Order))
      Inputs.push_back(A.Tensor);
  }
  return Inputs;
}

/// Where the lanes run across the rows, a vector is narrow to stay within a
/// head or to have few states. Returns the wider vector in which the block can
/// copy its strip to shared memory, or 0 if there is none.
int64_t StorageSearch::copyWidth(const Tiling &C) {
  if (C.AlongInner || C.Crosswise || C.Pitch || C.Vector == Model.Widest ||
      C.outerStep() * Model.extent(C.Head) % Model.Widest)
    return 0;
  FactorList Strip = joined(C.Outer, C.Head);
  for (const Access &A : Loops.Accesses)
    if (!A.IsStore && llvm::is_contained(C.Cached, A.Tensor) &&
        Model.width(A, Strip, Model.Widest) < Model.Widest)
      return 0;
  return Model.Widest;
}

/// Tries tilings in which a block or a cluster keeps whole rows on chip.
void StorageSearch::keep(Tiling C) {
  constexpr int64_t MinShare = 24 * 1024, MaxPerStep = 32;
  // Holding a row takes a bound on its length, which an open symbol lacks.
  if (Model.Sizes.isOpen(Loops.extent(C.Inner)))
    return;
  int64_t Length = Model.extent(C.Inner) + C.innerSlack();
  if (!Loops.extent(C.Inner).isConstant())
    Length = C.Bound = std::max<int64_t>(nextPowerOfTwo(Length), 8);
  int64_t Vectors = divideCeil(Length, C.innerVector());
  int64_t Rows = C.AlongInner ? 1 : C.OuterThreads * C.outerVector();

  SmallVector<ValueId> Cached = cacheableInputs();
  int64_t TileBytes = 0;
  for (ValueId V : Cached)
    TileBytes += sizeOf(F[V].Type) * Length * Model.extent(C.Head) * Rows;
  // If there are rows for every multiprocessor, only rows that are too large
  // for one block need a cluster.
  bool FillsGPU = !C.Persistent && TileBytes &&
                  Model.extent(C.Outer) >= Rows * T.Multiprocessors;

  bool MayCluster = C.block() >= 128 && !Loops.Scans;
  for (int64_t Cluster : powersOfTwo(1, MayCluster ? T.MaxCluster : 1)) {
    int64_t Each = divideCeil(Vectors, C.InnerThreads * Cluster);
    bool LeavesBlockIdle = divideCeil(Vectors, C.InnerThreads * Each) < Cluster;
    if (LeavesBlockIdle ||
        (Cluster > 1 && FillsGPU && TileBytes < MinShare * Cluster))
      continue;
    Tiling Held = C;
    Held.Cluster = Cluster;
    Held.InnerUnroll = Each;
    if (C.Persistent) {
      Held.Cached = Cached;
      persist(Held);
      continue;
    }
    Found.add(Held);
    Held.Keep = Tiling::Shared;
    Held.Cached = Cached;
    Held.CopyWidth = copyWidth(Held);
    for (int64_t Unroll : {2, 4, 8}) {
      Held.InnerUnroll = Unroll * (C.Vector > 2 ? 1 : 4);
      if (!Cached.empty() && !Loops.Scans && Each >= 2 * Held.InnerUnroll &&
          Held.InnerUnroll * C.Vector <= MaxPerStep && C.OuterUnroll == 1)
        Found.add(Held);
    }
  }
}

void weft::searchRowStorage(Candidates &Found, Tiling C) {
  StorageSearch Search{Found};
  const Frame &Loops = Search.Loops;
  if (!holdsRows(Loops))
    return Search.stream(C);
  Search.keep(C);
  // Reading a row twice would see what an update in place has written, and a
  // scan cannot be computed again.
  bool InPlace = llvm::any_of(Loops.Accesses, [&](const Access &A) {
    return Found.Model.Buffers[A.Tensor].InPlace &&
           Loops.Roles[A.Tensor].HasInner;
  });
  C.Keep = Tiling::Nowhere;
  if (!C.Persistent && !InPlace && !Loops.Scans && C.OuterUnroll == 1 &&
      (C.block() == 512 || Found.empty()))
    Search.stream(C);
}

/// Tries blocks that loop over the rows. Each thread keeps the same columns, so
/// it can hold their totals in registers, as the gradient of a norm needs. A
/// second kernel combines the blocks' totals.
void StorageSearch::persist(Tiling C) {
  int64_t Tiles =
      divideCeil(Model.extent(C.Outer), C.OuterThreads * C.OuterUnroll);
  int64_t Usable = multiprocessorsFor(C.Cluster, T, Model.K);
  for (Tiling::KeepTy Keep : {Tiling::Computed, Tiling::Shared}) {
    C.Keep = Keep;
    // An estimate with the fewest blocks tells how many fit a multiprocessor.
    C.Persistent = 2;
    if ((Keep == Tiling::Shared && !Loops.KeepsRows) || !Found.add(C))
      continue;
    int64_t Most = C.BlocksPerSM;
    for (int64_t Blocks :
         {Usable / 4, Usable, Usable * (Most / 2), Usable * Most})
      if (int64_t Clusters = std::min(Blocks / C.Cluster, Tiles);
          Clusters > C.Persistent) {
        C.Persistent = Clusters;
        Found.add(C);
      }
  }
}
