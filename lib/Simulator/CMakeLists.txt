set(Boost_USE_STATIC_LIBS ON CACHE BOOL "Link Boost.Context into libWeft.so")
find_package(Boost CONFIG REQUIRED COMPONENTS context)

add_weft_library(USES Device NVPTXGen LINKS Boost::context)
# These sanitizers cannot follow a function that switches stacks.
set_source_files_properties(Machine.cpp MBarriers.cpp TensorCores.cpp PROPERTIES
                            COMPILE_OPTIONS -fno-sanitize=address,thread)
