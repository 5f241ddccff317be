add_weft_library(USES Device NVPTXGen LINKS ${CMAKE_DL_LIBS})
