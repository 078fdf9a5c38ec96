#!/usr/bin/env bash
# Whether communication hides behind compute between hosts: FSDP on two network namespaces joined by
# a rate-limited link, turn about with and without prefetching.
#     overlap.sh BUILD_FOLDER MODEL_FOLDER [RATE]
# shellcheck source=tests/system/common.sh
. "$(dirname "$0")/../system/common.sh"
export LINK_RATE=${3-2gbit}
model=$2

# measure NAME STREAM_MODE PREFETCH_DEPTH
measure() {
    TESSERA_THREADS=1 "$here/../system/on_two_hosts.sh" 1 -x TESSERA_THREADS \
        -x "TESSERA_STREAMS=$2" "$bin/tessera-llama" --model "$model" --data "$model/tokens.bin" \
        --dp 2 --steps 6 --prefetch "$3" --json | tail -n 4 >>"$scratch/$1"
}

# median FIELD NAME, with the least and the most
median() {
    field "$1" "$scratch/$2" | sort -g -k 2 | awk '{ v[NR] = $2 } END {
        printf "%.2f (%.2f-%.2f)", (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2, v[1], v[NR] }'
}

for _ in 1 2; do
    measure "prefetch on" auto 1
    measure "prefetch off" auto 0
    measure "no overlap (inline streams)" inline 0
done
echo "| 2x1 on two hosts, $LINK_RATE/s | step, s | exposed communication, s |"
echo "| --- | --- | --- |"
for name in "prefetch on" "prefetch off" "no overlap (inline streams)"; do
    echo "| $name | $(median seconds "$name") | $(median exposed_seconds "$name") |"
done
