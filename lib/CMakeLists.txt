add_subdirectory(Trace)
add_subdirectory(Fusion)
add_subdirectory(Schedule)
add_subdirectory(NVPTXGen)
