add_subdirectory(Trace)
add_subdirectory(Schedule)
