//===- weft/Trace/Graph.h - Tensor programs -------------------------------===//
#ifndef WEFT_TRACE_GRAPH_H
#define WEFT_TRACE_GRAPH_H

#include "weft/Support/Error.h"
#include "weft/Support/Expr.h"
#include "weft/Trace/Ops.h"
#include <map>
#include <unordered_map>
#include <vector>

namespace weft {
/// A tensor: the position of the node that computes it.
using ValueId = uint32_t;
constexpr ValueId NoValue = ~0u;
using AxisList = SmallVector<int64_t, 4>;

/// Begin, Begin + 1, ..., End - 1.
inline AxisList axisRange(int64_t Begin, int64_t End) {
  return llvm::to_vector<4>(llvm::seq(Begin, End));
}

/// One primitive. Nothing is implicit: no promotion and no broadcasting.
///
/// Input        Bits is the position in Graph::Inputs.
/// Constant     Any shape; Bits is the value, zero-extended.
/// Iota         Rank 1: 0, 1, 2, ... cast to Type.
/// Size         Rank 0: Offsets[0] cast to Type.
/// Random       (seed: i64[]) -> u32. Row-major element i is word i % 4 of
///              Philox4x32-10 with key seed and counter (i / 4, Bits), low
///              words first.
/// Mul          If Bits is not 0, it is the product inside a matmul.
/// Fma          If Bits is 1, a multiply and an add that both round.
/// Div          If Bits is 1, the op approximate_divide, which is only in f32.
/// Custom       Bits is the position in Graph::CustomOps.
/// WrapIndex    Integer -> i64, for an axis of n = Offsets[0]: [0, n) stays,
///              and if Bits is 1, [-n, 0) counts from the end. Any other gives
///              -1 and reports ErrorCode::IndexOutOfRange.
/// Broadcast    Same rank; operand axes of constant extent 1 may grow.
/// Permute      Result axis i is operand axis Axes[i].
/// Reshape      Row-major.
/// Slice        result[i] = operand[Offsets + Axes * i] on each axis, always in
///              bounds. Axes holds the steps, which may be negative.
/// Pad          (x, fill of rank 0): result[i] = x[i - Offsets] where that
///              exists, else fill. Offsets may be negative.
/// Concatenate  Along Axes[0].
/// Reduce       Combines the state (operands of one shape) over the sorted
///              Axes, and gives component Bits cast to Type. The result drops
///              those axes, or has the operands' rank and keeps them as 1.
/// Scan         Inclusive, along Axes[0]; otherwise as Reduce, in the operands'
///              shape. It starts at the last element if Offsets is {-1}.
/// Sort         Stable, along Axes[0]: ascending if Combine is Min, descending
///              if it is Max. Component 0 is the elements, and 1 their
///              positions as i64. Both are 0 after the first Offsets[0].
/// Gather       (x, i64 indices of the result's shape...). Axis d of x follows
///              result axis Axes[d], of the same extent, or the next index
///              operand where Axes[d] is -1. One outside [0, n) reads Bits.
/// Scatter      (target, updates, i64 indices of the updates' shape...) is
///              target, with each update combined into the element that Gather
///              would read. An index outside [0, n) writes nothing. Replace,
///              Sum, Prod, Min or Max; all but Replace need 4- or 8-byte types.
/// Matmul       [batch..., m, k] by [batch..., k, n], floats of one type, or
///              i8 for a result of i32. If Bits is not 0, Weft computes it
///              rather than the library.
///              Here and in its Mul, stagedBit() marks operands that must be in
///              memory.
struct Node {
  Op Opcode = Op::Constant;
  DType Type = DType::F32;
  Shape Extents;
  SmallVector<ValueId, 3> Operands;
  AxisList Axes;
  SmallVector<Expr, 0> Offsets;
  uint64_t Bits = 0;
  Combiner Combine = Combiner::Sum;

  unsigned rank() const { return Extents.size(); }
  bool operator==(const Node &) const = default;
  uint64_t hash() const;
};

inline bool isEmpty(const Node &N) { return llvm::is_contained(N.Extents, 0); }
inline bool scansBackwards(const Node &N) {
  return N.Opcode == Op::Scan && !N.Offsets.empty();
}

struct Input {
  std::string Name;
  ValueId Value = 0;
  /// In elements. None means row-major, or when tensors are given, theirs.
  std::optional<Shape> Strides;
  /// The first element's address is a multiple of this many bytes, up to 16.
  unsigned Alignment = 16;
  /// A tensor of rank 0 in host memory, which kernels take by value.
  bool OnHost = false;
};

struct Output {
  ValueId Value = 0;
  /// Required strides, in elements. None leaves them to allocation inference.
  std::optional<Shape> Strides;
  unsigned Alignment = 16;
  /// The input that this output overwrites, as if after all reads.
  std::optional<unsigned> Updates;
};

/// A host's own elementwise op: LLVM IR that defines the function \c Name.
struct CustomOp {
  std::string Name;
  std::string IR;
};

/// A condition on the sizes, and what to tell a caller who breaks it.
struct Requirement : Condition {
  /// The op that needs it, and what is wrong if it is false.
  std::string Reason;
  /// Of that op, in a parsed text.
  Location Where;
};

/// A value-numbered DAG, in topological order. Nodes never change once added.
class Graph {
public:
  std::string Name = "program";
  std::vector<Input> Inputs;
  std::vector<Output> Outputs;
  std::vector<CustomOp> CustomOps;
  /// What the shapes need of the symbols; a call that breaks one is refused.
  std::vector<Requirement> Requirements;
  /// Source names. One that starts with '_' is a temporary. Rewrites pair
  /// a multiply and an add only where the product has no other name.
  std::map<std::string, ValueId, std::less<>> Names;

  /// Adds \p N, which must be well formed, or finds its equal.
  ValueId add(Node N);
  const Node &operator[](ValueId V) const { return Nodes[V]; }
  ValueId size() const { return Nodes.size(); }
  ArrayRef<Node> nodes() const { return Nodes; }
  /// Whether an output overwrites the input at \p Position.
  bool isUpdated(unsigned Position) const;

  /// The start and the end of a rewrite: all but the nodes, and then the new
  /// id of each old value, or NoValue.
  Graph withoutNodes() const;
  void renumber(ArrayRef<ValueId> Map);

  /// One distinct name for each value: an input's own, else one of its Names,
  /// else a fresh temporary. Printing and reading back keeps these.
  std::vector<std::string> valueNames() const;
  /// The same graph with \p Map applied to every extent, stride and offset.
  Graph mapExprs(llvm::function_ref<Expr(const Expr &)> Map) const;
  /// Visits each occurrence of a symbol in those and in the requirements.
  void forEachSymbol(llvm::function_ref<void(const Atom &)> Visit) const;

private:
  std::vector<Node> Nodes;
  std::unordered_multimap<uint64_t, ValueId> Numbering;
};

/// How often each value is used by an output, or by a node that one needs. An
/// empty node needs its operands only if \p ThroughEmpty.
std::vector<unsigned> countUses(const Graph &G, bool ThroughEmpty = false);

/// Dense strides with the axes in \p Order, outermost first; row-major if that
/// is empty.
Shape denseStrides(ArrayRef<Expr> Extents, ArrayRef<int64_t> Order = {});
/// The distance from the lowest to the highest element, plus one.
Expr span(ArrayRef<Expr> Extents, ArrayRef<Expr> Strides);
/// The strides that input \p I is compiled for.
Shape stridesOf(const Graph &G, const Input &I);
} // namespace weft

#endif // WEFT_TRACE_GRAPH_H
