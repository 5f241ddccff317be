//===- SafetensorsFuzzer.cpp - libFuzzer on the tensor file reader --------===//
#include "Support/Safetensors.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *Data, size_t Size) {
  llvm::StringRef File(reinterpret_cast<const char *>(Data), Size);
  // Writing reads every byte that the reader has claimed to be there.
  if (auto Tensors = weft::tool::readSafetensors(File, {"x"})) {
    std::string Copy;
    llvm::raw_string_ostream OS(Copy);
    weft::tool::writeSafetensors(OS, *Tensors);
    if (!weft::tool::readSafetensors(Copy, {"0"}))
      std::abort();
  }
  return 0;
}
