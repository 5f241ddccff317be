//===- TileReductions.cpp - Tilings for reductions and scans --------------===//
// A row is what one result is reduced over. The choices come in this order: the
// vector, the threads, where the row waits, and the blocks.
#include "Enumerator.h"
#include "llvm/Support/MathExtras.h"
#include <numeric>

using namespace weft;
using llvm::divideCeil;

/// The length to tile for. A symbolic row that stays on chip gets a bound.
int64_t Enumerator::rowLength(const Tiling &C) const {
  Expr Length = Loops.extent(C.Inner);
  return Length.isConstant() || !holdsRows()
             ? Sizes.extentHint(Length)
             : nextPowerOfTwo(Sizes.extentHint(Length));
}

/// The largest access that moves along the innermost factor.
const Frame::Access &Enumerator::leadingAccess() const {
  auto Weight = [&](const Access &A) {
    return std::pair(!Loops.Order.empty() && A.stride(Loops.Order.back()),
                     A.Bytes);
  };
  return *llvm::max_element(
      Loops.Accesses, [&](auto &A, auto &B) { return Weight(A) < Weight(B); });
}

/// Narrow loads can be cut out of aligned vectors, but stores cannot.
bool Enumerator::canCutOut(const Tiling &C, const Access &Lead) const {
  return !C.AlongInner && C.Vector == Model.Widest && Lead.ElementBytes <= 2 &&
         llvm::none_of(Loops.Accesses, [&](const Access &A) {
           return A.IsStore && Loops.isLarge(A);
         });
}

/// Shifts the vector's axis at each step of the other, so that the vectors are
/// aligned in \p Lead. False if that cannot work or pay.
bool Enumerator::alignRows(Tiling &C, const Access &Lead) const {
  constexpr int64_t MinVectors = 32;
  const FactorList &Along = C.AlongInner ? C.Inner : C.Outer,
                   &Across = C.AlongInner ? C.Outer : C.Inner;
  int64_t Length = C.AlongInner ? rowLength(C) : Model.extent(C.Outer);
  if (Along.empty() || Across.empty() || !C.Pieces.empty() || Loops.Scans ||
      Length < MinVectors * Model.Widest || Model.Bytes < ManyBytes ||
      Lead.stride(Along.back()) != 1 || !isDense(Lead, Along) ||
      Options.AlignmentOf(F.Origin[Lead.Tensor]) < Target::VectorBytes)
    return false;
  C.Pitch = pitchOf(Lead, Across.back());
  C.Alignment = C.Vector;
  if (!C.Pitch->isUniform())
    return false;
  if (C.AlongInner && !C.Resident)
    return C.Vector == Model.Widest;
  // Narrower vectors have fewer phases, which a few large clusters may need.
  C.Phases = C.Vector / std::gcd(C.Vector, C.Pitch->divisor());
  bool Joins = C.AlongInner || (Options.MaySplit && Loops.canSplit() &&
                                C.Vector == Model.Widest);
  return Joins && C.Phases > 1 && Loops.extent(Along).isConstant() &&
         isDense(Lead, Across);
}

void Enumerator::reductions(Tiling C) {
  const Access &Lead = leadingAccess();
  auto Continue = [&](const Tiling &With) {
    With.AlongInner ? lanesAlongRows(With) : lanesAcrossRows(With);
  };
  for (int64_t Vector : vectors()) {
    C.Vector = Vector;
    if (!C.Head.empty()) {
      C.HeadThreads = Model.extent(C.Head) / Vector;
      if (Model.extent(C.Head) % Vector == 0)
        Continue(C);
      continue;
    }
    int64_t Most =
        std::min<int64_t>(Vector, Target::VectorBytes / Lead.ElementBytes);
    bool Aligned =
        Vector == 1 ||
        Model.width(Lead, C.AlongInner ? C.Inner : C.Outer, Most) >= Most;
    if (Aligned || canCutOut(C, Lead))
      Continue(C);
    if (Tiling Shifted = C; !Aligned && alignRows(Shifted, Lead))
      Continue(Shifted);
  }
}

void Enumerator::lanesAcrossRows(Tiling C) {
  constexpr int64_t MaxLanes = 256, MaxTiny = 4;
  int64_t Across =
      divideCeil(Model.extent(C.Outer) + C.outerSlack(), C.outerVector());
  SmallVector<int64_t> Lanes =
      powersOfTwo(1, std::min(nextPowerOfTwo(Across), MaxLanes));
  // Exactly the innermost outer factor, so that a warp reads on into the next
  // element of the rows.
  int64_t Run =
      divideCeil(Model.extent(ArrayRef(C.Outer).take_back(1)) + C.outerSlack(),
                 C.outerVector());
  if (Run < MaxLanes && !llvm::is_contained(Lanes, Run))
    Lanes.push_back(Run);
  for (int64_t Threads : Lanes)
    for (int64_t Block : {128, 256, 512}) {
      int64_t Wide = Threads * C.HeadThreads;
      // The power of two that comes nearest to filling the block.
      int64_t Deep = nextPowerOfTwo(divideCeil(Block, Wide) * 3 / 4 + 1);
      C.OuterThreads = Threads;
      C.InnerThreads = std::min<int64_t>(
          {Deep, nextPowerOfTwo(rowLength(C)),
           Loops.Scans ? Target::WarpSize : Target::MaxBlock});
      // A thread with tiny rows to itself takes several.
      bool Tiny = C.InnerThreads == 1 && rowLength(C) <= MaxTiny;
      for (int64_t Unroll : powersOfTwo(1, Tiny ? 8 : 1)) {
        C.OuterUnroll = Unroll;
        if (C.block() * 3 > Block || Block == 128)
          placeRows(C);
      }
    }
}

void Enumerator::lanesAlongRows(Tiling C) {
  int64_t Rows = Model.extent(C.Outer);
  int64_t Along = divideCeil(
      rowLength(C) + (Loops.extent(C.Inner).isConstant() ? C.innerSlack() : 0),
      C.Vector);
  SmallVector<int64_t> Lanes = powersOfTwo(
      Along > 1024 ? 64 : std::max<int64_t>(nextPowerOfTwo(Along) / 32, 1),
      std::min<int64_t>(nextPowerOfTwo(Along), C.Resident ? 1024 : 512));
  // Whole warps that leave few lanes idle, in one block or a cluster.
  for (int64_t Each : {2, 3, 4, 6, 8, 12, 16})
    for (int64_t Blocks : {1, 8}) {
      int64_t Threads =
          llvm::alignTo(divideCeil(Along, Each * Blocks), Target::WarpSize);
      if (holdsRows() && Threads <= 640 && Threads > (Blocks > 1 ? 128 : 32) &&
          !llvm::is_contained(Lanes, Threads))
        Lanes.push_back(Threads);
    }
  SmallVector<Factor> Sharing;
  if (Loops.Persistent && !C.Resident && !C.Pitch)
    Sharing = sharingFactors(C);

  for (int64_t Threads : Lanes)
    for (int64_t Block : {128, 256}) {
      int64_t MostRows = C.Outer.empty() ? 1
                                         : std::max(nextPowerOfTwo(Rows),
                                                    Target::WarpSize / Threads);
      C.InnerThreads = Threads;
      C.OuterThreads = std::clamp<int64_t>(Block / Threads, 1, MostRows);
      if (Block > 128 && C.OuterThreads == std::max<int64_t>(128 / Threads, 1))
        continue;
      // Resident blocks halve their exchanges with two rows at a time.
      int64_t Most = Along <= 2 * Threads ? 8 : C.Resident ? 2 : 1;
      for (int64_t Unroll : powersOfTwo(1, Rows > 1 ? Most : 1)) {
        C.OuterUnroll = Unroll;
        C.Reuse.reset();
        placeRows(C);
        for (Factor X : Sharing)
          if (Unroll > 1 && Unroll <= Model.extent(X) && X != C.Outer.front()) {
            C.Reuse = X;
            placeRows(C);
          }
      }
    }
}

void Enumerator::chooseRowGap(Tiling &C) const {
  auto Passes = [&](int64_t Gap) {
    C.RowGap = Gap;
    double Sum = 0;
    for (const Tiling::Stage &S : C.Staged)
      Sum += Model.bankPasses(C, Loops.Accesses[S.Access].ElementBytes);
    return Sum;
  };
  SmallVector<int64_t> Gaps =
      powersOfTwo(1, C.block() / Target::WarpSize * C.OuterUnroll);
  C.RowGap = *std::ranges::min_element(Gaps, {}, Passes);
}

/// Rows too short or too odd for vectors of their own pass through shared
/// memory, to and from vectors that run across them.
void Enumerator::shortRows(Tiling C) {
  // Longer rows gain only if they are narrow and stay on chip, and no column
  // totals take the registers.
  int64_t MaxLength =
      Model.Widest > 4 && Loops.Persistent && !C.Resident ? 1280 : 512;
  Expr Length = Loops.extent(C.Inner);
  if (!C.AlongInner || !C.Pieces.empty() || !Length.isConstant() ||
      Length.constant() > MaxLength || Length.constant() % Model.Widest == 0 ||
      C.Outer.empty() || Loops.References.size() > 1 || Loops.Scans ||
      Model.Bytes < ManyBytes)
    return;
  FactorList All = C.Outer;
  All.append(C.Inner);
  for (const Access &A : Loops.Accesses) {
    int64_t Most = Target::VectorBytes / A.ElementBytes;
    if (canStage(A) && A.Strides.size() == All.size() &&
        Model.width(A, All, Most) == Most)
      stage(C, A, Most);
  }
  if (C.Staged.empty())
    return;
  int64_t MaxThreads =
      std::max<int64_t>(nextPowerOfTwo(Length.constant()) / 32, 16);
  for (int64_t Threads : powersOfTwo(1, MaxThreads))
    for (int64_t Block : {128, 256})
      for (int64_t Unroll : powersOfTwo(1, 8)) {
        C.InnerThreads = Threads;
        C.InnerUnroll = divideCeil(Length.constant(), Threads);
        C.OuterThreads = Block / Threads;
        C.OuterUnroll = Unroll;
        if (C.OuterThreads * Unroll % Model.Widest)
          continue;
        chooseRowGap(C);
        if (C.Resident)
          resident(C);
        else
          add(C);
      }
}

void Enumerator::placeRows(Tiling C) {
  if (!holdsRows())
    return streamed(C);
  kept(C);
  // Reading a row twice would see what an update in place has written.
  bool InPlace = llvm::any_of(Loops.Accesses, [&](const Access &A) {
    return Options.IsInPlace(F.Origin[A.Tensor]) &&
           Loops.Roles[A.Tensor].HasInner;
  });
  C.Keep = Tiling::Nowhere;
  if (!C.Resident && !InPlace && C.OuterUnroll == 1 &&
      (C.block() == 512 || Found.empty()))
    streamed(C);
}

/// The inner axis goes by in a serial loop.
void Enumerator::streamed(Tiling C) {
  int64_t Vectors =
      divideCeil(Model.extent(C.Inner), C.innerVector()) + (C.innerSlack() > 0);
  int64_t Each = divideCeil(Vectors, C.InnerThreads);
  int64_t Tiles = divideCeil(Model.extent(C.Outer) + C.outerSlack(),
                             C.OuterThreads * C.OuterUnroll * C.outerVector());
  C.Splits = C.Phases;
  for (int64_t Unroll : powersOfTwo(
           1, std::min<int64_t>(nextPowerOfTwo(Each), C.Vector > 2 ? 8 : 16))) {
    C.InnerUnroll = std::min(Unroll, Each);
    if (add(C) && !Loops.Scans && (Unroll > 1 || Each <= 8))
      spreadOverBlocks(C, Tiles, divideCeil(Each, C.InnerUnroll));
  }
}

/// Where \p Tiles of the outer axis do not fill the GPU, several blocks divide
/// the \p Steps of the serial loop among them.
void Enumerator::spreadOverBlocks(Tiling C, int64_t Tiles, int64_t Steps) {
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
      add(C);
    }
  C.Cluster = 1;
  if (!Options.MaySplit || !Loops.canSplit())
    return;
  for (int64_t Blocks : {Wave / 2, Wave, 4 * Slots})
    if (int64_t Splits =
            llvm::alignDown(std::min(Blocks / Tiles, Steps), C.Phases);
        Splits > C.Splits) {
      C.Splits = Splits;
      add(C);
    }
}

/// The inputs that have all factors, and are worth a copy in shared memory:
/// because they are \p Kept, or to be prefetched.
SmallVector<ValueId>
Enumerator::cacheableInputs(const std::vector<bool> &Kept) const {
  SmallVector<ValueId> Inputs;
  for (const Access &A : Loops.Accesses) {
    FactorList Own = Loops.Ids.factors(A.Tensor);
    bool Wanted = Loops.LateReductions ? !Loops.Roles[A.Tensor].Recomputed
                                       : Kept[A.Tensor];
    if (!A.IsStore && Wanted && !llvm::is_contained(Inputs, A.Tensor) &&
        std::ranges::is_permutation(Own, Loops.Order))
      Inputs.push_back(A.Tensor);
  }
  return Inputs;
}

/// Where the lanes run across the rows, a vector is narrow to stay within a
/// head or to have few states. The block's strip can be copied in wider ones. 0
/// if it cannot.
int64_t Enumerator::copyWidth(const Tiling &C) {
  if (C.AlongInner || C.Turns || C.Pitch || C.Vector == Model.Widest ||
      C.outerStep() * Model.extent(C.Head) % Model.Widest)
    return 0;
  FactorList Strip = C.Outer;
  Strip.append(C.Head);
  for (const Access &A : Loops.Accesses)
    if (!A.IsStore && llvm::is_contained(C.Cached, A.Tensor) &&
        Model.width(A, Strip, Model.Widest) < Model.Widest)
      return 0;
  return Model.Widest;
}

/// A block or a cluster holds the inner axis.
void Enumerator::kept(Tiling C) {
  constexpr int64_t MinShare = 24 * 1024, MinPacked = 24, MaxInStep = 32;
  // Holding a row takes a bound on its length, which an open symbol lacks.
  if (Sizes.isOpen(Loops.extent(C.Inner)))
    return;
  int64_t Length = Model.extent(C.Inner) + C.innerSlack();
  if (!Loops.extent(C.Inner).isConstant())
    Length = C.Bound = std::max<int64_t>(nextPowerOfTwo(Length), 8);
  int64_t Vectors = divideCeil(Length, C.innerVector());
  int64_t Rows = C.AlongInner ? 1 : C.OuterThreads * C.outerVector();

  std::vector<bool> Kept = findKeptTensors(F, Loops);
  SmallVector<ValueId> Cached = cacheableInputs(Kept);
  int64_t TileBytes = 0;
  for (ValueId V : Cached)
    TileBytes += sizeOf(F[V].Type) * Length * Model.extent(C.Head) * Rows;
  bool Narrow = llvm::any_of(Loops.Accesses, [&](const Access &A) {
    return !A.IsStore && Kept[A.Tensor] && F[A.Tensor].Type == DType::BF16;
  });
  // With rows for every multiprocessor, a cluster is only for what does not
  // fit.
  bool FillsGPU = !C.Resident && TileBytes &&
                  Model.extent(C.Outer) >= Rows * T.Multiprocessors;

  for (int64_t Cluster : powersOfTwo(1, C.block() >= 128 ? T.MaxCluster : 1)) {
    int64_t Each = divideCeil(Vectors, C.InnerThreads * Cluster);
    bool LeavesBlockIdle = divideCeil(Vectors, C.InnerThreads * Each) < Cluster;
    if (LeavesBlockIdle ||
        (Cluster > 1 && FillsGPU && TileBytes < MinShare * Cluster))
      continue;
    Tiling Held = C;
    Held.Cluster = Cluster;
    Held.InnerUnroll = Each;
    if (C.Resident) {
      Held.Cached = Cached;
      divideColumns(Held, Length);
      continue;
    }
    add(Held);
    Held.Keep = Tiling::Loaded;
    if (Narrow && Each * C.Vector >= MinPacked)
      add(Held);
    Held.Keep = Tiling::Shared;
    Held.Cached = Cached;
    Held.CopyWidth = copyWidth(Held);
    for (int64_t Unroll : {2, 4, 8}) {
      Held.InnerUnroll = Unroll * (C.Vector > 2 ? 1 : 4);
      if (!Cached.empty() && Each >= 2 * Held.InnerUnroll &&
          Held.InnerUnroll * C.Vector <= MaxInStep && C.OuterUnroll == 1)
        add(Held);
    }
  }
}
