find_package(GTest REQUIRED)

add_subdirectory(Support)
add_subdirectory(Differential)

# Each folder tests the library of its name. Tests run from the project's root,
# so they find bench/ and examples/ by relative paths.
foreach(library Trace Interpreter Fusion Schedule KernelIR AutoSchedule NVPTXGen
                CUDA Simulator Runtime Plugin)
  file(GLOB sources CONFIGURE_DEPENDS ${library}/*.cpp)
  if(NOT sources)
    continue()
  endif()
  add_library(${library}TestObjects OBJECT ${sources})
  target_compile_options(${library}TestObjects PRIVATE -Wall -O1)
  target_link_libraries(${library}TestObjects PUBLIC WeftTesting Weft${library})
  if(NOT library MATCHES "Trace|Interpreter|KernelIR|Plugin")
    target_link_libraries(${library}TestObjects PUBLIC WeftRunProgram)
  endif()
  add_executable(${library}Tests)
  target_link_libraries(${library}Tests PRIVATE ${library}TestObjects)
  add_test(NAME ${library} COMMAND ${library}Tests
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  list(APPEND all_objects ${library}TestObjects)
endforeach()
foreach(library Trace Interpreter)
  target_link_libraries(${library}TestObjects PUBLIC WeftRandomProgram)
endforeach()

# One program with all tests holds LLVM once; utils/pack.sh ships this one.
if(all_objects)
  add_executable(AllTests EXCLUDE_FROM_ALL)
  target_link_libraries(AllTests PRIVATE ${all_objects})
endif()

# Every build compiles the fuzzers, and the preset "fuzz" makes them programs.
file(GLOB fuzzers CONFIGURE_DEPENDS Fuzzers/*Fuzzer.cpp)
foreach(source ${fuzzers})
  cmake_path(GET source STEM fuzzer)
  list(APPEND source Fuzzers/Options.cpp)
  if(WEFT_BUILD_FUZZERS)
    add_executable(${fuzzer} ${source})
    target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${fuzzer} OBJECT ${source})
  endif()
  target_include_directories(${fuzzer} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${fuzzer} PRIVATE Weft::Weft WeftTrace)
endforeach()
