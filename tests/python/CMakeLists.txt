foreach(name prepare board install)
  tess_add_test(python_${name} LABELS python ENV PYTHONPATH=${PROJECT_SOURCE_DIR}/checkpoint/python
                COMMAND sh -c [[test -n "$TESSERA_PYTHON" || exit 77 && "$TESSERA_PYTHON" "$@"]] sh
                ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py)
endforeach()
