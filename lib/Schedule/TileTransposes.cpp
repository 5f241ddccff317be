//===- TileTransposes.cpp - Tilings for layouts that conflict -------------===//
// The outer side of a tile is contiguous in most of the bytes. The accesses
// that are contiguous along its inner side pass through shared memory.
#include "Enumerator.h"
#include "llvm/Support/MathExtras.h"

using namespace weft;

/// A side that is taken whole continues into the other side in memory. A short
/// one always is, and a middling one may be if tiles would not divide it.
constexpr int64_t ShortSide = 48, MiddlingSide = 288;

/// Whether \p A is contiguous along another factor than the loops' innermost.
bool Enumerator::conflicts(const Access &A) const {
  Factor Innermost = Loops.Order.back();
  return canStage(A) && A.stride(Innermost) * A.ElementBytes > 4 &&
         A.Strides.back().first != Innermost && A.Strides.back().second == 1;
}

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
  C.Staged.clear();
  C.Vector = Model.Widest;
  for (const Access &A : Loops.Accesses) {
    int64_t Most = Target::VectorBytes / A.ElementBytes;
    if (conflicts(A) && A.Strides.back().first == C.Inner.back()) {
      stage(C, A, std::max<int64_t>(Model.width(A, AlongInner, Most), 1));
      continue;
    }
    int64_t Width = Model.width(A, AlongOuter, Most);
    if (Model.isLarge(A) && Width && Width < Most)
      C.Vector = std::min(C.Vector, Width);
  }
}

/// A line of 128 bytes lets padding of one vector put all lanes in different
/// banks. The copies must not be wider than that padding.
void Enumerator::chooseLine(Tiling &C, const Access &Lead) const {
  constexpr int64_t LineBytes = 128;
  int64_t Lanes = std::clamp<int64_t>(
      LineBytes / (C.Vector * Lead.ElementBytes), 8, Target::WarpSize);
  C.Line = Lanes * C.Vector;
  if (C.OuterTile % C.Line) {
    C.Line = C.OuterTile;
    return;
  }
  for (Tiling::Stage &S : C.Staged) {
    const Access &A = Loops.Accesses[S.Access];
    if (!A.IsStore && C.InnerTile * A.ElementBytes * C.Vector % 64 == 0)
      S.Width =
          std::clamp<int64_t>(LineBytes / Lanes / A.ElementBytes, 1, S.Width);
  }
}

/// Stores that fill part of a sector are slow. Where the rows of a tile start
/// off one, each is shifted among the lanes, which leaves only its two ends.
void Enumerator::alignTile(Tiling C, const Access &Lead) {
  constexpr int64_t MinSlots = 64, MaxEach = 36;
  auto Store = llvm::find_if(Loops.Accesses, [&](const Access &A) {
    return A.IsStore && Model.isLarge(A) && A.stride(C.Outer.back()) == 1;
  });
  if (Store == Loops.Accesses.end() || !isDense(*Store, C.Outer) ||
      !isDense(*Store, C.Inner) || Model.Bytes < ManyBytes ||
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
  auto Lead = llvm::find_if(Loops.Accesses, [&](const Access &A) {
    return !Loops.Order.empty() && conflicts(A);
  });
  if (Lead == Loops.Accesses.end())
    return;
  Tiling C{.Inner = contiguousFactors(*Lead), .Transposes = true};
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
    if (Model.isLarge(A))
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
