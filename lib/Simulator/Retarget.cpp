//===- Retarget.cpp - From a GPU kernel to a host function ----------------===//
#include "Machine.h"
#include "weft/NVPTXGen/Primitives.h"
#include "llvm/Analysis/ValueTracking.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/ReplaceConstant.h"

using namespace llvm;
using namespace weft::sim;
using weft::gpu::GlobalSpace;
using weft::gpu::SharedSpace;

static Error cannotSimulate(const Twine &What) {
  return weft::makeError(weft::ErrorCode::Unsupported,
                         "the simulator has no meaning for " + What);
}

namespace {
struct Retargeter {
  Error run();
  Value *call(StringRef Name, Type *Result, ArrayRef<Value *> Operands);
  Value *callMachine(StringRef Name, Type *Result, Site Where,
                     ArrayRef<Value *> Operands);
  std::optional<Site> siteOf(Value *Address);
  Error checkAccess(Instruction &I);
  Value *passInMemory(ArrayRef<Value *> Operands);
  Error replaceCall(CallInst &Call);
  Error visit(Instruction &I);

  Module &M;
  Function &Kernel;
  IRBuilder<> B{M.getContext()};
  Function *Entry = nullptr;
  Value *Scratch = nullptr; ///< Holds a value on its way to shared memory.
  /// Its first half holds any vector, and as many results as a call has
  /// operands.
  size_t ScratchWords = 512;
  uint32_t Sites = 0;
};
} // namespace

Value *Retargeter::call(StringRef Name, Type *Result,
                        ArrayRef<Value *> Operands) {
  // Whatever is no float, pointer or i64 travels as an i32.
  auto Carrier = [&](Type *T) {
    bool Plain = T->isVoidTy() || T->isFloatTy() || T->isPointerTy() ||
                 T->isIntegerTy(64);
    return Plain ? T : B.getInt32Ty();
  };
  SmallVector<Value *, 6> Passed;
  SmallVector<Type *, 6> Types;
  for (Value *V : Operands) {
    Types.push_back(Carrier(V->getType()));
    Passed.push_back(V->getType()->isVectorTy()
                         ? B.CreateBitCast(V, Types.back())
                         : B.CreateZExtOrBitCast(V, Types.back()));
  }
  auto *Signature = FunctionType::get(Carrier(Result), Types, false);
  Value *V = B.CreateCall(M.getOrInsertFunction(Name, Signature), Passed);
  return Result->isVectorTy() ? B.CreateBitCast(V, Result)
                              : B.CreateTruncOrBitCast(V, Result);
}

Value *Retargeter::callMachine(StringRef Name, Type *Result, Site Where,
                               ArrayRef<Value *> Operands) {
  Where.Index = Sites++;
  SmallVector<Value *, 6> All = {Entry->getArg(0),
                                 B.getInt64(bit_cast<uint64_t>(Where))};
  append_range(All, Operands);
  return call(Name, Result, All);
}

/// Nothing for an address in one of the module's own constant tables.
std::optional<Site> Retargeter::siteOf(Value *Address) {
  SmallVector<const Value *, 2> Objects;
  getUnderlyingObjects(Address, Objects, /*LI=*/nullptr, /*MaxLookup=*/0);
  if (any_of(Objects, IsaPred<GlobalVariable>))
    return std::nullopt;
  if (Objects.size() == 1)
    if (const auto *Parameter = dyn_cast<Argument>(Objects[0]))
      return Site{.Argument = uint16_t(Parameter->getArgNo())};
  return Site();
}

Error Retargeter::checkAccess(Instruction &I) {
  auto *Store = dyn_cast<StoreInst>(&I);
  Value *Address = Store ? Store->getPointerOperand() : I.getOperand(0);
  unsigned Space = Address->getType()->getPointerAddressSpace();
  std::optional<Site> Where = siteOf(Address);
  if (!Where || (Space != GlobalSpace && Space != SharedSpace))
    return Error::success();
  uint64_t Bytes = M.getDataLayout().getTypeStoreSize(I.getAccessType());
  if (Bytes > UINT8_MAX)
    return cannotSimulate("an access of " + Twine(Bytes) + " bytes");
  Where->Bytes = Bytes;
  // An atomic access is always aligned to its size.
  Align Alignment = I.isAtomic() ? Align(Bytes) : getLoadStoreAlignment(&I);
  Where->Alignment = std::min<uint64_t>(Alignment.value(), 128);

  if (Space == GlobalSpace) {
    callMachine(isa<LoadInst>(I) ? "global.load"
                : Store          ? "global.store"
                                 : "global.atomic",
                B.getVoidTy(), *Where, Address);
  } else if (Store) {
    // Whether a store races depends on the value, so the machine makes it.
    B.CreateAlignedStore(Store->getValueOperand(), Scratch, Align(1));
    callMachine("shared.store", B.getVoidTy(), *Where, {Address, Scratch});
    Store->eraseFromParent();
  } else if (isa<LoadInst>(I)) {
    callMachine("shared.load", B.getVoidTy(), *Where, Address);
  } else {
    return cannotSimulate("an atomic operation on shared memory");
  }
  return Error::success();
}

/// Writes each operand as a word to the scratch memory, behind the results.
Value *Retargeter::passInMemory(ArrayRef<Value *> Operands) {
  Value *Words =
      B.CreateConstGEP1_32(B.getInt64Ty(), Scratch, ScratchWords / 2);
  for (auto [I, V] : enumerate(Operands)) {
    Value *Bits =
        B.CreateBitCast(V, B.getIntNTy(V->getType()->getPrimitiveSizeInBits()));
    B.CreateStore(B.CreateZExt(Bits, B.getInt64Ty()),
                  B.CreateConstGEP1_32(B.getInt64Ty(), Words, I));
  }
  return Words;
}

Error Retargeter::replaceCall(CallInst &Call) {
  auto *Assembly = dyn_cast<InlineAsm>(Call.getCalledOperand());
  Function *Callee = Call.getCalledFunction();
  SmallVector<Value *, 4> Operands(Call.args());
  if (Callee && !Callee->isTargetIntrinsic()) {
    Call.setCallingConv(CallingConv::C);
    for (Value *V : Operands)
      if (Type *T = V->getType()->getScalarType();
          T->isPointerTy() && T->getPointerAddressSpace() && siteOf(V) &&
          Call.getFunction() == Entry && Call.mayReadOrWriteMemory() &&
          !Call.onlyAccessesInaccessibleMemory())
        return cannotSimulate("an access through '" + Callee->getName() + "'");
    return Error::success();
  }

  StringRef Name = Assembly ? Assembly->getAsmString()
                   : Callee ? Callee->getName().drop_front(strlen("llvm."))
                            : "an indirect call";
  auto Matches = [&](const weft::Import &I) {
    return Assembly ? Name.contains(I.Name) : Name == I.Name;
  };
  Value *Result;
  if (const auto *Pure = find_if(arithmetic(), Matches);
      Pure != arithmetic().end()) {
    Result = call(Pure->Name, Call.getType(), Operands);
  } else if (const auto *Operation = find_if(operations(), Matches);
             Operation != operations().end() && Call.getFunction() == Entry) {
    Site Where;
    for (Value *V : Operands)
      if (V->getType() == B.getPtrTy(GlobalSpace))
        Where = siteOf(V).value_or(Site());
    // Several results come back in memory.
    Type *Returned = Call.getType();
    if (Assembly && Assembly->getConstraintString().contains(",0,"))
      Operands = {passInMemory(Operands),
                  B.getInt32(Returned->getStructNumElements()),
                  B.getInt32(Operands.size())};
    if (Returned->isStructTy())
      Operands.insert(Operands.begin(), Scratch);
    Result = callMachine(Operation->Name,
                         Returned->isStructTy() ? B.getVoidTy() : Returned,
                         Where, Operands);
    if (Returned->isStructTy())
      Result = B.CreateAlignedLoad(Returned, Scratch, Align(1));
  } else {
    return cannotSimulate("'" + Name + "'");
  }
  Call.replaceAllUsesWith(Result);
  Call.eraseFromParent();
  return Error::success();
}

Error Retargeter::visit(Instruction &I) {
  B.SetInsertPoint(&I);
  if (auto *Call = dyn_cast<CallInst>(&I))
    return replaceCall(*Call);
  // LLVM's x86 backend takes a bfloat's sign bit for 0 where that is the only
  // bit used. Empty assembly hides where the bits come from.
  if (isa<BitCastInst>(I) && I.getOperand(0)->getType()->isBFloatTy()) {
    Type *Bits = B.getInt16Ty();
    auto *Hide =
        InlineAsm::get(FunctionType::get(Bits, Bits, false), "", "=r,0", false);
    I.setOperand(0, B.CreateCall(Hide, B.CreateBitCast(I.getOperand(0), Bits)));
  }
  // The math library's functions touch only their own tables and variables.
  if (I.getFunction() != Entry)
    return Error::success();
  if (isa<LoadInst, StoreInst, AtomicRMWInst, AtomicCmpXchgInst>(I))
    return checkAccess(I);
  return Error::success();
}

/// The host's instruction selection takes far more than linear time in a block.
static void shortenBlocks(Function &F) {
  constexpr unsigned Longest = 512;
  SmallVector<Instruction *> Cuts;
  for (BasicBlock &Block : F)
    for (auto [Count, I] :
         enumerate(make_range(Block.getFirstNonPHIIt(), Block.end())))
      if (Count && Count % Longest == 0)
        Cuts.push_back(&I);
  for (Instruction *I : reverse(Cuts))
    I->getParent()->splitBasicBlock(I);
}

Error Retargeter::run() {
  Entry = Function::Create(
      FunctionType::get(B.getVoidTy(), {B.getPtrTy(), B.getPtrTy()}, false),
      Function::ExternalLinkage, EntryName, M);
  Entry->splice(Entry->end(), &Kernel);
  SmallVector<GlobalVariable *, 1> Shared;
  for (GlobalVariable &G : M.globals())
    if (G.getAddressSpace() == SharedSpace) {
      if (!G.isDeclaration())
        return cannotSimulate("static shared memory");
      convertUsersOfConstantsToInstructions({&G});
      Shared.push_back(&G);
    }
  std::vector<Instruction *> Original;
  for (Function &F : M)
    for (Instruction &I : instructions(F)) {
      Original.push_back(&I);
      ScratchWords = std::max<size_t>(ScratchWords, 2 * I.getNumOperands());
    }

  B.SetInsertPoint(Entry->getEntryBlock().begin());
  Scratch = B.CreateAlloca(ArrayType::get(B.getInt64Ty(), ScratchWords));
  for (GlobalVariable *G : Shared) {
    Value *Base = callMachine("shared.base", G->getType(), {}, {});
    for (Use &U : make_early_inc_range(G->uses()))
      if (isa<Instruction>(U.getUser()))
        U.set(Base);
  }
  for (Instruction *I : Original)
    if (Error Err = visit(*I))
      return Err;

  // The parameters go last, since the checks trace addresses back to them.
  B.SetInsertPoint(Entry->getEntryBlock().begin());
  for (Argument &Parameter : Kernel.args()) {
    Value *Word = B.CreateConstGEP1_32(B.getInt64Ty(), Entry->getArg(1),
                                       Parameter.getArgNo());
    Parameter.replaceAllUsesWith(Parameter.hasByValAttr()
                                     ? Word
                                     : B.CreateLoad(Parameter.getType(), Word));
  }
  Kernel.eraseFromParent();
  shortenBlocks(*Entry);
  for (Function &F : M)
    if (!F.isIntrinsic()) {
      F.setAttributes(F.getAttributes().removeFnAttributes(M.getContext()));
      F.setCallingConv(CallingConv::C);
    }
  return Error::success();
}

Error weft::sim::retarget(llvm::Module &M) {
  for (llvm::Function &F : M)
    if (F.getCallingConv() == CallingConv::PTX_Kernel)
      return Retargeter{M, F}.run();
  return cannotSimulate("a module without a kernel");
}
