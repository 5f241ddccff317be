//===- Portability.cpp - What LLVM imports and a host may lack ------------===//
// A distribution's LLVM refers to zlib, zstd and the newest glibc. These hidden
// definitions take their place, so the library and the tools need only the C
// and C++ run times of Ubuntu 22.04.
#include <cstdint>
#include <sys/random.h>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
/// New in glibc 2.36. LLVM names temporary files with it, and tries again if a
/// name is taken.
__attribute__((visibility("hidden"))) uint32_t arc4random() {
  uint32_t Bits = 0;
  [[maybe_unused]] ssize_t Count = getrandom(&Bits, sizeof(Bits), 0);
  return Bits;
}

// LLVM calls these only for compressed or split debug sections, and for the
// object formats of other systems. Weft writes and reads none of those.
#define WEFT_NEVER_CALLED(Name)                                                \
  __attribute__((visibility("hidden"))) void Name() { __builtin_trap(); }
WEFT_NEVER_CALLED(compress2)
WEFT_NEVER_CALLED(compressBound)
WEFT_NEVER_CALLED(crc32)
WEFT_NEVER_CALLED(uncompress)
WEFT_NEVER_CALLED(ZSTD_CCtx_setParameter)
WEFT_NEVER_CALLED(ZSTD_compress2)
WEFT_NEVER_CALLED(ZSTD_compressBound)
WEFT_NEVER_CALLED(ZSTD_createCCtx)
WEFT_NEVER_CALLED(ZSTD_decompress)
WEFT_NEVER_CALLED(ZSTD_freeCCtx)
WEFT_NEVER_CALLED(ZSTD_getErrorName)
WEFT_NEVER_CALLED(ZSTD_isError)
}
// NOLINTEND(readability-identifier-naming)
