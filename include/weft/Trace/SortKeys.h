//===- weft/Trace/SortKeys.h - Unsigned integers that sort like elements --===//
#ifndef WEFT_TRACE_SORTKEYS_H
#define WEFT_TRACE_SORTKEYS_H

#include "weft/Trace/Ops.h"
#include "llvm/Support/MathExtras.h"

namespace weft {
/// The number of low bits that a key of \p Type uses.
inline unsigned keyBitsOf(DType Type) { return 8 * sizeOf(Type); }
inline DType keyTypeOf(DType Type) {
  return keyBitsOf(Type) > 32 ? DType::U64 : DType::U32;
}

/// The bits that differ between an integer or a bool and its key.
inline uint64_t keyMaskOf(DType Type, bool Descending) {
  uint64_t All = llvm::maxUIntN(keyBitsOf(Type));
  return (Descending ? All : 0) ^ (isSigned(Type) ? All / 2 + 1 : 0);
}

/// Builds the key of \p X, which is lower for the element that a sort puts
/// first. All NaNs have one key, and so have the two zeros.
///
/// The graph and the kernel IR both need it, so \p Apply(Op, DType,
/// Operands...) and \p Constant(DType, Bits) make the values.
template <typename Value>
Value buildSortKey(Value X, DType Type, bool Descending, auto Apply,
                   auto Constant) {
  DType Word = keyTypeOf(Type);
  auto Number = [&](uint64_t Bits) {
    return Constant(Word, Bits & llvm::maxUIntN(keyBitsOf(Word)));
  };
  auto Unsigned = DType(unsigned(DType::U8) + llvm::Log2_32(sizeOf(Type)));
  Value Key =
      isFloat(Type) || isSigned(Type) ? Apply(Op::Bitcast, Unsigned, X) : X;
  if (Unsigned != Word)
    Key = Apply(Op::Cast, Word, Key);
  if (isFloat(Type)) {
    // The key is the sign bit's weight, plus or minus the magnitude.
    uint64_t Sign = uint64_t(1) << (keyBitsOf(Type) - 1);
    Value Positive = Apply(Op::Less, DType::Bool, Key, Number(Sign));
    Value Above = Apply(Op::Xor, Word, Key, Number(Sign));
    Value Below = Apply(Op::Sub, Word, Number(2 * Sign), Key);
    Key = Apply(Op::Select, Word, Positive, Above, Below);
    Value IsNaN = Apply(Op::NotEqual, DType::Bool, X, X);
    Key = Apply(Op::Select, Word, IsNaN, Number(2 * Sign - 1), Key);
  }
  uint64_t Mask = keyMaskOf(Type, Descending);
  return Mask ? Apply(Op::Xor, Word, Key, Number(Mask)) : Key;
}
} // namespace weft

#endif // WEFT_TRACE_SORTKEYS_H
