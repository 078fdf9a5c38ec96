add_library(example_trainer OBJECT trainer.c)
target_link_libraries(example_trainer PUBLIC Tessera::tessera)

add_executable(mlp_megatron megatron.c megatron_layers.c)
target_link_libraries(mlp_megatron PRIVATE example_trainer)

add_library(zorder MODULE zorder.c)
target_link_libraries(zorder PRIVATE Tessera::tessera)

add_executable(mlp_zorder zorder_layers.c)
target_link_libraries(mlp_zorder PRIVATE example_trainer)
target_compile_definitions(mlp_zorder PRIVATE ZORDER_LIBRARY="$<TARGET_FILE:zorder>")
add_dependencies(mlp_zorder zorder)

add_library(int4 MODULE int4.c)
target_link_libraries(int4 PRIVATE Tessera::tessera m)
