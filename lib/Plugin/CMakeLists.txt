find_path(WEFT_DLPACK_INCLUDE_DIR dlpack/dlpack.h
          PATHS ${WEFT_PREFIXES}/cuda/include REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(Weft SHARED ${sources})
add_library(Weft::Weft ALIAS Weft)
add_library(WeftPlugin ALIAS Weft)
set_weft_options(Weft)
target_compile_definitions(Weft PRIVATE WEFT_VERSION="${PROJECT_VERSION}")
target_compile_features(Weft INTERFACE cxx_std_17)
target_include_directories(Weft PUBLIC
                           $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:include>)
target_include_directories(Weft SYSTEM PUBLIC
                           $<BUILD_INTERFACE:${WEFT_DLPACK_INCLUDE_DIR}>)
target_link_libraries(Weft PRIVATE WeftInterpreter WeftRuntime WeftPortability)

# With its LLVM hidden, the library loads beside any other.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(Weft PRIVATE LINKER:--version-script=${exports}
                    LINKER:--gc-sections,--as-needed)
set_target_properties(Weft PROPERTIES LINK_DEPENDS ${exports})
