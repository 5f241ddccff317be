cmake_minimum_required(VERSION 3.25)
project(Weft VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

option(WEFT_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})

# Where utils/ installs what the system's packages lack.
if(DEFINED ENV{XDG_CACHE_HOME})
  set(WEFT_PREFIXES $ENV{XDG_CACHE_HOME}/weft)
else()
  set(WEFT_PREFIXES $ENV{HOME}/.cache/weft)
endif()

find_package(LLVM 22.1 REQUIRED CONFIG HINTS /usr/lib/llvm-22)
include(cmake/AddWeft.cmake)

add_subdirectory(lib)
if(WEFT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(unittests)
endif()
