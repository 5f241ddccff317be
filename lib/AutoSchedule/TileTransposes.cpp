//===- TileTransposes.cpp - Tilings for layouts that conflict -------------===//
// The outer side of a tile is contiguous in most of the bytes. The accesses
// that are contiguous along its inner side pass through shared memory.
#include "Enumerator.h"
#include "llvm/Support/MathExtras.h"

using namespace weft;

/// A side that is taken whole continues into the other side in memory. A short
/// one always is, and a middling one may be if tiles would not divide it.
constexpr int64_t ShortSide = 48, MiddlingSide = 288;
constexpr int64_t LineBytes = 128;

/// The innermost factors of \p A, enough of them for the side of a tile.
FactorList Enumerator::contiguousFactors(const Access &A) const {
  constexpr int64_t Side = 64;
  FactorList Run;
  for (auto [X, Stride] : llvm::reverse(A.Strides)) {
    int64_t Length = Model.extent(Run);
    if (X == Loops.Order.back() || Stride != Length)
      break;
    // Whatever continues the run in both layouts saves a ragged tile.
    if (Length >= Side &&
        (Length % Side == 0 ||
         llvm::find(Loops.Order, Run[0]) - llvm::find(Loops.Order, X) != 1))
      break;
    Run.insert(Run.begin(), X);
  }
  return Run;
}

SmallVector<int64_t> Enumerator::tileSides(const FactorList &Side) const {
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
void Enumerator::stageAlong(Tiling &C, const FactorList &Along, Factor X) {
  C.Staged.clear();
  for (const Access &A : Loops.Accesses)
    if (mustTurn(A) && A.Strides.back().first == X)
      stage(
          C, A,
          std::max<int64_t>(
              Model.width(A, Along, Target::VectorBytes / A.ElementBytes), 1));
}

/// The vector with which the other large accesses can walk \p Along.
int64_t Enumerator::widestDirect(const FactorList &Along, Factor X) {
  int64_t Vector = Model.Widest;
  for (const Access &A : Loops.Accesses) {
    if (!Loops.isLarge(A) || (mustTurn(A) && A.Strides.back().first == X))
      continue;
    int64_t Most = Target::VectorBytes / A.ElementBytes,
            Width = Model.width(A, Along, Most);
    if (Width && Width < Most)
      Vector = std::min(Vector, Width);
  }
  return Vector;
}

/// Stages the accesses that conflict, and finds the width of all vectors.
/// \p Run is what is contiguous of the outer side.
void Enumerator::chooseTileVectors(Tiling &C, const FactorList &Run) {
  auto Both = [](FactorList First, const FactorList &Second) {
    First.append(Second);
    return First;
  };
  FactorList AlongInner =
      C.InnerTile == Model.extent(C.Inner) ? Both(C.Outer, C.Inner) : C.Inner;
  FactorList AlongOuter =
      C.OuterTile == Model.extent(Run) ? Both(C.Inner, Run) : C.Outer;
  stageAlong(C, AlongInner, C.Inner.back());
  C.Vector = widestDirect(AlongOuter, C.Inner.back());
}

/// Padding puts the \p Lanes that read across a tile's \p Side in different
/// banks. The copies must not be wider than that padding.
void Enumerator::fitPadding(Tiling &C, int64_t Lanes, int64_t Side) const {
  for (Tiling::Stage &S : C.Staged) {
    const Access &A = Loops.Accesses[S.Access];
    if (!A.IsStore && Side * A.ElementBytes * C.Vector % 64 == 0)
      S.Width =
          std::clamp<int64_t>(LineBytes / Lanes / A.ElementBytes, 1, S.Width);
  }
}

/// A line of 128 bytes needs padding of just one vector.
void Enumerator::chooseLine(Tiling &C, const Access &Lead) const {
  int64_t Lanes = std::clamp<int64_t>(
      LineBytes / (C.Vector * Lead.ElementBytes), 8, Target::WarpSize);
  C.Line = Lanes * C.Vector;
  if (C.OuterTile % C.Line)
    C.Line = C.OuterTile;
  else
    fitPadding(C, Lanes, C.InnerTile);
}

/// Stores that fill part of a sector are slow. Where the rows of a tile start
/// off one, each is shifted among the lanes, which leaves only its two ends.
void Enumerator::alignTile(Tiling C, const Access &Lead) {
  constexpr int64_t MinSlots = 64, MaxEach = 36;
  auto Store = llvm::find_if(Loops.Accesses, [&](const Access &A) {
    return A.IsStore && Loops.isLarge(A) && A.stride(C.Outer.back()) == 1;
  });
  if (Store == Loops.Accesses.end())
    return;
  // In a batch of matrices, the stored rows of one follow those of another.
  while (!isDense(*Store, C.Outer)) {
    auto Lower = [&](Factor X) {
      return Store->stride(X) < Store->stride(C.Outer[0]);
    };
    C.Inner.insert(llvm::find_if(C.Inner, Lower), C.Outer[0]);
    C.Outer.erase(C.Outer.begin());
  }
  if (!isDense(*Store, C.Inner) || Model.Bytes < ManyBytes ||
      C.OuterTile < MinSlots || C.OuterTile >= Model.extent(C.Outer) ||
      !llvm::isPowerOf2_64(C.OuterTile) ||
      C.OuterTile * C.InnerTile > MaxEach * C.block())
    return;
  C.Pitch = pitchOf(*Store, C.Inner.back());
  C.Alignment = Target::SectorBytes / Store->ElementBytes;
  if (!C.Pitch->isUniform() || C.Pitch->divisor() % C.Alignment == 0)
    return;
  int64_t Slots = C.OuterTile;
  // A warp's request has at most one line.
  for (int64_t Vector : powersOfTwo(1, std::max<int64_t>(C.Alignment / 8, 1))) {
    C.Vector = Vector;
    C.OuterTile = Slots;
    chooseLine(C, Lead);
    C.OuterUnroll = llvm::divideCeil(Slots * C.InnerTile, C.block() * Vector);
    C.OuterTile -= C.Alignment;
    add(C);
  }
}

void Enumerator::transposes() {
  auto Lead = llvm::find_if(Loops.Accesses,
                            [&](const Access &A) { return mustTurn(A); });
  if (Lead == Loops.Accesses.end())
    return;
  Tiling C{
      .Inner = contiguousFactors(*Lead), .Transposes = true, .Turns = true};
  FactorList Run;
  for (Factor X : Loops.Order) {
    if (llvm::is_contained(C.Inner, X)) {
      Run.clear();
      continue;
    }
    C.Outer.push_back(X);
    Run.push_back(X);
  }
  int64_t Narrowest = Model.Widest;
  for (const Access &A : Loops.Accesses)
    if (Loops.isLarge(A))
      Narrowest =
          std::min<int64_t>(Narrowest, Target::VectorBytes / A.ElementBytes);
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
          With.OuterUnroll = llvm::divideCeil(Elements, Threads * Vector);
          add(With);
          if (Vector == C.Vector) {
            alignTile(With, *Lead);
            break;
          }
        }
      }
}

/// A reduction whose layouts conflict has the tile of a transpose: a few lanes
/// along one axis, and enough of the other for the staged accesses.
void Enumerator::turnedRows(Tiling C) {
  auto Turns = [&](const Access &A) {
    return mustTurn(A) && Loops.isOuter(A.Strides.back().first) == C.AlongInner;
  };
  auto Turned = llvm::find_if(Loops.Accesses, Turns);
  if (Turned == Loops.Accesses.end() || Loops.Scans ||
      Loops.References.size() > 1 || !C.Head.empty() || !C.Pieces.empty())
    return;
  // No other access depends on the order within this axis.
  FactorList &Across = C.AlongInner ? C.Outer : C.Inner;
  llvm::stable_sort(Across, [&](Factor X, Factor Y) {
    return uint64_t(Turned->stride(X) - 1) > uint64_t(Turned->stride(Y) - 1);
  });
  C.Turns = true;
  int64_t Widest =
      widestDirect(C.AlongInner ? C.Inner : C.Outer, Across.back());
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
          for (Tiling::Stage &S : C.Staged)
            S.Width = std::min(S.Width, Side);
          fitPadding(C, std::min<int64_t>(Lanes, Target::WarpSize), Side);
          placeRows(C);
        }
}
