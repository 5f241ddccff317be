add_weft_library(USES KernelIR LLVM orcjit nativecodegen)
