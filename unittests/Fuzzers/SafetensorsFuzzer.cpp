//===- SafetensorsFuzzer.cpp - libFuzzer on the tensor file reader --------===//
#include "weft/Embed/Safetensors.h"

using namespace weft;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *Data, size_t Size) {
  auto File = Safetensors::parse({reinterpret_cast<const char *>(Data), Size});
  if (!File)
    return 0;
  for (const std::string &Name : File->names()) {
    Expected<Array> Tensor = File->find(Name);
    // Writing reads every byte that the reader has claimed to be there.
    std::string Copy;
    if (!Tensor ||
        Safetensors::write(Context(), {{"x", *Tensor}},
                           [&](std::string_view Bytes) { Copy += Bytes; }))
      continue;
    exitOnError(exitOnError(Safetensors::parse(Copy)).find("x"));
  }
  return 0;
}
