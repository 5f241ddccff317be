//===- weft/Support/LLVM.h - The LLVM types that all of Weft uses ---------===//
// Every header reaches this one, so no other file includes or declares these.
#ifndef WEFT_SUPPORT_LLVM_H
#define WEFT_SUPPORT_LLVM_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/ADT/Twine.h"

namespace llvm {
class LLVMContext;
class Module;
} // namespace llvm

namespace weft {
using llvm::ArrayRef;
using llvm::SmallVector;
using llvm::StringRef;
using llvm::Twine;
} // namespace weft

#endif // WEFT_SUPPORT_LLVM_H
