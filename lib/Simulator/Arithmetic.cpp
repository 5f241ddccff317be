//===- Arithmetic.cpp - The GPU's arithmetic, on the host -----------------===//
// Approximate instructions give the correctly rounded value here.
#include "Machine.h"
#include "llvm/ADT/bit.h"
#include <cfloat>
#include <cmath>

using namespace weft;
using llvm::bit_cast;

static float exp2Of(float X) { return std::exp2(double(X)); }
static float log2Of(float X) { return std::log2(double(X)); }
static float reciprocalOf(float X) { return 1 / X; }
static float sqrtOf(float X) { return std::sqrt(X); }
static float rsqrtOf(float X) { return 1 / std::sqrt(double(X)); }
static float flush(float X) {
  return std::abs(X) < FLT_MIN ? std::copysign(0.0F, X) : X;
}
template <float (*Of)(float)> static float flushed(float X) {
  return flush(Of(flush(X)));
}
float sim::addFlushed(float X, float Y) { return flush(flush(X) + flush(Y)); }

/// Saturates, and puts \p High in the upper byte.
template <DType Type> static uint32_t packFloat8(float High, float Low) {
  constexpr float Largest = Type == DType::F8E4M3 ? 448 : 57344;
  auto Encode = [](float X) -> uint32_t {
    return std::isnan(X) ? 0x7f
                         : encodeFloat(std::clamp(X, -Largest, +Largest), Type);
  };
  return Encode(High) << 8 | Encode(Low);
}

static uint32_t unpackE4M3(uint32_t Pair) {
  auto Decode = [](uint8_t Bits) -> uint32_t {
    return encodeFloat(decodeFloat(Bits, DType::F8E4M3), DType::F16);
  };
  return Decode(Pair >> 8) << 16 | Decode(Pair);
}

/// Saturates, and gives 0 for NaN.
template <typename IntTy, bool Nearest> static uint32_t toInteger(float X) {
  using Limits = std::numeric_limits<IntTy>;
  double Rounded = Nearest ? std::rint(X) : X;
  return std::isnan(X)
             ? 0
             : IntTy(std::clamp<double>(Rounded, Limits::min(), Limits::max()));
}

static uint32_t maskAndFlip(uint32_t Word, uint32_t Mask, uint32_t Flip) {
  return (Word & Mask) ^ Flip;
}

/// Each digit of \p Selector picks one of the eight bytes, or with its top bit
/// that byte's sign.
static uint32_t permuteBytes(uint32_t Low, uint32_t High, uint32_t Selector) {
  uint64_t Bytes = uint64_t(High) << 32 | Low;
  uint32_t Result = 0;
  for (unsigned Shift = 0; Shift < 32; Shift += 8, Selector >>= 4) {
    auto Byte = int8_t(Bytes >> 8 * (Selector & 7));
    Result |= uint32_t(uint8_t(Selector & 8 ? Byte >> 7 : Byte)) << Shift;
  }
  return Result;
}

// LLVM calls these for conversions that the CPU lacks, and not every compiler's
// runtime has them. The 16 bits are returned in a floating-point register.
static float floatToBFloat(float X) {
  uint32_t Bits = bit_cast<uint32_t>(X);
  // The host also widens and narrows values that it only moves, so even a
  // signalling NaN must come through.
  if (std::isnan(X))
    Bits |= Bits & 0xffff ? 0x400000 : 0;
  else
    Bits += 0x7fff + (Bits >> 16 & 1);
  return bit_cast<float>(Bits >> 16);
}
static uint32_t packBFloats(float High, float Low) {
  return bit_cast<uint32_t>(floatToBFloat(High)) << 16 |
         bit_cast<uint32_t>(floatToBFloat(Low));
}
template <DType Type> static float narrowDouble(double X) {
  return bit_cast<float>(uint32_t(encodeFloat(X, Type)));
}

ArrayRef<Import> sim::arithmetic() {
  static const Import All[] = {
      {"nvvm.add.rn.ftz.f", (void *)addFlushed},
      {"nvvm.ex2.approx.f32", (void *)exp2Of},
      {"nvvm.ex2.approx.ftz.f32", (void *)flushed<exp2Of>},
      {"nvvm.lg2.approx.f", (void *)log2Of},
      {"nvvm.lg2.approx.ftz.f", (void *)flushed<log2Of>},
      {"nvvm.rcp.approx.ftz.f", (void *)flushed<reciprocalOf>},
      {"nvvm.sqrt.approx.f", (void *)sqrtOf},
      {"nvvm.rsqrt.approx.f", (void *)rsqrtOf},
      {"nvvm.rsqrt.approx.ftz.f", (void *)flushed<rsqrtOf>},
      {"nvvm.ff.to.e4m3x2.rn", (void *)packFloat8<DType::F8E4M3>},
      {"nvvm.ff.to.e5m2x2.rn", (void *)packFloat8<DType::F8E5M2>},
      {"nvvm.e4m3x2.to.f16x2.rn", (void *)unpackE4M3},
      {"nvvm.ff2bf16x2.rn", (void *)packBFloats},
      {"cvt.rzi.s8.f32", (void *)toInteger<int8_t, false>},
      {"cvt.rzi.s16.f32", (void *)toInteger<int16_t, false>},
      {"cvt.rzi.s32.f32", (void *)toInteger<int32_t, false>},
      {"cvt.rzi.u8.f32", (void *)toInteger<uint8_t, false>},
      {"cvt.rzi.u16.f32", (void *)toInteger<uint16_t, false>},
      {"cvt.rzi.u32.f32", (void *)toInteger<uint32_t, false>},
      {"cvt.rni.s8.f32", (void *)toInteger<int8_t, true>},
      {"cvt.rni.s16.f32", (void *)toInteger<int16_t, true>},
      {"cvt.rni.s32.f32", (void *)toInteger<int32_t, true>},
      {"cvt.rni.u8.f32", (void *)toInteger<uint8_t, true>},
      {"cvt.rni.u16.f32", (void *)toInteger<uint16_t, true>},
      {"cvt.rni.u32.f32", (void *)toInteger<uint32_t, true>},
      {"lop3.b32 $0, $1, $2, $3, 0x6a", (void *)maskAndFlip},
      {"nvvm.prmt", (void *)permuteBytes},
      {"__truncsfbf2", (void *)floatToBFloat},
      {"__truncdfbf2", (void *)narrowDouble<DType::BF16>},
      {"__truncdfhf2", (void *)narrowDouble<DType::F16>}};
  return All;
}
