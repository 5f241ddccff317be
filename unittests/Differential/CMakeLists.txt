add_executable(weft-fuzz weft-fuzz.cpp Check.cpp Shrink.cpp)
target_compile_options(weft-fuzz PRIVATE -Wall -O1)
target_link_libraries(weft-fuzz PRIVATE WeftRandomProgram WeftRunProgram)

add_test(NAME RandomPrograms COMMAND weft-fuzz --count 120 --jobs 2)
add_test(NAME RandomSchedules COMMAND weft-fuzz --count 200 --jobs 2 --schedules)
add_test(NAME RandomProducts COMMAND weft-fuzz --count 100 --jobs 2 --products)
add_test(NAME RandomTensorized
         COMMAND weft-fuzz --count 40 --jobs 2 --products --schedules)
