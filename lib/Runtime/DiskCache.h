//===- DiskCache.h - Compiled code between processes ----------------------===//
#ifndef WEFT_LIB_RUNTIME_DISKCACHE_H
#define WEFT_LIB_RUNTIME_DISKCACHE_H

#include "llvm/ADT/StringRef.h"
#include <atomic>
#include <optional>
#include <string>

namespace weft {
/// 32 hexadecimal digits.
std::string digest(llvm::StringRef Data);

/// A directory of checksummed files, which belong to one build of Weft. Threads
/// and processes may share it. Whatever goes wrong only loses an entry.
/// It ignores an entry that a user other than this one or root could have
/// written.
class DiskCache {
public:
  /// An empty \p Directory holds nothing.
  DiskCache(std::string Directory, uint64_t MaxBytes);

  std::optional<std::string> read(llvm::StringRef Key) const;
  void write(llvm::StringRef Key, llvm::StringRef Data);

private:
  std::string pathOf(llvm::StringRef Key) const;

  std::string Directory, BuildId;
  uint64_t MaxBytes;
  std::atomic<uint64_t> SincePruning = 0;
};
} // namespace weft

#endif // WEFT_LIB_RUNTIME_DISKCACHE_H
