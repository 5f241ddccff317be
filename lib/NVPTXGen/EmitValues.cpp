//===- EmitValues.cpp - IR for the steps that give a value ----------------===//
#include "KernelEmitter.h"
#include "Math.h"
#include "llvm/IR/PatternMatch.h"

using namespace weft;
using llvm::Value;

Value *KernelEmitter::emit(const ir::Argument &S) {
  DType Type = resultType();
  llvm::Type *Bits = B.getIntNTy(Type == DType::Bool ? 1 : sizeOf(Type) * 8);
  return B.CreateBitCast(B.CreateTrunc(argument(S.Parameter), Bits),
                         Math.typeOf(Type));
}

Value *KernelEmitter::emit(const ir::IndexValue &S) {
  return Math.cast(Index.emit(S.Of), Code.WideIndices ? DType::I64 : DType::I32,
                   resultType());
}

/// A rematerialized widening of bf16 uses another instruction than the plain
/// one, so that ptxas cannot merge the two.
Value *KernelEmitter::emitCast(const ir::Compute &S) {
  if (isInteger(operandType(0)) && isFloat(resultType()) &&
      resultType() != DType::F64)
    if (Value *Unpacked = unpackToFloat(Part[Current].Operands[0]))
      return Math.cast(Unpacked, DType::F32, resultType());
  const ir::Step &From = Part[Part[Current].Operands[0].Of];
  auto *Lane = From.as<ir::Extract>();
  if (!S.Rematerialized || operandType(0) != DType::BF16 ||
      resultType() != DType::F32 || !Lane ||
      Part.typeOf(From.Operands[0]).Lanes == 1)
    return Math.cast(In[0], operandType(0), resultType());
  Value *Word = gpu::wordOf(B, valueOf(From.Operands[0]), Lane->Lane / 2);
  return B.CreateBitCast(
      gpu::permute(B, Word, B.getInt32(0), Lane->Lane % 2 ? 0x3244 : 0x1044),
      B.getFloatTy());
}

Value *KernelEmitter::emit(const ir::Compute &S) {
  if (S.Opcode == Op::Custom)
    return Math.call(CustomOps[S.Variant], In);
  if (S.Opcode == Op::Cast)
    return emitCast(S);
  if (S.Opcode == Op::Fma && S.Variant)
    return B.CreateFAdd(B.CreateFMul(In[0], In[1]), In[2]);
  if (S.Opcode == Op::Div && S.Variant && !Math.isStrict())
    return emitApproximateQuotient(B, In[0], In[1]);
  if (S.Opcode == Op::Exp && S.Variant && !Math.isStrict())
    return emitFlushedExp(B, In[0]);
  // Subtracting a truth value takes one predicated instruction.
  using namespace llvm::PatternMatch;
  if (Value *Flag;
      S.Opcode == Op::Sub && resultType() == DType::F32 &&
      match(In[1], m_Select(m_Value(Flag), m_FPOne(), m_PosZeroFP())))
    return B.CreateSelect(
        Flag, B.CreateFSub(In[0], llvm::ConstantFP::get(B.getFloatTy(), 1)),
        In[0]);
  return Math.emit(S.Opcode, operandType(In.size() - 1), resultType(), In);
}

Value *KernelEmitter::emit(const ir::WrapIndex &S) {
  Value *V = Math.cast(In[0], operandType(0), DType::I64),
        *Extent = wideIndex(S.Extent);
  if (S.FromEnd && isSigned(operandType(0)))
    V = B.CreateSelect(B.CreateIsNeg(V), B.CreateAdd(V, Extent), V);
  Value *Outside = B.CreateICmpUGE(V, Extent),
        *Bad = B.CreateAnd(Outside, Index.emit(S.When));
  BadIndex = BadIndex ? B.CreateOr(BadIndex, Bad) : Bad;
  ErrorFlag = S.Flag;
  return B.CreateSelect(Outside, B.getInt64(-1), V);
}

Value *KernelEmitter::emit(const ir::BindIndex &S) {
  Value *V = B.CreateSExtOrTrunc(In[0], Index.Type);
  if (!S.InRange) {
    Value *Inside = B.CreateICmpULT(
        In[0], B.CreateTrunc(wideIndex(S.Extent), In[0]->getType()));
    V = B.CreateSelect(Inside, B.CreateAdd(V, Index.emit(Expr(1))),
                       Index.emit(Expr(0)));
  }
  Index.bind(Expr::unknown(S.Variable), V);
  return V;
}

Value *KernelEmitter::emit(const ir::Random &S) {
  // Four consecutive elements are the words of one block of Philox.
  auto [Entry, New] =
      RandomBlocks.try_emplace({In[0], Index.emit(S.Element / 4), S.Stream});
  if (New)
    Entry->second = Math.philox(In[0], wideIndex(S.Element / 4), S.Stream);
  Value *Word = Entry->second[0];
  for (int64_t I = 1; I < 4; ++I)
    if (Condition Picked = Condition::equal(S.Element % 4, I);
        Picked.decide() != false)
      Word = Picked.decide()
                 ? Entry->second[I]
                 : B.CreateSelect(Index.emit(Picked), Entry->second[I], Word);
  return Word;
}

Value *KernelEmitter::emit(const ir::Select &S) {
  if (In[0] == B.getTrue() && In[1] == B.getFalse())
    return Index.emit(S.When);
  return Math.emit(Op::Select, resultType(), resultType(),
                   {Index.emit(S.When), In[0], In[1]});
}

Value *KernelEmitter::emit(const ir::Extract &S) {
  // One instruction tests a byte where it lies in its word.
  if (resultType() == DType::Bool &&
      Part.typeOf(Part[Current].Operands[0]).Lanes % 4 == 0)
    return B.CreateIsNotNull(B.CreateAnd(gpu::wordOf(B, In[0], S.Lane / 4),
                                         0xffu << S.Lane % 4 * 8));
  Value *V = In[0]->getType()->isVectorTy()
                 ? B.CreateExtractElement(In[0], S.Lane)
                 : In[0];
  return resultType() == DType::Bool ? B.CreateIsNotNull(V) : V;
}

Value *KernelEmitter::emit(const ir::Pack &) {
  auto Word = [&](Value *V) {
    return B.CreateZExt(B.CreateBitCast(V, B.getInt16Ty()), B.getInt32Ty());
  };
  // Plain inserts into a vector would be folded with the extracts.
  Value *Low = Word(In[0]);
  return B.CreateBitCast(gpu::permute(B, Low, Word(In[1]), 0x5410),
                         memoryType(resultType(), 2));
}
