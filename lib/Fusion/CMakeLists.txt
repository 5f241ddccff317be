add_weft_library(USES IdModel)
