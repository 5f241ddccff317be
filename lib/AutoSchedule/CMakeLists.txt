add_weft_library(USES Fusion KernelIR Schedule)
