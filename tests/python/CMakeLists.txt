set(names prepare board reader install)
if(TARGET tessera-llama)
  list(APPEND names datasets chat)
endif()
foreach(name IN LISTS names)
  tess_add_test(python_${name} LABELS python
                ENV PYTHONPATH=${PROJECT_SOURCE_DIR}/checkpoint/python
                TESSERA_READER=$<TARGET_FILE:tessera_reader> TESSERA_TOOL=$<TARGET_FILE:tessera_tool>
                    TESSERA_BIN=${PROJECT_BINARY_DIR}/bin TESSERA_MPIEXEC=${MPIEXEC_EXECUTABLE}
                COMMAND sh -c [[test -n "$TESSERA_PYTHON" || exit 77 && "$TESSERA_PYTHON" "$@"]] sh
                ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py)
endforeach()
if(TARGET tessera-llama)
  set_tests_properties(python_chat PROPERTIES LABELS "python;slow" TIMEOUT 1800 PROCESSORS 2)
endif()
