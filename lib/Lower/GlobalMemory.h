//===- GlobalMemory.h - Loads of inputs and stores of results -------------===//
#ifndef WEFT_LIB_LOWER_GLOBALMEMORY_H
#define WEFT_LIB_LOWER_GLOBALMEMORY_H

#include "StepBuilder.h"

namespace weft::lower {
class GlobalMemory : AttemptContext {
public:
  explicit GlobalMemory(const AttemptContext &Context)
      : AttemptContext(Context) {}

  /// The access that reads element \p E of the input \p V.
  ir::Access source(ValueId V, const Element &E);
  /// Stores \p V's element at \p At, if this point is the one to. \p Target
  /// gives the element that a scatter writes.
  void store(ValueId V, PointId At, Value Content,
             llvm::function_ref<Shape()> Target);
  /// Refuses the part unless it overwrites inputs safely.
  void checkUpdates();

private:
  /// An access to an input of the program.
  struct InputAccess {
    ir::Access At;
    size_t Stretch;
    ValueId V;
    bool Repeated = false; ///< Other points compute the same element too.
  };
  std::vector<InputAccess> Loads, Updates;

  ir::Access access(ValueId V, ArrayRef<Expr> Index, const MaybePredicate &When,
                    bool Writes);
  bool isRewritten(ValueId V) const;
  bool isSafe(const InputAccess &Load, ValueId Update) const;
  void delayUpdates();
};
} // namespace weft::lower

#endif // WEFT_LIB_LOWER_GLOBALMEMORY_H
