//===- weft/Device/HostCode.h - Compiling and loading code for the CPU ----===//
// The two steps are apart so that the disk cache can sit between them.
#ifndef WEFT_DEVICE_HOSTCODE_H
#define WEFT_DEVICE_HOSTCODE_H

#include "weft/Support/Error.h"
#include <memory>

namespace weft {
struct HostObject {
  std::string Bytes;
  uint64_t StackBytes = 0; ///< The sum of its functions' frames.
};

/// Compiles \p M, whatever its triple, quickly rather than well. An empty
/// \p CPU is the architecture's baseline.
Expected<HostObject> compileForHost(llvm::Module &M, llvm::StringRef CPU = "");

/// A function that an object may call.
struct Import {
  llvm::StringRef Name;
  void *Address;
};

/// An object that ORC has linked into this process.
class HostCode {
public:
  /// Finds what is not among \p Imports in the process.
  static Expected<std::unique_ptr<HostCode>>
  load(llvm::StringRef Object, llvm::ArrayRef<Import> Imports,
       llvm::ArrayRef<llvm::StringRef> Exports);
  ~HostCode();

  template <typename FunctionTy> FunctionTy *get(unsigned Export) const {
    return reinterpret_cast<FunctionTy *>(Addresses[Export]);
  }

private:
  struct Session;
  std::unique_ptr<Session> Linked;
  std::vector<void *> Addresses;
};
} // namespace weft

#endif // WEFT_DEVICE_HOSTCODE_H
