add_executable(tessera_tool
  convert.c diff.c inspect.c main.c options.c output.c plan.c selection.c stream.c verify.c)
target_link_libraries(tessera_tool PRIVATE tessera_offline tessera::jansson m)
set_target_properties(tessera_tool PROPERTIES OUTPUT_NAME tessera)
