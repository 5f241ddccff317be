add_weft_library(USES KernelIR Schedule)
