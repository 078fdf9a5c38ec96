foreach(name base box layout)
  tess_add_suite(${name} OFFLINE SOURCES ${name}.c)
endforeach()
tess_add_test(base.baseline ENV TESSERA_ISA=baseline COMMAND $<TARGET_FILE:test_base>)
