# The command-line parser, which tessera-llama uses too.
add_library(tessera_cli STATIC cli/flags.c)
target_include_directories(tessera_cli PUBLIC cli ${PROJECT_SOURCE_DIR}/include)

# The fuzzer links these too.
add_library(tessera_tool_parts STATIC output.c plan.c reading.c rule.c selection.c)
target_link_libraries(tessera_tool_parts PUBLIC tessera_offline tessera::jansson m)

add_executable(tessera_tool adapters.c config.c convert.c diff.c inspect.c main.c models.c
               options.c quantised.c reshape.c side_files.c source_dtype.c verify.c view.c)
target_link_libraries(tessera_tool PRIVATE tessera_cli tessera_tool_parts)
set_target_properties(tessera_tool PROPERTIES OUTPUT_NAME tessera)
