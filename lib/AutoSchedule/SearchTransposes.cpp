//===- SearchTransposes.cpp - Tilings for layouts that conflict -----------===//
// Most of the bytes are contiguous along a tile's outer side. The accesses that
// are contiguous along its inner side are staged through shared memory.
#include "Search.h"

using namespace weft;

/// If a tile spans a whole side, its rows lie end to end in memory. A short
/// side is always taken whole, and a middling one may be if tiles would not
/// divide it.
constexpr int64_t ShortSide = 48, MiddlingSide = 288;
constexpr int64_t LineBytes = 128;

namespace {
struct TransposeSearch {
  Candidates &Found;
  CostModel &Model = Found.Model;
  const Frame &Loops = Model.Loops;

  bool mustTranspose(const Access &A) const {
    return canStage(Model, A) && Loops.conflicts(A);
  }
  FactorList contiguousFactors(const Access &A) const;
  SmallVector<int64_t> tileSides(const FactorList &Side) const;
  void stageAlong(Tiling &C, const FactorList &Along, Factor X);
  int64_t widestDirect(const FactorList &Along, Factor X);
  void chooseTileVectors(Tiling &C, const FactorList &Run);
  void fitPadding(Tiling &C, int64_t Lanes, int64_t Side) const;
  void chooseLine(Tiling &C, const Access &Lead) const;
  void alignTile(Tiling C, const Access &Lead);
  void flatTiles();
  void crosswiseRows(Tiling C);
};
} // namespace

/// Returns enough of the innermost factors of \p A for the side of a tile.
FactorList TransposeSearch::contiguousFactors(const Access &A) const {
  constexpr int64_t Side = 64;
  FactorList Run;
  for (auto [X, Stride] : llvm::reverse(A.Strides)) {
    int64_t Length = Model.extent(Run);
    if (X == Loops.Order.back() || Stride != Length)
      break;
    // A factor that continues the run in both layouts can save a partial tile.
    if (Length >= Side &&
        (Length % Side == 0 ||
         llvm::find(Loops.Order, Run[0]) - llvm::find(Loops.Order, X) != 1))
      break;
    Run.insert(Run.begin(), X);
  }
  return Run;
}

SmallVector<int64_t> TransposeSearch::tileSides(const FactorList &Side) const {
  int64_t Length = Model.extent(Side);
  if (Loops.extent(Side).isConstant() && Length <= ShortSide)
    return {Length};
  SmallVector<int64_t> Sides =
      powersOfTwo(32, std::clamp<int64_t>(nextPowerOfTwo(Length), 32, 2048));
  if (Loops.extent(Side).isConstant() && Length <= MiddlingSide && Length % 32)
    Sides.push_back(Length);
  return Sides;
}

/// Stages the accesses that are contiguous along \p X, in vectors that walk
/// \p Along.
void TransposeSearch::stageAlong(Tiling &C, const FactorList &Along, Factor X) {
  C.Staged.clear();
  for (const Access &A : Loops.Accesses)
    if (mustTranspose(A) && A.Strides.back().first == X)
      stage(Loops, C, A,
            std::max<int64_t>(Model.width(A, Along, fullVector(A)), 1));
}

/// Returns the vector with which the large accesses that are not staged can
/// walk \p Along.
int64_t TransposeSearch::widestDirect(const FactorList &Along, Factor X) {
  int64_t Vector = Model.Widest;
  for (const Access &A : Loops.Accesses) {
    if (!Loops.isLarge(A) || (mustTranspose(A) && A.Strides.back().first == X))
      continue;
    int64_t Width = Model.width(A, Along, fullVector(A));
    if (Width && Width < fullVector(A))
      Vector = std::min(Vector, Width);
  }
  return Vector;
}

/// Stages the accesses that conflict, and finds the width of all vectors.
/// \p Run is the contiguous part of the outer side.
void TransposeSearch::chooseTileVectors(Tiling &C, const FactorList &Run) {
  FactorList AlongInner =
      C.InnerTile == Model.extent(C.Inner) ? joined(C.Outer, C.Inner) : C.Inner;
  FactorList AlongOuter =
      C.OuterTile == Model.extent(Run) ? joined(C.Inner, Run) : C.Outer;
  stageAlong(C, AlongInner, C.Inner.back());
  C.Vector = widestDirect(AlongOuter, C.Inner.back());
}

/// Padding puts the \p Lanes that read across a tile's \p Side in different
/// banks. The copies must not be wider than that padding.
void TransposeSearch::fitPadding(Tiling &C, int64_t Lanes, int64_t Side) const {
  for (Tiling::StagedAccess &S : C.Staged) {
    const Access &A = Loops.Accesses[S.Access];
    if (!A.IsStore && Side * A.ElementBytes * C.Vector % 64 == 0)
      S.Width =
          std::clamp<int64_t>(LineBytes / Lanes / A.ElementBytes, 1, S.Width);
  }
}

/// Lets a warp cover one cache line of the outer side, which needs padding of
/// just one vector.
void TransposeSearch::chooseLine(Tiling &C, const Access &Lead) const {
  int64_t Lanes = std::clamp<int64_t>(
      LineBytes / (C.Vector * Lead.ElementBytes), 8, Target::WarpSize);
  C.Line = Lanes * C.Vector;
  if (C.OuterTile % C.Line)
    C.Line = C.OuterTile;
  else
    fitPadding(C, Lanes, C.InnerTile);
}

/// Stores that fill part of a sector are slow. If a tile's rows start within a
/// sector, this shifts each among the lanes, so that only its two ends are such
/// stores.
void TransposeSearch::alignTile(Tiling C, const Access &Lead) {
  constexpr int64_t MinSlots = 64, MaxEach = 36;
  auto Store = llvm::find_if(Loops.Accesses, [&](const Access &A) {
    return A.IsStore && Loops.isLarge(A) && A.stride(C.Outer.back()) == 1;
  });
  if (Store == Loops.Accesses.end())
    return;
  // In a batch of matrices, the stored rows of one follow those of another.
  while (!isDense(Model, *Store, C.Outer)) {
    auto Lower = [&](Factor X) {
      return Store->stride(X) < Store->stride(C.Outer[0]);
    };
    C.Inner.insert(llvm::find_if(C.Inner, Lower), C.Outer[0]);
    C.Outer.erase(C.Outer.begin());
  }
  if (!isDense(Model, *Store, C.Inner) || Model.Bytes < ManyBytes ||
      C.OuterTile < MinSlots || C.OuterTile >= Model.extent(C.Outer) ||
      !llvm::isPowerOf2_64(C.OuterTile) ||
      C.OuterTile * C.InnerTile > MaxEach * C.block())
    return;
  C.Pitch = pitchOf(Loops, *Store, C.Inner.back());
  C.Alignment = Target::SectorBytes / Store->ElementBytes;
  if (!C.Pitch->isUniform() || C.Pitch->divisor() % C.Alignment == 0)
    return;
  int64_t Slots = C.OuterTile;
  // A warp's request has at most one line.
  for (int64_t Vector : powersOfTwo(1, std::max<int64_t>(C.Alignment / 8, 1))) {
    C.Vector = Vector;
    C.OuterTile = Slots;
    chooseLine(C, Lead);
    C.OuterUnroll = divideCeil(Slots * C.InnerTile, C.block() * Vector);
    C.OuterTile -= C.Alignment;
    Found.add(C);
  }
}

void TransposeSearch::flatTiles() {
  auto Lead = llvm::find_if(Loops.Accesses,
                            [&](const Access &A) { return mustTranspose(A); });
  if (Lead == Loops.Accesses.end())
    return;
  Tiling C{
      .Inner = contiguousFactors(*Lead), .Transposes = true, .Crosswise = true};
  C.Outer = without(Loops.Order, C.Inner);
  FactorList Run = inside(Loops.Order, C.Inner);
  int64_t Narrowest = Model.Widest;
  for (const Access &A : Loops.Accesses)
    if (Loops.isLarge(A))
      Narrowest = std::min(Narrowest, fullVector(A));
  for (int64_t OuterTile : tileSides(Run))
    for (int64_t InnerTile : tileSides(C.Inner))
      for (int64_t Threads : {256, 128}) {
        int64_t Elements = OuterTile * InnerTile;
        bool CouldGrow = Elements < Model.extent(Loops.Order) &&
                         std::max(OuterTile, InnerTile) > ShortSide;
        if (Elements > 66 * Threads || (Elements < 4 * Threads && CouldGrow))
          continue;
        C.OuterTile = OuterTile;
        C.InnerTile = InnerTile;
        C.OuterThreads = Threads;
        chooseTileVectors(C, Run);
        // A vector of the narrowest type would leave gaps in a wider one's
        // requests.
        for (int64_t Vector : {std::min(C.Vector, Narrowest), C.Vector}) {
          Tiling With = C;
          With.Vector = Vector;
          chooseLine(With, *Lead);
          With.OuterUnroll = divideCeil(Elements, Threads * Vector);
          Found.add(With);
          if (Vector == C.Vector) {
            alignTile(With, *Lead);
            break;
          }
        }
      }
}

/// A reduction whose layouts conflict gets a tile like that of a transpose,
/// with a few lanes along one axis and enough of the other axis for the staged
/// accesses.
void TransposeSearch::crosswiseRows(Tiling C) {
  auto IsCrosswise = [&](const Access &A) {
    return mustTranspose(A) &&
           Loops.isOuter(A.Strides.back().first) == C.AlongInner;
  };
  auto Lead = llvm::find_if(Loops.Accesses, IsCrosswise);
  if (Lead == Loops.Accesses.end() || Loops.Scans ||
      Loops.References.size() > 1 || !C.Head.empty() || !C.Pieces.empty())
    return;
  // No other access depends on the order within this axis.
  FactorList &Across = C.AlongInner ? C.Outer : C.Inner;
  std::ranges::stable_sort(Across, std::greater(), [&](Factor X) {
    return uint64_t(Lead->stride(X) - 1);
  });
  C.Crosswise = true;
  int64_t Widest = widestDirect(C.along(), Across.back());
  for (int64_t Vector : powersOfTwo(std::max<int64_t>(Widest / 2, 1), Widest))
    for (int64_t Lanes : powersOfTwo(4, 64))
      for (int64_t Block : {128, 256, 512})
        for (int64_t Unroll : powersOfTwo(1, C.AlongInner ? 4 : 1)) {
          int64_t Side = Block / Lanes * Unroll;
          if (Side < 8 || Side > nextPowerOfTwo(std::max<int64_t>(
                                     Model.extent(Across), 32)))
            continue;
          C.Vector = Vector;
          C.InnerThreads = C.AlongInner ? Lanes : Block / Lanes;
          C.OuterThreads = Block / C.InnerThreads;
          C.OuterUnroll = Unroll;
          stageAlong(C, Across, Across.back());
          for (Tiling::StagedAccess &S : C.Staged)
            S.Width = std::min(S.Width, Side);
          fitPadding(C, std::min<int64_t>(Lanes, Target::WarpSize), Side);
          searchRowStorage(Found, C);
        }
}

void weft::searchTransposes(Candidates &Found) {
  TransposeSearch{Found}.flatTiles();
}

void weft::searchCrosswiseRows(Candidates &Found, Tiling C) {
  TransposeSearch{Found}.crosswiseRows(std::move(C));
}
