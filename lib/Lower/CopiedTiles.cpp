//===- CopiedTiles.cpp - Rings of tiles without the TMA -------------------===//
// The tiles have the TMA's lines and slabs. Each line's vectors are rotated by
// its number, so that eight lines meet in no bank.
#include "TileRings.h"

using namespace weft;
using namespace weft::lower;
using Tile = MatrixInstruction;

constexpr int64_t Vector = Target::VectorBytes,
                  InLine = Tile::LineBytes / Vector;

/// The first byte of the vector \p Which of the line \p Line of a slab.
static Expr byteOf(const Expr &Line, const Expr &Which) {
  return Line * Tile::LineBytes + (Which + Line) % InLine * Vector;
}

/// Deals the vectors of the box \p One, which goes to the byte \p To, to the
/// threads.
void TileRings::addCopies(Ring &R, const Layout &Tile, const Box &One,
                          const Expr &To) {
  DType Type = F[Tile.Tensor].Type;
  unsigned Buffer = bufferOfTile(Tile);
  int64_t Size = sizeOf(Type), Each = Vector / Size;
  for (int64_t First = 0; First < Tile.Lines;
       First += K.Code.Threads / InLine) {
    Expr Line = Thread / InLine + First, Across = One.Start[1] + Line,
         Target = *exactDiv(To + byteOf(Line, Thread % InLine), Size);
    MaybePredicate Fills = Predicate();
    requireBelow(Fills, Line, Tile.Lines);
    MaybePredicate Inside = Fills;
    requireBelow(Inside, Across, One.Extents[1]);
    for (const auto &[At, Extent] : One.Bounds)
      requireBelow(Inside, At, Extent);
    for (int64_t I = 0; I < Each; ++I) {
      Expr Along = One.Start[0] + Thread % InLine * Each + I;
      MaybePredicate Reads = Inside;
      requireBelow(Reads, Along, One.Extents[0]);
      R.Copies.push_back({{Buffer,
                           One.Rest + Across * One.Stride + Along,
                           {ir::orNever(Reads)}},
                          Target + I,
                          Type,
                          ir::orNever(Fills),
                          /*Zeroes=*/true});
    }
  }
}

/// Each iteration starts by waiting for its own stage. That barrier also shows
/// that all warps have left the stage before, which is refilled next.
void TileRings::refillByCopies(const Ring &R) {
  size_t Depth = B.scopes().size() - 1;
  auto Copy = [&](std::vector<ir::Step> &Steps, const Expr &Round) {
    for (const ir::Copy &One : R.Copies) {
      ir::Step S = inRound({One}, R, Round);
      ir::Copy &Own = *S.as<ir::Copy>();
      MaybePredicate Fills = Own.Fills, Reads = Own.From.Lanes[0];
      for (MaybePredicate *When : {&Fills, &Reads})
        require(*When, Condition::less(Round, R.Rounds));
      Own.Fills = ir::orNever(Fills);
      Own.From.Lanes = {ir::orNever(Reads)};
      if (Fills)
        Steps.push_back(std::move(S));
    }
  };
  // A wait commits the copies before it, so each round has a group of its own.
  // Other groups only make a wait longer.
  std::vector<ir::Step> Before, Start;
  for (int64_t Round = 0; Round + 1 < R.Stages; ++Round) {
    if (Round)
      Before.push_back({ir::AwaitCopies{unsigned(R.Stages)}});
    Copy(Before, Round);
  }
  if (R.Stages > 1)
    Start.push_back({ir::AwaitCopies{unsigned(R.Stages - 2)}});
  if (Depth)
    Start.push_back({ir::Barrier()});
  Copy(Start, R.Round + R.Stages - 1);
  if (R.Stages == 1)
    Start.insert(Start.end(), {{ir::AwaitCopies{0}}, {ir::Barrier()}});
  for (ir::Step &S : Before)
    B.insert(std::move(S), 0, /*AtStart=*/false);
  for (ir::Step &S : llvm::reverse(Start))
    B.insert(std::move(S), Depth, /*AtStart=*/true);
}

State TileRings::load(ValueId V, const ir::SharedTile &From, bool Right,
                      const Expr &First, int64_t Slice) {
  const Tile &Using = *P.Tensors[V].Instruction;
  int64_t Width = widthOf(V, Right);
  // The four matrices are two halves of the slice, for eight rows and for eight
  // more if there are any. They come in the order of mma's registers.
  Expr Line = Thread % 8, Half = Thread / (Right ? 8 : 16) % 2,
       Lower = Thread / (Right ? 16 : 8) % 2,
       Across = First.max() + 8 < Width ? First + Lower * 8 : First,
       Which = From.Transposed ? Across / 8 : Half + 2 * Slice;
  int64_t Lines = From.Transposed ? tileExtent(V, LoopGraph::Depth) : Width;
  Line = Line + (From.Transposed ? Half * 8 + Slice * Tile::Depth : Across);
  unsigned Count = Vector / sizeOf(Using.Operands);
  Value All = {B.add(
      {ir::LoadTiles{From.Start + Which / InLine * Lines * Tile::LineBytes +
                         byteOf(Line, Which),
                     From.Transposed},
       {{Using.Operands, Count}}})};
  return llvm::map_to_vector<3>(llvm::seq(Count), [&](unsigned I) {
    unsigned Each = Count / 4, Word = I / Each;
    Word = Right ? Word : Word / 2 + Word % 2 * 2;
    return B.add(ir::Extract{Word * Each + I % Each}, Using.Operands, All);
  });
}
