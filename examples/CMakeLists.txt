foreach(example custom_op decoder_layer kernel_test lazy_host rmsnorm)
  add_executable(example-${example} ${example}.cpp)
  target_link_libraries(example-${example} PRIVATE Weft::Weft)
  target_compile_options(example-${example} PRIVATE -Wall -O1 -fno-exceptions)
  target_link_options(example-${example} PRIVATE LINKER:--as-needed)
  set_target_properties(example-${example} PROPERTIES CXX_STANDARD 17)
  if(NOT example STREQUAL rmsnorm) # tests/ gives that one its files.
    add_test(NAME example-${example} COMMAND example-${example})
  endif()
endforeach()
add_subdirectory(llama)

find_package(GTest REQUIRED)
target_link_libraries(example-kernel_test PRIVATE GTest::gmock_main)
# It calls nothing of the library directly, so --as-needed drops the link.
target_link_libraries(example-lazy_host PRIVATE ${CMAKE_DL_LIBS})
