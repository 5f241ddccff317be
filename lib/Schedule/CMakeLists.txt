add_weft_library(WeftSchedule USES WeftTrace)
