//===- CAPIFuzzer.cpp - libFuzzer on the C API's arguments ----------------===//
#include "Plugin/RandomCalls.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *Data, size_t Size) {
  weft::test::RandomCalls Calls(Data, Size);
  return 0;
}
