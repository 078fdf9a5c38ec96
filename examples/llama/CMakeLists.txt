# The trainer sits on the public headers alone. Tests link it to the CUDA stand-in too.
add_library(llama_trainer STATIC
  checkpoints.c config.c data.c estimate.c families.c fields.c layouts.c lora.c network.c options.c report.c rope.c
  sample.c settings.c setup.c train.c weights.c)
target_sources(llama_trainer PRIVATE data_open.c dataset.c experts.c pack.c samples.c text.c)
target_include_directories(llama_trainer
                           PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(llama_trainer PUBLIC tessera_cli tessera::jansson ZLIB::ZLIB m)

add_executable(tessera-llama main.c)
target_link_libraries(tessera-llama PRIVATE llama_trainer Tessera::tessera)
