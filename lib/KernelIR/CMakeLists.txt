add_weft_library(USES Target Trace)
