//===- CompilerFuzzer.cpp - libFuzzer on the way from text to PTX ---------===//
#include "weft/Weft.h"
#include <cstdlib>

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
