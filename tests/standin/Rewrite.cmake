# cmake -DFROM=x.cu -DTO=x.cpp -P Rewrite.cmake
# Respells the two pieces of CUDA syntax that no C++ header can define. Lines keep their numbers.
file(READ ${FROM} text)
string(REGEX REPLACE "<<<([^;]*)>>>" " % standin::chevrons(\\1)" text "${text}")
string(REGEX REPLACE
       "extern __shared__ (__align__\\([0-9]+\\) )?([A-Za-z0-9_ ]+) ([A-Za-z0-9_]+)\\[\\]"
       "\\2 *const \\3 = static_cast<\\2 *>(standin_dynamic_shared())" text "${text}")
file(WRITE ${TO} "#include <cuda_runtime.h>\n#line 1 \"${FROM}\"\n${text}")
