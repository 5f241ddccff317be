//===- weft/Support/Error.h - Errors with a code and a place --------------===//
#ifndef WEFT_SUPPORT_ERROR_H
#define WEFT_SUPPORT_ERROR_H

#include "weft/Support/LLVM.h"
#include "llvm/Support/Error.h"

namespace weft {
using llvm::Error;
using llvm::Expected;

/// A position in a .weft file, counted from 1. Line 0 means none.
struct Location {
  unsigned Line = 0;
  unsigned Column = 0;
};

/// The C API exposes these numbers, so they never change.
enum class ErrorCode {
  InvalidArgument = 1, ///< A call's tensors or options do not fit.
  InvalidProgram = 2,  ///< Syntax, types or shapes.
  InvalidSchedule = 3,
  LimitExceeded = 4,
  Unsupported = 5, ///< No such GPU, driver version or architecture.
  OutOfMemory = 6,
  Device = 7, ///< The driver or the simulator reports a fault.
  IndexOutOfRange = 8,
  Overlap = 9, ///< A written tensor overlaps another.
  NotCompiled = 10,
  IO = 11,
  Internal = 12,
  Mismatch = 13, ///< Results differ from the interpreter's.
};

class Diagnostic : public llvm::ErrorInfo<Diagnostic> {
public:
  static inline char ID = 0;
  ErrorCode Code;
  std::string Message;
  Location Where;

  Diagnostic(ErrorCode Code, std::string Message, Location Where)
      : Code(Code), Message(std::move(Message)), Where(Where) {}
  void log(llvm::raw_ostream &OS) const override { OS << Message; }
  std::error_code convertToErrorCode() const override {
    return llvm::inconvertibleErrorCode();
  }
};

inline Error makeError(ErrorCode Code, const Twine &Message,
                       Location Where = {}) {
  return llvm::make_error<Diagnostic>(Code, Message.str(), Where);
}

inline Error invalidArgument(const Twine &Message) {
  return makeError(ErrorCode::InvalidArgument, Message);
}

inline Error invalidProgram(const Twine &Message) {
  return makeError(ErrorCode::InvalidProgram, Message);
}

inline Error limitExceeded(const Twine &Message) {
  return makeError(ErrorCode::LimitExceeded, Message);
}

inline Error invalidSchedule(const Twine &Message, Location Where = {}) {
  return makeError(ErrorCode::InvalidSchedule, Message, Where);
}

/// Gives \p Err the location \p Where, unless it has one.
inline Error locate(Error Err, Location Where) {
  return llvm::handleErrors(std::move(Err), [&](const Diagnostic &D) {
    return makeError(D.Code, D.Message, D.Where.Line ? D.Where : Where);
  });
}
} // namespace weft

#endif // WEFT_SUPPORT_ERROR_H
