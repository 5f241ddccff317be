//===- weft/Runtime/Context.h - Devices, caches and the log ---------------===//
#ifndef WEFT_RUNTIME_CONTEXT_H
#define WEFT_RUNTIME_CONTEXT_H

#include "weft/Device/Device.h"
#include <functional>

namespace weft {
struct ContextState;

struct ContextOptions {
  /// Empty turns the disk cache off.
  std::string CacheDirectory;
  uint64_t CacheBytes = uint64_t(1) << 30;
  /// 1 logs kernels and cache results, 2 adds the decisions, 3 adds the IR.
  unsigned DebugLevel = 0;
  /// Gets each message, one at a time, on the thread whose call causes it. It
  /// must not call Weft. Null means standard error.
  std::function<void(unsigned Level, StringRef Message)> Log;
  /// The count at which a function compiles code that serves every call.
  unsigned MaxSpecializations = 256;
  /// If not empty, a file whose rates replace those of every device.
  std::string Calibration;

  /// The defaults, with WEFT_CACHE_DIR (else weft/kernels in the user's cache
  /// directory), WEFT_DEBUG and WEFT_CALIBRATION.
  static ContextOptions fromEnvironment();
};

/// How the specialisations that a context's functions needed were obtained.
struct CacheStatistics {
  uint64_t Compiled = 0, FromDisk = 0, FromMemory = 0;
  uint64_t KernelsCompiled = 0;
};

/// What functions share. Thread-safe. Creating one opens nothing.
class Context {
public:
  explicit Context(ContextOptions Options = ContextOptions::fromEnvironment());
  ~Context();

  /// Each device is opened once and lives as long as the context. Finding an
  /// open one takes no lock and allocates nothing. A GPU has a device for each
  /// of its CUDA contexts, and this gives the one that owns \p Queue.
  Expected<Device &> gpu(unsigned Ordinal = 0, Stream Queue = nullptr);
  /// Few \p Multiprocessors give small tensors the tilings of large ones. With
  /// 0 it has as many as the usual card.
  Expected<Device &> simulator(StringRef Architecture = "sm_90",
                               unsigned Multiprocessors = 0);

  CacheStatistics statistics() const;

private:
  friend class Function;
  std::unique_ptr<ContextState> Self;
};
} // namespace weft

#endif // WEFT_RUNTIME_CONTEXT_H
