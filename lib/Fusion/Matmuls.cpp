//===- Matmuls.cpp - Who computes each matmul -----------------------------===//
#include "weft/Fusion/Matmuls.h"
#include "StagedOperands.h"
#include "weft/Fusion/GraphRewriter.h"
#include "weft/IdModel/Boxes.h"
#include "weft/IdModel/Dependence.h"
#include "weft/Trace/MatrixInstructions.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/SetVector.h"
#include <cfloat>
#include <cmath>

using namespace weft;

namespace {
/// A range of one axis. What lies outside the tensor reads as 0.
struct Range {
  int64_t Axis;
  Expr Offset, Extent;
};

/// The operand of a matmul that is a softmax along the depth.
struct SoftmaxWeights {
  ValueId Scores, Quotient;
  /// The views and the casts between the quotient and the matmul, in order.
  SmallVector<ValueId> Views, Casts;
  /// The maximum and the sum of each row, in the order of `max_sum_exp`.
  std::array<ValueId, 2> Statistics;
};

/// That softmax in chunks, each under its own maximum. The tensors have the
/// axes batch..., chunk, row and element.
struct ChunkedWeights {
  ValueId Weights, Top, Mass;
};

/// Values of the old graph are called V, and all others are of the new one.
struct Assigner : GraphRewriter {
  Assigner(const Graph &Old, const Guards &Sizes, bool Strict,
           MatmulChoice Choose, int64_t StagedChunk)
      : GraphRewriter(Old), Sizes(Sizes), Strict(Strict), Choose(Choose),
        StagedChunk(StagedChunk) {
    // The order of a sum must not change with a batch that empties some result.
    Uses = countUses(Old, /*ThroughEmpty=*/true);
  }
  const Guards &Sizes;
  bool Strict;
  MatmulChoice Choose;
  int64_t StagedChunk;
  /// The matmuls that calls of resize() have gone through.
  SmallVector<ValueId> Reached;
  /// The Bits that they get, unless this is 0 and they keep theirs.
  uint64_t ChainBits = 0;
  std::vector<SmallVector<ValueId, 2>> Users{Old.size()};
  /// Whether they have cut the rows of one whose right operand is the larger.
  bool CutFewRows = false;

  std::optional<double> workOfEpilogue(ValueId V) const;
  MatmulSize sizeOfMatmul(ValueId V) const;
  ValueId cut(ValueId V, const Range &R);
  ValueId resize(ValueId V, const Range &R, bool Below, unsigned Depth = 0);
  std::optional<ValueId> pushSlice(ValueId V, ArrayRef<double> Sliced);
  std::optional<SoftmaxWeights> matchSoftmax(ValueId V) const;
  ValueId maskPadding(ValueId Scores, const Expr &Length);
  ChunkedWeights weighChunks(const SoftmaxWeights &W, ValueId Scores,
                             int64_t Chunk);
  std::optional<ChunkedWeights> chunkSoftmax(ValueId V,
                                             const SoftmaxWeights &W);
  ValueId total(const ChunkedWeights &C, ValueId Terms, unsigned Component = 1);
  std::optional<ValueId> sumChunks(ValueId V);
  std::optional<ValueId> totalStatistic(ValueId V, ValueId Matmul);
  Graph run();
};
} // namespace

/// Rows that are reduced and also kept, as in a norm, need a kernel of their
/// own anyway. That does the elementwise work before it at no extra cost.
std::optional<double> Assigner::workOfEpilogue(ValueId V) const {
  constexpr size_t MaxNodes = 96;
  constexpr double ReduceWork = 6;
  auto IsInLine = [&](ValueId X) {
    Op Kind = Old[X].Opcode;
    return isElementwise(Kind) || Kind == Op::Concatenate ||
           (isView(Kind) && Kind != Op::Broadcast);
  };
  llvm::SmallSetVector<ValueId, 16> Nodes;
  Nodes.insert(V);
  double Work = 0;
  bool Computes = false, ReducesRows = false, Keeps = false;
  for (size_t I = 0; I < Nodes.size() && I < MaxNodes; ++I) {
    Keeps |= Users[Nodes[I]].size() < Uses[Nodes[I]];
    for (ValueId User : ArrayRef(Users[Nodes[I]]).take_front(MaxNodes)) {
      const Node &N = Old[User];
      Computes |= isElementwise(N.Opcode) || N.Opcode == Op::Reduce;
      if (N.Opcode == Op::Reduce) {
        Work += ReduceWork;
        ReducesRows |= N.Axes == AxisList{Old[Nodes[I]].rank() - 1};
      } else if (IsInLine(User)) {
        Nodes.insert(User);
      } else {
        Keeps = true;
      }
    }
  }
  if (!Computes || (ReducesRows && (Keeps || Nodes.size() > MaxNodes)))
    return std::nullopt;
  // The epilogue also computes its other operands.
  for (size_t I = 1; I < Nodes.size() && I < MaxNodes; ++I) {
    const Node &N = Old[Nodes[I]];
    if (isElementwise(N.Opcode) && !widens(Old.nodes(), Nodes[I]))
      Work += costOf(Old.nodes(), Nodes[I]);
    Nodes.insert_range(llvm::make_filter_range(N.Operands, IsInLine));
  }
  return Work;
}

MatmulSize Assigner::sizeOfMatmul(ValueId V) const {
  const Node &N = Old[V];
  auto Count = [&](ArrayRef<Expr> Extents) -> double {
    return Sizes.extentHint(product(Extents));
  };
  ArrayRef<Expr> Extents = N.Extents;
  MatmulSize S{Count(Extents.drop_back(2)), Count(Extents.end()[-2]),
               Count(Extents.back()), Count(Old[N.Operands[0]].Extents.back()),
               N.Type};
  for (const MatrixInstruction &I : MatrixInstructions)
    S.Narrow |= computeType(N.Type) == I.sums() &&
                llvm::all_of(N.Operands, [&](ValueId Operand) {
                  return isExactIn(Old.nodes(), Operand, I.Operands);
                });
  for (ValueId Operand : N.Operands) {
    double Elements = Count(Old[Operand].Extents), Distinct = Elements;
    int64_t Size = sizeOf(Old[Operand].Type);
    ValueId Source = Operand;
    for (; isView(Old[Source].Opcode); Source = Old[Source].Operands[0])
      Distinct =
          std::min(Distinct, Count(Old[Old[Source].Operands[0]].Extents));
    S.OperandBytes += Distinct * Size;
    std::optional<Window> W = asMatrix(Old, Operand);
    // A scatter works in place, and so is in memory anyway.
    if (!W && (Old[Source].Opcode != Op::Scatter || Distinct < Elements))
      S.CopiedBytes += Elements * Size;
    if (W && llvm::any_of(W->Strides, [&](const Expr &Stride) {
          return Stride != 1 && Sizes.hint(Stride) * Size % 16;
        }))
      S.MisalignedBytes += Distinct * Size;
  }
  S.Epilogue = workOfEpilogue(V);
  return S;
}

static uint64_t bitsFor(MatmulBy Who) {
  return Who == MatmulBy::Stages ? 1 | stagedBit(0) | stagedBit(1)
                                 : Who == MatmulBy::Lanes;
}

/// The range \p R of \p V, as one slice or pad.
ValueId Assigner::cut(ValueId V, const Range &R) {
  Node N{Op::Slice, Old[V].Type, Old[V].Extents, {Map[V]}};
  Expr Whole = std::exchange(N.Extents[R.Axis], R.Extent);
  if (R.Offset == 0 && !(Whole - R.Extent).isNonNegative())
    return pad(Map[V], constant(N.Type), N.Extents);
  N.Axes.assign(N.rank(), 1);
  N.Offsets.resize(N.rank());
  N.Offsets[R.Axis] = R.Offset;
  return G.add(std::move(N));
}

/// The range \p R of \p V. Where a matmul leads to \p V and nothing else uses
/// the way, the range is taken of that matmul's operands, and Weft computes it.
/// \p Below those operands, zeros must stay zeros, so only views are crossed.
ValueId Assigner::resize(ValueId V, const Range &R, bool Below,
                         unsigned Depth) {
  constexpr unsigned MaxDepth = 32;
  Node N = Old[V];
  bool Passes = isView(N.Opcode) ? N.Opcode != Op::Slice
                : Below ? widens(Old.nodes(), V)
                        : isElementwise(N.Opcode) || N.Opcode == Op::Matmul;
  if (!Passes || Depth > MaxDepth || (Depth && !Below && Uses[V] > 1))
    return cut(V, R);
  // A longer broadcast would repeat its value where the range wants zeros.
  if (Below && N.Opcode == Op::Broadcast &&
      Old[N.Operands[0]].Extents[R.Axis] == 1 &&
      !(N.Extents[R.Axis] - R.Offset - R.Extent).isNonNegative())
    return cut(V, R);

  Range Own = R;
  if (N.Opcode == Op::Permute)
    Own.Axis = N.Axes[R.Axis];
  if (N.Opcode == Op::Reshape) {
    // The range stays one only on the outermost of the axes that regroup.
    ArrayRef<Expr> To = N.Extents, From = Old[N.Operands[0]].Extents;
    Expr Before = product(To.take_front(R.Axis));
    for (Own.Axis = From.size() - 1;
         Own.Axis >= 0 && product(From.take_front(Own.Axis)) != Before;)
      --Own.Axis;
    std::optional<Expr> Scale =
        Own.Axis < 0 ? std::nullopt
                     : exactDiv(product(To.drop_front(R.Axis + 1)),
                                product(From.drop_front(Own.Axis + 1)));
    if (!Scale)
      return cut(V, R);
    Own = {Own.Axis, R.Offset * *Scale, R.Extent * *Scale};
  }

  size_t Known = Reached.size();
  bool Multiplies = N.Opcode == Op::Matmul;
  for (auto [I, Operand] : llvm::enumerate(N.Operands)) {
    bool Lacks = Multiplies ? R.Axis == N.rank() - 1 - I
                            : N.Opcode == Op::Broadcast &&
                                  Old[Operand].Extents[R.Axis] == 1;
    Operand = Lacks ? Map[Operand]
                    : resize(Operand, Own,
                             Below || Multiplies || N.Opcode == Op::Broadcast,
                             Depth + 1);
  }
  if (Multiplies) {
    Reached.push_back(V);
    N.Bits = ChainBits ? ChainBits : G[Map[V]].Bits;
    CutFewRows |= R.Axis == N.rank() - 2 &&
                  Sizes.hint(N.Extents[R.Axis] - N.Extents.back()) < 0;
  }
  if (isElementwise(N.Opcode) && !Below && Reached.size() == Known)
    return cut(V, R);
  N.Extents[R.Axis] = R.Extent;
  return G.add(std::move(N));
}

/// The only axis that the slice \p N cuts, if that is in steps of 1.
static std::optional<Range> rangeOf(const Graph &G, const Node &N) {
  std::optional<Range> Found;
  if (N.Opcode != Op::Slice || isEmpty(N))
    return Found;
  for (auto [Axis, Whole] : llvm::enumerate(G[N.Operands[0]].Extents)) {
    bool Cuts = N.Extents[Axis] != Whole;
    if (N.Axes[Axis] != 1 || (Cuts && Found))
      return std::nullopt;
    if (Cuts)
      Found = {int64_t(Axis), N.Offsets[Axis], N.Extents[Axis]};
  }
  return Found;
}

/// \p Sliced gives the share of each value that its uses take together.
std::optional<ValueId> Assigner::pushSlice(ValueId V, ArrayRef<double> Sliced) {
  // Each slice reads the operand that it does not cut once more.
  constexpr unsigned MaxSlices = 8;
  std::optional<Range> R = rangeOf(Old, Old[V]);
  if (!R)
    return std::nullopt;
  ValueId Whole = Old[V].Operands[0];
  if (Sliced[Whole] > 1.001 || Uses[Whole] > MaxSlices)
    return std::nullopt;
  Reached.clear();
  CutFewRows = false;
  ChainBits = 0;
  ValueId Pushed = resize(Whole, *R, /*Below=*/false);
  if (Reached.empty() || (CutFewRows && Uses[Whole] > 1) ||
      !llvm::all_of(Reached, [&](ValueId M) { return G[Map[M]].Bits; }))
    return std::nullopt;
  return Pushed;
}

std::optional<SoftmaxWeights> Assigner::matchSoftmax(ValueId V) const {
  SoftmaxWeights W;
  for (; Old[V].Opcode != Op::Div; V = Old[V].Operands[0]) {
    const Node &N = Old[V];
    bool Casts = N.Opcode == Op::Cast && N.Type >= DType::F16;
    bool Views = N.Opcode == Op::Reshape || N.Opcode == Op::Broadcast ||
                 (N.Opcode == Op::Permute && N.Axes.back() == N.rank() - 1);
    if (!(Casts || Views) || Uses[V] > 1 || !Old[N.Operands[0]].rank() ||
        Old[N.Operands[0]].Extents.back() != N.Extents.back())
      return std::nullopt;
    SmallVector<ValueId> &List = Casts ? W.Casts : W.Views;
    List.insert(List.begin(), V);
  }
  W.Quotient = V;
  ValueId Exp = Old[V].Operands[0];
  if (Uses[V] > 1 || Old[V].Type < DType::F32 || Old[Exp].Opcode != Op::Exp ||
      Uses[Exp] != 2)
    return std::nullopt;
  ValueId Shifted = Old[Exp].Operands[0];
  if (Old[Shifted].Opcode != Op::Sub || Uses[Shifted] > 1)
    return std::nullopt;
  W.Scores = Old[Shifted].Operands[0];
  ValueId Top = Old[Shifted].Operands[1], Mass = Old[V].Operands[1];
  AxisList Row = {Old[V].rank() - 1};
  W.Statistics = {findStatistic(Old, Top, Combiner::Max, W.Scores, Row),
                  findStatistic(Old, Mass, Combiner::Sum, Exp, Row)};
  if (Uses[W.Scores] != 2 || Uses[Top] > 1 || Uses[Mass] > 1 ||
      llvm::is_contained(W.Statistics, NoValue))
    return std::nullopt;
  return W;
}

/// Gives no weight to the scores from \p Length on.
ValueId Assigner::maskPadding(ValueId Scores, const Expr &Length) {
  Shape All = G[Scores].Extents, Row(All.size(), 1);
  if (All.back() == Length)
    return Scores;
  Row.back() = All.back();
  ValueId End = broadcast(reshape(size(Length), {1}), {All.back()});
  ValueId Real = map(Op::Less, DType::Bool, {iota(All.back()), End});
  DType Type = G[Scores].Type;
  return map(Op::Select, Type,
             {broadcast(reshape(Real, Row), All), Scores,
              number(-INFINITY, Type, All)});
}

/// \p Scores must have a whole number of chunks.
ChunkedWeights Assigner::weighChunks(const SoftmaxWeights &W, ValueId Scores,
                                     int64_t Chunk) {
  DType Type = G[Scores].Type;
  Shape Tiles = G[Scores].Extents;
  int64_t Axis = Tiles.size() - 2;
  Tiles.back() = *exactDiv(Tiles.back(), Chunk);
  Tiles.push_back(Chunk);
  Scores = transpose(reshape(Scores, Tiles), Axis, Axis + 1);
  Tiles = G[Scores].Extents;
  Shape Each = collapse(Tiles, Axis + 2);

  // A chunk that is masked whole must get the weights 0 rather than NaN.
  ValueId Top = reduce(Combiner::Max, Type, Each, {Scores}, {Axis + 2});
  double Lowest = Type == DType::F64 ? -DBL_MAX : -FLT_MAX;
  ValueId Shift = map(Op::Maximum, Type, {Top, number(Lowest, Type, Each)});
  // Weights that are rounded to 16 bits have no use for subnormals.
  bool Flushes = Type == DType::F32 && llvm::any_of(W.Casts, [&](ValueId V) {
                   return sizeOf(Old[V].Type) == 2;
                 });
  ValueId Weights =
      map(Op::Exp, Type,
          {map(Op::Sub, Type, {Scores, broadcast(Shift, Tiles)})}, Flushes);
  ValueId Mass = reduce(Combiner::Sum, Type, Each, {Weights}, {Axis + 2});
  for (ValueId Cast : W.Casts)
    Weights = cast(Weights, Old[Cast].Type);
  return {cast(Weights, Type), Top, Mass};
}

/// Chunks the weights \p W of the matmul \p V, if that pays.
std::optional<ChunkedWeights> Assigner::chunkSoftmax(ValueId V,
                                                     const SoftmaxWeights &W) {
  // A warp holds the sums of all columns, and one chunk of each large operand.
  constexpr int64_t MaxColumns = 256, ChunkElements = 2048;
  const Node &N = Old[V];
  const Expr &Columns = N.Extents.back(),
             &Depth = Old[N.Operands[0]].Extents.back();
  if (Strict || isEmpty(N) || Depth == 0 || !Columns.isConstant() ||
      Columns.constant() > MaxColumns || Sizes.mayBeEmpty(Depth))
    return std::nullopt;
  int64_t Chunk = std::clamp<int64_t>(
      llvm::bit_floor(uint64_t(ChunkElements / Columns.constant())),
      MatrixInstruction::Depth, 2 * MatrixInstruction::Depth);
  if ((Depth.isConstant() && Depth.constant() <= Chunk) ||
      Old[W.Scores].Type != computeType(N.Type))
    return std::nullopt;

  Expr Padded;
  auto PadScores = [&] {
    Padded = ceilDiv(Depth, Chunk) * Chunk;
    Reached.clear();
    return resize(W.Scores, {Old[W.Scores].rank() - 1, 0, Padded},
                  /*Below=*/false);
  };
  // This first pass only finds the matmuls behind the scores.
  PadScores();
  auto Chain =
      llvm::map_to_vector(Reached, [&](ValueId M) { return sizeOfMatmul(M); });
  Chain.push_back(sizeOfMatmul(V));
  if (Chain.size() == 1 || !(ChainBits = bitsFor(Choose(Chain))))
    return std::nullopt;
  // A warpgroup holds the scores of a chunk beside two sums for each column.
  if (ChainBits & stagedBit(1)) {
    Chunk =
        Columns.constant() <= MaxColumns / 2 ? StagedChunk : StagedChunk / 2;
    // The tiles are fetched in a loop over the chunks, which must exist.
    while (Chunk > MatrixInstruction::Depth && Chunk >= Depth.max())
      Chunk /= 2;
  }

  ValueId Scores = maskPadding(PadScores(), Depth);
  for (ValueId View : W.Views) {
    Node Longer = Old[View];
    Longer.Extents.back() = Padded;
    Scores = applyView(Longer, Scores);
  }
  return weighChunks(W, Scores, Chunk);
}

/// Rescales the chunks' \p Terms to their common maximum, and adds them.
ValueId Assigner::total(const ChunkedWeights &C, ValueId Terms,
                        unsigned Component) {
  Shape Extents = G[Terms].Extents;
  int64_t Axis = Extents.size() - 3;
  ValueId Top = broadcast(C.Top, Extents);
  Extents.erase(Extents.begin() + Axis);
  return reduce(Combiner::MaxSumExp, G[Terms].Type, Extents, {Top, Terms},
                {Axis}, Component);
}

/// The matmul \p V as a sum over chunks, if a softmax weighs it.
std::optional<ValueId> Assigner::sumChunks(ValueId V) {
  const Node &N = Old[V];
  std::optional<SoftmaxWeights> W = matchSoftmax(N.Operands[0]);
  std::optional<ChunkedWeights> C = W ? chunkSoftmax(V, *W) : std::nullopt;
  if (!C)
    return std::nullopt;
  DType Type = G[C->Weights].Type;
  Shape Sums = G[C->Weights].Extents, Tiles = Sums;
  Tiles.end()[-2] = Sums.back();
  Tiles.back() = Sums.back() = N.Extents.back();
  ValueId Values = resize(N.Operands[1],
                          {N.rank() - 2, 0, Tiles.end()[-3] * Tiles.end()[-2]},
                          /*Below=*/true);
  Values = cast(reshape(Values, Tiles), Type);
  Node Product{Op::Matmul, Type, Sums, {C->Weights, Values}};
  Product.Bits = ChainBits & ~stagedBit(0);
  ValueId Divisor = total(*C, broadcast(C->Mass, Sums));
  ValueId Dividend = total(*C, G.add(Product));
  return cast(map(Op::Div, Type, {Dividend, Divisor}, Old[W->Quotient].Bits),
              N.Type);
}

/// The maximum or the sum \p V of the softmax that weighs \p Matmul, from the
/// same chunks. A log-sum-exp beside attention thus needs no scores of its own.
std::optional<ValueId> Assigner::totalStatistic(ValueId V, ValueId Matmul) {
  SoftmaxWeights W = *matchSoftmax(Old[Matmul].Operands[0]);
  if (llvm::any_of(W.Views, [&](ValueId View) {
        return Old[View].Opcode != Op::Reshape;
      }))
    return std::nullopt;
  std::optional<ChunkedWeights> C = chunkSoftmax(Matmul, W);
  if (!C)
    return std::nullopt;
  DType Type = Old[V].Type;
  ValueId Result = total(*C, C->Mass, 0);
  // An infinite maximum makes the sum NaN.
  if (V == W.Statistics[1])
    Result = map(Op::Add, Type,
                 {total(*C, C->Mass), map(Op::Sub, Type, {Result, Result})});
  return reshape(Result, Old[V].Extents);
}

Graph Assigner::run() {
  std::vector<double> Sliced(Uses.begin(), Uses.end());
  llvm::DenseMap<ValueId, ValueId> Weighed;
  for (auto [V, N] : llvm::enumerate(Old.nodes())) {
    if (!Uses[V])
      continue;
    for (ValueId Operand : N.Operands)
      Users[Operand].push_back(V);
    if (std::optional<Range> R = rangeOf(Old, N)) {
      double Whole = Sizes.extentHint(Old[N.Operands[0]].Extents[R->Axis]);
      Sliced[N.Operands[0]] += Sizes.hint(R->Extent) / Whole - 1;
    }
    if (N.Opcode == Op::Matmul)
      if (std::optional<SoftmaxWeights> W = matchSoftmax(N.Operands[0]))
        for (ValueId Statistic : W->Statistics)
          Weighed[Statistic] = V;
  }
  return rewrite([&](ValueId V, Node N) {
    std::optional<ValueId> Rewritten;
    if (Uses[V] && N.Opcode == Op::Matmul) {
      N.Bits = bitsFor(Choose(sizeOfMatmul(V)));
      Rewritten = sumChunks(V);
    } else if (Weighed.contains(V)) {
      Rewritten = totalStatistic(V, Weighed[V]);
    } else if (Uses[V]) {
      Rewritten = pushSlice(V, Sliced);
    }
    return Rewritten ? *Rewritten : G.add(std::move(N));
  });
}

Graph weft::assignMatmuls(const Graph &G, const Guards &Sizes, bool Strict,
                          MatmulChoice Choose, int64_t StagedChunk) {
  return copyUnstageable(Assigner(G, Sizes, Strict, Choose, StagedChunk).run(),
                         Sizes);
}
