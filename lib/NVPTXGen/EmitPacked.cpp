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
using gpu::permute;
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

/// `(Word & Mask) ^ Flip`, which ptxas would not make one instruction because
/// it has two constants.
static Value *maskAndFlip(llvm::IRBuilder<> &B, Value *Word, uint32_t Mask,
                          uint32_t Flip) {
  return gpu::computeInAssembly(B, B.getInt32Ty(),
                                "lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r",
                                {Word, B.getInt32(Mask), B.getInt32(Flip)});
}

/// Whether the \p Elements are consecutive lanes of one vector, from a multiple
/// of their number on.
bool KernelEmitter::areAlignedLanes(ArrayRef<ir::Value> Elements) const {
  const ir::Step &First = Part[Elements[0].Of];
  auto *Start = First.as<ir::Extract>();
  if (!Start || Start->Lane % Elements.size())
    return false;
  for (auto [I, V] : llvm::enumerate(Elements))
    if (auto *Own = Part[V.Of].as<ir::Extract>();
        !Own || Own->Lane != Start->Lane + I ||
        Part[V.Of].Operands != First.Operands)
      return false;
  return true;
}

/// The bits of \p V in their word, if it is a lane of a vector.
std::optional<KernelEmitter::BitField> KernelEmitter::findLane(ir::Value V) {
  const ir::Step &S = Part[V.Of];
  if (!S.as<ir::Extract>())
    return std::nullopt;
  auto [Element, Lanes] = Part.typeOf(S.Operands[0]);
  unsigned Bits = 8 * sizeOf(Element), At = S.as<ir::Extract>()->Lane * Bits;
  if (Bits > 32)
    return std::nullopt;
  Value *All = valueOf(S.Operands[0]), *Word;
  if (Bits * Lanes <= 32)
    Word = B.CreateZExt(B.CreateBitCast(All, B.getIntNTy(Bits * Lanes)),
                        B.getInt32Ty());
  else
    Word = gpu::wordOf(B, All, At / 32);
  return BitField{Word, At % 32, Bits, isSigned(Element)};
}

/// A word whose lower half has these two bytes.
Value *KernelEmitter::pairOfBytes(const BitField &Low, const BitField &High) {
  return permute(B, Low.Word, High.Word,
                 Low.Shift / 8 | (4 + High.Shift / 8) << 4);
}

std::optional<KernelEmitter::BitField>
KernelEmitter::asBitField(ir::Value V, unsigned Depth) {
  const ir::Step &S = Part[V.Of];
  DType Type = Part.typeOf(V).Element;
  if (isInteger(Type) && S.as<ir::Extract>())
    return findLane(V);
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
  std::optional<BitField> First = findLane(Low), Second = findLane(High);
  if (!First || !Second)
    return nullptr;
  Value *Bytes = areAlignedLanes({Low, High})
                     ? B.CreateLShr(First->Word, First->Shift)
                     : pairOfBytes(*First, *Second);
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
  return Own == DType::F32 && S.computes(Op::Cast) &&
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
  if (auto X = findLane(Low), Y = findLane(High); X && Y && Own == Type) {
    unsigned Selector = (X->Shift ? 0x32 : 0x10) | (Y->Shift ? 0x7600 : 0x5400);
    return B.CreateBitCast(areAlignedLanes({Low, High})
                               ? X->Word
                               : permute(B, X->Word, Y->Word, Selector),
                           memoryType(Type, 2));
  }

  // An op on exact operands rounds once, in f32 and then to 16 bits or at once.
  bool Alike = Depth < MaxDepth && A.Fields == Z.Fields &&
               !A.Operands.empty() &&
               Part.typeOf(A.Operands[0]) == Part.typeOf(Z.Operands[0]) &&
               (Own == Type || Own == DType::F32);
  if (Alike && Part.asPlainSelect(Low) && Part.asPlainSelect(High)) {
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
  return gpu::vectorOf(B, {Lower, Math.cast(valueOf(High), Own, Type)});
}

/// Four values of 8 bits in one register.
Value *KernelEmitter::wordOfBytes(ArrayRef<ir::Value> Bytes) {
  auto Byte = [&](unsigned I) {
    if (std::optional<BitField> Lane = findLane(Bytes[I]))
      return *Lane;
    return BitField{B.CreateZExt(valueOf(Bytes[I]), B.getInt32Ty()), 0, 8};
  };
  if (areAlignedLanes(Bytes))
    return Byte(0).Word;
  BitField First = Byte(0);
  Value *Lower = pairOfBytes(First, Byte(1));
  BitField Third = Byte(2);
  return permute(B, Lower, pairOfBytes(Third, Byte(3)), 0x5410);
}

/// Operands of a matrix instruction, as many to a register as fit.
ValueList KernelEmitter::wordsOf(ArrayRef<ir::Value> Elements, DType Type) {
  ValueList Words;
  for (size_t I = 0, Each = 4 / sizeOf(Type); I < Elements.size(); I += Each)
    Words.push_back(Each == 2 ? pairOf(Elements[I], Elements[I + 1], Type)
                              : wordOfBytes(Elements.slice(I, Each)));
  return Words;
}

ValueList KernelEmitter::emit(const ir::Mma &) {
  constexpr unsigned Sums = MatrixInstruction::Sums;
  return gpu::multiplyTiles(
      B, operandType(0),
      wordsOf(ArrayRef(Part[Current].Operands).drop_back(Sums), operandType(0)),
      ArrayRef(In).take_back(Sums));
}
