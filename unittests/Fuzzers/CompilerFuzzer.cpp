//===- CompilerFuzzer.cpp - libFuzzer on the way from text to PTX ---------===//
#include "weft/Weft.h"
#include <cstdlib>

/// LLVM's libraries are not instrumented, so its allocators must not poison.
extern "C" const char *__asan_default_options() { // NOLINT
  return "allow_user_poisoning=0";
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *Data, size_t Size) {
  std::string Text(reinterpret_cast<const char *>(Data), Size);
  auto F = weft::Function::parse(weft::Context(), Text);
  // Text that does not parse is ParserFuzzer's, and stays out of the corpus.
  if (!F)
    return -1;
  if (auto PTX = F->emit("ptx");
      !PTX && PTX.error().code() == WeftErrorInternal) {
    std::fprintf(stderr, "%s\n", PTX.error().message().c_str());
    std::abort();
  }
  return 0;
}
