//===- EmitPacked.cpp - Operands that share a register --------------------===//
// A matrix instruction takes 16-bit floats in pairs, and quantised weights come
// as bit fields of a word. Converting them one by one would take longer than
// loading them, so the steps that give an operand are selected again as
// instructions on whole words. Their scalar forms are then dead.
#include "KernelEmitter.h"
#include "weft/Trace/MatrixInstructions.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include <cmath>

using namespace weft;
using llvm::Value;

/// How many steps are looked through.
constexpr unsigned MaxDepth = 12;

/// A whole number that is some bits of a loaded word, plus a constant.
struct KernelEmitter::BitField {
  Value *Word;
  unsigned Shift, Bits;
  bool Signed;
  int64_t Bias = 0;

  /// The value at which the bits, with a sign flipped, are all 0.
  int64_t least() const { return Bias - (int64_t(Signed) << (Bits - 1)); }
  int64_t greatest() const { return least() + (int64_t(1) << Bits) - 1; }
  uint32_t mask() const { return llvm::maskTrailingOnes<uint32_t>(Bits); }
  uint32_t flip() const { return uint32_t(Signed) << (Bits - 1); }
  /// Whether \p Type holds all its values.
  bool fits(DType Type) const {
    unsigned Width = Type == DType::BF16  ? 8
                     : Type == DType::F16 ? 11
                     : isFloat(Type)      ? 24 * (Type >= DType::F32)
                                          : 8 * sizeOf(Type) - isSigned(Type);
    int64_t End = int64_t(1) << std::min(Width, 40u);
    return Type != DType::Bool && greatest() < End &&
           least() >= (isFloat(Type) || isSigned(Type) ? -End : 0);
  }
};

static Value *permute(llvm::IRBuilder<> &B, Value *Low, Value *High,
                      unsigned Selector) {
  return B.CreateIntrinsic(llvm::Intrinsic::nvvm_prmt,
                           {Low, High, B.getInt32(Selector)});
}

/// `(Word & Mask) ^ Flip`, which ptxas would not make one instruction because
/// it has two constants.
static Value *maskAndFlip(llvm::IRBuilder<> &B, Value *Word, uint32_t Mask,
                          uint32_t Flip) {
  return gpu::computeInAssembly(B, B.getInt32Ty(),
                                "lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r",
                                {Word, B.getInt32(Mask), B.getInt32(Flip)});
}

/// The word that holds what the Extract step \p S gives, and at which bit.
static std::optional<std::pair<Value *, unsigned>> findWord(KernelEmitter &E,
                                                            const ir::Step &S) {
  if (!S.as<ir::Extract>())
    return std::nullopt;
  auto [Element, Lanes] = E.Part.typeOf(S.Operands[0]);
  unsigned Bits = 8 * sizeOf(Element), At = S.as<ir::Extract>()->Lane * Bits;
  Value *All = E.valueOf(S.Operands[0]);
  if (Bits > 32)
    return std::nullopt;
  if (Bits * Lanes <= 32)
    return std::pair(
        E.B.CreateZExt(E.B.CreateBitCast(All, E.B.getIntNTy(Bits * Lanes)),
                       E.B.getInt32Ty()),
        At);
  auto *Words = llvm::FixedVectorType::get(E.B.getInt32Ty(), Bits * Lanes / 32);
  return std::pair(
      E.B.CreateExtractElement(E.B.CreateBitCast(All, Words), At / 32),
      At % 32);
}

std::optional<KernelEmitter::BitField>
KernelEmitter::asBitField(ir::Value V, unsigned Depth) {
  const ir::Step &S = Part[V.Of];
  DType Type = Part.typeOf(V).Element;
  if (auto Found = isInteger(Type) ? findWord(*this, S) : std::nullopt)
    return BitField{Found->first, Found->second, 8 * sizeOf(Type),
                    isSigned(Type)};
  auto *Computed = S.as<ir::Compute>();
  if (!Computed || S.Operands.size() > 2 || Depth > MaxDepth)
    return std::nullopt;
  std::optional<BitField> F = asBitField(S.Operands[0], Depth + 1);
  if (!F || Computed->Opcode == Op::Cast)
    return F && F->fits(Type) ? F : std::nullopt;

  // The other operand must be a small whole number, however it was computed.
  double Number = NAN;
  if (auto *Whole =
          llvm::dyn_cast<llvm::ConstantInt>(valueOf(S.Operands.back())))
    Number = Whole->getValue().roundToDouble(isSigned(Type));
  if (auto *Real = llvm::dyn_cast<llvm::ConstantFP>(valueOf(S.Operands.back())))
    Number = Real->getValue().convertToDouble();
  if (!(std::abs(Number) < 1 << 20) || Number != std::trunc(Number) ||
      (sizeOf(Type) == 1 && isFloat(Type)))
    return std::nullopt;
  auto Amount = int64_t(Number);
  if (Computed->Opcode == Op::Add || Computed->Opcode == Op::Sub) {
    F->Bias += Computed->Opcode == Op::Add ? Amount : -Amount;
  } else if (Computed->Opcode == Op::ShiftRight && !F->Bias && Amount >= 0 &&
             Amount < F->Bits) {
    F->Shift += Amount;
    F->Bits -= Amount;
  } else if (Computed->Opcode == Op::And && !F->Bias && Amount > 0 &&
             llvm::isMask_64(Amount) &&
             (!F->Signed || Amount <= int64_t(F->mask()))) {
    F->Bits = std::min<unsigned>(F->Bits, llvm::popcount(uint64_t(Amount)));
    F->Signed = false;
  } else {
    return std::nullopt;
  }
  return F->fits(Type) ? F : std::nullopt;
}

/// Makes the field the low bits of an f32 whose last place is 1, and subtracts
/// the rest. A conversion has a quarter of these instructions' throughput.
Value *KernelEmitter::spliceFloat(const BitField &F) {
  constexpr uint32_t TwoTo23 = 0x4b000000;
  Value *Bits;
  if (F.Bits == 8 && F.Shift % 8 == 0)
    Bits = permute(B, B.CreateXor(F.Word, F.Signed ? 0x80808080 : 0),
                   B.getInt32(TwoTo23), 0x7540 + F.Shift / 8);
  else
    Bits = maskAndFlip(B, B.CreateLShr(F.Word, F.Shift), F.mask(),
                       TwoTo23 | F.flip());
  return B.CreateFSub(
      B.CreateBitCast(Bits, B.getFloatTy()),
      llvm::ConstantFP::get(B.getFloatTy(), 0x1p23 - F.least()));
}

/// The integer \p V as an f32, or null unless it is a narrow bit field.
Value *KernelEmitter::unpackToFloat(ir::Value V) {
  std::optional<BitField> F = asBitField(V);
  return F && F->Bits <= 8 && F->fits(DType::F16) ? spliceFloat(*F) : nullptr;
}

/// The same splice for two fields at once, if \p Type has the bits for it.
Value *KernelEmitter::pairOfFields(const BitField &Low, const BitField &High,
                                   DType Type) {
  llvm::Type *Pair = memoryType(Type, 2);
  int64_t Unit = Type == DType::BF16 ? 128 : 1024;
  auto Fits = [&](const BitField &F) {
    return F.Bits <= 8 && F.mask() < Unit &&
           std::abs(Unit - F.least()) <= 2 * Unit;
  };
  if (!Fits(Low) || !Fits(High)) {
    if (Type != DType::BF16 || Low.Bits > 8 || High.Bits > 8)
      return nullptr;
    // Both are exact in bf16, which is the upper half of an f32.
    auto Bits = [&](const BitField &F) {
      return B.CreateBitCast(spliceFloat(F), B.getInt32Ty());
    };
    Value *First = Bits(Low);
    return B.CreateBitCast(permute(B, First, Bits(High), 0x7632), Pair);
  }
  // Neighbouring fields share these shifts.
  Value *First = B.CreateLShr(Low.Word, Low.Shift % 8);
  Value *Word = permute(B, First, B.CreateLShr(High.Word, High.Shift % 8),
                        Low.Shift / 8 | (4 + High.Shift / 8) << 8);
  uint32_t One = encodeFloat(Unit, Type);
  Word = maskAndFlip(B, Word, Low.mask() | High.mask() << 16,
                     (One | Low.flip()) | (One | High.flip()) << 16);
  auto Rest = [&](const BitField &F) {
    return Math.constant(Type, encodeFloat(Unit - F.least(), Type));
  };
  return B.CreateFSub(B.CreateBitCast(Word, Pair),
                      llvm::ConstantVector::get({Rest(Low), Rest(High)}));
}

/// One instruction widens two e4m3 to f16. Null for any other values.
Value *KernelEmitter::pairOfFloat8(ir::Value Low, ir::Value High, DType Type) {
  if (Part.typeOf(Low).Element != DType::F8E4M3 || !Math.convertsFP8())
    return nullptr;
  auto First = findWord(*this, Part[Low.Of]),
       Second = findWord(*this, Part[High.Of]);
  if (!First || !Second)
    return nullptr;
  bool Adjacent = Part[Low.Of].Operands == Part[High.Of].Operands &&
                  Part[Low.Of].as<ir::Extract>()->Lane % 2 == 0 &&
                  Part[High.Of].as<ir::Extract>()->Lane ==
                      Part[Low.Of].as<ir::Extract>()->Lane + 1;
  Value *Bytes =
      Adjacent ? B.CreateLShr(First->first, First->second)
               : permute(B, First->first, Second->first,
                         First->second / 8 | (4 + Second->second / 8) << 4);
  Value *Halves = B.CreateIntrinsic(llvm::Intrinsic::nvvm_e4m3x2_to_f16x2_rn,
                                    {B.CreateTrunc(Bytes, B.getInt16Ty())});
  if (Type == DType::F16)
    return Halves;
  auto Wide = [&](uint64_t Lane) {
    return B.CreateFPExt(B.CreateExtractElement(Halves, Lane), B.getFloatTy());
  };
  Value *Upper = Wide(1);
  return B.CreateIntrinsic(llvm::Intrinsic::nvvm_ff2bf16x2_rn,
                           {Upper, Wide(0)});
}

/// Whether the float \p V is known to be a value of \p Type.
bool KernelEmitter::isExact(ir::Value V, DType Type) {
  const ir::Step &S = Part[V.Of];
  DType Own = Part.typeOf(V).Element;
  if (Own == Type || sizeOf(Own) == 1)
    return true;
  if (auto *Real = llvm::dyn_cast<llvm::ConstantFP>(valueOf(V))) {
    double Number = Real->getValue().convertToDouble();
    return decodeFloat(encodeFloat(Number, Type), Type) == Number;
  }
  if (std::optional<BitField> F = asBitField(V))
    return F->fits(Type);
  return Own == DType::F32 && S.as<ir::Compute>() &&
         S.as<ir::Compute>()->Opcode == Op::Cast &&
         isExact(S.Operands[0], Type);
}

/// Two values of one type, each cast to \p Type, in one register.
Value *KernelEmitter::pairOf(ir::Value Low, ir::Value High, DType Type,
                             unsigned Depth) {
  const ir::Step &A = Part[Low.Of], &Z = Part[High.Of];
  DType Own = Part.typeOf(Low).Element;
  auto Operand = [&](unsigned I) {
    return pairOf(A.Operands[I], Z.Operands[I], Type, Depth + 1);
  };
  auto First = asBitField(Low), Second = asBitField(High);
  if (First && Second && First->fits(Type) && Second->fits(Type))
    if (Value *Spliced = pairOfFields(*First, *Second, Type))
      return Spliced;
  if (Value *Widened = pairOfFloat8(Low, High, Type))
    return Widened;
  if (auto X = findWord(*this, A), Y = findWord(*this, Z);
      X && Y && Own == Type) {
    bool Whole = A.Operands == Z.Operands && !X->second &&
                 Z.as<ir::Extract>()->Lane == A.as<ir::Extract>()->Lane + 1;
    return B.CreateBitCast(Whole ? X->first
                                 : permute(B, X->first, Y->first,
                                           (X->second ? 0x32 : 0x10) |
                                               (Y->second ? 0x7600 : 0x5400)),
                           memoryType(Type, 2));
  }

  // An op on exact operands rounds once, in f32 and then to 16 bits or at once.
  bool Alike = Depth < MaxDepth && A.Fields == Z.Fields &&
               !A.Operands.empty() &&
               Part.typeOf(A.Operands[0]) == Part.typeOf(Z.Operands[0]) &&
               (Own == Type || Own == DType::F32);
  if (Alike && A.as<ir::Select>()) {
    Value *Then = Operand(0);
    return B.CreateSelect(Index.emit(A.as<ir::Select>()->When), Then,
                          Operand(1));
  }
  Op Opcode =
      Alike && A.as<ir::Compute>() ? A.as<ir::Compute>()->Opcode : Op::Input;
  if (Opcode == Op::Cast)
    return Operand(0);
  auto IsExact = [&](ir::Value V) { return isExact(V, Type); };
  if (llvm::is_contained({Op::Add, Op::Sub, Op::Mul}, Opcode) &&
      llvm::all_of(A.Operands, IsExact) && llvm::all_of(Z.Operands, IsExact)) {
    Value *X = Operand(0), *Y = Operand(1);
    return Opcode == Op::Add   ? B.CreateFAdd(X, Y)
           : Opcode == Op::Sub ? B.CreateFSub(X, Y)
                               : B.CreateFMul(X, Y);
  }
  if (Own == DType::F32 && Type == DType::BF16)
    return B.CreateIntrinsic(llvm::Intrinsic::nvvm_ff2bf16x2_rn,
                             {valueOf(High), valueOf(Low)});
  Value *Lower = Math.cast(valueOf(Low), Own, Type);
  return vectorOf({Lower, Math.cast(valueOf(High), Own, Type)});
}

/// Operands of a matrix instruction, as many to a register as fit.
ValueList KernelEmitter::wordsOf(ArrayRef<ir::Value> Elements, DType Type) {
  ValueList Words;
  for (size_t Each = 4 / sizeOf(Type); !Elements.empty();
       Elements = Elements.drop_front(Each)) {
    if (Each == 2) {
      Words.push_back(pairOf(Elements[0], Elements[1], Type));
      continue;
    }
    auto Byte = [&](unsigned I) {
      return findWord(*this, Part[Elements[I].Of])
          .value_or(
              std::pair(B.CreateZExt(valueOf(Elements[I]), B.getInt32Ty()), 0));
    };
    const ir::Step &First = Part[Elements[0].Of];
    if (llvm::all_of(llvm::seq(4u), [&](unsigned I) {
          const ir::Step &S = Part[Elements[I].Of];
          return S.as<ir::Extract>() && S.Operands == First.Operands &&
                 S.as<ir::Extract>()->Lane ==
                     First.as<ir::Extract>()->Lane / 4 * 4 + I;
        })) {
      Words.push_back(Byte(0).first);
      continue;
    }
    auto Half = [&](unsigned I) {
      auto Low = Byte(I), High = Byte(I + 1);
      return permute(B, Low.first, High.first,
                     Low.second / 8 | (4 + High.second / 8) << 4);
    };
    Value *Lower = Half(0);
    Words.push_back(permute(B, Lower, Half(2), 0x5410));
  }
  return Words;
}

ValueList KernelEmitter::emit(const ir::Mma &) {
  constexpr unsigned Sums = MatrixInstruction::Sums;
  return gpu::multiplyTiles(
      B, operandType(0),
      wordsOf(ArrayRef(Part[Current].Operands).drop_back(Sums), operandType(0)),
      ArrayRef(In).take_back(Sums));
}
