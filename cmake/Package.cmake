# cmake --install, find_package(Weft), pkg-config and CPack. An installed tree
# may be moved.
include(CMakePackageConfigHelpers)

install(TARGETS Weft EXPORT Weft LIBRARY DESTINATION lib)
if(WEFT_BUILD_ONNX)
  install(TARGETS WeftONNX EXPORT Weft LIBRARY DESTINATION lib)
endif()
install(DIRECTORY include/weft-c DESTINATION include)
install(DIRECTORY include/weft/Embed DESTINATION include/weft)
install(FILES include/weft/Weft.h DESTINATION include/weft)
install(DIRECTORY ${WEFT_NOTICES} docs DESTINATION share/doc/weft)
install(FILES README.md DESTINATION share/doc/weft)
install(DIRECTORY examples/llama DESTINATION share/doc/weft/examples USE_SOURCE_PERMISSIONS
        PATTERN __pycache__ EXCLUDE)
if(WEFT_BUILD_TOOLS)
  set_target_properties(weft-opt weft-run weft-bench PROPERTIES
                        INSTALL_RPATH $ORIGIN/../lib BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS weft-opt weft-run weft-bench DESTINATION bin)
endif()

# This copy of DLPack is searched last, so a host's own comes first.
set(fallback include/weft/fallback)
install(FILES ${WEFT_DLPACK_INCLUDE_DIR}/dlpack/dlpack.h DESTINATION ${fallback}/dlpack)
target_compile_options(Weft INTERFACE
                       $<INSTALL_INTERFACE:-idirafter$<INSTALL_PREFIX>/${fallback}>)

install(EXPORT Weft NAMESPACE Weft:: FILE WeftConfig.cmake DESTINATION lib/cmake/Weft)
write_basic_package_version_file(WeftConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/WeftConfigVersion.cmake DESTINATION lib/cmake/Weft)

file(CONFIGURE OUTPUT weft.pc @ONLY CONTENT [[
prefix=${pcfiledir}/../..
libdir=${prefix}/lib

Name: Weft
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Cflags: -I${prefix}/include -idirafter ${prefix}/@fallback@
Libs: -L${libdir} -lWeft
]])
install(FILES ${PROJECT_BINARY_DIR}/weft.pc DESTINATION lib/pkgconfig)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_STRIP_FILES ON)
  include(CPack)
endif()
