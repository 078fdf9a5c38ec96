option(TESSERA_FUZZ "Build fuzz_formats with libFuzzer; see tests/formats/fuzz/run.sh" OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

add_library(formats_fuzz_targets STATIC ../support/archive.c fuzz/targets.c)
target_link_libraries(formats_fuzz_targets PUBLIC tessera_tool_parts)
add_library(formats_support STATIC support.c)
foreach(library formats_fuzz_targets formats_support)
  target_link_libraries(${library} PUBLIC tess_test_settings tessera_offline
                                          ${TESS_OFFLINE_DEPENDENCIES})
endforeach()

add_library(formats_fuzz_entry OBJECT fuzz/entry.c)
target_link_libraries(formats_fuzz_entry PUBLIC formats_fuzz_targets)
if(TESSERA_FUZZ)
  foreach(library tess_offline_objects tessera_tool_parts formats_fuzz_targets)
    target_compile_options(${library} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
  add_executable(fuzz_formats)
  target_link_libraries(fuzz_formats PRIVATE formats_fuzz_entry -fsanitize=fuzzer)
endif()

tess_add_suite(formats OFFLINE LIBRARIES formats_support formats_fuzz_targets
               SOURCES dcp.c hdf5.c hostile.c main.c pickle.c safetensors.c text.c torch.c
                       writer.c)

add_library(formats_command STATIC command.c)
target_link_libraries(formats_command PUBLIC formats_support)
target_compile_definitions(formats_command PUBLIC TOOL="$<TARGET_FILE:tessera_tool>")
add_dependencies(formats_command tessera_tool)
tess_add_suite(formats_tool OFFLINE SOURCES tool.c LIBRARIES formats_command)
tess_add_suite(formats_convert OFFLINE SOURCES convert.c LIBRARIES formats_command)

tess_add_suite(formats_load SOURCES load.c LIBRARIES tess_allocation_faults
               RANKS 1 3 6 STANDIN_RANKS 3)

if(TARGET tessera-llama)
  set(with_python [[test -n "$TESSERA_PYTHON" || exit 77 && exec "$TESSERA_PYTHON" "$@"]])
  tess_add_test(formats_export LABELS python
                COMMAND sh -c "${with_python}" sh ${CMAKE_CURRENT_SOURCE_DIR}/export.py
                        $<TARGET_FILE:tessera_tool> $<TARGET_FILE:tessera-llama>
                        ${MPIEXEC_EXECUTABLE})
  tess_add_test(formats_merge LABELS python
                COMMAND sh -c "${with_python}" sh ${CMAKE_CURRENT_SOURCE_DIR}/merge.py
                        $<TARGET_FILE:tessera_tool> $<TARGET_FILE:tessera-llama>)
  tess_add_test(formats_round_trip LABELS python
                COMMAND sh -c "${with_python}" sh ${CMAKE_CURRENT_SOURCE_DIR}/round_trip.py
                        $<TARGET_FILE:tessera_tool> $<TARGET_FILE:tessera-llama>
                        ${MPIEXEC_EXECUTABLE})
endif()
