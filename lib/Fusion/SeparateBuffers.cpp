//===- SeparateBuffers.cpp - Copies that memory needs ---------------------===//
#include "weft/Fusion/Fragment.h"
#include "weft/Fusion/Simplify.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/DenseSet.h"

using namespace weft;

std::vector<unsigned> weft::countUses(const Graph &G) {
  std::vector<unsigned> Uses(G.size());
  for (const Output &O : G.Outputs)
    ++Uses[O.Value];
  for (ValueId V = G.size(); V--;)
    if (Uses[V] && !isEmpty(G[V]))
      for (ValueId Operand : G[V].Operands)
        ++Uses[Operand];
  return Uses;
}

Graph weft::separateBuffers(const Graph &Old) {
  std::vector<unsigned> Uses = countUses(Old);
  // The input at the start and the scatter at the end of each in-place chain.
  llvm::DenseSet<ValueId> InPlace;
  for (const Output &O : Old.Outputs) {
    ValueId V = O.Value;
    while (Old[V].Opcode == Op::Scatter && Uses[Old[V].Operands[0]] == 1)
      V = Old[V].Operands[0];
    if (O.Updates && V != O.Value && V == Old.Inputs[*O.Updates].Value)
      InPlace.insert_range(std::array{V, O.Value});
  }

  Graph G = Old.withoutNodes();
  enum Role { Free, Overwritten, Returned, Matrix, Staged };
  llvm::DenseMap<ValueId, Role> Roles;
  auto Copy = [&](ValueId V) {
    return G.add({Op::Copy, G[V].Type, G[V].Extents, {V}});
  };
  // Equal copies are one value, so a second claim gets a copy of the first.
  auto Claim = [&](ValueId V, Role As, bool Suitable) {
    if (!Suitable)
      V = Copy(V);
    while (Roles[V] != Free && (As != Matrix || Roles[V] != Matrix))
      V = Copy(V);
    Roles[V] = As;
    return V;
  };

  std::vector<ValueId> Map(Old.size());
  for (ValueId V = 0; V < Old.size(); ++V) {
    Node N = Old[V];
    for (auto [I, Operand] : llvm::enumerate(N.Operands)) {
      ValueId Was = std::exchange(Operand, Map[Operand]);
      Op Kind = Old[Was].Opcode;
      bool HasLayout = Kind == Op::Input || Kind == Op::Matmul;
      if (N.Opcode == Op::Scatter && I == 0 &&
          !(Kind == Op::Input && InPlace.contains(Was)))
        Operand = Claim(Operand, Overwritten,
                        Kind == Op::Copy || (Uses[Was] == 1 && !HasLayout));
      else if (N.Opcode == Op::Matmul && !asMatrix(G, Operand))
        Operand = Claim(Operand, Matrix, !HasLayout && Kind != Op::Scatter);
    }
    Map[V] = G.add(std::move(N));
  }
  G.renumber(Map);

  SmallVector<Output *> Rest;
  for (auto [O, Was] : llvm::zip_equal(G.Outputs, Old.Outputs)) {
    bool Owns = O.Updates && InPlace.contains(Was.Value) && !Roles[O.Value];
    for (ValueId V = O.Value; Owns && G[V].Opcode == Op::Scatter;) {
      V = G[V].Operands[0];
      Owns = G[V].Opcode == Op::Scatter || V == G.Inputs[*O.Updates].Value;
    }
    if (Owns)
      Roles[O.Value] = Returned;
    else
      Rest.push_back(&O);
  }
  for (Output *O : Rest) {
    Node N = G[O->Value];
    if (!O->Updates) {
      bool Fixed = N.Opcode == Op::Matmul && O->Strides &&
                   *O->Strides != denseStrides(N.Extents);
      O->Value = Claim(O->Value, Returned, N.Opcode != Op::Input && !Fixed);
      continue;
    }
    // The new content must be able to wait in memory until the old is dead.
    auto CanWait = [&](ValueId V) {
      return G[V].Opcode != Op::Input && Roles[V] != Overwritten;
    };
    while (G[O->Value].Opcode != Op::Copy || Roles[O->Value] ||
           !CanWait(G[O->Value].Operands[0]))
      O->Value = Copy(O->Value);
    Roles[O->Value] = Overwritten;
    if (Role &Content = Roles[G[O->Value].Operands[0]]; !Content)
      Content = Staged;
  }
  return G;
}
