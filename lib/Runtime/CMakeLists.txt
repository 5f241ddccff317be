set(Boost_USE_STATIC_LIBS ON CACHE BOOL "Link Boost.Context into libWeft.so")
find_package(Boost CONFIG REQUIRED COMPONENTS context)
find_package(Threads REQUIRED)

add_weft_library(WeftRuntime
                 USES WeftNVPTXGen WeftSchedule Boost::context Threads::Threads
                      ${CMAKE_DL_LIBS}
                 LLVM orcjit nativecodegen)
# The build id keys the disk cache.
target_link_options(WeftRuntime INTERFACE LINKER:--build-id)
# These sanitizers cannot follow a function that switches stacks.
set_source_files_properties(Machine.cpp PROPERTIES
                            COMPILE_OPTIONS -fno-sanitize=address,thread)
