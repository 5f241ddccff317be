//===- Safetensors.h - The safetensors file format ------------------------===//
#ifndef WEFT_TOOLS_SUPPORT_SAFETENSORS_H
#define WEFT_TOOLS_SUPPORT_SAFETENSORS_H

#include "weft/Embed/Handles.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/raw_ostream.h"

namespace weft::tool {
/// The tensors called \p Names in the contents of a file, which they borrow.
/// Whatever else the file holds is ignored.
Expected<std::vector<Array>>
readSafetensors(llvm::StringRef File, llvm::ArrayRef<const char *> Names);

/// Writes row-major host tensors under \p Names, or else as "0", "1", ...
void writeSafetensors(llvm::raw_ostream &OS, llvm::ArrayRef<Array> Tensors,
                      llvm::ArrayRef<const char *> Names = {});
} // namespace weft::tool

#endif // WEFT_TOOLS_SUPPORT_SAFETENSORS_H
