//===- Dependence.cpp - What a value can change with ----------------------===//
#include "weft/IdModel/Dependence.h"
#include <cmath>

using namespace weft;

VaryingFactors::VaryingFactors(ArrayRef<Node> Nodes, const IdModel &Ids)
    : Nodes(Nodes), Ids(Ids) {
  for (auto [V, N] : llvm::enumerate(Nodes)) {
    bool OnlyByOperands = isElementwise(N.Opcode) || isView(N.Opcode) ||
                          N.Opcode == Op::Gather || N.Opcode == Op::Constant ||
                          N.Opcode == Op::Reduce;
    Factors.push_back(OnlyByOperands ? ofComponent(V, N.Bits) : Ids.factors(V));
  }
}

FactorList VaryingFactors::ofComponent(ValueId V, unsigned Component) const {
  const Node &N = Nodes[V];
  FactorList Found;
  for (const IdModel::Link &L : Ids.links(V)) {
    // The maximum of a sum of exponentials ignores their weights.
    if (N.Combine == Combiner::MaxSumExp && L.Operand > Component)
      continue;
    FactorList Own = Ids.factors(V, L.Axes);
    Found.append(L.Kind == IdModel::Link::Exact ? common(Own, Factors[L.Source])
                                                : Own);
  }
  if (N.Opcode != Op::Reduce)
    return common(Ids.factors(V), Found);
  // The leading axes of a partial result tell its parts apart.
  Found.append(Ids.factors(V, axisRange(0, N.Offsets.size())));
  return without(common(Ids.factors(V), Found), Ids.factors(V, N.Axes));
}

ValueId weft::summedProduct(ArrayRef<Node> Nodes, ValueId V) {
  const Node &N = Nodes[V];
  return N.Opcode == Op::Reduce && N.Combine == Combiner::Sum &&
                 Nodes[N.Operands[0]].Opcode == Op::Mul
             ? N.Operands[0]
             : NoValue;
}

bool weft::widens(ArrayRef<Node> Nodes, ValueId V) {
  const Node &N = Nodes[V];
  if (N.Opcode != Op::Cast)
    return false;
  DType From = Nodes[N.Operands[0]].Type;
  return N.Type == DType::I32
             ? From == DType::I8
             : N.Type == DType::F32 && computeType(From) == DType::F32;
}

static bool isExactIn(ArrayRef<Node> Nodes, ValueId V, DType Type,
                      int &Budget) {
  const Node &N = Nodes[V];
  // Both 16-bit floats hold every value of a type of one byte.
  if (N.Type == Type || (sizeOf(N.Type) == 1 && isFloat(Type)))
    return true;
  if (N.Type != (isFloat(Type) ? DType::F32 : DType::I32) || --Budget < 0)
    return false;
  if (N.Opcode == Op::Constant && !isFloat(Type))
    return llvm::isInt<8>(int32_t(N.Bits));
  if (N.Opcode == Op::Constant) {
    double Value = decodeFloat(N.Bits, N.Type);
    return decodeFloat(encodeFloat(Value, Type), Type) == Value;
  }
  bool Moves = isView(N.Opcode) ||
               llvm::is_contained({Op::Cast, Op::Copy, Op::Select, Op::Pad,
                                   Op::Concatenate, Op::Gather},
                                  N.Opcode);
  ArrayRef<ValueId> Sources = N.Operands;
  return Moves &&
         llvm::all_of(N.Opcode == Op::Gather ? Sources.take_front() : Sources,
                      [&](ValueId From) {
                        return isExactIn(Nodes, From, Type, Budget);
                      });
}

bool weft::isExactIn(ArrayRef<Node> Nodes, ValueId V, DType Type) {
  int Budget = 64;
  return ::isExactIn(Nodes, V, Type, Budget);
}

std::optional<Expr> weft::applyToIndices(Op Opcode, const Expr &A,
                                         const Expr &B) {
  bool Divides = B.isConstant() && B.constant() > 0;
  switch (Opcode) {
  case Op::Add:
    return A + B;
  case Op::Sub:
    return A - B;
  case Op::Mul:
    return A.isConstant() || B.isConstant() ? std::optional(A * B)
                                            : std::nullopt;
  case Op::FloorDiv:
    return Divides ? std::optional(A / B) : std::nullopt;
  case Op::Remainder:
    return Divides ? std::optional(A % B) : std::nullopt;
  case Op::Neg:
    return -A;
  case Op::Abs:
    return maximum(maximum(A, -A), 0);
  case Op::Minimum:
    return minimum(A, B);
  case Op::Maximum:
    return maximum(A, B);
  default:
    return std::nullopt;
  }
}

constexpr int64_t ExactInF32 = 1 << 24;

std::optional<Expr> weft::asFixedPoint(double Value) {
  double Count = Value * FixedOne;
  if (std::abs(Count) < ExactInF32 && Count == std::trunc(Count))
    return int64_t(Count);
  return std::nullopt;
}

std::optional<Expr> weft::applyToFixedPoint(Op Opcode, ArrayRef<Expr> In) {
  std::optional<Expr> E;
  if (Opcode == Op::Cast) {
    E = In[0] * FixedOne;
  } else if (Opcode == Op::Floor) {
    E = In[0] / FixedOne * FixedOne;
  } else if (Opcode == Op::Mul) {
    E = exactDiv(In[0] * In[1], FixedOne);
  } else if (Opcode == Op::Fma) {
    // A product that is paired with a sum rounds too, so it must be exact.
    if ((E = applyToFixedPoint(Op::Mul, In)))
      E = *E + In[2];
  } else if (Opcode != Op::FloorDiv && !In.empty()) {
    E = applyToIndices(Opcode, In.front(), In.back());
  }
  return E && E->min() > -ExactInF32 && E->max() < ExactInF32 ? E
                                                              : std::nullopt;
}

std::optional<Expr> weft::truncateFixedPoint(const Expr &Fixed) {
  return Fixed.isNonNegative() ? Fixed / FixedOne : exactDiv(Fixed, FixedOne);
}

unsigned weft::costOf(ArrayRef<Node> Nodes, ValueId V) {
  // A constant divisor of integers becomes a multiplication.
  constexpr unsigned ByConstant = 4;
  const Node &N = Nodes[V];
  bool Divides = llvm::is_contained(
      {Op::FloorDiv, Op::TruncDiv, Op::Remainder, Op::Fmod}, N.Opcode);
  return Divides && !isFloat(N.Type) &&
                 Nodes[N.Operands[1]].Opcode == Op::Constant
             ? ByConstant
             : costOf(N.Opcode);
}

std::vector<bool>
weft::findDependents(ArrayRef<Node> Nodes,
                     llvm::function_ref<bool(ValueId)> IsSource) {
  std::vector<bool> Depends(Nodes.size());
  for (auto [V, N] : llvm::enumerate(Nodes))
    Depends[V] = IsSource(V) || llvm::any_of(N.Operands, [&](ValueId O) {
                   return Depends[O];
                 });
  return Depends;
}

namespace {
/// Follows positions back to the `arange` that they are computed from.
struct PositionFinder {
  ArrayRef<Node> Nodes;
  /// Whether a rough estimate will do.
  bool Estimates;
  int Budget = 96;

  std::optional<Expr> exactly(const Node &N, ArrayRef<Expr> In) const;
  std::optional<Expr> at(ValueId V, const Shape &Index);
};
} // namespace

/// The value of \p N for these operands. Floats are in fixed point.
std::optional<Expr> PositionFinder::exactly(const Node &N,
                                            ArrayRef<Expr> In) const {
  bool Whole = N.Type == DType::I64;
  if (!Whole && (Estimates || N.Type < DType::F32))
    return std::nullopt;
  std::optional<Expr> E;
  if (N.Opcode == Op::Constant)
    E = Whole ? Expr(int64_t(N.Bits))
              : asFixedPoint(decodeFloat(N.Bits, N.Type));
  else if (In.empty())
    return std::nullopt;
  else if (N.Opcode != Op::Cast)
    E = Whole ? applyToIndices(N.Opcode, In[0], In.back())
              : applyToFixedPoint(N.Opcode, In);
  else if (!Estimates && Whole == isFloat(Nodes[N.Operands[0]].Type))
    E = Whole ? truncateFixedPoint(In[0]) : applyToFixedPoint(Op::Cast, In);
  return E && E->max() < INT32_MAX && E->min() > INT32_MIN ? E : std::nullopt;
}

std::optional<Expr> PositionFinder::at(ValueId V, const Shape &Index) {
  const Node &N = Nodes[V];
  if (--Budget < 0 || N.Opcode == Op::Input ||
      !(isView(N.Opcode) || isElementwise(N.Opcode) || N.Operands.empty()))
    return std::nullopt;
  if (N.Opcode == Op::Iota)
    return Estimates || !isFloat(N.Type) ? Index[0]
                                         : applyToFixedPoint(Op::Cast, Index);
  Shape In;
  for (unsigned I = 0; I < N.Operands.size(); ++I)
    if (std::optional<Expr> Known =
            at(N.Operands[I], operandIndex(Nodes, V, I, Index, nullptr)))
      In.push_back(*Known);
    else
      return std::nullopt;
  if (isView(N.Opcode) || N.Opcode == Op::WrapIndex)
    return In[0];
  // An estimate may lie past a clamp's upper bound where the real position does
  // not. Such a clamp is ignored, or the position would seem not to move.
  std::optional<Expr> Exact = exactly(N, In);
  if (!Estimates || (Exact && (N.Opcode != Op::Minimum ||
                               !Exact->isConstant() || In[0].isConstant())))
    return Exact;
  auto *Moving =
      llvm::find_if(In, [](const Expr &E) { return !E.isConstant(); });
  if (Moving == In.end())
    return 0;
  // Odd scales keep neighbours from being taken for a vector or for one
  // element, and the offset keeps two such positions apart.
  if (N.Opcode == Op::Cast && N.Type == DType::I64)
    return (*Moving * (FixedOne - 1) + 1) / FixedOne + V;
  if (isFloat(N.Type) && (N.Opcode == Op::Mul || N.Opcode == Op::Fma))
    for (ValueId By : ArrayRef(N.Operands).take_front(2))
      if (double Scale = std::abs(decodeFloat(Nodes[By].Bits, N.Type));
          Nodes[By].Opcode == Op::Constant && Scale < FixedOne)
        return *Moving * (int64_t(Scale * FixedOne) | 1) / FixedOne;
  return *Moving;
}

std::optional<Expr> weft::exactPosition(ArrayRef<Node> Nodes, ValueId V,
                                        const Shape &Index) {
  return PositionFinder{Nodes, /*Estimates=*/false}.at(V, Index);
}

std::optional<Expr> weft::estimatePosition(ArrayRef<Node> Nodes, ValueId V,
                                           const Shape &Index) {
  std::optional<Expr> Exact = exactPosition(Nodes, V, Index);
  return Exact ? Exact : PositionFinder{Nodes, /*Estimates=*/true}.at(V, Index);
}
