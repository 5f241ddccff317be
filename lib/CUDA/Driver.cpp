//===- Driver.cpp - Opening the CUDA driver -------------------------------===//
#include "Driver.h"
#include <dlfcn.h>

using namespace weft;
using namespace weft::cuda;

Expected<Driver> Driver::open() {
  void *Library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!Library)
    return makeError(ErrorCode::Unsupported,
                     Twine("no CUDA driver was found: ") + dlerror());
  return open(
      reinterpret_cast<Finder *>(dlsym(Library, "cuGetProcAddress_v2")));
}

Expected<Driver> Driver::open(Finder *Find) {
  Driver D = {};
  bool Complete = Find;
#define WEFT_FUNCTION(Name, ...)                                               \
  Complete = Complete &&                                                       \
             !Find(#Name, (void **)&D.Name, Version, 0, nullptr) && D.Name;
  WEFT_CUDA_FUNCTIONS(WEFT_FUNCTION)
#undef WEFT_FUNCTION
  if (!Complete)
    return makeError(ErrorCode::Unsupported,
                     "the CUDA driver is too old: Weft needs CUDA 12 or later");
#define WEFT_FUNCTION(Name, Since, ...)                                        \
  if (Find(#Name, (void **)&D.Name, Since, 0, nullptr))                        \
    D.Name = nullptr;
  WEFT_CUDA_GREEN_FUNCTIONS(WEFT_FUNCTION)
#undef WEFT_FUNCTION
  if (Error Err = D.check(D.cuInit(0), "find a GPU"))
    return makeError(ErrorCode::Unsupported, toString(std::move(Err)));
  return D;
}

Error Driver::failure(Result Status, const Twine &What) const {
  const char *Cause = nullptr;
  cuGetErrorString(Status, &Cause);
  if (Status == UnsupportedPTX)
    Cause = "the CUDA driver is too old for this GPU's kernels";
  ErrorCode Code = Status == OutOfMemory ? ErrorCode::OutOfMemory
                   : Status == UnsupportedPTX || Status == NoCompiler
                       ? ErrorCode::Unsupported
                       : ErrorCode::Device;
  return makeError(Code, "cannot " + What + ": " + (Cause ? Cause : "unknown") +
                             " (CUDA error " + Twine(Status) + ")");
}
