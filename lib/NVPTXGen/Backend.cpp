//===- Backend.cpp - From LLVM IR to PTX ----------------------------------===//
// The emitter's IR is already scheduled and ptxas optimises it again, so only a
// few local passes run. LLVM's own pipeline would cost twice the time, and
// would sink loads that were placed early on purpose.

#include "weft/NVPTXGen/Backend.h"
#include "DriverFaults.h"
#include "Fatal.h"
#include "Library.h"
#include "SlowPaths.h"
#include "weft/NVPTXGen/Primitives.h"
#include "llvm/Analysis/TargetLibraryInfo.h"
#include "llvm/Analysis/TargetTransformInfo.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/Verifier.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/Transforms/Scalar.h"
#include "llvm/Transforms/Utils/Cloning.h"
#include <mutex>

using namespace llvm;

static constexpr StringLiteral TripleName = "nvptx64-nvidia-cuda";

/// Each architecture, newest first, and the oldest PTX version from 8.0 on that
/// knows it.
static constexpr struct Architecture {
  unsigned SM, PTX;
} Architectures[] = {{121, 88}, {120, 87}, {110, 90}, {103, 88}, {100, 86},
                     {90, 80},  {89, 80},  {87, 80},  {86, 80},  {80, 80}};

/// Whether \p M uses what PTX 8.1 added: st.async, vector atomics, and fp8
/// conversions on sm_89. Other kernels are stamped 8.0, which a driver for
/// CUDA 12.0 takes.
static bool needsPTX81(const Module &M, unsigned SM) {
  for (const Function &F : M)
    for (const Instruction &I : instructions(F)) {
      const auto *Call = dyn_cast<CallInst>(&I);
      if (!Call)
        continue;
      const Value *Callee = Call->getCalledOperand();
      StringRef Text = Call->isInlineAsm()
                           ? cast<InlineAsm>(Callee)->getAsmString()
                           : Callee->getName();
      if (Text.contains("st.async") || Text.contains("add.v4") ||
          (SM == 89 && (Text.contains("e4m3x2") || Text.contains("e5m2x2"))))
        return true;
    }
  return false;
}

static Expected<std::unique_ptr<TargetMachine>> createMachine(const Module &M,
                                                              unsigned SM) {
  static std::once_flag Initialized;
  std::call_once(Initialized, [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
  });
  // PTX runs on every later architecture.
  const auto *A =
      find_if(Architectures, [&](Architecture A) { return A.SM <= SM; });
  if (A == std::end(Architectures))
    return weft::makeError(weft::ErrorCode::Unsupported,
                           "sm_" + Twine(SM) + " is older than sm_80");
  Triple TT(TripleName);
  std::string Problem;
  const Target *NVPTX = TargetRegistry::lookupTarget(TT, Problem);
  if (!NVPTX)
    return weft::makeError(weft::ErrorCode::Internal, Problem);
  unsigned PTX = std::max(A->PTX, needsPTX81(M, A->SM) ? 81U : 0U);
  // Code with wgmma runs on no later architecture. Its copies of registers must
  // be coalesced, or ptxas runs the instructions one at a time.
  bool Staged = M.getFunction("llvm.nvvm.wgmma.fence.sync.aligned");
  TargetOptions Options;
  Options.AllowFPOpFusion = FPOpFusion::Strict;
  return std::unique_ptr<TargetMachine>(NVPTX->createTargetMachine(
      TT, "sm_" + std::to_string(A->SM) + (Staged ? "a" : ""),
      "+ptx" + std::to_string(PTX), Options, std::nullopt, std::nullopt,
      Staged ? CodeGenOptLevel::Less : CodeGenOptLevel::None));
}

/// Keeps passes from taking a kernel or a custom op for a C function.
static Pass *createNoLibraryInfo(const Module &M) {
  TargetLibraryInfoImpl None(M.getTargetTriple());
  None.disableAllFunctions();
  return new TargetLibraryInfoWrapperPass(None);
}

static void inlineMarkedFunctions(Module &M) {
  for (Function &F : make_early_inc_range(M)) {
    if (!F.hasFnAttribute(Attribute::AlwaysInline) || !F.hasLocalLinkage())
      continue;
    for (User *U : make_early_inc_range(F.users())) {
      InlineFunctionInfo Info;
      InlineFunction(*cast<CallBase>(U), Info);
    }
    if (F.use_empty())
      F.eraseFromParent();
  }
}

std::unique_ptr<llvm::Module> weft::createModule(StringRef Name,
                                                 LLVMContext &Context) {
  auto M = std::make_unique<llvm::Module>(Name, Context);
  Triple TT(TripleName);
  M->setDataLayout(TT.computeDataLayout());
  M->setTargetTriple(TT);
  return M;
}

Error weft::finishModule(llvm::Module &M) {
  std::string Problem;
  raw_string_ostream OS(Problem);
  if (verifyModule(M, &OS))
    return makeError(ErrorCode::Internal, "invalid kernel IR: " + Problem);
  if (Error Err = linkLibrary(M))
    return Err;
  inlineMarkedFunctions(M);
  for (Function &F : M)
    branchToSlowPaths(F);

  legacy::FunctionPassManager Passes(&M);
  Passes.add(createNoLibraryInfo(M));
  Passes.add(createSROAPass());
  Passes.add(createEarlyCSEPass());
  Passes.add(createDeadCodeEliminationPass());
  Passes.doInitialization();
  for (Function &F : M)
    if (!F.isDeclaration() && !F.hasLocalLinkage())
      Passes.run(F);
  Passes.doFinalization();

  for (Function &F : make_early_inc_range(M))
    if (F.use_empty() && (F.isDeclaration() || F.hasLocalLinkage()))
      F.eraseFromParent();
  return Error::success();
}

/// Scales each 32-bit index into global memory by mul.wide, which ptxas merges
/// with the addition of the base. LLVM selects that only when it optimises, and
/// its extension and shift take up to three more instructions.
static void widenByProducts(Function &F) {
  for (Instruction &I : instructions(F)) {
    auto *Address = dyn_cast<GetElementPtrInst>(&I);
    if (!Address || Address->getAddressSpace() != weft::gpu::GlobalSpace ||
        Address->getNumIndices() != 1)
      continue;
    Value *Index = Address->getOperand(1);
    uint64_t Bytes =
        F.getDataLayout().getTypeAllocSize(Address->getSourceElementType());
    if (Bytes == 1 || isa<Constant>(Index) ||
        !Index->getType()->isIntegerTy(32))
      continue;
    IRBuilder<> B(Address);
    Address->setSourceElementType(B.getInt8Ty());
    Address->setResultElementType(B.getInt8Ty());
    Address->setOperand(1, weft::gpu::computeInAssembly(
                               B, B.getInt64Ty(), "mul.wide.s32 $0, $1, $2;",
                               "=l,r,n", {Index, B.getInt32(Bytes)}));
  }
}

Expected<std::string> weft::emitPTX(llvm::Module &M, const Target &T) {
  auto Machine = createMachine(M, T.SM);
  if (!Machine)
    return Machine.takeError();
  // Each kernel has its own copy of the functions and tables that it uses, and
  // concatenatePTX() puts them side by side.
  for (GlobalValue &G : M.global_values())
    if (G.hasLocalLinkage())
      G.setName(M.getName() + "$" + G.getName());
  if ((*Machine)->getOptLevel() == CodeGenOptLevel::None)
    for_each(M, widenByProducts);
  SmallString<0> Text;
  Error Err = catchLLVMErrors(M.getContext(), [&] {
    raw_svector_ostream OS(Text);
    legacy::PassManager Passes;
    Passes.add(createNoLibraryInfo(M));
    Passes.add(createTargetTransformInfoWrapperPass(
        (*Machine)->getTargetIRAnalysis()));
    // A thread's accesses then share one address and differ in an immediate.
    Passes.add(createSeparateConstOffsetFromGEPPass());
    Passes.add(createEarlyCSEPass());
    if ((*Machine)->addPassesToEmitFile(Passes, OS, nullptr,
                                        CodeGenFileType::AssemblyFile))
      return M.getContext().emitError("NVPTX cannot write assembly");
    Passes.run(M);
  });
  if (Err)
    return Err;
  return avoidDriverFaults(Text);
}

std::string weft::concatenatePTX(ArrayRef<std::string> Modules) {
  StringRef Version, Architecture;
  std::string Bodies;
  for (StringRef Text : Modules) {
    size_t End = Text.find('\n', Text.find(".address_size"));
    // The headers differ only in their versions and targets, which sort as
    // text.
    size_t Middle = Text.find(".target");
    Version = std::max(Version, Text.take_front(Middle));
    Architecture = std::max(Architecture, Text.slice(Middle, End));
    Bodies += Text.substr(End);
  }
  return (Version + Architecture + Bodies).str();
}
