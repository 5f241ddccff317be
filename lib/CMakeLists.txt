add_subdirectory(Trace)
add_subdirectory(Schedule)
add_subdirectory(NVPTXGen)
