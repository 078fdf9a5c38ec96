# tess_add_standin_kernels(<target> <file.cu>...) compiles CUDA sources into <target> with the host's
# C++ compiler, for the kernel harness. <target> also links tessera_standin.
function(tess_add_standin_kernels target)
  set(standin ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  # The alignment sanitizer turns a misaligned wide access into the failure that it is on a GPU.
  set(flags -std=c++17 -O2 -fno-exceptions -fno-rtti -fno-threadsafe-statics -fno-strict-aliasing
            -fno-math-errno -ffp-contract=off -fvisibility=hidden -Wall -Wextra -Wshadow
            -Wno-unknown-pragmas -Wno-missing-field-initializers -fsanitize=alignment)
  if(TESSERA_SANITIZE)
    # src/alignment.c has only the handler that the recovering form calls.
    list(APPEND flags -O1 -g1 -fsanitize-recover=alignment)
  endif()
  if(TESSERA_WERROR)
    list(APPEND flags -Werror)
  endif()
  foreach(source IN LISTS ARGN)
    get_filename_component(path ${source} ABSOLUTE)
    get_filename_component(folder ${path} DIRECTORY)
    get_filename_component(stem ${source} NAME_WE)
    set(copy ${CMAKE_CURRENT_BINARY_DIR}/${target}_kernels/${stem}.cpp)
    add_custom_command(OUTPUT ${copy} DEPENDS ${path} ${standin}/Rewrite.cmake VERBATIM
      COMMAND ${CMAKE_COMMAND} -DFROM=${path} -DTO=${copy} -P ${standin}/Rewrite.cmake)
    target_sources(${target} PRIVATE ${copy})
    set_source_files_properties(${copy} PROPERTIES COMPILE_OPTIONS "${flags};-iquote${folder}")
  endforeach()
  target_include_directories(${target} BEFORE PRIVATE ${standin}/include)
endfunction()
