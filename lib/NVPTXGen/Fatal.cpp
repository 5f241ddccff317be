//===- Fatal.cpp - LLVM's fatal errors as values --------------------------===//
#include "Fatal.h"
#include "llvm/IR/DiagnosticInfo.h"
#include "llvm/IR/DiagnosticPrinter.h"
#include "llvm/IR/LLVMContext.h"
#include "llvm/Support/PrettyStackTrace.h"
#include <csetjmp>
#include <mutex>

using namespace llvm;

namespace {
struct ErrorCatcher final : DiagnosticHandler {
  std::jmp_buf Landing = {};
  std::string Message;

  bool handleDiagnostics(const DiagnosticInfo &Info) override {
    if (Info.getSeverity() == DS_Error && Message.empty()) {
      raw_string_ostream OS(Message);
      DiagnosticPrinterRawOStream Printer(OS);
      Info.print(Printer);
    }
    return true;
  }
};
} // namespace

/// LLVM has one handler for the process, which finds each thread's catcher
/// here.
static thread_local ErrorCatcher *Current = nullptr;

static void onFatalError(void *, const char *Reason, bool) {
  if (!Current) {
    errs() << "LLVM ERROR: " << Reason << '\n';
    return;
  }
  Current->Message = Reason;
  std::longjmp(Current->Landing, 1); // NOLINT: LLVM has no unwinding to offer.
}

Error weft::catchLLVMErrors(LLVMContext &Context, function_ref<void()> Work) {
  static std::once_flag Installed;
  std::call_once(Installed, [] { install_fatal_error_handler(onFatalError); });

  std::unique_ptr<DiagnosticHandler> Previous = Context.getDiagnosticHandler();
  auto Handler = std::make_unique<ErrorCatcher>();
  ErrorCatcher *N = Handler.get();
  Context.setDiagnosticHandler(std::move(Handler));
  ErrorCatcher *Outer = std::exchange(Current, N);
  const void *Stack = SavePrettyStackState();
  if (!setjmp(N->Landing)) // NOLINT
    Work();
  RestorePrettyStackState(Stack);
  Current = Outer;
  std::string Message = std::move(N->Message);
  Context.setDiagnosticHandler(std::move(Previous));
  if (Message.empty())
    return Error::success();
  return makeError(ErrorCode::Internal, "LLVM: " + StringRef(Message).trim());
}
