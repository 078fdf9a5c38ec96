add_executable(mlp_2d mlp_2d.c)
target_link_libraries(mlp_2d PRIVATE Tessera::tessera)

add_subdirectory(llama)
add_subdirectory(extensions)
add_subdirectory(porting)
