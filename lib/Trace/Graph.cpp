//===- Graph.cpp - Tensor programs ----------------------------------------===//
#include "weft/Trace/Graph.h"
#include "llvm/ADT/StringSet.h"

using namespace weft;

uint64_t Node::hash() const {
  uint64_t Hash = mixHash(
      unsigned(Combine) << 16 | unsigned(Opcode) << 8 | unsigned(Type), Bits);
  for (const Expr &E : llvm::concat<const Expr>(Extents, Offsets))
    Hash = mixHash(Hash, E.hash());
  for (ValueId V : Operands)
    Hash = mixHash(Hash, V);
  for (int64_t Axis : Axes)
    Hash = mixHash(Hash, Axis);
  return Hash;
}

ValueId Graph::add(Node N) {
  uint64_t Hash = N.hash();
  for (auto [Same, V] : llvm::make_range(Numbering.equal_range(Hash)))
    if (Nodes[V] == N)
      return V;
  Numbering.emplace(Hash, size());
  Nodes.push_back(std::move(N));
  return size() - 1;
}

bool Graph::isUpdated(unsigned Position) const {
  return llvm::any_of(Outputs,
                      [&](const Output &O) { return O.Updates == Position; });
}

Graph Graph::withoutNodes() const {
  Graph New = *this;
  New.Nodes.clear();
  New.Numbering.clear();
  return New;
}

void Graph::renumber(ArrayRef<ValueId> Map) {
  for (Input &I : Inputs)
    I.Value = Map[I.Value];
  for (Output &O : Outputs)
    O.Value = Map[O.Value];
  for (auto &[Name, V] : Names)
    V = Map[V];
  std::erase_if(Names,
                [](const auto &Entry) { return Entry.second == NoValue; });
}

std::vector<std::string> Graph::valueNames() const {
  std::vector<std::string> Result(size());
  llvm::StringSet<> OfInputs;
  for (const Input &I : Inputs)
    OfInputs.insert(Result[I.Value] = I.Name);
  for (bool Temporary : {false, true})
    for (const auto &[Name, V] : Names)
      if (Name.starts_with('_') == Temporary && Result[V].empty() &&
          !OfInputs.contains(Name))
        Result[V] = Name;
  for (auto [V, Name] : llvm::enumerate(Result)) {
    if (!Name.empty())
      continue;
    Name = "_" + std::to_string(V);
    while (Names.count(Name) || OfInputs.contains(Name))
      Name += '_';
  }
  return Result;
}

/// Visits every extent, offset and stride of \p G, which has \p Nodes.
static void forEachExpr(auto &G, auto &Nodes, auto Visit) {
  for (auto &N : Nodes) {
    llvm::for_each(N.Extents, Visit);
    llvm::for_each(N.Offsets, Visit);
  }
  for (auto &I : G.Inputs)
    if (I.Strides)
      llvm::for_each(*I.Strides, Visit);
  for (auto &O : G.Outputs)
    if (O.Strides)
      llvm::for_each(*O.Strides, Visit);
}

Graph Graph::mapExprs(llvm::function_ref<Expr(const Expr &)> Map) const {
  Graph New = *this;
  forEachExpr(New, New.Nodes, [&](Expr &E) { E = Map(E); });
  // Nodes that become equal stay apart, so that every value keeps its id.
  New.Numbering.clear();
  for (auto [V, N] : llvm::enumerate(New.Nodes))
    New.Numbering.emplace(N.hash(), V);
  return New;
}

void Graph::forEachSymbol(llvm::function_ref<void(const Atom &)> Visit) const {
  forEachExpr(*this, Nodes, [&](const Expr &E) { E.forEachSymbol(Visit); });
  for (const Condition &C : Requirements)
    C.Value.forEachSymbol(Visit);
}

std::vector<unsigned> weft::countUses(const Graph &G, bool ThroughEmpty) {
  std::vector<unsigned> Uses(G.size());
  for (const Output &O : G.Outputs)
    ++Uses[O.Value];
  for (ValueId V = G.size(); V--;)
    if (Uses[V] && (ThroughEmpty || !isEmpty(G[V])))
      for (ValueId Operand : G[V].Operands)
        ++Uses[Operand];
  return Uses;
}

Shape weft::denseStrides(ArrayRef<Expr> Extents, ArrayRef<int64_t> Order) {
  Shape Strides(Extents.size());
  Expr Step = 1;
  for (size_t I = Extents.size(); I--;) {
    size_t Axis = Order.empty() ? I : Order[I];
    Strides[Axis] = Step;
    Step = Step * Extents[Axis];
  }
  return Strides;
}

Shape weft::stridesOf(const Graph &G, const Input &I) {
  return I.Strides ? *I.Strides : denseStrides(G[I.Value].Extents);
}

Expr weft::span(ArrayRef<Expr> Extents, ArrayRef<Expr> Strides) {
  Expr Total = 1;
  for (auto [Extent, Stride] : llvm::zip_equal(Extents, Strides))
    Total = Total + (Extent - 1) * maximum(Stride, -Stride);
  return Total;
}
