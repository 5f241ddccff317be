add_weft_library(WeftSchedule USES WeftFusion)
