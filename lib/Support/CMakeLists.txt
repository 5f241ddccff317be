find_package(Threads REQUIRED)

add_weft_library(LINKS Threads::Threads LLVM support)
