//===- EmitValues.cpp - IR for the steps that give a value ----------------===//
#include "KernelEmitter.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include <cmath>

using namespace weft;
using llvm::Value;

Op weft::joinOp(Combiner Join, DType Type) {
  switch (Join) {
  case Combiner::Sum:
    return Type == DType::Bool ? Op::Or : Op::Add;
  case Combiner::Prod:
    return Type == DType::Bool ? Op::And : Op::Mul;
  default:
    return Join == Combiner::Min || Join == Combiner::ArgMin ? Op::Minimum
                                                             : Op::Maximum;
  }
}

/// All combiners work on a batch, as sums and extremes over it. So the lanes of
/// a warp get the same bits, and share the dear steps.
SmallVector<Value *, 3> KernelEmitter::emitCombine(const Step &S,
                                                   ArrayRef<Value *> Operands) {
  size_t Width = S.Index.constant();
  SmallVector<ValueList, 3> In(Width);
  for (auto [I, V] : llvm::enumerate(Operands))
    In[I % Width].push_back(V);
  DType Type = Steps[S.Operands[0]].Type;
  auto Is = [](Value *V, double Number) {
    auto *Known = llvm::dyn_cast<llvm::ConstantFP>(V);
    return Known && Known->isExactlyValue(Number);
  };
  auto Number = [&](double V) {
    return Math.constant(Type, encodeFloat(V, Type));
  };
  auto Apply = [&](Op Opcode, ArrayRef<Value *> Of) {
    return Math.emit(Opcode, Type, Type, Of);
  };
  auto Times = [&](Value *Weight, Value *V) {
    return Is(Weight, 1) ? V : B.CreateFMul(Weight, V);
  };
  auto Total = [&](ValueList Of, Op Opcode, DType As) {
    for (size_t I = 0; I + 1 < Of.size(); I += 2)
      Of.push_back(Math.emit(Opcode, As, As, {Of[I], Of[I + 1]}));
    Value *V = Of.back();
    for (unsigned Mask = Target::WarpSize; Mask /= 2;)
      if (S.Bits & Mask)
        V = Math.emit(Opcode, As, As,
                      {V, llvm::isa<llvm::Constant>(V)
                              ? V
                              : gpu::shuffleXor(B, V, Mask)});
    return V;
  };
  auto Each = [&](size_t First, llvm::function_ref<Value *(size_t)> Make) {
    ValueList List;
    for (size_t I = First; I < In[0].size(); ++I)
      List.push_back(Make(I));
    return List;
  };

  switch (S.Join) {
  case Combiner::ArgMin:
  case Combiner::ArgMax: {
    DType IndexType = Steps[S.Operands[1]].Type;
    Value *Best = Total(In[0], joinOp(S.Join, Type), Type);
    return {Best,
            Total(Each(0,
                       [&](size_t I) {
                         Value *V = In[0][I];
                         Value *Wins =
                             isFloat(Type)
                                 ? B.CreateOr(B.CreateFCmpOEQ(V, Best),
                                              B.CreateFCmpUNO(V, V))
                                 : B.CreateICmpEQ(V, Best);
                         return B.CreateSelect(
                             Wins, In[1][I],
                             Math.constant(IndexType,
                                           identityBits(S.Join, 1, IndexType)));
                       }),
                  Op::Minimum, IndexType)};
  }
  case Combiner::MaxSumExp: {
    Value *Top = Total(In[0], Op::Maximum, Type);
    Value *Shift =
        B.CreateSelect(B.CreateFCmpOEQ(Top, Number(-INFINITY)), Number(0), Top);
    return {Top, Total(Each(0,
                            [&](size_t I) {
                              return Times(In[1][I],
                                           Apply(Op::Exp, B.CreateFSub(In[0][I],
                                                                       Shift)));
                            }),
                       Op::Add, Type)};
  }
  case Combiner::Moments: {
    // A loop's mean moves by the batch's difference from it, and so keeps its
    // bits.
    size_t First = S.Buffer && In[0].size() > 1;
    Value *Added =
        Total(ValueList(ArrayRef(In[0]).drop_front(First)), Op::Add, Type);
    Value *Sum =
        Total(Each(First, [&](size_t I) { return Times(In[0][I], In[1][I]); }),
              Op::Add, Type);
    Value *Count = First ? B.CreateFAdd(In[0][0], Added) : Added;
    Value *Divisor =
        B.CreateSelect(B.CreateFCmpOEQ(Count, Number(0)), Number(1), Count);
    Value *Share = llvm::isa<llvm::Constant>(Divisor)
                       ? B.CreateFDiv(Number(1), Divisor)
                       : Apply(Op::Reciprocal, Divisor);
    Value *Mean =
        First ? Apply(Op::Fma,
                      {Apply(Op::Fma, {B.CreateFNeg(Added), In[1][0], Sum}),
                       Share, In[1][0]})
              : B.CreateFMul(Sum, Share);
    ValueList Squares(std::min<size_t>(llvm::divideCeil(In[0].size(), 8), 4),
                      Number(0));
    for (size_t I = 0; I < In[0].size(); ++I) {
      Value *Off = B.CreateFSub(In[1][I], Mean),
            *&Square = Squares[I % Squares.size()];
      if (!Is(In[2][I], 0))
        Square = Is(Square, 0) ? In[2][I] : B.CreateFAdd(Square, In[2][I]);
      Square = Apply(Op::Fma, {Times(In[0][I], Off), Off, Square});
    }
    return {Count, Mean, Total(Squares, Op::Add, Type)};
  }
  default:
    return {Total(In[0], joinOp(S.Join, Type), Type)};
  }
}

Value *KernelEmitter::emitCompute(const Step &S, ArrayRef<Value *> Operands) {
  if (S.Opcode == Op::Custom)
    return Math.call(CustomOps[S.Bits], Operands);
  DType From = Steps[S.Operands.back()].Type;
  // Taking a truth value off is one predicated instruction.
  if (auto *Flag = llvm::dyn_cast<llvm::UIToFPInst>(Operands.back());
      S.Opcode == Op::Sub && S.Type == DType::F32 && Flag &&
      Flag->getSrcTy()->isIntegerTy(1))
    return B.CreateSelect(
        Flag->getOperand(0),
        B.CreateFSub(Operands[0], llvm::ConstantFP::get(Flag->getType(), 1)),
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
    Value *Inside = B.CreateICmpULT(In[0], Wide(S.Index));
    Value *V = B.CreateSelect(
        Inside,
        B.CreateAdd(B.CreateTrunc(In[0], Index.Type), Index.emit(Expr(1))),
        Index.emit(Expr(0)));
    Index.bind(Expr::unknown(Step::FirstPosition + Id), V);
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
