//===- Library.cpp - The embedded math library ----------------------------===//
#include "Library.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Bitcode/BitcodeReader.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/IntrinsicInst.h"
#include "llvm/IR/Module.h"
#include "llvm/Linker/Linker.h"

using namespace llvm;

/// Marks the declarations that the library is to define.
static constexpr StringLiteral LibraryAttribute = "weft-library";

alignas(4) static constexpr uint8_t Bitcode[] = {
#include "Library.inc"
};

static void markPure(Function &F) {
  F.setDoesNotAccessMemory();
  F.setDoesNotThrow();
  F.setWillReturn();
}

Value *weft::callLibrary(IRBuilder<> &B, const Twine &Name,
                         ArrayRef<Value *> Operands) {
  auto Types = map_to_vector(Operands, [](Value *V) { return V->getType(); });
  FunctionCallee Callee = B.GetInsertBlock()->getModule()->getOrInsertFunction(
      Name.str(), FunctionType::get(Types.back(), Types, /*isVarArg=*/false));
  auto *F = cast<Function>(Callee.getCallee());
  if (F->isDeclaration() && !F->hasFnAttribute(LibraryAttribute)) {
    F->addFnAttr(LibraryAttribute);
    markPure(*F);
  }
  return B.CreateCall(Callee, Operands);
}

void weft::normalizeFunction(Function &F) {
  bool Inline = F.hasFnAttribute(Attribute::AlwaysInline);
  F.setAttributes({});
  markPure(F);
  if (Inline)
    F.addFnAttr(Attribute::AlwaysInline);
  for (Instruction &I : make_early_inc_range(instructions(F))) {
    // Masked lanes compute on garbage, so no assumption about a value holds.
    // Even libclc needs this, because it indexes tables with floats that it has
    // not checked.
    if (isa<FPToSIInst, FPToUIInst>(I)) {
      I.replaceAllUsesWith(IRBuilder<>(&I).CreateIntrinsic(
          I.getType(),
          isa<FPToSIInst>(I) ? Intrinsic::fptosi_sat : Intrinsic::fptoui_sat,
          {I.getOperand(0)}));
      I.eraseFromParent();
      continue;
    }
    I.dropPoisonGeneratingAnnotations();
    I.dropUnknownNonDebugMetadata();
    if (isa<FPMathOperator>(I))
      I.copyFastMathFlags(FastMathFlags());
    auto *Call = dyn_cast<CallInst>(&I);
    if (!Call)
      continue;
    Call->setAttributes({});
    Call->setTailCall(false);
    if (Call->getIntrinsicID() == Intrinsic::fmuladd)
      Call->setCalledFunction(Intrinsic::getOrInsertDeclaration(
          F.getParent(), Intrinsic::fma, Call->getType()));
  }
}

Error weft::linkLibrary(llvm::Module &M) {
  if (none_of(M, [](Function &F) {
        return F.hasFnAttribute(LibraryAttribute) && !F.use_empty();
      }))
    return Error::success();

  auto Library = getLazyBitcodeModule(
      MemoryBufferRef(toStringRef(ArrayRef(Bitcode)), "math"), M.getContext());
  if (!Library)
    return makeError(ErrorCode::Internal, "cannot read the math library: " +
                                              toString(Library.takeError()));
  (*Library)->setTargetTriple(M.getTargetTriple());
  (*Library)->setDataLayout(M.getDataLayout());
  auto Adopt = [](llvm::Module &Linked, const StringSet<> &Names) {
    for (StringRef Name : Names.keys()) {
      Function *F = Linked.getFunction(Name);
      if (!F || F->isDeclaration())
        continue;
      F->setLinkage(GlobalValue::InternalLinkage);
      normalizeFunction(*F);
    }
  };
  if (Linker::linkModules(M, std::move(*Library), Linker::LinkOnlyNeeded,
                          Adopt))
    return makeError(ErrorCode::Internal, "cannot link the math library");
  return Error::success();
}
