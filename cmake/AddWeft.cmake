# How everything that goes into libWeft.so is compiled.
function(set_weft_options name)
  target_compile_options(${name} PRIVATE -Wall -Wno-deprecated-declarations
                         -Werror=unused-result -fno-exceptions
                         -ffunction-sections -fdata-sections)
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden
                        VISIBILITY_INLINES_HIDDEN ON)
endfunction()

# An internal library: every .cpp file of the current directory.
function(add_weft_library name)
  cmake_parse_arguments(ARG "" "" "USES;LLVM" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_library(${name} STATIC ${sources})
  llvm_map_components_to_libnames(llvm_libraries ${ARG_LLVM})
  target_link_libraries(${name} PUBLIC ${ARG_USES} ${llvm_libraries})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR}/include)
  target_include_directories(${name} SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS})
  set_weft_options(${name})
endfunction()
