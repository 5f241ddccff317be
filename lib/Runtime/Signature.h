//===- Signature.h - Matching a call's tensors to a graph -----------------===//
#ifndef WEFT_LIB_RUNTIME_SIGNATURE_H
#define WEFT_LIB_RUNTIME_SIGNATURE_H

#include "weft/Runtime/Function.h"

namespace weft {
/// Where a call gives a symbol its value.
struct Definition {
  enum KindTy : uint8_t { Size, Extent, InputStride, OutputStride };
  KindTy Kind;
  unsigned Index; ///< Of the tensor, or in Arguments::Sizes.
  unsigned Axis;
  std::string Symbol;
  /// In terms of earlier symbols and one variable: the number found there.
  Expr Value;
  bool IsDeclared = false; ///< The program names it, and so may use its value.
};

struct Layout {
  Shape Strides;
  unsigned Alignment = 16;
};

/// How much of a call's layouts a specialisation fixes.
enum class LayoutRule : uint8_t {
  /// Strides that are not dense are symbols only where the shape is symbolic.
  Exact,
  SymbolicGaps, ///< They are symbols under static shapes too.
  Any           ///< Every stride is a symbol, and no vector is aligned.
};

/// How much of a call's sizes a specialisation may fix.
enum class SizeRule : uint8_t {
  Tuned,
  Open,          ///< The symbols that have varied are open.
  Unconstrained, ///< They are unconstrained.
  Any            ///< All symbols are.
};

/// All that a specialisation takes from the call that causes it.
struct Binding {
  LayoutRule Layouts = LayoutRule::Exact;
  SizeRule Rule = SizeRule::Tuned;
  SymbolValues Sizes;
  OpenSymbols Open;
  std::vector<Definition> Definitions;
  /// What the graph and the layouts need of the symbols.
  std::vector<Condition> Conditions;
  std::vector<Layout> Inputs;
  std::vector<Layout> Outputs; ///< None unless the call gives its outputs.

  /// \p M with these layouts.
  Module apply(Module M) const;
  /// Text that differs whenever the layouts do.
  std::string describeLayouts() const;
};

/// What a graph, which must outlive it, asks of its callers.
class Signature {
public:
  explicit Signature(const Graph &G);

  ArrayRef<std::string> freeSymbols() const { return Free; }
  /// What holds of the symbols in every call.
  ArrayRef<Condition> conditions() const { return Conditions; }
  /// Checks what is the same for all sizes: counts, ranks and types.
  Error checkTypes(const Arguments &Args) const;
  /// Checks the rest, after checkTypes().
  Expected<Binding> bind(const Arguments &Args, LayoutRule Layouts) const;

  /// Such as "input 'x'" or "output 0".
  std::string nameOf(bool IsOutput, unsigned Index) const;

private:
  friend struct Binder;
  const Graph &G;
  std::vector<Definition> Definitions;
  std::vector<std::string> Free;
  std::vector<Condition> Conditions;
  size_t FirstOfIndices; ///< The conditions from here on are those of indices.
};

/// The stride of \p T along \p Axis, also where T.Strides is null.
int64_t strideOf(const TensorRef &T, unsigned Axis);
inline bool isEmpty(const TensorRef &T) {
  return llvm::is_contained(T.extents(), 0);
}
/// Says which sizes break \p C.
std::string describeSizes(const Condition &C, const SymbolValues &Sizes);
} // namespace weft

#endif // WEFT_LIB_RUNTIME_SIGNATURE_H
