#!/usr/bin/env bash
# Fuzzes the file parsers with libFuzzer under ASan and UBSan.    run.sh [SECONDS [TARGET...]]
# Each target runs for SECONDS (default 120). An input that fails is written to inputs/TARGET/,
# from where test_formats replays it. Needs clang, its runtime libraries and libomp-dev.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../../..")
build=$root/build-fuzz
inputs=$root/tests/formats/fuzz/inputs
seconds=${1:-120}
targets=("${@:2}")
[ ${#targets[@]} -gt 0 ] || mapfile -t targets < <(ls "$inputs")

[ -f "$build/build.ninja" ] ||
    cmake -S "$root" -B "$build" -G Ninja -DCMAKE_C_COMPILER="${CLANG:-clang}" -DTESSERA_FUZZ=ON \
        -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS="-O1 -g" -DTESSERA_SANITIZE=address,undefined \
        -DTESSERA_CUDA=OFF -DTESSERA_EXAMPLES=OFF >/dev/null
cmake --build "$build" --target fuzz_formats >/dev/null

scratch=$(mktemp -d -p /dev/shm)
trap 'rm -rf "$scratch"' EXIT
status=0
for target in "${targets[@]}"; do
    mkdir -p "$scratch/$target" "$build/corpus/$target"
    cd "$scratch/$target"
    log=$build/$target.log
    if TESSERA_FUZZ_TARGET=$target "$build/tests/bin/fuzz_formats" -max_total_time="$seconds" \
        -timeout=20 -malloc_limit_mb=256 -artifact_prefix="$inputs/$target/" \
        "$build/corpus/$target" "$inputs/$target" >"$log" 2>&1; then
        echo "$target: $(grep '^Done' "$log")"
    else
        echo "$target: FAILED, see $log"
        status=1
    fi
done
exit $status
