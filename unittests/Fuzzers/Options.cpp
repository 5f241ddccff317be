//===- Options.cpp - AddressSanitizer's options in every fuzzer -----------===//

/// LLVM's libraries are not instrumented, so its allocators must not poison.
extern "C" const char *__asan_default_options() { // NOLINT
  return "allow_user_poisoning=0";
}
