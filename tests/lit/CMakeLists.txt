# conda-forge keeps FileCheck in libexec.
find_program(WEFT_LIT lit HINTS ${LLVM_TOOLS_BINARY_DIR} REQUIRED)
find_program(WEFT_FILECHECK FileCheck REQUIRED
             HINTS ${LLVM_TOOLS_BINARY_DIR} ${LLVM_INSTALL_PREFIX}/libexec/llvm)
cmake_path(GET WEFT_FILECHECK PARENT_PATH utilities)
add_test(NAME lit COMMAND ${WEFT_LIT} --verbose --path ${utilities}
         --param build=${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
