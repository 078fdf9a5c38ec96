set(examples ${PROJECT_SOURCE_DIR}/examples)

add_library(tess_allocation_faults STATIC ../support/allocation_faults.c)
target_link_libraries(tess_allocation_faults PUBLIC tess_test_settings)
target_link_options(tess_allocation_faults INTERFACE LINKER:--wrap=calloc,--wrap=realloc)

# The suite links Tessera statically, so its copy of the plug-in finds the library in the program.
add_library(test_zorder MODULE ${examples}/extensions/zorder.c)
target_include_directories(test_zorder PRIVATE ${PROJECT_SOURCE_DIR}/include)
add_library(tess_test_plugin INTERFACE)
target_compile_definitions(tess_test_plugin INTERFACE ZORDER_LIBRARY="$<TARGET_FILE:test_zorder>")
target_link_options(tess_test_plugin INTERFACE -rdynamic)
add_dependencies(tess_test_plugin test_zorder)

tess_add_suite(ext SOURCES main.c binding.c conformance.c lifetime.c recording.c
                           ${examples}/extensions/megatron.c
               LIBRARIES tess_allocation_faults tess_test_plugin
               RANKS 1 3 4 6 DELAYED_RANKS 4 STANDIN_RANKS 4)

