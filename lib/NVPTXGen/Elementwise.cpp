//===- Elementwise.cpp - IR for one element -------------------------------===//
// Masked lanes compute on garbage, so nothing here traps or yields poison for
// any operand.

#include "weft/NVPTXGen/Elementwise.h"
#include "Library.h"
#include "Math.h"
#include "weft/NVPTXGen/Primitives.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/IR/PatternMatch.h"
#include "llvm/Support/FormatVariadic.h"
#include <bit>
#include <cmath>

using namespace llvm;
using namespace llvm::PatternMatch;
using namespace weft;

Type *ElementwiseEmitter::typeOf(DType Type) const {
  switch (Type) {
  case DType::Bool:
    return B.getInt1Ty();
  case DType::F16:
    return B.getHalfTy();
  case DType::BF16:
    return B.getBFloatTy();
  case DType::F32:
    return B.getFloatTy();
  case DType::F64:
    return B.getDoubleTy();
  default:
    return B.getIntNTy(8 * sizeOf(Type));
  }
}

Constant *ElementwiseEmitter::constant(DType Type, uint64_t Bits) const {
  llvm::Type *Ty = typeOf(Type);
  APInt Pattern = APInt(64, Bits).trunc(Ty->getScalarSizeInBits());
  return ConstantExpr::getBitCast(B.getInt(Pattern), Ty);
}

/// The constant \p C in the type of \p V.
static Constant *like(Value *V, int64_t C) {
  Type *Ty = V->getType();
  return ConstantInt::get(Ty, APInt(64, C).trunc(Ty->getScalarSizeInBits()));
}

//===----------------------------------------------------------------------===//
// Casts
//===----------------------------------------------------------------------===//

/// A bf16 is the top half of an f32. One shift or mask of the word that holds
/// it makes that; fpext takes two for the upper lane.
static Value *widenBF16(IRBuilder<> &B, Value *V) {
  Type *F32 = B.getFloatTy();
  Value *Vector;
  uint64_t Lane;
  if (match(V, m_ExtractElt(m_Value(Vector), m_ConstantInt(Lane))) &&
      Vector->getType()->getPrimitiveSizeInBits().isKnownMultipleOf(32)) {
    Value *Word = gpu::wordOf(B, Vector, Lane / 2);
    return B.CreateBitCast(
        Lane % 2 ? B.CreateAnd(Word, 0xffff0000) : B.CreateShl(Word, 16), F32);
  }
  // A value that is rounded and widened again goes straight to an upper lane.
  // Rounding it alone would also occupy the special-function unit.
  if (auto *Rounded = dyn_cast<FPTruncInst>(V);
      Rounded && Rounded->getSrcTy() == F32)
    return B.CreateBitCast(
        B.CreateIntrinsic(Intrinsic::nvvm_ff2bf16x2_rn,
                          {Rounded->getOperand(0), ConstantFP::get(F32, 0)}),
        F32);
  return B.CreateFPExt(V, F32);
}

namespace {
/// A value's minima and maxima with constants, outermost first.
struct Clamp {
  Value *Of;
  SmallVector<std::pair<Intrinsic::ID, ConstantFP *>, 2> Bounds;

  explicit Clamp(Value *V) : Of(V) {
    for (IntrinsicInst *Call; (Call = dyn_cast<IntrinsicInst>(Of));) {
      Intrinsic::ID Kind = Call->getIntrinsicID();
      if ((Kind != Intrinsic::minimum && Kind != Intrinsic::maximum) ||
          !isa<ConstantFP>(Call->getArgOperand(1)))
        break;
      Bounds.push_back({Kind, cast<ConstantFP>(Call->getArgOperand(1))});
      Of = Call->getArgOperand(0);
    }
  }
  bool allBounds(function_ref<bool(const APFloat &)> Holds) const {
    return all_of(Bounds, [&](auto &B) { return Holds(B.second->getValue()); });
  }
  /// Whether the result is NaN or at most \p Size in magnitude.
  bool isWithin(double Size) const {
    return !all_equal(make_first_range(Bounds)) &&
           allBounds([&](const APFloat &C) {
             return std::abs(C.convertToDouble()) <= Size;
           });
  }
};
} // namespace

/// From f32 to 32 bits or fewer, the instruction saturates and gives 0 for NaN
/// by itself. It can also take over a rounding, across a clamp to integers.
static Value *floatToInteger(IRBuilder<> &B, Value *V, Type *To, bool Signed) {
  if (!V->getType()->isFloatTy() || To->isIntegerTy(64) || isa<Constant>(V))
    return B.CreateIntrinsic(
        To, Signed ? Intrinsic::fptosi_sat : Intrinsic::fptoui_sat, {V});
  Clamp Around(V);
  bool Rounds = Around.allBounds(std::mem_fn(&APFloat::isInteger)) &&
                match(Around.Of, m_Intrinsic<Intrinsic::roundeven>(m_Value(V)));
  if (Rounds)
    for (auto [Kind, Bound] : reverse(Around.Bounds))
      V = B.CreateBinaryIntrinsic(Kind, V, Bound);
  std::string Text = formatv("cvt.{}.{}{}.f32 $0, $1;", Rounds ? "rni" : "rzi",
                             Signed ? 's' : 'u', To->getIntegerBitWidth());
  return B.CreateTrunc(
      weft::gpu::computeInAssembly(B, B.getInt32Ty(), Text, "=r,f", V), To);
}

Value *ElementwiseEmitter::decodeE4M3(Value *V) {
  Value *Byte = B.CreateZExt(V, B.getInt16Ty());
  if (convertsFP8()) {
    Value *Pair = B.CreateIntrinsic(Intrinsic::nvvm_e4m3x2_to_f16x2_rn, {Byte});
    return B.CreateFPExt(B.CreateExtractElement(Pair, uint64_t(0)),
                         B.getFloatTy());
  }
  // The same fields in an f16 stand for 1/256 of the value, subnormals too.
  Value *Size = B.CreateAnd(Byte, 0x7f);
  Value *Sign = B.CreateShl(B.CreateAnd(Byte, 0x80), 8);
  Value *Half = B.CreateOr(B.CreateShl(Size, 7), Sign);
  Value *NaN = B.CreateOr(Sign, 0x7e00);
  Half = B.CreateSelect(B.CreateICmpEQ(Size, like(Size, 0x7f)), NaN, Half);
  return B.CreateFMul(
      B.CreateFPExt(B.CreateBitCast(Half, B.getHalfTy()), B.getFloatTy()),
      ConstantFP::get(B.getFloatTy(), 256));
}

/// Rounds to nearest even. What rounds past the largest finite value gets the
/// next code, which is NaN in e4m3 and infinity in e5m2.
static Value *encodeFP8(IRBuilder<> &B, Value *V, DType To) {
  const bool E4M3 = To == DType::F8E4M3;
  auto Float = [&](double C) { return ConstantFP::get(B.getFloatTy(), C); };
  Value *Size = B.CreateUnaryIntrinsic(Intrinsic::fabs, V);
  const int Fraction = E4M3 ? 3 : 2, Bias = E4M3 ? 7 : 15;
  const int Dropped = 23 - Fraction;
  // Adding a float whose last place is the subnormals' rounds them.
  const float Rounder = std::ldexp(1.0F, Dropped + 1 - Bias);
  Value *Subnormal = B.CreateSub(
      B.CreateBitCast(B.CreateFAdd(Size, Float(Rounder)), B.getInt32Ty()),
      B.getInt32(std::bit_cast<uint32_t>(Rounder)));
  Value *Bits = B.CreateBitCast(Size, B.getInt32Ty());
  Value *Odd = B.CreateAnd(B.CreateLShr(Bits, Dropped), 1);
  Value *Rebiased = B.CreateAdd(
      Bits, like(Bits, (1 << (Dropped - 1)) - 1 - ((127 - Bias) << 23)));
  Value *Normal = B.CreateBinaryIntrinsic(
      Intrinsic::umin, B.CreateLShr(B.CreateAdd(Rebiased, Odd), Dropped),
      B.getInt32(E4M3 ? 0x7f : 0x7c));
  Value *Code = B.CreateSelect(
      B.CreateFCmpOLT(Size, Float(std::ldexp(1, 1 - Bias))), Subnormal, Normal);
  if (!E4M3)
    Code = B.CreateSelect(B.CreateFCmpUNO(V, V), B.getInt32(0x7f), Code);
  Value *Top = B.CreateLShr(B.CreateBitCast(V, B.getInt32Ty()), 24);
  return B.CreateOr(Code, B.CreateAnd(Top, 0x80));
}

Value *ElementwiseEmitter::packFP8(ArrayRef<Value *> Lanes, DType From,
                                   DType To) {
  Value *Word = B.getInt32(0);
  auto Wide =
      map_to_vector(Lanes, [&](Value *V) { return cast(V, From, DType::F32); });
  if (!convertsFP8()) {
    for (auto [I, V] : enumerate(Wide))
      Word = B.CreateOr(B.CreateShl(encodeFP8(B, V, To), 8 * I), Word);
    return B.CreateTrunc(Word, B.getIntNTy(8 * Lanes.size()));
  }
  const bool E4M3 = To == DType::F8E4M3;
  auto Float = [&](double C) { return ConstantFP::get(B.getFloatTy(), C); };
  for (size_t I = 0; I < Wide.size(); I += 2) {
    Value *Pair = B.CreateIntrinsic(
        E4M3 ? Intrinsic::nvvm_ff_to_e4m3x2_rn
             : Intrinsic::nvvm_ff_to_e5m2x2_rn,
        {I + 1 < Wide.size() ? Wide[I + 1] : Float(0), Wide[I]});
    Word = B.CreateOr(B.CreateShl(B.CreateZExt(Pair, B.getInt32Ty()), 8 * I),
                      Word);
  }
  // The hardware stops at the largest finite value.
  for (auto [I, V] : enumerate(Wide)) {
    if (Clamp(V).isWithin(E4M3 ? 448 : 57344))
      continue;
    Value *Size = B.CreateUnaryIntrinsic(Intrinsic::fabs, V);
    Value *Overflows = E4M3 ? B.CreateFCmpOGT(Size, Float(464))
                            : B.CreateFCmpOGE(Size, Float(61440));
    Word = B.CreateSelect(Overflows, B.CreateAdd(Word, B.getInt32(1 << 8 * I)),
                          Word);
    // It also drops the sign of a NaN, which means nothing after arithmetic.
    if (!isa<BinaryOperator>(V)) {
      Value *Sign = B.CreateLShr(B.CreateBitCast(V, B.getInt32Ty()), 31);
      Word = B.CreateOr(B.CreateShl(Sign, 8 * I + 7), Word);
    }
  }
  return B.CreateTrunc(Word, B.getIntNTy(8 * Lanes.size()));
}

/// From \p From to its computeType().
Value *ElementwiseEmitter::widen(Value *V, DType From) {
  switch (From) {
  case DType::F8E4M3:
    return decodeE4M3(V);
  case DType::F8E5M2:
    // It is the top half of an f16.
    V = B.CreateBitCast(B.CreateShl(B.CreateZExt(V, B.getInt16Ty()), 8),
                        B.getHalfTy());
    [[fallthrough]];
  case DType::F16:
    return B.CreateFPExt(V, B.getFloatTy());
  case DType::BF16:
    return widenBF16(B, V);
  default:
    return V;
  }
}

/// From the computeType() of \p To. ptxas pairs neighbouring roundings itself.
Value *ElementwiseEmitter::narrow(Value *V, DType To) {
  if (To == computeType(To))
    return V;
  return sizeOf(To) == 1 ? packFP8(V, DType::F32, To)
                         : B.CreateFPTrunc(V, typeOf(To));
}

Value *ElementwiseEmitter::cast(Value *V, DType From, DType To) {
  if (From == To)
    return V;
  V = widen(V, From);
  Type *Ty = typeOf(computeType(To));
  if (To == DType::Bool)
    return isFloat(From)
               ? B.CreateFCmpUNE(V, Constant::getNullValue(V->getType()))
               : B.CreateIsNotNull(V);
  if (isInteger(To))
    return isFloat(From) ? floatToInteger(B, V, Ty, isSigned(To))
                         : B.CreateIntCast(V, Ty, isSigned(From));
  if (isFloat(From))
    V = B.CreateFPCast(V, Ty);
  else if (From == DType::Bool)
    V = B.CreateSelect(V, ConstantFP::get(Ty, 1), ConstantFP::get(Ty, 0));
  else
    V = isSigned(From) ? B.CreateSIToFP(V, Ty) : B.CreateUIToFP(V, Ty);
  return narrow(V, To);
}

//===----------------------------------------------------------------------===//
// Integers and bools
//===----------------------------------------------------------------------===//

static Value *emitDivision(IRBuilder<> &B, Op Opcode, bool Signed, Value *X,
                           Value *Y) {
  // 0 and -1 may trap, so they divide by 1 and their quotient is X * Y.
  Value *Special = Signed
                       ? B.CreateICmpULE(B.CreateAdd(Y, like(Y, 1)), like(Y, 1))
                       : B.CreateIsNull(Y);
  Value *Divisor = B.CreateSelect(Special, like(Y, 1), Y);
  Value *Divided = Signed ? B.CreateSDiv(X, Divisor) : B.CreateUDiv(X, Divisor);
  Value *Quotient = B.CreateSelect(Special, B.CreateMul(X, Y), Divided);
  Value *Rest = B.CreateSub(X, B.CreateMul(Quotient, Y));
  if (Signed && (Opcode == Op::FloorDiv || Opcode == Op::Remainder)) {
    Value *Inexact = B.CreateIsNotNull(Rest);
    Value *Opposite = B.CreateIsNeg(B.CreateXor(X, Y));
    Value *RoundedUp = B.CreateAnd(Inexact, Opposite);
    RoundedUp = B.CreateAnd(RoundedUp, B.CreateNot(Special));
    Quotient = B.CreateSub(Quotient, B.CreateZExt(RoundedUp, X->getType()));
    Rest = B.CreateSelect(RoundedUp, B.CreateAdd(Rest, Y), Rest);
  }
  return Opcode == Op::FloorDiv || Opcode == Op::TruncDiv ? Quotient : Rest;
}

static Value *emitPower(IRBuilder<> &B, bool Signed, Value *X, Value *Y) {
  Value *Base = B.CreateZExt(X, B.getInt64Ty());
  Value *Exponent = B.CreateZExt(Y, B.getInt64Ty());
  Value *Power = B.CreateTrunc(
      callLibrary(B, "weft_power_i64", {Base, Exponent}), X->getType());
  if (!Signed)
    return Power;
  // Read as unsigned, a negative exponent keeps its parity, which is all that
  // the bases -1, 0 and 1 need.
  Value *Large = B.CreateICmpUGT(B.CreateAdd(X, like(X, 1)), like(X, 2));
  return B.CreateSelect(B.CreateAnd(Large, B.CreateIsNeg(Y)), like(X, 0),
                        Power);
}

static Value *emitShift(IRBuilder<> &B, Op Opcode, bool Signed, Value *X,
                        Value *Y) {
  Value *Last = like(X, X->getType()->getScalarSizeInBits() - 1);
  Value *Count = B.CreateBinaryIntrinsic(Intrinsic::umin, Y, Last);
  if (Opcode == Op::ShiftRight && Signed)
    return B.CreateAShr(X, Count);
  Value *Shifted =
      Opcode == Op::ShiftLeft ? B.CreateShl(X, Count) : B.CreateLShr(X, Count);
  return B.CreateSelect(B.CreateICmpULE(Y, Last), Shifted, like(X, 0));
}

static Value *emitIntegerOp(IRBuilder<> &B, Op Opcode, DType Type, Value *X,
                            Value *Y) {
  const bool Signed = isSigned(Type);
  switch (Opcode) {
  case Op::Add:
    return B.CreateAdd(X, Y);
  case Op::Sub:
    return B.CreateSub(X, Y);
  case Op::Mul:
    return B.CreateMul(X, Y);
  case Op::FloorDiv:
  case Op::TruncDiv:
  case Op::Remainder:
  case Op::Fmod:
    return emitDivision(B, Opcode, Signed, X, Y);
  case Op::Pow:
    return emitPower(B, Signed, X, Y);
  case Op::Neg:
    return B.CreateNeg(X);
  case Op::Abs:
    return Signed ? B.CreateBinaryIntrinsic(Intrinsic::abs, X, B.getFalse())
                  : X;
  case Op::Maximum:
    return Type == DType::Bool
               ? B.CreateOr(X, Y)
               : B.CreateBinaryIntrinsic(
                     Signed ? Intrinsic::smax : Intrinsic::umax, X, Y);
  case Op::Minimum:
    return Type == DType::Bool
               ? B.CreateAnd(X, Y)
               : B.CreateBinaryIntrinsic(
                     Signed ? Intrinsic::smin : Intrinsic::umin, X, Y);
  case Op::Equal:
    return B.CreateICmpEQ(X, Y);
  case Op::NotEqual:
    return B.CreateICmpNE(X, Y);
  case Op::Less:
    return Signed ? B.CreateICmpSLT(X, Y) : B.CreateICmpULT(X, Y);
  case Op::LessEqual:
    return Signed ? B.CreateICmpSLE(X, Y) : B.CreateICmpULE(X, Y);
  case Op::And:
    return B.CreateAnd(X, Y);
  case Op::Or:
    return B.CreateOr(X, Y);
  case Op::Xor:
    return B.CreateXor(X, Y);
  case Op::Not:
    return B.CreateNot(X);
  case Op::ShiftLeft:
  case Op::ShiftRight:
    return emitShift(B, Opcode, Signed, X, Y);
  default:
    llvm_unreachable("the op's rule admits no integers");
  }
}

//===----------------------------------------------------------------------===//
// Ops
//===----------------------------------------------------------------------===//

/// The float ops that work on the type's own encoding and round nothing.
Value *ElementwiseEmitter::emitOnBits(Op Opcode, DType Type,
                                      ArrayRef<Value *> Operands) {
  const unsigned Width = 8 * sizeOf(Type);
  Value *X = B.CreateBitCast(Operands.front(), B.getIntNTy(Width));
  Value *Y = B.CreateBitCast(Operands.back(), B.getIntNTy(Width));
  const APInt SignBit = APInt::getSignMask(Width);
  Value *Size = B.CreateAnd(X, ~SignBit);
  Value *Sign = B.CreateAnd(Y, SignBit);
  Value *Result = Size;
  if (Opcode == Op::Neg) {
    Result = B.CreateXor(X, SignBit);
  } else if (Opcode == Op::CopySign) {
    Result = B.CreateOr(Size, Sign);
  } else if (Opcode == Op::NextAfter) {
    Value *From = widen(Operands[0], Type), *Toward = widen(Operands[1], Type);
    Value *Rises = B.CreateFCmpOLT(From, Toward);
    Value *Grows = B.CreateXor(Rises, B.CreateIsNeg(X));
    Result = B.CreateAdd(X, B.CreateSelect(Grows, like(X, 1), like(X, -1)));
    Value *Least = B.CreateOr(Sign, 1);
    Result = B.CreateSelect(B.CreateIsNull(Size), Least, Result);
    Result = B.CreateSelect(B.CreateFCmpUEQ(From, Toward), Y, Result);
    Result = B.CreateSelect(B.CreateFCmpUNO(From, From), X, Result);
  }
  return B.CreateBitCast(Result, typeOf(Type));
}

Value *ElementwiseEmitter::emit(Op Opcode, DType From, DType To,
                                ArrayRef<Value *> Operands) {
  switch (Opcode) {
  case Op::Copy:
    return Operands[0];
  case Op::Select:
    // ptxas rounds neighbouring values of a store in pairs, which a select
    // between rounded values would prevent. So the select comes before the
    // rounding.
    if (computeType(To) != To && sizeOf(To) == 2 &&
        any_of(Operands, IsaPred<FPTruncInst>)) {
      auto Wide = [&](Value *V) {
        auto *Rounded = dyn_cast<FPTruncInst>(V);
        return Rounded ? Rounded->getOperand(0) : widen(V, To);
      };
      Value *Then = Wide(Operands[1]);
      return narrow(B.CreateSelect(Operands[0], Then, Wide(Operands[2])), To);
    }
    return B.CreateSelect(Operands[0], Operands[1], Operands[2]);
  case Op::Bitcast:
    if (To == DType::Bool)
      return B.CreateIsNotNull(Operands[0]);
    return B.CreateZExtOrBitCast(Operands[0], typeOf(To));
  case Op::Neg:
  case Op::Abs:
  case Op::CopySign:
    if (From == computeType(From))
      break;
    [[fallthrough]];
  case Op::NextAfter:
    return emitOnBits(Opcode, From, Operands);
  default:
    break;
  }
  if (!isFloat(From))
    return emitIntegerOp(B, Opcode, From, Operands.front(), Operands.back());
  auto Wide = map_to_vector(Operands, [&](Value *V) { return widen(V, From); });
  return narrow(emitFloatOp(B, Opcode, From, Wide, Strict), To);
}

std::array<Value *, 4> ElementwiseEmitter::philox(Value *Key, Value *Counter,
                                                  uint64_t Stream) {
  using Halves = std::array<Value *, 2>;
  auto Split = [&](Value *V) -> Halves {
    return {B.CreateTrunc(V, B.getInt32Ty()),
            B.CreateTrunc(B.CreateLShr(V, 32), B.getInt32Ty())};
  };
  auto Multiply = [&](Value *V, uint64_t Factor) {
    return Split(
        B.CreateNUWMul(B.CreateZExt(V, B.getInt64Ty()), B.getInt64(Factor)));
  };
  Halves K = Split(Key), Low = Split(Counter), High = Split(B.getInt64(Stream));
  std::array<Value *, 4> W = {Low[0], Low[1], High[0], High[1]};
  for (int Round = 0; Round < 10; ++Round) {
    Halves P = Multiply(W[0], 0xD2511F53), Q = Multiply(W[2], 0xCD9E8D57);
    W = {B.CreateXor(B.CreateXor(Q[1], W[1]), K[0]), Q[0],
         B.CreateXor(B.CreateXor(P[1], W[3]), K[1]), P[0]};
    K = {B.CreateAdd(K[0], B.getInt32(0x9E3779B9)),
         B.CreateAdd(K[1], B.getInt32(0xBB67AE85))};
  }
  return W;
}
