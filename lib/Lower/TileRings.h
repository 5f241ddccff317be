//===- TileRings.h - The operands of staged instructions ------------------===//
#ifndef WEFT_LIB_LOWER_TILERINGS_H
#define WEFT_LIB_LOWER_TILERINGS_H

#include "GlobalMemory.h"
#include "SharedStorage.h"
#include "weft/IdModel/Boxes.h"

namespace weft::lower {
/// Brings tiles to shared memory ahead of their use.
///
/// A tile belongs to the innermost loop that it changes with. Each such loop
/// has a ring of stages, and each of its iterations one stage with all its
/// tiles. The iterations are counted across the loops around it, so fetching
/// runs on into the next round of those.
///
/// For an asynchronous instruction the TMA fills a ring, and mbarriers guard
/// its stages. For any other, all threads copy, and wait at the block's
/// barrier.
class TileRings : AttemptContext {
public:
  TileRings(const AttemptContext &Context, SharedStorage &Storage,
            GlobalMemory &Global)
      : AttemptContext(Context), Storage(Storage), Global(Global) {}

  /// Waits for the left or the right tile of the sum \p V at \p At. There is
  /// none unless that operand is made of boxes of a tensor in memory.
  std::optional<ir::SharedTile> read(ValueId V, bool Right, PointId At);
  /// This lane's part of one \p Slice of 16 rows or columns of such a tile,
  /// from \p First on, as ir::Mma takes it.
  State load(ValueId V, const ir::SharedTile &From, bool Right,
             const Expr &First, int64_t Slice);
  /// So many instructions of the innermost loop go on into the next iteration.
  void leaveRunning(unsigned Count) { Running += Count; }
  /// This is the pass `take_turns`. Two warpgroups that start together would
  /// both multiply, and then both leave the tensor cores idle. So only one at a
  /// time does the work between two products of a loop. If that work takes
  /// longer than the products, a turn is \p Brief and ends at the first
  /// exchange.
  void awaitTurn(bool Brief);
  void passTurn();
  void noteExchange() {
    if (TurnIsBrief)
      passTurn();
  }
  bool TookTurns = false;
  /// Ends the innermost open scope, and refills its ring.
  void finishBody();

private:
  /// The boxes of one tile, each with the bytes of the tile that lie before it.
  struct Layout {
    ValueId Tensor;
    int64_t Lines = 0, Bytes = 0;
    std::vector<std::pair<Box, int64_t>> Boxes = {};
    bool operator==(const Layout &) const = default;
  };
  /// One tile for all warpgroups, or one for each.
  using Tiles = SmallVector<Layout, 2>;
  struct Ring {
    int64_t Stages;
    bool IsAsync;
    /// The iteration, how many there are, and the first of the mbarriers.
    Expr Round, Rounds, MBarriers;
    /// The boxes of the current iteration or this thread's copies of them, and
    /// where each set of them starts.
    ir::Fetch Current = {};
    std::vector<ir::Copy> Copies = {};
    std::vector<std::pair<Tiles, Expr>> Held = {};

    Expr full(const Expr &At) const { return MBarriers + At % Stages * 8; }
    Expr empty(const Expr &At) const { return full(At) + Stages * 8; }
  };
  SharedStorage &Storage;
  GlobalMemory &Global;
  std::map<size_t, Ring> Rings; ///< By the depth of their scope.
  unsigned Running = 0;
  /// While a warpgroup has the turn, the other's mbarrier and the scope's
  /// depth.
  std::optional<std::pair<Expr, size_t>> Turn;
  bool TurnIsBrief = false;

  SourceElement elementOf(ValueId V, bool Right, PointId At, int64_t Group,
                          const Expr &Across, const Expr &Along);
  std::optional<Layout> layOut(ValueId V, bool Right, PointId At,
                               int64_t Group);
  size_t depthOf(const Tiles &Wanted) const;
  int64_t widthOf(ValueId V, bool Right) const;
  Ring &ringAt(size_t Depth, ValueId V);
  unsigned bufferOfTile(const Layout &Tile);
  ir::Fetch::Box describe(const Layout &Tile, const Box &One);
  Expr hold(Ring &R, const Tiles &Wanted);
  ir::Step inRound(ir::Step S, const Ring &R, const Expr &Round) const;
  ir::Step fetch(const Ring &R, const Expr &Round) const;

  // Without the TMA: CopiedTiles.cpp.
  void addCopies(Ring &R, const Layout &Tile, const Box &One, const Expr &To);
  void refillByCopies(const Ring &R);
};
} // namespace weft::lower

#endif // WEFT_LIB_LOWER_TILERINGS_H
