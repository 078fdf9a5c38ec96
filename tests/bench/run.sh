#!/usr/bin/env bash
# What `./run bench` runs. Each benchmark prints Markdown tables; run them on an idle machine.
#     run.sh BUILD_FOLDER [train | chat | checkpoint | collectives | overhead | overlap | bubble] [ARGUMENT...]
set -euo pipefail
here=$(dirname "$0")
build=$(realpath "$1")
shift

bench_train() {
    "$TESSERA_PYTHON" "$here/train.py" --build "$build" --chart "$build/training.svg" "$@"
}

bench_chat() {
    "$TESSERA_PYTHON" "$here/chat.py" --build "$build" "$@"
}

bench_checkpoint() (
    folder=$(mktemp -d -p "$build")
    trap 'rm -rf "$folder"' EXIT
    "$TESSERA_PYTHON" "$here/checkpoint.py" --build "$build" --folder "$folder" "$@"
    "$TESSERA_PYTHON" "$here/consolidate.py" --build "$build" --folder "$folder" "$@"
)

bench_collectives() {
    mpirun -n 2 "$build/tests/bin/bench_collectives" "$@"
}

bench_overhead() {
    "$build/tests/bin/bench_overhead" "$@"
}

bench_overlap() {
    local model=$build/models/bench
    [ -d "$model" ] || "$TESSERA_PYTHON" "$here/../oracle/make_llama.py" bench "$model"
    "$here/overlap.sh" "$build" "$model" "$@"
}

bench_bubble() {
    local ranks batches stages
    printf '| pp | micro-batches | interleave | bubble | theory |\n| ---: | ---: | ---: | ---: | ---: |\n'
    for shape in "2 4 1" "2 4 2" "4 8 1" "4 8 2" "4 16 1"; do
        read -r ranks batches stages <<<"$shape"
        TESSERA_TRACE=$build/bubble.json mpirun -n "$ranks" "$build/tests/bin/bench_bubble" \
            --micro-batches "$batches" --interleave "$stages" "$@"
    done
}

if [ $# -eq 0 ]; then
    for name in train chat checkpoint collectives overhead overlap bubble; do
        printf '\n## %s\n\n' "$name"
        "bench_$name"
    done
elif declare -F "bench_$1" >/dev/null; then
    "bench_$1" "${@:2}"
else
    sed -n '2,3s/^# //p' "$0" >&2
    exit 2
fi
