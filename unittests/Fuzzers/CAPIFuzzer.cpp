//===- CAPIFuzzer.cpp - libFuzzer on the C API's arguments ----------------===//
#include "Plugin/RandomCalls.h"

/// LLVM's libraries are not instrumented, so its allocators must not poison.
extern "C" const char *__asan_default_options() { // NOLINT
  return "allow_user_poisoning=0";
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *Data, size_t Size) {
  weft::test::RandomCalls Calls(Data, Size);
  return 0;
}
