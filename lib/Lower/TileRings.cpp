//===- TileRings.cpp - The operands of staged instructions ----------------===//
#include "TileRings.h"

using namespace weft;
using namespace weft::lower;
using Tile = MatrixInstruction;

constexpr int64_t GroupThreads = 4 * Target::WarpSize;
/// Stands for the stage in the boxes of a ring.
constexpr unsigned StageId = ir::ThreadId - 1;

/// The element of an operand at these positions in the tile of the warpgroup
/// \p Group.
SourceElement TileRings::elementOf(ValueId V, bool Right, PointId At,
                                   int64_t Group, const Expr &Across,
                                   const Expr &Along) {
  const LoopDomain &Domain = P.domain(V);
  Shape Row = unflatten(Right ? 0 : Across, {4, 2, Tile::RowLanes}),
        Column =
            unflatten(Right ? Across : 0, {Tile::MaxStaged, Tile::ColumnLanes,
                                           tileExtent(V, LoopGraph::Pairs), 2});
  const Point &Here =
      Points[Points.moved(At, {Row[0], Column[0], Column[2], Row[2], Column[1],
                               Row[1], Column[3], Along})];
  // A box may be wider than its tile, and a loop of one iteration cannot say
  // so.
  Expr Pair = Domain.loops().end()[-int(LoopGraph::Pair)].variable(),
       Beyond =
           tileExtent(V, LoopGraph::Runs) > 1
               ? 0
               : Column[0] * Tile::Columns * tileExtent(V, LoopGraph::Pairs);
  Shape Root = llvm::map_to_vector<4>(Domain.index(), [&](const Expr &I) {
    Expr Own = Domain.inLoops(I), Step = Here.evaluate(Own.substitute(Pair, 1) -
                                                       Own.substitute(Pair, 0));
    return (Here.evaluate(I) + Beyond * Step)
        .substitute(Thread, Group * GroupThreads);
  });
  ValueId Product = F[V].Operands[0],
          Operand = F[Product].Operands[loopsOf(V).LeftOperand != Right];
  // The leading axes of a partial result are not the product's.
  size_t Leading = F[V].Offsets.size();
  SourceElement E =
      findSource(F.Nodes, Operand, Shape(ArrayRef(Root).drop_front(Leading)));

  // An idle point must give 0 if it is summed, and must stay in the tensor.
  Shape Free = llvm::map_to_vector<4>(
      llvm::enumerate(F[Product].Extents),
      [](auto Axis) { return Expr::variable(Axis.index(), Axis.value() + 1); });
  Shape Used = findSource(F.Nodes, Operand, Free).Index;
  for (auto [Axis, Extent] : llvm::enumerate(F[Product].Extents))
    if (llvm::is_contained(F[V].Axes, int64_t(Axis + Leading)) ||
        llvm::any_of(Used,
                     [&](const Expr &I) { return I.mentions(Free[Axis]); }))
      E.Bounds.push_back({Root[Axis + Leading], Extent});
  return E;
}

int64_t TileRings::widthOf(ValueId V, bool Right) const {
  return Right ? Tile::Columns * tileExtent(V, LoopGraph::Pairs) *
                     tileExtent(V, LoopGraph::Runs)
               : 4 * Tile::Rows;
}

std::optional<TileRings::Layout> TileRings::layOut(ValueId V, bool Right,
                                                   PointId At, int64_t Group) {
  DType Type = P.Tensors[V].Instruction->Operands;
  Layout Result{elementOf(V, Right, At, Group, 0, 0).Tensor};
  if (F[Result.Tensor].Opcode != Op::Input || F[Result.Tensor].Type != Type)
    return std::nullopt;
  auto Find = [&](int64_t First, int64_t Size, int64_t Depth) {
    return Box::find(elementOf(V, Right, At, Group, Box::across(Size) + First,
                               Box::along(Depth)),
                     K.S.strides(F.Origin[Result.Tensor]), Type, Size, Depth);
  };
  int64_t Line = Tile::LineBytes / sizeOf(Type),
          Depth = tileExtent(V, LoopGraph::Depth), Width = widthOf(V, Right);
  std::optional<Box> Small = Find(0, Tile::Columns, Tile::Depth);
  if (!Small)
    return std::nullopt;

  // Boxes are as large as they can be, since one thread starts them all.
  bool Transposed = Small->Transposed;
  int64_t Slabs = llvm::divideCeil(Transposed ? Width : Depth, Line),
          Slab = (Transposed ? Depth : Width) * Tile::LineBytes;
  Result.Bytes = Slabs * Slab;
  for (int64_t Size = Transposed ? Line : Width & -Width;
       Size >= (Transposed ? Line : Tile::Columns); Size /= 2) {
    Result.Lines = Transposed ? Depth : Size;
    Result.Boxes.clear();
    int64_t First = 0;
    for (; First < Width; First += Size) {
      std::optional<Box> One =
          Find(First, Size, Transposed ? Depth : Slabs * Line);
      if (!One || One->Transposed != Transposed)
        break;
      int64_t Offset =
          Transposed ? First / Line * Slab : First * Tile::LineBytes;
      for (int64_t I = 0; I < (Transposed ? 1 : Slabs); ++I) {
        Result.Boxes.push_back({*One, Offset + I * Slab});
        One->Start[0] = One->Start[0] + Line;
      }
    }
    if (First >= Width)
      return Result;
  }
  return std::nullopt;
}

size_t TileRings::depthOf(const Tiles &Wanted) const {
  Shape All;
  for (const Layout &One : Wanted)
    for (const Box &Own : llvm::make_first_range(One.Boxes)) {
      All.append({Own.Start[0], Own.Start[1], Own.Rest});
      llvm::append_range(All, llvm::make_first_range(Own.Bounds));
    }
  size_t Depth = B.scopes().size() - 1;
  while (Depth && llvm::none_of(All, [&](const Expr &E) {
           return E.mentions(B.scopes()[Depth].Variable);
         }))
    --Depth;
  return Depth;
}

/// Opens the ring if it is new, and waits for its current stage.
TileRings::Ring &TileRings::ringAt(size_t Depth, ValueId V) {
  int64_t Stages = P.Tensors[V].Stages;
  bool IsAsync = P.Tensors[V].Instruction->IsAsync;
  if (auto Open = Rings.find(Depth); Open != Rings.end()) {
    if (Open->second.IsAsync != IsAsync)
      B.fail(
          V,
          "shares a loop with a product whose tiles are staged in another way");
    return Open->second;
  }
  auto [Round, Rounds] = B.countRounds(Depth);
  Ring &R = Rings[Depth] = {Stages, IsAsync, Round, Rounds};
  // A whole inner loop hides the fetch for an outer one.
  R.Stages = std::clamp<int64_t>(
      R.Rounds.max(), 1,
      Depth + 1 < B.scopes().size() ? std::min<int64_t>(Stages, 2) : Stages);
  if (!IsAsync)
    return R;
  R.MBarriers = Storage.allocate(2 * R.Stages, DType::I64) * 8;
  for (int64_t Stage = 0; Stage < R.Stages; ++Stage) {
    Storage.addMBarrier(R.full(Stage));
    Storage.addMBarrier(R.empty(Stage), K.Code.Threads / Target::WarpSize);
  }
  B.addEffect(ir::AwaitRound{R.full(R.Round), R.Round / R.Stages % 2});
  return R;
}

unsigned TileRings::bufferOfTile(const Layout &Tile) {
  // This counts as a load, which an update of the tensor would race with.
  Element Any{Shape(F[Tile.Tensor].rank(), Expr::unknown(~0u)), 0, 0,
              Predicate()};
  return Global.source(Tile.Tensor, Any).Buffer;
}

ir::Fetch::Box TileRings::describe(const Layout &Tile, const Box &One) {
  const ir::Parameter &Buffer = K.Code.Parameters[bufferOfTile(Tile)];
  int64_t Size = sizeOf(F[Tile.Tensor].Type),
          Step = One.Rest == 0 ? Target::VectorBytes : One.Rest.divisor();
  Shape Words = {One.Extents[0], One.Extents[1],
                 One.Rest == 0 ? 1 : ceilDiv(Buffer.Size, Step)};
  if (Buffer.Alignment < Target::VectorBytes ||
      (One.Rest != 0 && Buffer.Size == 0))
    B.fail(Tile.Tensor,
           "is staged, so it needs positive strides and an address "
           "that is a multiple of 16 bytes");
  for (const Expr &Extent : Words)
    if (K.Code.WideIndices && K.S.sizes().boundOf(Extent) > INT32_MAX)
      B.fail(Tile.Tensor, "is staged, but may have 2^31 lines or more");
  Words.append({One.Stride * Size, Step * Size, Size, Tile.Lines});

  std::pair Map(K.BufferOf[F.Origin[Tile.Tensor]], Words);
  unsigned Index = llvm::find(K.TensorMaps, Map) - K.TensorMaps.begin();
  if (Index == K.TensorMaps.size())
    K.TensorMaps.push_back(Map);
  MaybePredicate Inside = Predicate();
  for (const auto &[At, Extent] : One.Bounds)
    requireBelow(Inside, At, Extent);
  return {Index,
          {One.Start[0], One.Start[1], *exactDiv(One.Rest, Step)},
          ir::orNever(Inside)};
}

/// Where \p Wanted starts in the current stage of \p R.
Expr TileRings::hold(Ring &R, const Tiles &Wanted) {
  for (const auto &[Have, Start] : R.Held)
    if (Have == Wanted)
      return Start;
  int64_t Bytes = Wanted[0].Bytes * Wanted.size();
  Expr First = Storage.allocate(Bytes * R.Stages, DType::U8, Tile::BlockBytes);
  for (auto [Group, One] : llvm::enumerate(Wanted))
    for (const auto &[Own, Offset] : One.Boxes) {
      Expr To =
          First + Expr::unknown(StageId) * Bytes + Group * One.Bytes + Offset;
      if (R.IsAsync)
        R.Current.Boxes.emplace_back(describe(One, Own)).To = To;
      else
        addCopies(R, One, Own, To);
    }
  R.Current.Bytes += Bytes;
  return R.Held.emplace_back(Wanted, First + R.Round % R.Stages * Bytes).second;
}

std::optional<ir::SharedTile> TileRings::read(ValueId V, bool Right,
                                              PointId At) {
  Tiles Wanted;
  for (int64_t Group = 0; Group < K.Code.Threads / GroupThreads; ++Group)
    if (std::optional<Layout> One = layOut(V, Right, At, Group))
      Wanted.push_back(std::move(*One));
    else
      return std::nullopt;
  bool Transposed = Wanted[0].Boxes[0].first.Transposed;
  for (const Layout &One : Wanted)
    if (One.Boxes[0].first.Transposed != Transposed)
      return std::nullopt;
  if (llvm::all_equal(Wanted))
    Wanted.pop_back_n(Wanted.size() - 1);
  Expr Start = hold(ringAt(depthOf(Wanted), V), Wanted);
  return {{Start + Thread / GroupThreads % Wanted.size() * Wanted[0].Bytes,
           Transposed}};
}

/// The step \p S of the current iteration, for the iteration \p Round.
ir::Step TileRings::inRound(ir::Step S, const Ring &R,
                            const Expr &Round) const {
  auto Open = llvm::drop_begin(B.scopes());
  Shape Digits =
      llvm::map_to_vector<4>(Open, [](auto &L) { return L.Count - L.Start; });
  if (!Digits.empty())
    Digits = unflatten(Round, Digits);
  S.forEachExpr([&](Expr &E, bool) {
    E = E.substitute([&](const Atom &A) -> std::optional<Expr> {
      for (auto [Loop, Digit] : llvm::zip_equal(Open, Digits))
        if (Loop.Variable.asAtom() && Loop.Variable.asAtom()->Hash == A.Hash)
          return Loop.Start + Digit;
      if (A.Kind == Atom::Variable && A.Id == StageId)
        return Round % R.Stages;
      return std::nullopt;
    });
  });
  return S;
}

/// Fills the stage of the iteration \p Round, once its last readers are done.
ir::Step TileRings::fetch(const Ring &R, const Expr &Round) const {
  ir::Step S = inRound({R.Current}, R, Round);
  ir::Fetch &Own = *S.as<ir::Fetch>();
  Own.When = ir::orNever(only(Condition::less(Round, R.Rounds)));
  Own.Full = R.full(Round);
  Own.Empty = R.empty(Round);
  // A new mbarrier lets a wait for the round before its first pass.
  Own.Parity = (Round / R.Stages + 1) % 2;
  return S;
}

void TileRings::awaitTurn(bool Brief) {
  size_t Depth = B.scopes().size() - 1;
  if (Turn || !Depth || K.Code.Threads != 2 * GroupThreads ||
      !K.Code.runs(ir::Pass::TakeTurns))
    return;
  Expr First = Storage.allocate(2, DType::I64) * 8,
       Group = Thread / GroupThreads;
  for (unsigned Offset : {0, 8})
    Storage.addMBarrier(First + Offset, GroupThreads / Target::WarpSize);
  B.addEffect(ir::AwaitRound{First + Group * 8,
                             (B.countRounds(Depth).first + 1 - Group) % 2});
  Turn = {First + 8 - Group * 8, Depth};
  TookTurns = true;
  TurnIsBrief = Brief;
}

void TileRings::passTurn() {
  if (Turn && Turn->second == B.scopes().size() - 1)
    B.addEffect(ir::Release{std::exchange(Turn, std::nullopt)->first});
}

void TileRings::finishBody() {
  size_t Depth = B.scopes().size() - 1;
  passTurn();
  auto Open = Rings.find(Depth);
  bool Lags = Running && Open != Rings.end() && Open->second.Stages > 1;
  if (unsigned Count = std::exchange(Running, 0))
    B.addEffect(ir::AwaitSums{Lags ? Count : 0});
  if (Open == Rings.end())
    return;
  Ring R = std::move(Rings.extract(Open).mapped());
  if (!R.IsAsync)
    return refillByCopies(R);
  if (Depth)
    B.addEffect(ir::Release{
        R.empty(R.Round - Lags),
        Lags ? ir::orNever(only(Condition::less(0, R.Round))) : Predicate()});
  for (int64_t Round = 0; Round + 1 < R.Stages; ++Round)
    B.insert(fetch(R, Round), 0, /*AtStart=*/false);
  // The stage of the iteration before is refilled late, so that no warp waits
  // for another, unless the next iteration needs it.
  ir::Step Next = fetch(R, R.Round + R.Stages - 1);
  if (Lags || R.Stages > 2)
    B.add(std::move(Next));
  else
    B.insert(std::move(Next), Depth, /*AtStart=*/true);
}
