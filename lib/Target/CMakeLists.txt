add_weft_library(USES Support)
