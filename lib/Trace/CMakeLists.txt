add_weft_library(WeftTrace LLVM support)
