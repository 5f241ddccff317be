# This builds within Weft's tree, and by itself against an installed Weft.
cmake_minimum_required(VERSION 3.25)
project(Llama CXX)
if(NOT TARGET Weft::Weft)
  find_package(Weft REQUIRED)
endif()
find_package(nlohmann_json 3 REQUIRED)
find_package(Threads REQUIRED)

add_executable(example-llama Config.cpp Generator.cpp Model.cpp Weights.cpp main.cpp)
target_link_libraries(example-llama PRIVATE Weft::Weft nlohmann_json::nlohmann_json
                      Threads::Threads)
target_compile_options(example-llama PRIVATE -Wall -O1)
set_target_properties(example-llama PROPERTIES CXX_STANDARD 17)
