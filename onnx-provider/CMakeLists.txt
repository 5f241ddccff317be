# The provider sees Weft as any host does. It needs only ONNX Runtime's headers,
# since the runtime hands it a table of functions.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(WeftONNX MODULE ${sources})
target_link_libraries(WeftONNX PRIVATE Weft::Weft)
target_include_directories(WeftONNX SYSTEM PRIVATE ${WEFT_ONNXRUNTIME_INCLUDE_DIR})
target_compile_definitions(WeftONNX PRIVATE ORT_API_MANUAL_INIT)
target_compile_options(WeftONNX PRIVATE -Wall
                       -fmacro-prefix-map=${CMAKE_CURRENT_SOURCE_DIR}/=)
# These run once for each trace, and take long to optimise.
file(GLOB rules CONFIGURE_DEPENDS *Ops.cpp)
set_source_files_properties(${rules} PROPERTIES COMPILE_OPTIONS -O0)

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(WeftONNX PRIVATE LINKER:--version-script=${exports})
set_target_properties(WeftONNX PROPERTIES LINK_DEPENDS ${exports} EXPORT_NAME ONNX
                      INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)
