//===- weft/Trace/DType.h - Element types ---------------------------------===//
#ifndef WEFT_TRACE_DTYPE_H
#define WEFT_TRACE_DTYPE_H

#include "llvm/ADT/StringRef.h"
#include <cstdint>
#include <optional>

namespace weft {
/// A bool takes one byte, which holds 0 or 1.
enum class DType : uint8_t {
  Bool,
  I8,
  I16,
  I32,
  I64,
  U8,
  U16,
  U32,
  U64,
  F8E4M3,
  F8E5M2,
  F16,
  BF16,
  F32,
  F64
};

constexpr bool isFloat(DType T) { return T >= DType::F8E4M3; }
constexpr bool isSigned(DType T) { return T >= DType::I8 && T <= DType::I64; }
constexpr bool isInteger(DType T) { return T != DType::Bool && !isFloat(T); }
/// The type in which arithmetic on \p T is done: f32 for the narrow floats.
constexpr DType computeType(DType T) {
  return isFloat(T) && T < DType::F32 ? DType::F32 : T;
}
unsigned sizeOf(DType T);
/// The significant bits of a float type.
unsigned precisionOf(DType T);
llvm::StringRef nameOf(DType T);
std::optional<DType> parseDType(llvm::StringRef Name);

/// The bits of \p Value, rounded to the float type \p T, and the way back.
uint64_t encodeFloat(double Value, DType T);
double decodeFloat(uint64_t Bits, DType T);
} // namespace weft

#endif // WEFT_TRACE_DTYPE_H
