foreach(example mlp_2d gpt2_2d)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE Tessera::tessera)
endforeach()

add_subdirectory(llama)
add_subdirectory(extensions)
add_subdirectory(porting)
