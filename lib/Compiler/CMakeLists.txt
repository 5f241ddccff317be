add_weft_library(USES AutoSchedule Lower NVPTXGen)
