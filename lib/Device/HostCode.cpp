//===- HostCode.cpp - Compiling and loading code for the CPU --------------===//
#include "weft/Device/HostCode.h"
#include "llvm/ExecutionEngine/Orc/AbsoluteSymbols.h"
#include "llvm/ExecutionEngine/Orc/CompileUtils.h"
#include "llvm/ExecutionEngine/Orc/ExecutionUtils.h"
#include "llvm/ExecutionEngine/Orc/JITTargetMachineBuilder.h"
#include "llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h"
#include "llvm/ExecutionEngine/Orc/SelfExecutorProcessControl.h"
#include "llvm/IR/DiagnosticInfo.h"
#include "llvm/IR/DiagnosticPrinter.h"
#include "llvm/IR/Verifier.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/TargetParser/Host.h"
#include <dlfcn.h>

using namespace llvm;
using namespace weft;

static Error internalError(const Twine &Cause) {
  return makeError(ErrorCode::Internal,
                   "cannot build code for the host: " + Cause);
}

namespace {
/// Collects errors, which would otherwise end the process, and frame sizes.
struct Diagnostics : DiagnosticHandler {
  std::string Errors;
  uint64_t StackBytes = 0;

  bool handleDiagnostics(const DiagnosticInfo &Info) override {
    raw_string_ostream OS(Errors);
    DiagnosticPrinterRawOStream Printer(OS);
    if (const auto *Frame = dyn_cast<DiagnosticInfoStackSize>(&Info))
      StackBytes += Frame->getStackSize();
    else if (Info.getSeverity() == DS_Error)
      Info.print(Printer);
    return true;
  }
};

} // namespace

Expected<HostObject> weft::compileForHost(llvm::Module &M, StringRef CPU) {
  static std::once_flag Registered;
  std::call_once(Registered, [] {
    InitializeNativeTarget();
    InitializeNativeTargetAsmPrinter();
  });
  auto Machine = orc::JITTargetMachineBuilder(Triple(sys::getProcessTriple()))
                     .setCPU(CPU.str())
                     .setRelocationModel(Reloc::PIC_)
                     .setCodeModel(CodeModel::Small)
                     .setCodeGenOptLevel(CodeGenOptLevel::None)
                     .createTargetMachine();
  if (!Machine)
    return internalError(toString(Machine.takeError()));
  M.setTargetTriple((*Machine)->getTargetTriple());
  M.setDataLayout((*Machine)->createDataLayout());
  for (llvm::Function &F : M)
    if (!F.isDeclaration()) {
      F.setDoesNotThrow();
      F.addFnAttr("warn-stack-size", "0");
    }

  Diagnostics *Seen = new Diagnostics;
  LLVMContext &Context = M.getContext();
  std::unique_ptr<DiagnosticHandler> Previous = Context.getDiagnosticHandler();
  Context.setDiagnosticHandler(std::unique_ptr<DiagnosticHandler>(Seen));
  raw_string_ostream OS(Seen->Errors);
  HostObject Result;
  if (!verifyModule(M, &OS)) {
    if (auto Object = orc::SimpleCompiler(**Machine)(M))
      Result = {(*Object)->getBuffer().str(), Seen->StackBytes};
    else
      OS << toString(Object.takeError());
  }
  std::string Errors = Seen->Errors;
  Context.setDiagnosticHandler(std::move(Previous));
  if (!Errors.empty())
    return internalError(Errors);
  return Result;
}

/// A session for each object shares no lock with any other, and leaves nothing
/// behind when it ends.
struct HostCode::Session {
  orc::ExecutionSession Execution;
  orc::ObjectLinkingLayer Linker{Execution};
  std::string Errors;

  explicit Session(std::unique_ptr<orc::ExecutorProcessControl> Process)
      : Execution(std::move(Process)) {
    Execution.setErrorReporter(
        [this](Error Err) { Errors += toString(std::move(Err)) + "; "; });
  }
  ~Session() { consumeError(Execution.endSession()); }
};

HostCode::~HostCode() = default;

Expected<std::unique_ptr<HostCode>>
HostCode::load(StringRef Object, ArrayRef<Import> Imports,
               ArrayRef<StringRef> Exports) {
  auto Code = std::make_unique<HostCode>();
  auto Link = [&]() -> Error {
    auto Process = orc::SelfExecutorProcessControl::Create();
    if (!Process)
      return Process.takeError();
    Code->Linked = std::make_unique<Session>(std::move(*Process));
    orc::ExecutionSession &Execution = Code->Linked->Execution;
    orc::JITDylib &Library = Execution.createBareJITDylib("code");
    orc::SymbolMap Own;
    for (const Import &I : Imports)
      Own[Execution.intern(I.Name)] = {orc::ExecutorAddr::fromPtr(I.Address),
                                       JITSymbolFlags::Exported};
    cantFail(Library.define(orc::absoluteSymbols(std::move(Own))));
    // Unlike the program's scope, this has libm even if only Weft needs it.
    Library.addGenerator(std::make_unique<orc::DynamicLibrarySearchGenerator>(
        sys::DynamicLibrary(RTLD_DEFAULT), /*GlobalPrefix=*/0));
    if (Error Err = Code->Linked->Linker.add(
            Library, MemoryBuffer::getMemBufferCopy(Object)))
      return Err;
    for (StringRef Name : Exports) {
      auto Found = Execution.lookup({&Library}, Name);
      if (!Found)
        return Found.takeError();
      Code->Addresses.push_back(Found->getAddress().toPtr<void *>());
    }
    return Error::success();
  };
  if (Error Err = Link())
    return internalError((Code->Linked ? Code->Linked->Errors : "") +
                         toString(std::move(Err)));
  return Code;
}
