//===- SeparateBuffers.cpp - Copies that memory needs ---------------------===//
#include "weft/Fusion/GraphRewriter.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/DenseSet.h"

using namespace weft;

std::vector<uint64_t> weft::findLastUses(const Graph &G) {
  std::vector<uint64_t> Last(G.size());
  for (const Output &O : G.Outputs)
    Last[O.Value] = UINT64_MAX;
  for (ValueId V = G.size(); V--;) {
    const Node &N = G[V];
    for (auto [I, Operand] : llvm::enumerate(N.Operands)) {
      uint64_t At = N.Opcode == Op::Copy || N.Opcode == Op::Broadcast
                        ? Last[V]
                        : 2 * uint64_t(V) + (N.Opcode != Op::Scatter || I);
      Last[Operand] = std::max(Last[Operand], At);
      if (auto W = N.Opcode == Op::Matmul ? asMatrix(G, Operand) : std::nullopt)
        Last[W->Base] = std::max(Last[W->Base], At);
    }
  }
  return Last;
}

namespace {
/// Copies a graph, and gives each value's memory at most one role.
struct Separator : GraphRewriter {
  Separator(const Graph &Old, bool Scheduled)
      : GraphRewriter(Old), Scheduled(Scheduled) {}
  bool Scheduled;
  std::vector<uint64_t> LastUses = findLastUses(Old);
  enum Role { Free, Overwritten, Returned, Matrix, Pending };
  /// The scatters of the old graph that can work in an input's memory.
  llvm::DenseSet<ValueId> InPlace;
  llvm::DenseMap<ValueId, Role> Roles;
  /// The last copy of each value that has been claimed for each role.
  llvm::DenseMap<std::pair<ValueId, unsigned>, ValueId> LastClaimed;

  ValueId claim(ValueId V, Role As, bool Suitable);
  void findChain(const Output &O);
  ValueId separateOperands(ValueId V, Node N);
  bool isUpdatedInPlace(const Output &O, ValueId Was);
  ValueId separateResult(const Output &O);
  ValueId separateUpdate(ValueId V);
  Graph run();
};
} // namespace

/// \p V, or a copy of it, whose memory has the role \p As.
ValueId Separator::claim(ValueId V, Role As, bool Suitable) {
  if (!Suitable)
    V = copy(V);
  // Equal copies are one value, so a second claim gets a copy of the first.
  ValueId &Last = LastClaimed.try_emplace({V, As}, V).first->second;
  while (Roles[Last] != Free && (As != Matrix || Roles[Last] != Matrix))
    Last = copy(Last);
  Roles[Last] = As;
  return Last;
}

void Separator::findChain(const Output &O) {
  SmallVector<ValueId> Chain;
  ValueId V = O.Value;
  for (; O.Updates && Old[V].Opcode == Op::Scatter; V = Old[V].Operands[0]) {
    ValueId Target = Old[V].Operands[0];
    if (Uses[Target] > 1 &&
        (LastUses[Target] > 2 * uint64_t(V) || (Scheduled && !Old[V].Bits)))
      return;
    Chain.push_back(V);
  }
  if (O.Updates && V == Old.Inputs[*O.Updates].Value)
    InPlace.insert_range(Chain);
}

/// Scatters get targets that they may overwrite, and matmuls get matrices.
ValueId Separator::separateOperands(ValueId V, Node N) {
  for (auto [I, Operand, Was] : llvm::enumerate(N.Operands, Old[V].Operands)) {
    Op Kind = Old[Was].Opcode;
    bool HasLayout = Kind == Op::Input || Kind == Op::Matmul;
    if (N.Opcode == Op::Scatter && I == 0) {
      N.Bits = InPlace.contains(V) && Uses[Was] > 1;
      Operand = claim(Operand, Overwritten,
                      InPlace.contains(V) || Kind == Op::Copy ||
                          (Uses[Was] == 1 && !HasLayout));
    } else if (N.Opcode == Op::Matmul && !asMatrix(G, Operand)) {
      Operand = claim(Operand, Matrix, !HasLayout && Kind != Op::Scatter);
    }
  }
  return G.add(std::move(N));
}

/// Whether no copy has come into the chain of \p O, whose old value is \p Was.
bool Separator::isUpdatedInPlace(const Output &O, ValueId Was) {
  if (!O.Updates || !InPlace.contains(Was) || Roles[O.Value] != Free)
    return false;
  ValueId V = O.Value;
  while (G[V].Opcode == Op::Scatter)
    V = G[V].Operands[0];
  return V == O.Value || V == G.Inputs[*O.Updates].Value;
}

ValueId Separator::separateResult(const Output &O) {
  const Node &N = G[O.Value];
  bool HasOtherLayout = N.Opcode == Op::Matmul && O.Strides &&
                        *O.Strides != denseStrides(N.Extents);
  return claim(O.Value, Returned, N.Opcode != Op::Input && !HasOtherLayout);
}

/// An update is a copy, so that the new content can wait in memory until the
/// old content has been read.
ValueId Separator::separateUpdate(ValueId V) {
  auto CanWait = [&](ValueId Content) {
    return G[Content].Opcode != Op::Input && Roles[Content] != Overwritten;
  };
  while (G[V].Opcode != Op::Copy || Roles[V] != Free ||
         !CanWait(G[V].Operands[0]))
    V = copy(V);
  Roles[V] = Overwritten;
  if (Role &Content = Roles[G[V].Operands[0]]; Content == Free)
    Content = Pending;
  return V;
}

Graph Separator::run() {
  for (const Output &O : Old.Outputs)
    findChain(O);
  G = rewrite(
      [&](ValueId V, Node N) { return separateOperands(V, std::move(N)); });
  // Chains that work in place claim their memory first.
  SmallVector<Output *> Rest;
  for (auto [O, Was] : llvm::zip_equal(G.Outputs, Old.Outputs))
    if (isUpdatedInPlace(O, Was.Value))
      Roles[O.Value] = Returned;
    else
      Rest.push_back(&O);
  for (Output *O : Rest)
    O->Value = O->Updates ? separateUpdate(O->Value) : separateResult(*O);
  return std::move(G);
}

Graph weft::separateBuffers(const Graph &Old, bool Scheduled) {
  return Separator(Old, Scheduled).run();
}
