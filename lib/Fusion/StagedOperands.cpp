//===- StagedOperands.cpp - Operands that are read as boxes ---------------===//
#include "StagedOperands.h"
#include "weft/Fusion/GraphRewriter.h"
#include "weft/IdModel/Boxes.h"
#include "weft/Trace/MatrixInstructions.h"

using namespace weft;
using Reduction = Contraction::Reduction;

constexpr int64_t VectorBytes = 16;

/// The layout that \p V can have in memory, or none if that is misaligned.
static std::optional<Shape> layoutOf(const Graph &G, ValueId V) {
  for (const Output &O : G.Outputs)
    if (O.Value == V && O.Alignment < VectorBytes)
      return std::nullopt;
    else if (O.Value == V && O.Strides)
      return O.Strides;
  while (G[V].Opcode == Op::Scatter)
    V = G[V].Operands[0];
  if (G[V].Opcode != Op::Input)
    return G[V].Operands.empty() ? std::nullopt
                                 : std::optional(denseStrides(G[V].Extents));
  const Input &I = G.Inputs[G[V].Bits];
  return I.Alignment < VectorBytes ? std::nullopt
                                   : std::optional(stridesOf(G, I));
}

/// The operand \p X, from a copy whose lines are whole vectors. They are its
/// columns if \p Transposes.
static ValueId copyAligned(GraphRewriter &R, ValueId X, DType Type,
                           bool Transposes) {
  Node N = R.G[X];
  unsigned Last = N.rank() - 1;
  if (N.Opcode == Op::Broadcast &&
      ArrayRef(N.Extents).take_back(2) ==
          ArrayRef(R.G[N.Operands[0]].Extents).take_back(2))
    return R.broadcast(copyAligned(R, N.Operands[0], Type, Transposes),
                       N.Extents);
  if (Transposes) {
    X = copyAligned(R, R.transpose(X, Last - 1, Last), Type, false);
    return R.transpose(X, Last - 1, Last);
  }
  int64_t Aligned = VectorBytes / sizeOf(Type);
  Shape Padded = N.Extents;
  for (Expr &Extent : llvm::MutableArrayRef(Padded).take_back(2))
    Extent = ceilDiv(Extent, Aligned) * Aligned;
  X = R.cast(X, Type);
  X = R.pad(X, R.constant(Type), Padded);
  // A copy has the order of its source, unless it has only one axis.
  Shape Stored = sizeOf(Type) == 1 ? Shape{product(Padded)} : Padded;
  X = R.reshape(R.copy(R.reshape(X, Stored)), Padded);
  Node Slice{Op::Slice, Type, N.Extents, {X}, AxisList(N.rank(), 1)};
  Slice.Offsets.resize(N.rank());
  return R.cast(R.G.add(Slice), N.Type);
}

/// The type in which the operands of the matmul \p N are staged.
static DType stagedType(const Graph &G, const Node &N) {
  if (!isFloat(N.Type))
    return DType::I8;
  auto IsBF16 = [&](ValueId V) { return isExactIn(G.nodes(), V, DType::BF16); };
  return llvm::all_of(N.Operands, IsBF16) ? DType::BF16 : DType::F16;
}

Graph weft::copyUnstageable(const Graph &Old, const Guards &Sizes) {
  auto IsStaged = [](const Node &N) {
    return N.Opcode == Op::Matmul && N.Bits & stagedBit(1);
  };
  if (llvm::none_of(Old.nodes(), IsStaged))
    return Old;
  // Alignment shows only where what is assumed of the sizes is spelled out.
  Graph Known = Old.mapExprs([&](const Expr &E) { return Sizes.refine(E); });
  GraphRewriter R(Old);
  return R.rewrite([&](ValueId V, Node N) {
    for (auto [Side, Operand, Was] :
         llvm::enumerate(N.Operands, Old[V].Operands)) {
      if (!IsStaged(N) || !(N.Bits & stagedBit(Side)))
        continue;
      DType Type = stagedType(Old, Old[V]);
      ValueId Source = sourceOf(Known.nodes(), Was);
      std::optional<Shape> Strides = layoutOf(Known, Source);
      if (Known[Source].Type != Type || !Strides ||
          (Known[Source].Opcode == Op::Cast && isFloat(Type) &&
           sizeOf(Known[Known[Source].Operands[0]].Type) == 1) ||
          !Box::find(Known.nodes(), Was, N.rank() - 2 + Side,
                     N.rank() - 1 - Side, *Strides))
        Operand = copyAligned(R, Operand, Type, Side && sizeOf(Type) == 1);
    }
    return R.G.add(std::move(N));
  });
}

/// The root axis of \p V that has just the factors \p Wanted and \p Pieces,
/// with the former in their order.
static std::optional<unsigned> axisOf(const Fragment &F, const IdModel &Ids,
                                      ValueId V, const FactorList &Wanted,
                                      const FactorList &Pieces = {}) {
  for (unsigned Axis = 0;
       !Wanted.empty() && Axis < rootShape(F.Nodes, V).size(); ++Axis)
    if (without(Ids.factors(V, Axis), Pieces) == Wanted)
      return Axis;
  return std::nullopt;
}

/// Whether the columns that lie between two pieces make whole boxes.
static bool fitsPieces(const IdModel &Ids, const FactorList &Axis,
                       const FactorList &Pieces, bool Transposed) {
  ArrayRef<Factor> Rest = ArrayRef(Axis).drop_while(
      [&](Factor X) { return llvm::is_contained(Pieces, X); });
  Expr Run = 1;
  for (Factor X : llvm::reverse(Axis)) {
    // A box skips the lines of the other interleaved pieces.
    if (X == Axis.back() && llvm::is_contained(Pieces, X) && !Transposed)
      continue;
    if (llvm::is_contained(Pieces, X))
      return Run.divisor() % (Transposed && llvm::is_contained(Rest, X)
                                  ? MatrixInstruction::LineBytes / 2
                                  : MatrixInstruction::Columns) ==
             0;
    Run = Run * Ids.extent(X);
  }
  return true;
}

/// Products share their loops, and so their tiles, only through a reader of
/// all.
static bool hasCommonReader(const Fragment &F, const Contraction &C) {
  std::vector<unsigned> Behind(F.size());
  unsigned Count = 0;
  for (auto [V, Kind] : C.Reductions)
    if (Kind == Reduction::Product)
      Behind[V] = 1 << Count++;
  for (ValueId V = 0; V < F.size(); ++V)
    for (ValueId Operand : F[V].Operands)
      Behind[V] |= Behind[Operand];
  return llvm::is_contained(Behind, (1u << Count) - 1);
}

SmallVector<Contraction::Operand>
weft::findStagedOperands(const Fragment &F, const IdModel &Ids,
                         const VaryingFactors &Varying, const Contraction &C,
                         StrideLookup StridesOf) {
  using enum Contraction::Role;
  bool Chained = C.has(Reduction::Feeder);
  if (C.has(Reduction::OfRows) || Chained == C.Factors[Groups].empty() ||
      !hasCommonReader(F, C))
    return {};
  SmallVector<Contraction::Operand> Found;
  for (auto [V, Kind] : C.Reductions) {
    if (Kind != Reduction::Product && Kind != Reduction::Feeder)
      continue;
    bool Feeds = Kind == Reduction::Feeder;
    ValueId Product = summedProduct(F.Nodes, V);
    if (Product == NoValue || F[V].Axes.size() != 1 ||
        (Feeds && rootShape(F.Nodes, V)[F[V].Axes[0]].max() >
                      MatrixInstruction::MaxStaged))
      return {};
    for (ValueId X : F[Product].Operands) {
      bool IsLarge = common(Varying[X], C.Factors[Rows]).empty();
      if (Chained && !Feeds && !IsLarge)
        continue;
      ValueId Source = sourceOf(F.Nodes, X);
      std::optional<unsigned> Axis =
          !IsLarge ? axisOf(F, Ids, V, C.Factors[Rows])
          : Feeds  ? axisOf(F, Ids, V, C.Factors[Depth], C.Factors[Groups])
                   : axisOf(F, Ids, V, C.Factors[Columns], C.Factors[Pieces]);
      if (!Axis || F[Source].Opcode != Op::Input ||
          sizeOf(F[Source].Type) != (isFloat(F[Product].Type) ? 2 : 1))
        return {};
      std::optional<Box> One = Box::find(F.Nodes, X, *Axis, F[V].Axes[0],
                                         StridesOf(F.Origin[Source]));
      if (!One || !fitsPieces(Ids, Ids.factors(V, *Axis), C.Factors[Pieces],
                              One->Transposed))
        return {};
      if (std::ranges::count(Found, X, &Contraction::Operand::V) == 0)
        Found.push_back(
            {X, Source, Feeds ? V : NoValue, IsLarge, One->Transposed});
    }
  }
  return Found;
}
