# float8 is part of the library, and also a shared object that sees nothing but the public headers.
target_sources(tess_runtime_objects PRIVATE float8.c)

add_library(tessera_float8 MODULE module.c float8.c)
target_link_libraries(tessera_float8 PRIVATE tessera)
set_target_properties(tessera_float8 PROPERTIES PREFIX "" OUTPUT_NAME float8
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tessera
                      INSTALL_RPATH "$ORIGIN/..")
