//===- DriverFaults.h - PTX that the driver's compiler gets wrong ---------===//
#ifndef WEFT_LIB_NVPTXGEN_DRIVERFAULTS_H
#define WEFT_LIB_NVPTXGEN_DRIVERFAULTS_H

#include "llvm/ADT/StringRef.h"
#include <string>

namespace weft {
/// Replaces the instructions of \p PTX that ptxas may miscompile by equivalent
/// ones. This works on text because instruction selection itself makes such
/// instructions, out of selects, products and differences.
std::string avoidDriverFaults(llvm::StringRef PTX);
} // namespace weft

#endif // WEFT_LIB_NVPTXGEN_DRIVERFAULTS_H
