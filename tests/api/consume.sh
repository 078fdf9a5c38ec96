#!/usr/bin/env bash
# A program outside the checkout trains, saves and resumes, from C and from C++.
#     consume.sh installed BUILD_FOLDER MPIEXEC    through the CMake and pkg-config packages
#     consume.sh fetched BUILD_FOLDER MPIEXEC      through FetchContent, from this checkout's HEAD
set -euo pipefail
way=$1 build=$2 mpiexec=$3
root=$(realpath "$(dirname "$0")/../..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r "$root/tests/api/consumer" "$scratch/source"
cd "$scratch"

programs=(build/client_c build/client_cxx build/client_static)
if [ "$way" = installed ]; then
    cmake --install "$build" --prefix "$scratch/first" >/dev/null
    mv first prefix # the packages must not depend on where they were installed
    prefix/bin/tessera --version
    prefix/bin/tessera-llama --version
    manual=$scratch/prefix/share/doc/Tessera
    "$root/scripts/check-docs.sh" --links "$manual"/README.md "$manual"/docs/*.md
    options=("-DCMAKE_PREFIX_PATH=$scratch/prefix")

    PKG_CONFIG_PATH=$(dirname "$(find "$scratch/prefix" -name tessera.pc)")
    export PKG_CONFIG_PATH
    read -ra shared <<<"$(pkg-config --cflags --libs tessera) ${LDFLAGS-}"
    read -ra static <<<"$(pkg-config --cflags --libs --static tessera) ${LDFLAGS-}"
    cc source/client.c "${shared[@]}" -o pkg_shared
    cc source/client.c "${static[@]/#-ltessera/-l:libtessera.a}" -o pkg_static
    programs+=(./pkg_shared ./pkg_static)
else
    options=("-DTESSERA_GIT=file://$root" "-DTESSERA_COMMIT=$(git -C "$root" rev-parse HEAD)")
fi
if command -v ninja >/dev/null; then options+=(-G Ninja); fi
cmake -S source -B build --log-level=WARNING -DHDF5_NO_FIND_PACKAGE_CONFIG_FILE=ON "${options[@]}"
cmake --build build --parallel "$(nproc)" --target client_c client_cxx client_static

for program in "${programs[@]}"; do
    "$mpiexec" -n 2 "$program" "$scratch/checkpoint"
    rm -r checkpoint
done
