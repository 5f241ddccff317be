//===- DType.cpp - Element types ------------------------------------------===//
#include "weft/Trace/DType.h"
#include <bit>
#include <cassert>
#include <cmath>

using namespace weft;

namespace {
struct TypeInfo {
  llvm::StringLiteral Name;
  unsigned Bytes;
  /// Of a float: the stored bits of its fraction. Of a narrow one also its
  /// exponent's bias, the first code after the finite ones, and the code of
  /// NaN.
  unsigned Fraction = 0, Bias = 0, Overflow = 0, NaN = 0;
};
} // namespace

static constexpr TypeInfo Types[] = {{"bool", 1},
                                     {"i8", 1},
                                     {"i16", 2},
                                     {"i32", 4},
                                     {"i64", 8},
                                     {"u8", 1},
                                     {"u16", 2},
                                     {"u32", 4},
                                     {"u64", 8},
                                     {"f8e4m3", 1, 3, 7, 0x7F, 0x7F},
                                     {"f8e5m2", 1, 2, 15, 0x7C, 0x7F},
                                     {"f16", 2, 10, 15, 0x7C00, 0x7E00},
                                     {"bf16", 2, 7, 127, 0x7F80, 0x7FC0},
                                     {"f32", 4, 23},
                                     {"f64", 8, 52}};

unsigned weft::sizeOf(DType T) { return Types[unsigned(T)].Bytes; }
unsigned weft::precisionOf(DType T) { return Types[unsigned(T)].Fraction + 1; }
llvm::StringRef weft::nameOf(DType T) { return Types[unsigned(T)].Name; }

std::optional<DType> weft::parseDType(llvm::StringRef Name) {
  for (const TypeInfo &Info : Types)
    if (Info.Name == Name)
      return DType(&Info - Types);
  return std::nullopt;
}

uint64_t weft::encodeFloat(double Value, DType T) {
  assert(isFloat(T) && "not a float type");
  if (T == DType::F64)
    return std::bit_cast<uint64_t>(Value);
  auto Single = std::bit_cast<uint32_t>(float(Value));
  if (T == DType::F32)
    return Single;
  const TypeInfo &Info = Types[unsigned(T)];
  uint64_t Sign = uint64_t(Single >> 31) << (Info.Bytes * 8 - 1);
  if (std::isnan(Value))
    return Sign | Info.NaN;

  // A carry out of the rounded fraction lands in the exponent, as it should.
  int Stored = Single >> 23 & 0xFF;
  uint64_t Significand = (Single & 0x7FFFFF) | (Stored ? 0x800000 : 0);
  int Exponent = std::max(Stored, 1) - 127 + int(Info.Bias);
  int Dropped =
      std::min(23 - int(Info.Fraction) + std::max(1 - Exponent, 0), 32);
  uint64_t Odd = Significand >> Dropped & 1;
  uint64_t Code =
      (uint64_t(std::max(Exponent - 1, 0)) << Info.Fraction) +
      ((Significand + (uint64_t(1) << (Dropped - 1)) - 1 + Odd) >> Dropped);
  return Sign | std::min<uint64_t>(Code, Info.Overflow);
}

double weft::decodeFloat(uint64_t Bits, DType T) {
  assert(isFloat(T) && "not a float type");
  if (T == DType::F64)
    return std::bit_cast<double>(Bits);
  if (T == DType::F32 || T == DType::BF16)
    return std::bit_cast<float>(uint32_t(T == DType::F32 ? Bits : Bits << 16));
  const TypeInfo &Info = Types[unsigned(T)];
  uint64_t Sign = uint64_t(1) << (Info.Bytes * 8 - 1), Code = Bits & (Sign - 1);
  uint64_t Exponent = std::max<uint64_t>(Code >> Info.Fraction, 1);
  double Magnitude = double(Code - ((Exponent - 1) << Info.Fraction)) *
                     std::bit_cast<double>(
                         (1023 + Exponent - Info.Bias - Info.Fraction) << 52);
  if (Code >= Info.Overflow)
    Magnitude = Code == Info.Overflow && Code != Info.NaN ? INFINITY : NAN;
  return Bits & Sign ? -Magnitude : Magnitude;
}
