add_weft_library(USES Compiler CUDA Simulator)
# The build id keys the disk cache.
target_link_options(WeftRuntime INTERFACE LINKER:--build-id)
