//===- EmitAtomics.cpp - Stores that combine with what is there -----------===//
#include "KernelEmitter.h"
#include "llvm/IR/IntrinsicsNVPTX.h"

using namespace weft;
using llvm::Value;
using RMW = llvm::AtomicRMWInst;

constexpr auto Relaxed = llvm::AtomicOrdering::Monotonic;

static llvm::SyncScope::ID deviceScope(llvm::IRBuilder<> &B) {
  return B.getContext().getOrInsertSyncScopeID("device");
}

static Value *updateAtomically(llvm::IRBuilder<> &B, RMW::BinOp How,
                               Value *Address, Value *Update) {
  return B.CreateAtomicRMW(How, Address, Update, {}, Relaxed, deviceScope(B));
}

/// The bits of positive floats are ordered as signed integers, and those of
/// negative ones in reverse as unsigned integers. So a maximum or minimum needs
/// no loop.
void KernelEmitter::emitAtomicExtreme(Value *Address, Value *Update,
                                      bool Least) {
  unsigned Width = Update->getType()->getPrimitiveSizeInBits();
  // Most updates lose against what is there already. A NaN must stay, although
  // its bits may be on the losing side.
  llvm::LoadInst *Old = B.CreateLoad(Update->getType(), Address);
  Old->setAtomic(Relaxed, deviceScope(B));
  Value *IsNumber = B.CreateFCmpORD(Old, Old);
  Value *MayWin =
      Least ? B.CreateFCmpULE(Update, Old) : B.CreateFCmpUGE(Update, Old);
  MayWin = B.CreateAnd(IsNumber, MayWin);
  // This NaN wins in both orders.
  Value *NaN = B.getInt(Least ? llvm::APInt::getAllOnes(Width)
                              : llvm::APInt::getSignedMaxValue(Width));
  Value *Bits = B.CreateBitCast(Update, NaN->getType());
  Bits = B.CreateSelect(B.CreateFCmpUNO(Update, Update), NaN, Bits);
  Value *Negative = B.CreateIsNeg(Bits);
  auto Issue = [&](Value *If, RMW::BinOp How) {
    onlyIf(B.CreateAnd(MayWin, If),
           [&] { updateAtomically(B, How, Address, Bits); });
  };
  Issue(Negative, Least ? RMW::UMax : RMW::UMin);
  Issue(B.CreateNot(Negative), Least ? RMW::Min : RMW::Max);
}

/// Emits a loop that runs \p Attempt until it succeeds. An attempt returns the
/// operand of the next one, and whether it has succeeded. The first takes
/// \p First.
static void
retry(llvm::IRBuilder<> &B, Value *First,
      llvm::function_ref<std::pair<Value *, Value *>(Value *)> Attempt) {
  llvm::BasicBlock *Before = B.GetInsertBlock();
  auto *Retry =
      llvm::BasicBlock::Create(B.getContext(), "retry", Before->getParent());
  auto *Done =
      llvm::BasicBlock::Create(B.getContext(), "combined", Before->getParent());
  B.CreateBr(Retry);
  B.SetInsertPoint(Retry);
  llvm::PHINode *Current = B.CreatePHI(First->getType(), 2);
  auto [Next, Succeeded] = Attempt(Current);
  Current->addIncoming(First, Before);
  Current->addIncoming(Next, Retry);
  B.CreateCondBr(Succeeded, Done, Retry);
  B.SetInsertPoint(Done);
}

/// No instruction multiplies atomically, so this swaps until it succeeds.
void KernelEmitter::emitAtomicProduct(Value *Address, Value *Factor,
                                      DType Type) {
  retry(B, B.getIntN(sizeOf(Type) * 8, 0), [&](Value *Old) {
    Value *New = Math.emit(Op::Mul, Type, Type,
                           {B.CreateBitCast(Old, Factor->getType()), Factor});
    Value *Swap = B.CreateAtomicCmpXchg(Address, Old,
                                        B.CreateBitCast(New, Old->getType()),
                                        {}, Relaxed, Relaxed, deviceScope(B));
    return std::pair(B.CreateExtractValue(Swap, 0),
                     B.CreateExtractValue(Swap, 1));
  });
}

/// Adds \p Term without flushing. A thread takes the element out, leaves 0, and
/// puts its sum back. Whatever it finds there becomes its next term. Rivals
/// thus merge their terms, where with compare-and-swap all but one would start
/// again.
static void addByExchange(llvm::IRBuilder<> &B, Value *Address, Value *Term) {
  Value *Zero = llvm::ConstantFP::getZero(Term->getType());
  retry(B, Term, [&](Value *Held) {
    Value *Taken = updateAtomically(B, RMW::Xchg, Address, Zero);
    Value *Found =
        updateAtomically(B, RMW::Xchg, Address, B.CreateFAdd(Taken, Held));
    return std::pair(Found, B.CreateFCmpOEQ(Found, Zero));
  });
}

/// The GPU's atomic addition flushes subnormals. A term of 2^-100 or more loses
/// nothing by that: rounding would drop a subnormal beside it anyway, and the
/// sum cannot be subnormal. Smaller terms, and zeros too, fetch the old element
/// and put back what was flushed.
void KernelEmitter::emitAtomicSum(Value *Address, ArrayRef<Value *> Terms) {
  auto Number = [&](double X) {
    return llvm::ConstantFP::get(B.getFloatTy(), X);
  };
  auto IsTiny = [&](Value *Term) {
    constexpr double Safe = 0x1p-100;
    return B.CreateAnd(B.CreateFCmpOLT(Term, Number(Safe)),
                       B.CreateFCmpOGT(Term, Number(-Safe)));
  };
  // If a warp took both ways, L2 would update each of its sectors twice.
  Value *Fetches = B.CreateOr(llvm::map_to_vector(Terms, IsTiny));
  if (!llvm::isa<llvm::Constant>(Fetches))
    Fetches = gpu::anyActiveLane(B, Fetches);
  onlyIf(B.CreateNot(Fetches), [&] { gpu::add(B, Address, Terms); });
  onlyIf(Fetches, [&] {
    ValueList Lost, Cases;
    for (auto [Old, Term] :
         llvm::zip_equal(gpu::fetchAndAdd(B, Address, Terms), Terms)) {
      Value *Kept =
          B.CreateIntrinsic(llvm::Intrinsic::nvvm_add_rn_ftz_f, {Old, Term});
      Lost.push_back(B.CreateFSub(B.CreateFAdd(Old, Term), Kept));
      // The difference is exact, or NaN if the sum is not finite.
      Cases.push_back(B.CreateFCmpONE(Lost.back(), Number(0)));
    }
    emitRareCases(Cases, {}, [&](size_t Lane) {
      addByExchange(B, B.CreateConstGEP1_32(B.getFloatTy(), Address, Lane),
                    Lost[Lane]);
      return ValueList();
    });
  });
}

void KernelEmitter::emitAtomic(const ir::Store &S, Value *Address,
                               ArrayRef<Value *> Updates) {
  bool Float = isFloat(S.Element), Least = S.Atomic == Combiner::Min;
  if (S.Atomic == Combiner::Sum && S.Element == DType::F32)
    return emitAtomicSum(Address, Updates);
  Value *Update = llvm::getSingleElement(Updates);
  if (S.Atomic == Combiner::Sum)
    updateAtomically(B, Float ? RMW::FAdd : RMW::Add, Address, Update);
  else if (S.Atomic == Combiner::Prod)
    emitAtomicProduct(Address, Update, S.Element);
  else if (Float)
    emitAtomicExtreme(Address, Update, Least);
  else if (isSigned(S.Element))
    updateAtomically(B, Least ? RMW::Min : RMW::Max, Address, Update);
  else
    updateAtomically(B, Least ? RMW::UMin : RMW::UMax, Address, Update);
}
