add_subdirectory(llama)
add_subdirectory(extensions)
add_subdirectory(porting)
