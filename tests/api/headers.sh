#!/usr/bin/env bash
# Each public header compiles alone as C11 and as C++17, and no struct in it has implicit padding.
#     headers.sh CC CXX INCLUDE_FOLDER MPI_INCLUDE_FOLDER...
set -euo pipefail
cc=$1 cxx=$2 include=$3
shift 3
flags=(-fsyntax-only -Wall -Wextra -Wpedantic -Wpadded -Werror "-I$include")
for header in "$include"/tessera/*.h; do
    vendor=()
    if [[ $header == */interop_mpi.h ]]; then vendor=(-DOMPI_SKIP_MPICXX "${@/#/-isystem}"); fi
    "$cc" -x c -std=c11 "${flags[@]}" "${vendor[@]}" - <<<"#include <tessera/${header##*/}>"
    "$cxx" -x c++ -std=c++17 "${flags[@]}" "${vendor[@]}" - <<<"#include <tessera/${header##*/}>"
done
