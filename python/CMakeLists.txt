find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 2 CONFIG REQUIRED)

set(package ${PROJECT_BINARY_DIR}/python/weft)
nanobind_add_module(WeftNative NOMINSIZE NB_SUPPRESS_WARNINGS Native.cpp)
target_link_libraries(WeftNative PRIVATE Weft)
set_target_properties(WeftNative PROPERTIES
  OUTPUT_NAME _native
  LIBRARY_OUTPUT_DIRECTORY ${package}
  BUILD_RPATH_USE_ORIGIN ON
  INSTALL_RPATH $ORIGIN)

# Copies rather than links, so that the build folder can move.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS
     RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/weft weft/*.py weft/*.pyi weft/py.typed)
foreach(source IN LISTS sources)
  set(original ${CMAKE_CURRENT_SOURCE_DIR}/weft/${source})
  add_custom_command(OUTPUT ${package}/${source} DEPENDS ${original}
                     COMMAND ${CMAKE_COMMAND} -E copy ${original} ${package}/${source}
                     COMMENT "Copying weft/${source}")
endforeach()
list(TRANSFORM sources PREPEND ${package}/)
add_custom_target(WeftPython ALL DEPENDS WeftNative ${sources})

# What a wheel has besides the Python sources. Only this component installs it.
set(libraries WeftNative Weft)
if(WEFT_BUILD_ONNX)
  list(APPEND libraries WeftONNX)
endif()
install(TARGETS ${libraries} LIBRARY DESTINATION weft COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY ${WEFT_NOTICES}/ DESTINATION weft/notices COMPONENT python EXCLUDE_FROM_ALL)
