//===- StagedProducts.cpp - Sums of products of tiles in shared memory ----===//
// The sums of one instruction are consecutive points of their tensor, in the
// order of its registers.
#include "Collectives.h"

using namespace weft;
using namespace weft::lower;
using Tile = MatrixInstruction;

/// How many sums of \p V one instruction leaves with each thread.
int64_t Collectives::sumsPerThread(ValueId V) const {
  return Tile::Sums * tileExtent(V, LoopGraph::Pairs) *
         tileExtent(V, LoopGraph::Runs);
}

bool Collectives::checkStaged(ValueId V) {
  const LoopDomain &Domain = P.domain(V);
  StringRef Name = P.Tensors[V].Instruction->Name;
  if (!P.Tensors[V].Instruction->runsOn(K.T.SM))
    B.fail(V, "uses " + Name + ", which sm_" + Twine(K.T.SM) + " lacks");
  if (extentOf(V, LoopKind::Thread) != K.Code.Threads)
    B.fail(V, "uses " + Name + ", so its loops must have all " +
                  Twine(K.Code.Threads) + " threads of the block");
  // One instruction's sums cannot spill.
  constexpr int64_t OtherRegisters = 32;
  if (int64_t Needed = sumsPerThread(V) + OtherRegisters;
      P.Tensors[V].Instruction->IsAsync &&
      Needed * K.Code.Threads * std::max(K.Code.MinBlocks, 1u) >
          Target::RegistersPerSM)
    B.fail(V, "uses " + Name + ", so each thread needs " + Twine(Needed) +
                  " registers, and there are too many threads or min_blocks");
  // Boxes have zeros only past the end of an axis.
  Shape Index = Domain.index(), Extents = rootShape(F.Nodes, V);
  for (const Condition &Real : loopsOf(V).Reduced.Mask)
    if (Real.decide() != true && llvm::none_of(F[V].Axes, [&](int64_t Axis) {
          return Real ==
                 Condition::less(Domain.inLoops(Index[Axis]), Extents[Axis]);
        }))
      B.fail(V, "uses " + Name +
                    ", so only the outermost split of its depth may leave "
                    "iterations idle");
  return !B.Failure;
}

State Collectives::awaitSums(const State &Sums) {
  return B.addResults(
      {ir::AwaitSums{0}, {Sums.size(), {B.typeOf(Sums[0])}}, Sums});
}

/// Without a left tile, that operand is computed.
Collectives::TilePair Collectives::readTiles(ValueId V, PointId At) {
  std::optional<ir::SharedTile> Left = Tiles.read(V, /*Right=*/false, At),
                                Right = Tiles.read(V, /*Right=*/true, At);
  if (!Right)
    B.fail(V, "uses " + P.Tensors[V].Instruction->Name +
                  ", so its operand along the columns must lie in memory, in "
                  "contiguous lines at multiples of 16 bytes");
  return {Left, Right.value_or(ir::SharedTile{})};
}

/// Appends the elements of this lane's \p Word of the row g + 8 * \p Half.
void Collectives::appendLeftWord(State &To, ValueId V, PointId At, int64_t Half,
                                 int64_t Word) {
  int64_t Each = 4 / sizeOf(P.Tensors[V].Instruction->Operands);
  Expr Row = Points[At].Loops.end()[-int(LoopGraph::RowLane)],
       Column = Points[At].Loops.end()[-int(LoopGraph::ColumnLane)];
  for (int64_t I = 0; I < Each; ++I)
    To.push_back(tileElement(
        V, loopsOf(V).LeftOperand,
        Points.moved(At, {Row, 0, Half, 0,
                          (Word * Tile::ColumnLanes + Column) * Each + I})));
}

/// Adds the product of the tiles at each of \p At to its \p Sums, with each
/// warp loading its own operands. The products advance together, so that what
/// they share is loaded once and soon dead.
void Collectives::multiplyInWarps(ValueId V, ArrayRef<PointId> At,
                                  llvm::MutableArrayRef<State> Sums) {
  const Tile &Using = *P.Tensors[V].Instruction;
  auto Both =
      llvm::map_to_vector(At, [&](PointId One) { return readTiles(V, One); });
  int64_t Count = Sums[0].size() / Tile::Sums;
  for (int64_t Slice = 0;
       Slice * Using.depth() < tileExtent(V, LoopGraph::Depth) && !B.Failure;
       ++Slice) {
    SmallVector<State> Left(At.size());
    for (auto [Own, One, Shared] : llvm::zip_equal(Left, At, Both))
      if (Shared.first)
        Own = Tiles.load(V, *Shared.first, /*Right=*/false,
                         Thread / Target::WarpSize % Using.Warps * Tile::Rows,
                         Slice);
      else
        for (int64_t I = 0; I < 4; ++I)
          appendLeftWord(Own, V, One, I / 2, 2 * Slice + I % 2);
    for (int64_t First = 0; First < Count; First += 2) {
      State Right;
      for (auto [Which, Own] : llvm::enumerate(Sums)) {
        if (!Which || Both[Which].second != Both[Which - 1].second)
          Right = Tiles.load(V, Both[Which].second, /*Right=*/true,
                             First * Tile::Columns, Slice);
        for (int64_t Next = First; Next < std::min(First + 2, Count); ++Next) {
          auto Mine =
              llvm::MutableArrayRef(Own).slice(Next * Tile::Sums, Tile::Sums);
          ir::Step S{ir::Mma(), {Tile::Sums, {Using.sums()}}, Left[Which]};
          llvm::append_range(S.Operands,
                             ArrayRef(Right).slice(Next % 2 * Right.size() / 2,
                                                   Right.size() / 2));
          llvm::append_range(S.Operands, Mine);
          llvm::copy(B.addResults(std::move(S)), Mine.begin());
        }
      }
    }
  }
}

/// Adds the product of the tiles at \p At to \p Sums, which are 0 if there are
/// none. Clears \p Running if the instruction must end before its operands'
/// registers are used again.
State Collectives::startProduct(ValueId V, PointId At, const State &Sums,
                                bool &Running) {
  int64_t Depth = tileExtent(V, LoopGraph::Depth);
  size_t Count = sumsPerThread(V);
  const Tile &Using = *P.Tensors[V].Instruction;
  auto [Left, Right] = readTiles(V, At);
  ir::Step S{ir::Wgmma{Using.Operands, unsigned(Depth), Left, Right},
             {Count, {Using.sums()}},
             Sums};
  for (int64_t I = 0; !Left && I < 4 * Depth / Using.depth(); ++I)
    appendLeftWord(S.Operands, V, At, I % 2, I / 2);
  Running &= Left.has_value();
  return B.addResults(std::move(S));
}

void Collectives::multiplyAsync(Accumulation &A,
                                ArrayRef<SmallVector<PointId>> Steps,
                                llvm::MutableArrayRef<State> Sums) {
  // Up to this depth, a score's softmax takes longer than its products.
  constexpr int64_t ShortDepth = 128;
  ValueId V = A.V;
  // If only the innermost loop carries the sums, nothing reads them until that
  // loop has ended.
  A.Running = B.scopes().size() > 1 && carries(V, B.scopes().size() - 2);
  for (auto [Which, Own] : llvm::enumerate(Sums))
    for (ArrayRef<PointId> At : Steps)
      Own = startProduct(V, At[Which], Own, A.Running);
  if (llvm::any_of(llvm::seq<ValueId>(V + 1, F.size()),
                   [&](ValueId Later) { return isStaged(Later); }) &&
      !carries(V))
    Tiles.awaitTurn(/*Brief=*/tileExtent(V, LoopGraph::Depth) <= ShortDepth);
  else
    Tiles.passTurn();
  if (A.Running)
    return Tiles.leaveRunning(Sums.size() * Steps.size());
  for (State &Own : Sums)
    Own = awaitSums(Own);
}

void Collectives::multiplyStaged(Accumulation &A) {
  ValueId V = A.V;
  if (!checkStaged(V))
    return;
  SmallVector<SmallVector<PointId>> Groups = groupPoints(V);
  size_t Count = sumsPerThread(V);
  // No other step may touch sums that are being added to, so those of all
  // instructions are read first.
  SmallVector<State> Sums(Groups.size() / Count);
  for (size_t Group = 0; carries(V) && Group < Groups.size(); ++Group)
    Sums[Group / Count].append(getCarried(V, Group));
  // For each step along the depth, the first point of each instruction.
  SmallVector<SmallVector<PointId>> Steps(Groups[0].size());
  for (size_t Group = 0; Group < Groups.size(); Group += Count)
    for (auto [Step, At] : llvm::zip(Steps, Groups[Group]))
      Step.push_back(At);
  if (P.Tensors[V].Instruction->IsAsync) {
    multiplyAsync(A, Steps, Sums);
  } else {
    for (State &Own : Sums)
      Own.resize(Count, identity(V)[0]);
    for (ArrayRef<PointId> At : Steps)
      multiplyInWarps(V, At, Sums);
  }

  for (auto [Group, Members] : llvm::enumerate(Groups)) {
    if (Points.ownElement(V, Members[0]).Exists)
      A.Results.push_back({Members[0], Group});
    A.States.push_back({Sums[Group / Count][Group % Count]});
    if (carries(V))
      setCarried(V, Group, A.States.back());
  }
}

void Collectives::awaitStaged(Accumulation &A) {
  State Sums = awaitSums(
      llvm::map_to_vector<3>(A.States, [](const State &S) { return S[0]; }));
  for (auto [S, Sum] : llvm::zip_equal(A.States, Sums))
    S = {Sum};
}

/// The hardware gives neighbouring lanes neighbouring pairs of columns. If the
/// loops give a lane a run of eight, the lanes exchange their pairs.
void Collectives::formRuns(Accumulation &A) {
  constexpr size_t Pairs = Tile::ColumnLanes;
  if (tileExtent(A.V, LoopGraph::Pairs) == 1)
    return;
  DType Type = sizeOf(F[A.V].Type) == 2 && isFloat(F[A.V].Type)
                   ? F[A.V].Type
                   : P.Tensors[A.V].Instruction->sums();
  for (size_t Run = 0; Run < A.States.size() / (2 * Pairs); ++Run) {
    auto Sum = [&](size_t I) -> Value & {
      return A.States[(Run / 2 * Pairs + I / 2) * Tile::Sums + Run % 2 * 2 +
                      I % 2][0];
    };
    ir::Step S{ir::TransposePairs(), {2 * Pairs, {Type}}};
    for (size_t I = 0; I < 2 * Pairs; ++I)
      S.Operands.push_back(Sum(I));
    for (auto [I, Result] : llvm::enumerate(B.addResults(std::move(S))))
      Sum(I) = Result;
  }
  // What follows has no exchanges, and so may get a version without checks.
  B.addEffect(ir::Fence());
}
