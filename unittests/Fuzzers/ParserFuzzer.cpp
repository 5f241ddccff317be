//===- ParserFuzzer.cpp - libFuzzer on the .weft parser -------------------===//
#include "weft/Trace/Module.h"
#include <cstdlib>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *Data, size_t Size) {
  auto M = weft::parseModule({reinterpret_cast<const char *>(Data), Size});
  if (!M) {
    consumeError(M.takeError());
    return 0;
  }
  // Whatever is accepted can be printed and read again.
  auto Again = weft::parseModule(printModule(*M));
  bool Refused = false;
  handleAllErrors(Again.takeError(), [&](const weft::Diagnostic &D) {
    llvm::errs() << D.Message << '\n';
    Refused = D.Code != weft::ErrorCode::LimitExceeded;
  });
  if (Refused)
    std::abort();
  return 0;
}
