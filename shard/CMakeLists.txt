add_subdirectory(state)
