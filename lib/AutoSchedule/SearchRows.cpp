//===- SearchRows.cpp - Tilings for reductions and scans ------------------===//
// The choices come in this order: the vector, the threads, where the row waits,
// and the blocks.
#include "Search.h"
#include <numeric>

using namespace weft;

/// The length to tile for. A symbolic row that stays on chip gets a bound.
static int64_t rowLength(const TilingProblem &P, const Tiling &C) {
  Expr Length = P.Loops.extent(C.Inner);
  return Length.isConstant() || !holdsRows(P.Loops)
             ? P.Sizes.extentHint(Length)
             : nextPowerOfTwo(P.Sizes.extentHint(Length));
}

/// The largest access that moves along the innermost factor.
static const Access &leadingAccess(const Frame &Loops) {
  auto Weight = [&](const Access &A) {
    return std::pair(!Loops.Order.empty() && A.stride(Loops.Order.back()),
                     A.Bytes);
  };
  return *std::ranges::max_element(Loops.Accesses, {}, Weight);
}

namespace {
/// Chooses the vector and the threads.
struct ThreadSearch {
  Candidates &Found;
  CostModel &Model = Found.Model;
  const Frame &Loops = Model.Loops;
  const Access &Lead = leadingAccess(Loops);

  bool canCutOut(const Tiling &C) const;
  void chooseVector(Tiling C);
  void lanesAcrossRows(Tiling C);
  void lanesAlongRows(Tiling C);
  void chooseRowGap(Tiling &C) const;
  void stageShortRows(Tiling C);
};
} // namespace

/// Misaligned loads of narrow elements can be cut out of aligned vectors, but
/// stores cannot.
bool ThreadSearch::canCutOut(const Tiling &C) const {
  return !C.AlongInner && C.Vector == Model.Widest && Lead.ElementBytes <= 2 &&
         llvm::none_of(Loops.Accesses, [&](const Access &A) {
           return A.IsStore && Loops.isLarge(A);
         });
}

/// Shifts the vector's axis at each step of the other axis, so that the vectors
/// of \p Lead are aligned. Returns false if that cannot work or pay.
static bool alignRows(const CostModel &Model, Tiling &C, const Access &Lead) {
  const Frame &Loops = Model.Loops;
  constexpr int64_t MinVectors = 32;
  const FactorList &Along = C.along(), &Across = C.across();
  int64_t Length = C.AlongInner ? rowLength(Model, C) : Model.extent(C.Outer);
  if (C.Persistent || C.Vector != Model.Widest || Along.empty() ||
      Across.empty() || !C.Pieces.empty() || Loops.Scans ||
      Length < MinVectors * Model.Widest || Model.Bytes < ManyBytes ||
      Lead.stride(Along.back()) != 1 || !isDense(Model, Lead, Along) ||
      Model.Buffers[Lead.Tensor].Alignment < Target::VectorBytes)
    return false;
  C.Pitch = pitchOf(Loops, Lead, Across.back());
  C.Alignment = C.Vector;
  if (!C.Pitch->isUniform())
    return false;
  if (C.AlongInner)
    return true;
  C.AlignmentClasses = C.Vector / std::gcd(C.Vector, C.Pitch->divisor());
  return Model.MaySplit && Loops.canSplit() && C.AlignmentClasses > 1 &&
         Loops.extent(Along).isConstant() && isDense(Model, Lead, Across);
}

void ThreadSearch::chooseVector(Tiling C) {
  auto Continue = [&](const Tiling &With) {
    With.AlongInner ? lanesAlongRows(With) : lanesAcrossRows(With);
  };
  for (int64_t Vector = Model.Widest; Vector; Vector /= 2) {
    C.Vector = Vector;
    if (!C.Head.empty()) {
      C.HeadThreads = Model.extent(C.Head) / Vector;
      if (Model.extent(C.Head) % Vector == 0)
        Continue(C);
      continue;
    }
    int64_t Most = std::min(Vector, fullVector(Lead));
    bool Aligned = Vector == 1 || Model.width(Lead, C.along(), Most) >= Most;
    if (Aligned || canCutOut(C))
      Continue(C);
    if (Tiling Shifted = C; !Aligned && alignRows(Model, Shifted, Lead))
      Continue(Shifted);
  }
}

void ThreadSearch::lanesAcrossRows(Tiling C) {
  constexpr int64_t MaxLanes = 256;
  int64_t Across =
      divideCeil(Model.extent(C.Outer) + C.outerSlack(), C.outerVector());
  SmallVector<int64_t> Lanes =
      powersOfTwo(1, std::min(nextPowerOfTwo(Across), MaxLanes));
  // If the lanes cover exactly the innermost outer factor, a warp reads on
  // contiguously into the next element of the rows.
  int64_t Run =
      divideCeil(Model.extent(ArrayRef(C.Outer).take_back(1)) + C.outerSlack(),
                 C.outerVector());
  if (Run < MaxLanes && !llvm::is_contained(Lanes, Run))
    Lanes.push_back(Run);
  for (int64_t Threads : Lanes)
    for (int64_t Block : {128, 256, 512}) {
      int64_t Wide = Threads * C.HeadThreads;
      // This is the power of two that comes nearest to filling the block.
      int64_t Deep = nextPowerOfTwo(divideCeil(Block, Wide) * 3 / 4 + 1);
      C.OuterThreads = Threads;
      C.InnerThreads = std::min<int64_t>(
          {Deep, nextPowerOfTwo(rowLength(Model, C)),
           Loops.Scans ? Target::WarpSize : Target::MaxBlock});
      if (C.block() * 3 > Block || Block == 128)
        searchRowStorage(Found, C);
    }
}

void ThreadSearch::lanesAlongRows(Tiling C) {
  int64_t Rows = Model.extent(C.Outer);
  int64_t Along =
      divideCeil(rowLength(Model, C) +
                     (Loops.extent(C.Inner).isConstant() ? C.innerSlack() : 0),
                 C.Vector);
  SmallVector<int64_t> Lanes = powersOfTwo(
      Along > 1024 ? 64 : std::max<int64_t>(nextPowerOfTwo(Along) / 32, 1),
      std::min<int64_t>(nextPowerOfTwo(Along), C.Persistent ? 1024 : 512));
  // Other numbers of whole warps may leave fewer lanes idle, in one block or in
  // a cluster of eight.
  for (int64_t Each : {2, 3, 4, 6, 8, 12, 16})
    for (int64_t Blocks : {1, 8}) {
      int64_t Threads =
          llvm::alignTo(divideCeil(Along, Each * Blocks), Target::WarpSize);
      if (holdsRows(Loops) && Threads <= 640 &&
          Threads > (Blocks > 1 ? 128 : 32) &&
          !llvm::is_contained(Lanes, Threads))
        Lanes.push_back(Threads);
    }
  FactorList Reusable;
  if (Loops.KeepsRows && !C.Persistent && !C.Pitch)
    Reusable = reusableFactors(Loops, C);

  for (int64_t Threads : Lanes)
    for (int64_t Block : {128, 256}) {
      int64_t MostRows = C.Outer.empty() ? 1
                                         : std::max(nextPowerOfTwo(Rows),
                                                    Target::WarpSize / Threads);
      C.InnerThreads = Threads;
      C.OuterThreads = std::clamp<int64_t>(Block / Threads, 1, MostRows);
      if (Block > 128 && C.OuterThreads == std::max<int64_t>(128 / Threads, 1))
        continue;
      // Persistent blocks halve their exchanges by taking two rows at a time.
      int64_t Most = Along <= 2 * Threads ? 8 : C.Persistent ? 2 : 1;
      for (int64_t Unroll : powersOfTwo(1, Rows > 1 ? Most : 1)) {
        C.OuterUnroll = Unroll;
        C.Reuse.reset();
        searchRowStorage(Found, C);
        for (Factor X : Reusable)
          if (Unroll > 1 && Unroll <= Model.extent(X) && X != C.Outer.front()) {
            C.Reuse = X;
            searchRowStorage(Found, C);
          }
      }
    }
}

void ThreadSearch::chooseRowGap(Tiling &C) const {
  auto Passes = [&](int64_t Gap) {
    C.RowGap = Gap;
    double Sum = 0;
    for (const Tiling::StagedAccess &S : C.Staged)
      Sum += Model.bankPasses(C, Loops.Accesses[S.Access].ElementBytes);
    return Sum;
  };
  SmallVector<int64_t> Gaps =
      powersOfTwo(1, C.block() / Target::WarpSize * C.OuterUnroll);
  C.RowGap = *std::ranges::min_element(Gaps, {}, Passes);
}

/// Short rows that do not divide into vectors are staged. A block copies
/// several, end to end, in vectors that ignore where each row ends.
void ThreadSearch::stageShortRows(Tiling C) {
  // Longer rows gain only if their elements are narrow and they stay on chip.
  int64_t MaxLength = Model.Widest > 4 && Loops.KeepsRows ? 1280 : 512;
  Expr Length = Loops.extent(C.Inner);
  if (!C.AlongInner || C.Persistent || !C.Pieces.empty() ||
      !Length.isConstant() || Length.constant() > MaxLength ||
      Length.constant() % Model.Widest == 0 || C.Outer.empty() || Loops.Scans ||
      Model.Bytes < ManyBytes)
    return;
  FactorList All = joined(C.Outer, C.Inner);
  for (const Access &A : Loops.Accesses)
    if (canStage(Model, A) && A.Strides.size() == All.size() &&
        Model.width(A, All, fullVector(A)) == fullVector(A))
      stage(Loops, C, A, fullVector(A));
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
        Found.add(C);
      }
}

void weft::searchRows(Candidates &Found, Tiling C) {
  ThreadSearch Search{Found};
  Search.stageShortRows(C);
  Search.chooseVector(C);
  searchCrosswiseRows(Found, C);
}

std::vector<Tiling> weft::tileInFixedOrder(CostModel &Model) {
  constexpr int64_t Vector = 8, MaxThreads = 256, MaxUnroll = 4, Block = 128;
  const Frame &Loops = Model.Loops;
  // The order is that of the reduced axes, whatever their layout.
  SmallVector<FactorList> Orders;
  for (auto [V, N] : llvm::enumerate(Model.F.Nodes))
    if (N.Opcode == Op::Reduce || N.Opcode == Op::Scan)
      Orders.push_back(Loops.Ids.factors(V, N.Axes));
  // Single axes of one length get the same loops. Such are the partial results
  // that a second kernel combines.
  const FactorList &First = Loops.References[0].Inner;
  auto IsAlike = [&](const FactorList &Axes) {
    return Axes.size() == 1 && Loops.extent(Axes) == Loops.extent(First);
  };
  if (llvm::all_of(Orders, IsAlike) &&
      llvm::all_of(Loops.References, [&](auto &R) { return IsAlike(R.Inner); }))
    Orders[0] = First;
  else if (!llvm::all_equal(Orders) || Loops.References.size() > 1 ||
           First.size() != Orders[0].size())
    return {};

  Tiling C{.Outer = Loops.Outer, .Inner = Orders[0], .AlongInner = true};
  Expr Length = Loops.extent(C.Inner);
  // A symbolic length may have another hint in another compilation.
  int64_t Vectors =
      Length.isConstant() ? divideCeil(Length.constant(), Vector) : MaxThreads;
  C.Vector = Vectors > 1 ? Vector : 1;
  // Part of a warp would combine through memory where a whole one shuffles.
  C.InnerThreads = Vectors <= 2
                       ? 1
                       : std::clamp<int64_t>(nextPowerOfTwo(Vectors) / 2,
                                             Target::WarpSize, MaxThreads);
  C.InnerUnroll =
      Vectors > 1
          ? std::min<int64_t>(divideCeil(Vectors, C.InnerThreads), MaxUnroll)
          : Length.constant();
  C.OuterThreads = C.Outer.empty() ? 1 : divideCeil(Block, C.InnerThreads);
  if (Loops.KeepsRows && Length.max() > C.innerStep()) {
    C.Keep = Tiling::Nowhere;
    if (Loops.Scans ||
        llvm::any_of(Model.Buffers, [](auto &B) { return B.InPlace; }))
      return {};
  }
  Model.estimate(C);
  C.BlocksPerSM = std::max(C.BlocksPerSM, 1u);
  return {C};
}
