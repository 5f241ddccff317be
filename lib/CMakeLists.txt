add_subdirectory(Trace)
