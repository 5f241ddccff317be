//===- weft/Trace/Scalar.h - The meaning of ops on single elements --------===//
#ifndef WEFT_TRACE_SCALAR_H
#define WEFT_TRACE_SCALAR_H

#include "weft/Trace/Ops.h"
#include "llvm/Support/Endian.h"
#include <utility>

namespace weft::trace {
/// Holds every value of every integer type.
using Wide = __int128;

/// Ops.def explains these.
enum class TypeRule : uint8_t {
  Float,
  Number,
  Any,
  Bits,
  Integer,
  Compare,
  Own
};
TypeRule typeRuleOf(Op O);

/// The result of an elementwise op on operands of type \p T, not yet rounded
/// or wrapped. Not for ops with a rule of their own.
double evaluateReal(Op O, DType T, double A, double B = 0, double C = 0);
Wide evaluateWhole(Op O, DType T, Wide A, Wide B = 0);

/// The value that \p Bits stand for, and the bits of \p Value cast to \p T.
Wide toWhole(uint64_t Bits, DType T);
double toReal(uint64_t Bits, DType T);
uint64_t fromWhole(Wide Value, DType T);
uint64_t fromReal(double Value, DType T);
uint64_t castBits(uint64_t Bits, DType From, DType To);
/// \p Value, cast to \p T and back.
double roundTo(double Value, DType T);

/// The least and the greatest value of a type that is not a float.
std::pair<Wide, Wide> rangeOf(DType T);

/// Element \p I of an array whose elements have \p Width bytes.
inline uint64_t loadBits(const void *Data, int64_t I, unsigned Width) {
  using namespace llvm::support::endian;
  const uint8_t *At = static_cast<const uint8_t *>(Data) + I * Width;
  return Width == 4   ? read32le(At)
         : Width == 2 ? read16le(At)
         : Width == 8 ? read64le(At)
                      : *At;
}

inline void storeBits(void *Data, int64_t I, unsigned Width, uint64_t Bits) {
  using namespace llvm::support::endian;
  uint8_t *At = static_cast<uint8_t *>(Data) + I * Width;
  if (Width == 4)
    write32le(At, Bits);
  else if (Width == 2)
    write16le(At, Bits);
  else if (Width == 8)
    write64le(At, Bits);
  else
    *At = Bits;
}
} // namespace weft::trace

#endif // WEFT_TRACE_SCALAR_H
