//===- weft/IdModel/Fragment.h - The nodes that one loop nest computes ----===//
#ifndef WEFT_IDMODEL_FRAGMENT_H
#define WEFT_IDMODEL_FRAGMENT_H

#include "weft/Trace/Graph.h"

namespace weft {
/// A piece of a graph in topological order, with operands renumbered. What it
/// reads from memory appears as Op::Input.
struct Fragment {
  std::vector<Node> Nodes;
  std::vector<ValueId> Origin; ///< The value in the whole graph.
  std::vector<bool> IsResult;  ///< Whether it is written to memory.

  ValueId size() const { return Nodes.size(); }
  const Node &operator[](ValueId V) const { return Nodes[V]; }
  /// The first component of \p V's tuple, or \p V.
  ValueId leader(ValueId V) const;
  bool copiesInput(ValueId V) const {
    return Nodes[V].Opcode == Op::Copy &&
           Nodes[Nodes[V].Operands[0]].Opcode == Op::Input;
  }
};

/// Gives the strides of a value of the whole graph.
using StrideLookup = llvm::function_ref<Shape(ValueId)>;

/// \p Results and all they need, back to the inputs and the values for which
/// \p InMemory holds.
Fragment extractFragment(ArrayRef<Node> Nodes, ArrayRef<ValueId> Results,
                         llvm::function_ref<bool(ValueId)> InMemory);

/// The operands that \p N's loops read: a scatter's target is only the initial
/// content of its buffer.
inline ArrayRef<ValueId> readOperands(const Node &N) {
  return ArrayRef(N.Operands).drop_front(N.Opcode == Op::Scatter);
}

/// Whether one element of \p N cannot be computed on its own.
inline bool isCollective(const Node &N) {
  return N.Opcode == Op::Reduce || N.Opcode == Op::Scan ||
         N.Opcode == Op::Sort || N.Opcode == Op::Scatter ||
         N.Opcode == Op::Matmul;
}

/// Whether \p A and \p B are components of one tuple.
inline bool areSiblings(const Node &A, const Node &B) {
  return (A.Opcode == Op::Reduce || A.Opcode == Op::Scan ||
          A.Opcode == Op::Sort) &&
         A.Opcode == B.Opcode && A.Combine == B.Combine &&
         A.Operands == B.Operands && A.Axes == B.Axes && A.Offsets == B.Offsets;
}

/// The axes that a tensor's loops run over: a reduction's operand's, a
/// scatter's updates', otherwise its own. A partial reduction, which only
/// rfactor makes, has the extents in its Offsets as extra leading axes.
Shape rootShape(ArrayRef<Node> Nodes, ValueId V);

/// The root axis behind each axis of \p V, or -1 for an extent of 1.
AxisList rootAxes(ArrayRef<Node> Nodes, ValueId V);

/// The element of \p V that its loops produce at \p Root.
Shape resultIndex(ArrayRef<Node> Nodes, ValueId V, ArrayRef<Expr> Root);

/// The lengths of the shortest leading runs of axes that a reshape turns into
/// each other.
std::pair<size_t, size_t> firstRegrouping(ArrayRef<Expr> To,
                                          ArrayRef<Expr> From);

/// The element of operand \p Operand that \p V uses at \p Root. \p Position
/// gives the value of an index operand of a gather or scatter.
Shape operandIndex(
    ArrayRef<Node> Nodes, ValueId V, unsigned Operand, ArrayRef<Expr> Root,
    llvm::function_ref<Expr(unsigned Operand, const Expr &Extent)> Position);

/// A tensor that is a strided window on another.
struct Window {
  ValueId Base;
  Expr Offset;
  Shape Strides;
};
/// Follows the views from \p V down to an input, or to a matmul, which is
/// row-major. Nothing if strides cannot express them.
std::optional<Window> asWindow(const Graph &G, ValueId V);

/// Whether a library matmul can take an operand with this layout.
bool isMatrixLayout(ArrayRef<Expr> Extents, ArrayRef<Expr> Strides);

/// The window through which a library matmul can read \p V in place.
std::optional<Window> asMatrix(const Graph &G, ValueId V);
} // namespace weft

#endif // WEFT_IDMODEL_FRAGMENT_H
