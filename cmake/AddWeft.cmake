# How everything that goes into libWeft.so is compiled.
function(set_weft_options name)
  target_compile_options(${name} PRIVATE -Wall -Wno-deprecated-declarations
                         -Werror=unused-result -fno-exceptions
                         -ffunction-sections -fdata-sections)
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden
                        VISIBILITY_INLINES_HIDDEN ON)
endfunction()

# The internal library Weft<folder>: every .cpp file under the current folder.
# It sees only the headers of the libraries that it USES, and of theirs, so a
# wrong dependency fails to compile.
function(add_weft_library)
  cmake_parse_arguments(ARG "" "" "USES;LINKS;LLVM" ${ARGN})
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
  set(name Weft${folder})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(${name} STATIC ${sources})
  llvm_map_components_to_libnames(llvm_libraries ${ARG_LLVM})
  list(TRANSFORM ARG_USES PREPEND Weft)
  target_link_libraries(${name} PUBLIC ${ARG_USES} ${ARG_LINKS} ${llvm_libraries})
  set(headers ${CMAKE_CURRENT_BINARY_DIR}/include)
  file(MAKE_DIRECTORY ${headers}/weft)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include/weft/${folder}
       ${headers}/weft/${folder} SYMBOLIC)
  target_include_directories(${name} PUBLIC ${headers})
  target_include_directories(${name} SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS})
  set_weft_options(${name})
endfunction()
