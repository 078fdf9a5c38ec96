# tess_add_isa_variants(<target> <source>... [OPTIONS <flag>...]) compiles the sources into <target>
# once for each tess_cpu_isa, for the program to choose among with tess_cpu_best_isa().
#
# In each copy TESS_ISA_NAME(x) is x_baseline, x_avx2 or x_avx512, and TESS_VECTOR_BYTES is 16, 32
# or 64. Off x86-64 all three copies are built with the compiler's default instructions.
function(tess_add_isa_variants target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" OPTIONS)
  set(isas baseline avx2 avx512)
  set(widths 16 32 64)
  set(flags_avx2 -march=x86-64-v3)
  set(flags_avx512 -march=x86-64-v4 -mprefer-vector-width=512)
  foreach(isa width IN ZIP_LISTS isas widths)
    set(flags -O3 -fno-strict-aliasing -fno-math-errno -fno-trapping-math -fopenmp-simd -Wno-psabi)
    if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
      list(APPEND flags ${flags_${isa}})
    endif()
    foreach(source IN LISTS arg_UNPARSED_ARGUMENTS)
      get_filename_component(path ${source} ABSOLUTE)
      get_filename_component(stem ${source} NAME_WE)
      set(copy ${CMAKE_CURRENT_BINARY_DIR}/isa/${stem}_${isa}.c)
      file(CONFIGURE OUTPUT ${copy} CONTENT "#define TESS_ISA_NAME(x) x##_${isa}
#define TESS_VECTOR_BYTES ${width}
#include \"${path}\" // NOLINT(bugprone-suspicious-include)
")
      target_sources(${target} PRIVATE ${copy})
      set_source_files_properties(${copy} TARGET_DIRECTORY ${target}
                                  PROPERTIES COMPILE_OPTIONS "${flags};${arg_OPTIONS}")
    endforeach()
  endforeach()
endfunction()
