# The tools see Weft as any embedder does. Their own copy of LLVM's Support
# library serves for options, JSON and files.
add_library(WeftTools STATIC Support/Tool.cpp)
target_include_directories(WeftTools PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(WeftTools SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS})
target_link_libraries(WeftTools PUBLIC Weft::Weft LLVMSupport)
target_link_options(WeftTools PUBLIC LINKER:--gc-sections,--as-needed)
set_weft_options(WeftTools)

foreach(tool weft-opt weft-run weft-bench)
  file(GLOB sources CONFIGURE_DEPENDS ${tool}/*.cpp)
  add_executable(${tool} ${sources})
  target_link_libraries(${tool} PRIVATE WeftTools WeftPortability)
  set_weft_options(${tool})
endforeach()

find_package(benchmark REQUIRED)
target_link_libraries(weft-bench PRIVATE benchmark::benchmark)

# weft-bench carries the programs of bench/.
set(bench ${PROJECT_SOURCE_DIR}/bench)
file(GLOB_RECURSE programs CONFIGURE_DEPENDS RELATIVE ${bench} ${bench}/*.weft)
foreach(program ${programs})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${bench}/${program})
  file(READ ${bench}/${program} text)
  string(APPEND suite "{\"${program}\", R\"weft(${text})weft\"},\n")
endforeach()
file(CONFIGURE OUTPUT Suite.inc CONTENT "@suite@" @ONLY)
target_include_directories(weft-bench PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

# weft-fit evaluates the compiler's own formulas, so it links the scheduler
# itself. It is for those who build Weft, and is not installed.
file(GLOB sources CONFIGURE_DEPENDS weft-fit/*.cpp)
add_executable(weft-fit ${sources})
target_link_libraries(weft-fit PRIVATE WeftAutoSchedule)
set_weft_options(weft-fit)
