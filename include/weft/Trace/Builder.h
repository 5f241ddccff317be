//===- weft/Trace/Builder.h - From ops to primitives ----------------------===//
#ifndef WEFT_TRACE_BUILDER_H
#define WEFT_TRACE_BUILDER_H

#include "weft/Support/Guards.h"
#include "weft/Trace/Module.h"
#include "llvm/ADT/StringSet.h"

namespace weft {
Argument tensorArgument(ValueId V);
Argument integerArgument(Expr Number);
Argument realArgument(double Number);
Argument booleanArgument(bool Truth);
/// A type such as "f32", a choice such as "add", or "..." in a subscript.
Argument wordArgument(StringRef Text);
Argument listArgument(std::vector<Argument> Items);

/// Builds a Graph from the ops of docs/language.md, which promote, broadcast
/// and check their arguments. A member that fails changes nothing.
class Builder {
public:
  /// Declares an input; \p I.Value is ignored. An empty name becomes "inN".
  Expected<Argument> addInput(Input I, DType Type, ArrayRef<Expr> Extents);
  /// Makes \p Custom known to the op `custom`.
  Error addCustomOp(CustomOp Custom);

  /// Applies the op \p Name. The result is a tensor, a list (`split`, `shape`),
  /// none (`require`), or a literal if all of \p Arguments are.
  /// \p Explain may add to the requirements that the op leaves.
  Expected<Argument> call(StringRef Name, ArrayRef<Argument> Arguments,
                          llvm::function_ref<void(Requirement &)> Explain = {});

  /// Lets schedules refer to the tensor \p Value as \p Name. A name that is
  /// given again moves, unless it is an input's.
  Error setName(StringRef Name, const Argument &Value);
  Error setFunctionName(StringRef Name);

  /// Adds a tensor, with what `layout` and `update` have said about it.
  Error addOutput(const Argument &Value);

  const Graph &graph() const { return G; }
  Graph take() && { return std::move(G); }

private:
  Graph G;
  /// What Graph::Requirements says about single symbols.
  Guards Facts;
  /// Those that the inputs mention.
  llvm::StringSet<> Symbols;
};

/// The reference of all ops, in Markdown.
std::string describeOps();
} // namespace weft

#endif // WEFT_TRACE_BUILDER_H
