# Objects rather than an archive, so that they come before the system's libraries.
add_library(WeftPortability OBJECT Portability.cpp)
set_weft_options(WeftPortability)
