add_weft_library(USES Trace)
