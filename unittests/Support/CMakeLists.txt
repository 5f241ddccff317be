add_library(WeftTesting STATIC Testing.cpp)
target_include_directories(WeftTesting PUBLIC ${PROJECT_SOURCE_DIR}/unittests)
target_include_directories(WeftTesting SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS})
target_link_libraries(WeftTesting PUBLIC GTest::gmock_main LLVMFileCheck)
target_link_options(WeftTesting PUBLIC LINKER:--gc-sections,--as-needed)

# Only tests use the CUDA toolkit, and they skip what they do not find.
set(roots ${WEFT_PREFIXES}/cuda /usr/local/cuda)
find_program(WEFT_PTXAS ptxas HINTS ${roots} PATH_SUFFIXES bin)
target_compile_definitions(WeftTesting PRIVATE WEFT_PTXAS="${WEFT_PTXAS}")
foreach(header cuda cublasLt)
  find_path(WEFT_${header}_DIR ${header}.h HINTS ${roots}
            PATH_SUFFIXES targets/x86_64-linux/include include)
  if(WEFT_${header}_DIR)
    target_include_directories(WeftTesting SYSTEM PUBLIC ${WEFT_${header}_DIR})
  endif()
endforeach()

add_library(WeftRunProgram STATIC Compiled.cpp RunProgram.cpp)
target_link_libraries(WeftRunProgram PUBLIC WeftTesting WeftInterpreter WeftRuntime)

add_library(WeftRandomProgram STATIC RandomProgram.cpp RandomSchedule.cpp)
target_compile_options(WeftRandomProgram PRIVATE -Wall -O1)
target_link_libraries(WeftRandomProgram PUBLIC WeftTesting WeftInterpreter
                      PRIVATE WeftKernelIR)
