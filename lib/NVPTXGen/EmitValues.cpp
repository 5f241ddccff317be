//===- EmitValues.cpp - IR for the steps that give a value ----------------===//
#include "KernelEmitter.h"
#include "Math.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/IR/PatternMatch.h"

using namespace weft;
using llvm::Value;

Value *KernelEmitter::emitCompute(const Step &S, ArrayRef<Value *> Operands) {
  if (S.Opcode == Op::Custom)
    return Math.call(CustomOps[S.Bits], Operands);
  if (S.Opcode == Op::Fma && S.Bits)
    return B.CreateFAdd(B.CreateFMul(Operands[0], Operands[1]), Operands[2]);
  if (S.Opcode == Op::Div && S.Bits && !Math.isStrict())
    return emitApproximateQuotient(B, Operands[0], Operands[1]);
  DType From = Steps[S.Operands.back()].Type;
  // Taking a truth value off is one predicated instruction.
  using namespace llvm::PatternMatch;
  if (Value *Flag;
      S.Opcode == Op::Sub && S.Type == DType::F32 &&
      match(Operands[1], m_Select(m_Value(Flag), m_FPOne(), m_PosZeroFP())))
    return B.CreateSelect(
        Flag,
        B.CreateFSub(Operands[0], llvm::ConstantFP::get(B.getFloatTy(), 1)),
        Operands[0]);
  if (S.Opcode != Op::Cast)
    return Math.emit(S.Opcode, From, S.Type, Operands);
  // ptxas would merge two equal widenings, and keep the wide value in between.
  auto [Vector, Lane] = Vectors.lookup(S.Operands[0]);
  if (!S.Bits || From != DType::BF16 || S.Type != DType::F32 || !Vector ||
      !Vector->getType()->isVectorTy())
    return Math.cast(Operands[0], From, S.Type);
  auto *Words = llvm::FixedVectorType::get(
      B.getInt32Ty(), Vector->getType()->getPrimitiveSizeInBits() / 32);
  Value *Word =
      B.CreateExtractElement(B.CreateBitCast(Vector, Words), Lane / 2);
  return B.CreateBitCast(
      B.CreateIntrinsic(
          llvm::Intrinsic::nvvm_prmt,
          {Word, B.getInt32(0), B.getInt32(Lane % 2 ? 0x3244 : 0x1044)}),
      B.getFloatTy());
}

/// Of the loads \p Which, in a stretch up to \p End, those of single 16-bit
/// elements that must outlast a loop share registers in pairs.
void KernelEmitter::packHeld(ArrayRef<unsigned> Which, StepId End) {
  StepId Loop = End;
  while (Loop < Steps.size() && Steps[Loop].Kind != Step::Begin)
    ++Loop;
  llvm::MapVector<unsigned, SmallVector<StepId>> OfBuffer;
  for (unsigned Id : Which)
    if (StepId Load = Runs[Id][0]; Runs[Id].size() == 1 &&
                                   sizeOf(Steps[Load].Type) == 2 &&
                                   LastUse[Load] > Loop)
      OfBuffer[Steps[Load].Buffer].push_back(Load);
  auto Word = [&](StepId Id) {
    return B.CreateZExt(B.CreateBitCast(Vectors[Id].first, B.getInt16Ty()),
                        B.getInt32Ty());
  };
  for (auto &[Buffer, Held] : OfBuffer)
    for (size_t I = 1; Held.size() >= Target::MinPackedLoads && I < Held.size();
         I += 2) {
      // Plain inserts into a vector would be folded with the extracts.
      Value *Pair =
          B.CreateBitCast(B.CreateIntrinsic(llvm::Intrinsic::nvvm_prmt,
                                            {Word(Held[I - 1]), Word(Held[I]),
                                             B.getInt32(0x5410)}),
                          memoryType(Steps[Held[I]].Type, 2));
      Vectors[Held[I - 1]] = {Pair, 0};
      Vectors[Held[I]] = {Pair, 1};
    }
}

Value *KernelEmitter::emitValue(StepId Id) {
  const Step &S = Steps[Id];
  ValueList In = llvm::map_to_vector(
      S.Operands, [&](StepId Operand) { return Values[Operand]; });
  auto Wide = [&](const Expr &E) {
    return B.CreateSExt(Index.emit(E), B.getInt64Ty());
  };
  switch (S.Kind) {
  case Step::Constant:
    return Math.constant(S.Type, S.Bits);
  case Step::Scalar:
    return B.CreateBitCast(
        B.CreateTrunc(
            argument(S.Buffer),
            B.getIntNTy(S.Type == DType::Bool ? 1 : sizeOf(S.Type) * 8)),
        Math.typeOf(S.Type));
  case Step::Number:
    return Math.cast(Index.emit(S.Index),
                     Code.WideIndices ? DType::I64 : DType::I32, S.Type);
  case Step::Compute:
    return emitCompute(S, In);
  case Step::Wrap: {
    DType From = Steps[S.Operands[0]].Type;
    Value *V = Math.cast(In[0], From, DType::I64), *Extent = Wide(S.Index);
    if (S.Bits && isSigned(From))
      V = B.CreateSelect(B.CreateIsNeg(V), B.CreateAdd(V, Extent), V);
    Value *Outside = B.CreateICmpUGE(V, Extent),
          *Bad = B.CreateAnd(Outside, Index.emit(S.When));
    BadIndex = BadIndex ? B.CreateOr(BadIndex, Bad) : Bad;
    ErrorFlag = S.Buffer;
    return B.CreateSelect(Outside, B.getInt64(-1), V);
  }
  case Step::Position: {
    Value *V = B.CreateTrunc(In[0], Index.Type);
    if (!S.Bits) {
      Value *Inside = B.CreateICmpULT(In[0], Wide(S.Index));
      V = B.CreateSelect(Inside, B.CreateAdd(V, Index.emit(Expr(1))),
                         Index.emit(Expr(0)));
    }
    Index.bind(Expr::unknown(Step::FirstPosition + S.Buffer), V);
    return V;
  }
  case Step::Random: {
    Value *Block = Index.emit(S.Index / 4);
    auto [Entry, New] = RandomBlocks.try_emplace({In[0], Block, S.Bits});
    if (New)
      Entry->second = Math.philox(In[0], Wide(S.Index / 4), S.Bits);
    Value *Word = Entry->second[0];
    for (int64_t I = 1; I < 4; ++I)
      if (Condition Picked = Condition::equal(S.Index % 4, I);
          Picked.decide() != false)
        Word = Picked.decide()
                   ? Entry->second[I]
                   : B.CreateSelect(Index.emit(Picked), Entry->second[I], Word);
    return Word;
  }
  case Step::Choose:
    if (In[0] == B.getTrue() && In[1] == B.getFalse())
      return Index.emit(S.When);
    return Math.emit(Op::Select, S.Type, S.Type,
                     {Index.emit(S.When), In[0], In[1]});
  case Step::Load: {
    if (!Vectors.contains(Id))
      emitLoads(RunOf[Id]);
    auto [Vector, Lane] = Vectors[Id];
    Value *V = Vector->getType()->isVectorTy()
                   ? B.CreateExtractElement(Vector, Lane)
                   : Vector;
    return S.Type == DType::Bool ? B.CreateIsNotNull(V) : V;
  }
  case Step::Combine:
    return (Tuples[Id] = emitCombine(S, In))[0];
  case Step::Component:
    return Tuples[S.Operands[0]][S.Bits];
  case Step::ShuffleUp:
    return gpu::shuffleUp(B, In[0], S.Bits);
  case Step::Get:
    return Variables[S.Bits];
  default:
    llvm_unreachable("the step has no value");
  }
}
