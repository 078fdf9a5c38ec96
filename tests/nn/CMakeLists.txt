tess_add_suite(nn_model SOURCES model.c ${PROJECT_SOURCE_DIR}/examples/adapter.c
               RANKS 1 4 DELAYED_RANKS 3 STANDIN_RANKS 2)
target_compile_definitions(test_nn_model_objects PRIVATE
                           RECORDING="${PROJECT_SOURCE_DIR}/tests/oracle/fixtures/layers.safetensors")
if(TARGET gpt2_2d)
  set(with_python [[test -n "$TESSERA_PYTHON" || exit 77 && exec "$TESSERA_PYTHON" "$@"]])
  tess_add_test(example.gpt2_2d LABELS python slow
                COMMAND sh -c "${with_python}" sh ${PROJECT_SOURCE_DIR}/tests/oracle/gpt2.py
                        $<TARGET_FILE:gpt2_2d> ${MPIEXEC_EXECUTABLE})
  set_tests_properties(example.gpt2_2d PROPERTIES TIMEOUT 1200)
endif()
