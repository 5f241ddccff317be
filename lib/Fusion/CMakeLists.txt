add_weft_library(WeftFusion USES WeftTrace)
