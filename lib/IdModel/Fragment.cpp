//===- Fragment.cpp - The nodes that one loop nest computes ---------------===//
#include "weft/IdModel/Fragment.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/DenseSet.h"

using namespace weft;

ValueId Fragment::leader(ValueId V) const {
  if (isCollective(Nodes[V]))
    for (ValueId Other = 0; Other < V; ++Other)
      if (areSiblings(Nodes[Other], Nodes[V]))
        return Other;
  return V;
}

Fragment weft::extractFragment(ArrayRef<Node> Nodes, ArrayRef<ValueId> Results,
                               llvm::function_ref<bool(ValueId)> InMemory) {
  Fragment F;
  llvm::DenseMap<ValueId, ValueId> Local;
  llvm::DenseSet<ValueId> Wanted(Results.begin(), Results.end());
  SmallVector<ValueId> Pending(llvm::reverse(Results));
  while (!Pending.empty()) {
    ValueId V = Pending.back();
    if (Local.contains(V)) {
      Pending.pop_back();
      continue;
    }
    const Node &N = Nodes[V];
    bool IsResult = Wanted.contains(V);
    if (N.Opcode == Op::Input || (!IsResult && InMemory(V))) {
      F.Nodes.push_back({Op::Input, N.Type, N.Extents});
    } else {
      size_t Before = Pending.size();
      for (ValueId Operand : llvm::reverse(readOperands(N)))
        if (!Local.contains(Operand))
          Pending.push_back(Operand);
      if (Pending.size() > Before)
        continue;
      Node Own = N;
      for (ValueId &Operand :
           llvm::drop_begin(Own.Operands, N.Opcode == Op::Scatter))
        Operand = Local[Operand];
      if (N.Opcode == Op::Scatter) {
        // The target's content is not read, so a constant stands in for it.
        F.Origin.push_back(std::exchange(Own.Operands[0], F.size()));
        F.IsResult.push_back(false);
        F.Nodes.push_back({Op::Constant, N.Type, N.Extents});
      }
      F.Nodes.push_back(std::move(Own));
    }
    Local[V] = F.Origin.size();
    F.Origin.push_back(V);
    F.IsResult.push_back(IsResult);
  }
  return F;
}

Shape weft::rootShape(ArrayRef<Node> Nodes, ValueId V) {
  const Node &N = Nodes[V];
  if (N.Opcode == Op::Scatter)
    return Nodes[N.Operands[1]].Extents;
  if (N.Opcode != Op::Reduce)
    return N.Extents;
  Shape Root(N.Offsets.begin(), N.Offsets.end());
  Root.append(Nodes[N.Operands[0]].Extents);
  return Root;
}

AxisList weft::rootAxes(ArrayRef<Node> Nodes, ValueId V) {
  const Node &N = Nodes[V];
  AxisList Axes(N.rank(), -1);
  Shape Root = N.Opcode == Op::Reduce ? rootShape(Nodes, V) : Shape();
  int64_t Next = 0;
  for (unsigned D = 0; D < N.rank(); ++D) {
    if (N.Extents[D] == 1)
      continue;
    if (N.Opcode != Op::Reduce) {
      Axes[D] = N.Opcode == Op::Scatter ? N.Axes[D] : D;
      continue;
    }
    while (Root[Next] == 1 || llvm::is_contained(N.Axes, Next))
      ++Next;
    Axes[D] = Next++;
  }
  return Axes;
}

Shape weft::resultIndex(ArrayRef<Node> Nodes, ValueId V, ArrayRef<Expr> Root) {
  if (Nodes[V].Opcode != Op::Reduce)
    return Shape(Root);
  Shape Index;
  for (int64_t Axis : rootAxes(Nodes, V))
    Index.push_back(Axis < 0 ? 0 : Root[Axis]);
  return Index;
}

std::pair<size_t, size_t> weft::firstRegrouping(ArrayRef<Expr> To,
                                                ArrayRef<Expr> From) {
  if (!To.empty() && To[0] == 1)
    return {1, 0};
  if (!From.empty() && From[0] == 1)
    return {0, 1};
  for (size_t I = 1; I <= To.size(); ++I)
    for (size_t J = 1; J <= From.size(); ++J)
      if (product(To.take_front(I)) == product(From.take_front(J)))
        return {I, J};
  return {To.size(), From.size()};
}

Shape weft::operandIndex(
    ArrayRef<Node> Nodes, ValueId V, unsigned Operand, ArrayRef<Expr> Root,
    llvm::function_ref<Expr(unsigned, const Expr &)> Position) {
  const Node &N = Nodes[V];
  const Shape &Extents = Nodes[N.Operands[Operand]].Extents;
  Shape Index(Root.take_back(std::min(Root.size(), Extents.size())));
  switch (N.Opcode) {
  case Op::Permute:
    for (auto [D, Axis] : llvm::enumerate(N.Axes))
      Index[Axis] = Root[D];
    break;
  case Op::Reshape: {
    // Axes that the reshape leaves alone keep their own index, and so their own
    // bounds check.
    Index.clear();
    for (ArrayRef<Expr> To = N.Extents, From = Extents;
         !To.empty() || !From.empty();) {
      auto [Own, Other] = firstRegrouping(To, From);
      Index.append(unflatten(flatten(Root.take_front(Own), To.take_front(Own)),
                             From.take_front(Other)));
      Root = Root.drop_front(Own);
      To = To.drop_front(Own);
      From = From.drop_front(Other);
    }
    break;
  }
  case Op::Slice:
    for (auto [I, Start, Step] : llvm::zip_equal(Index, N.Offsets, N.Axes))
      I = I * Step + Start;
    break;
  case Op::Pad:
    for (auto [I, Before] : llvm::zip(Index, N.Offsets))
      I = I - Before;
    break;
  case Op::Concatenate:
    for (ValueId Piece : ArrayRef(N.Operands).take_front(Operand))
      Index[N.Axes[0]] = Index[N.Axes[0]] - Nodes[Piece].Extents[N.Axes[0]];
    break;
  case Op::Gather:
  case Op::Scatter:
    if (Operand)
      break;
    Index.clear();
    for (unsigned Next = N.Opcode == Op::Gather ? 1 : 2; int64_t Axis : N.Axes)
      Index.push_back(Axis < 0 ? Position(Next++, Extents[Index.size()])
                               : Root[Axis]);
    if (N.Opcode == Op::Scatter)
      return Index;
    break;
  default:
    break;
  }
  for (auto [I, Extent] : llvm::zip_equal(Index, Extents))
    if (Extent == 1)
      I = 0;
  return Index;
}

std::optional<Window> weft::asWindow(const Graph &G, ValueId V) {
  ArrayRef<Node> Nodes = G.nodes();
  const Shape &Extents = G[V].Extents;
  constexpr unsigned MaxViews = 8;
  Shape Variables;
  for (const Expr &Extent : Extents)
    Variables.push_back(Expr::variable(Variables.size(), Extent));
  Shape Index = Variables;
  for (unsigned I = 0; I < MaxViews && isView(Nodes[V].Opcode);
       ++I, V = Nodes[V].Operands[0])
    Index = operandIndex(Nodes, V, 0, Index, nullptr);
  if (Nodes[V].Opcode != Op::Input && Nodes[V].Opcode != Op::Matmul)
    return std::nullopt;
  Expr Address =
      dot(Index, G[V].Opcode == Op::Input ? stridesOf(G, G.Inputs[G[V].Bits])
                                          : denseStrides(G[V].Extents));
  auto At = [&](unsigned One) {
    return substituteVariables(Address, [&](unsigned Id) { return Id == One; });
  };
  Window W{V, At(Variables.size()), {}};
  for (unsigned D = 0; D < Variables.size(); ++D)
    W.Strides.push_back(At(D) - W.Offset);
  if (W.Offset + dot(Variables, W.Strides) != Address)
    return std::nullopt;
  // An axis of one element may have any stride, so it takes the row-major one.
  Expr Next = 1;
  for (size_t D = Variables.size(); D--; Next = W.Strides[D] * Extents[D])
    if (Extents[D] == 1)
      W.Strides[D] = Next;
  return W;
}

std::optional<Window> weft::asMatrix(const Graph &G, ValueId V) {
  std::optional<Window> W = asWindow(G, V);
  // cuBLASLt refuses an address that is not aligned to the element.
  if (W && G[W->Base].Opcode == Op::Input &&
      G.Inputs[G[W->Base].Bits].Alignment < sizeOf(G[V].Type))
    return std::nullopt;
  return W && isMatrixLayout(G[V].Extents, W->Strides) ? W : std::nullopt;
}

bool weft::isMatrixLayout(ArrayRef<Expr> Extents, ArrayRef<Expr> Strides) {
  if (Strides == ArrayRef(denseStrides(Extents)))
    return true;
  size_t Rank = Extents.size();
  auto HasLines = [&](size_t Along, size_t Across) {
    return Strides[Along] == 1 &&
           (Strides[Across] - Extents[Along]).isNonNegative();
  };
  std::optional<Expr> Next;
  for (size_t D = Rank - 2; D--;) {
    if (Extents[D] == 1)
      continue;
    if (!Strides[D].isNonNegative() || (Next && *Next != Strides[D]))
      return false;
    Next = Strides[D] * Extents[D];
  }
  return HasLines(Rank - 1, Rank - 2) || HasLines(Rank - 2, Rank - 1);
}
