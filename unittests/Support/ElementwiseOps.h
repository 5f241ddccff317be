//===- ElementwiseOps.h - The op table, for tests -------------------------===//
#ifndef WEFT_UNITTESTS_SUPPORT_ELEMENTWISEOPS_H
#define WEFT_UNITTESTS_SUPPORT_ELEMENTWISEOPS_H

#include "weft/Trace/Ops.h"
#include <vector>

namespace weft {
inline std::vector<DType> allTypes() {
  std::vector<DType> Types;
  for (int I = 0; I <= int(DType::F64); ++I)
    Types.push_back(DType(I));
  return Types;
}

struct TypedOp {
  Op Opcode;
  unsigned Arity;
  DType Result;
};

/// The ops whose operands may all have \p Type, but for those with own rules.
inline std::vector<TypedOp> opsOn(DType Type) {
  const bool Float = isFloat(Type), Number = Type != DType::Bool, Any = true,
             Bits = !Float, Integer = isInteger(Type), Compare = true,
             Own = false;
  std::vector<TypedOp> Ops;
#define ELEMENTWISE(Id, Name, Arity, Rule, ...)                                \
  if (Rule)                                                                    \
    Ops.push_back({Op::Id, Arity,                                              \
                   llvm::StringRef(#Rule) == "Compare" ? DType::Bool : Type});
#include "weft/Trace/Ops.def"
  return Ops;
}
} // namespace weft

#endif // WEFT_UNITTESTS_SUPPORT_ELEMENTWISEOPS_H
