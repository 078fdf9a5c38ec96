tess_add_suite(nn_model SOURCES model.c ${PROJECT_SOURCE_DIR}/examples/adapter.c
               RANKS 1 4 DELAYED_RANKS 3 STANDIN_RANKS 2)
if(TARGET gpt2_2d)
  set(with_python [[test -n "$TESSERA_PYTHON" || exit 77 && exec "$TESSERA_PYTHON" "$@"]])
  tess_add_test(example.gpt2_2d LABELS python slow
                COMMAND sh -c "${with_python}" sh ${PROJECT_SOURCE_DIR}/tests/oracle/gpt2.py
                        $<TARGET_FILE:gpt2_2d> ${MPIEXEC_EXECUTABLE})
  set_tests_properties(example.gpt2_2d PROPERTIES TIMEOUT 1200)
endif()
tess_add_suite(nn_kernels SOURCES kernels.c attention.c routing.c ../backend/buffers.c
               RANKS 1 STANDIN_RANKS 1)
tess_add_test(nn_kernels.3_threads ENV TESSERA_THREADS=3 COMMAND $<TARGET_FILE:test_nn_kernels>)
tess_add_suite(nn_context SOURCES context.c LIBRARIES tess_shard_tests RANKS 4 DELAYED_RANKS 2 3
               STANDIN_RANKS 3)
