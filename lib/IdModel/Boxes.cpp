//===- Boxes.cpp - Operands as strided rectangles -------------------------===//
#include "weft/IdModel/Boxes.h"
#include "weft/IdModel/Dependence.h"
#include "weft/Trace/MatrixInstructions.h"

using namespace weft;

/// The variable of the depth. Those of the other position's bits follow it.
constexpr unsigned DepthId = 1 << 27, MaxBits = 8;

static bool padsWithZeros(ArrayRef<Node> Nodes, const Node &N) {
  return N.Opcode == Op::Pad && Nodes[N.Operands[1]].Opcode == Op::Constant &&
         !Nodes[N.Operands[1]].Bits &&
         llvm::all_of(N.Offsets, [](const Expr &E) { return E == 0; });
}

ValueId weft::sourceOf(ArrayRef<Node> Nodes, ValueId V) {
  while (isView(Nodes[V].Opcode) || widens(Nodes, V) ||
         padsWithZeros(Nodes, Nodes[V]))
    V = Nodes[V].Operands[0];
  return V;
}

SourceElement weft::findSource(ArrayRef<Node> Nodes, ValueId V, Shape Index) {
  SourceElement E{sourceOf(Nodes, V), std::move(Index)};
  for (; V != E.Tensor; V = Nodes[V].Operands[0]) {
    const Node &N = Nodes[V];
    if (isView(N.Opcode))
      E.Index = operandIndex(Nodes, V, 0, E.Index, nullptr);
    else
      for (auto [At, Own, Real] :
           llvm::zip_equal(E.Index, N.Extents, Nodes[N.Operands[0]].Extents))
        if (Own != Real)
          E.Bounds.push_back({At, Real});
  }
  return E;
}

Expr Box::along(int64_t Depth) { return Expr::variable(DepthId, Depth); }

Expr Box::across(int64_t Size) {
  Expr Position;
  for (unsigned Bit = 0; 1 << Bit < Size; ++Bit)
    Position = Position + Expr::variable(DepthId + 1 + Bit, 2) * (1 << Bit);
  return Position;
}

/// \p E at the corner, or where only the variable \p One is 1.
static Expr atCorner(const Expr &E, unsigned One = 0) {
  return substituteVariables(E, [&](unsigned Id) {
    return Id - DepthId <= MaxBits ? std::optional<Expr>(Id == One)
                                   : std::nullopt;
  });
}

/// Takes the bounds on \p Position out of \p Bounds, and gives the corner and
/// the extent that they come to.
static std::optional<std::pair<Expr, Expr>>
mergeBounds(SmallVector<std::pair<Expr, Expr>> &Bounds, const Expr &Position) {
  std::optional<std::pair<Expr, Expr>> Needed, Idle;
  bool Agree = true;
  llvm::erase_if(Bounds, [&](std::pair<Expr, Expr> Bound) {
    auto &[At, Extent] = Bound;
    // A box may take only every so many lines, as for interleaved pairs.
    int64_t Step = std::max<int64_t>((At - atCorner(At)).divisor(), 1);
    Extent = ceilDiv(Extent - At % Step, Step);
    if (At - atCorner(At) != Position * Step ||
        (Step > 1 && (!Extent.isUniform() || Extent.min() < 1)))
      return false;
    At = At / Step;
    Expr Start = At - Position;
    if (At.min() >= 0 && At.max() < Extent.min())
      Idle = Idle.value_or(std::pair(Start, Extent));
    else if (!Needed)
      Needed = {Start, Extent};
    else if ((Agree &= Start == Needed->first))
      Needed->second = minimum(Needed->second, Extent);
    return true;
  });
  if (!Agree)
    return std::nullopt;
  return Needed.value_or(Idle.value_or(std::pair(0, Position.max() + 1)));
}

std::optional<Box> Box::find(const SourceElement &E, ArrayRef<Expr> Strides,
                             DType Type, int64_t Size, int64_t Depth) {
  Expr Address = dot(E.Index, Strides), Corner = atCorner(Address);
  std::array<Expr, 2> Positions = {along(Depth), across(Size)},
                      Steps = {atCorner(Address, DepthId) - Corner,
                               atCorner(Address, DepthId + 1) - Corner};
  bool Transposed = Steps[0] != 1;
  Box Found{Transposed, Steps[!Transposed], {}, {}, Corner, E.Bounds};
  if (Address != Corner + Positions[0] * Steps[0] + Positions[1] * Steps[1] ||
      Steps[Transposed] != 1 || !Found.Stride.isUniform())
    return std::nullopt;
  // The hardware transposes only elements of 16 bits.
  if (Transposed && sizeOf(Type) != 2)
    return std::nullopt;
  for (bool Outer : {false, true}) {
    auto Range = mergeBounds(Found.Bounds, Positions[Outer != Transposed]);
    if (!Range)
      return std::nullopt;
    std::tie(Found.Start[Outer], Found.Extents[Outer]) = *Range;
    Found.Rest = Found.Rest - Range->first * Steps[Outer != Transposed];
  }
  for (const auto &[At, Extent] : Found.Bounds)
    if (At != atCorner(At))
      return std::nullopt;
  for (const Expr &Offset : {Found.Stride, Found.Start[0], Found.Rest})
    if (Offset.divisor() % (16 / sizeOf(Type)))
      return std::nullopt;
  // The rest is the address of an element too, although its bounds may not show
  // that.
  for (const Expr &Offset : {Found.Stride, Found.Start[0], Corner})
    if (!Offset.isNonNegative())
      return std::nullopt;
  return Found;
}

std::optional<Box> Box::find(ArrayRef<Node> Nodes, ValueId V, unsigned Axis,
                             unsigned DepthAxis, ArrayRef<Expr> Strides) {
  constexpr int64_t Size = 64;
  const Shape &Extents = Nodes[V].Extents;
  // A short depth is one tile.
  int64_t Depth = Extents[DepthAxis].max() <= MatrixInstruction::MaxStaged
                      ? llvm::alignTo(Extents[DepthAxis].max(), Size)
                      : Size;
  Shape Index;
  for (auto [Id, Extent] : llvm::enumerate(Extents)) {
    int64_t Step = Id == Axis ? Size : Id == DepthAxis ? Depth : 1;
    Index.push_back(Expr::variable(Id, ceilDiv(Extent, Step)) * Step);
  }
  Index[Axis] = Index[Axis] + across(Size);
  Index[DepthAxis] = Index[DepthAxis] + along(Depth);
  SourceElement E = findSource(Nodes, V, Index);
  for (unsigned Own : {Axis, DepthAxis})
    E.Bounds.push_back({Index[Own], Extents[Own]});
  return find(E, Strides, Nodes[E.Tensor].Type, Size, Depth);
}
