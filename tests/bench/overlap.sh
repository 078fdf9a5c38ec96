#!/usr/bin/env bash
# Whether communication hides behind compute between hosts: two network namespaces joined by a
# rate-limited link. In turn, FSDP with and without prefetching, and TP with and without chunks.
#     overlap.sh BUILD_FOLDER MODEL_FOLDER [RATE]
# shellcheck source=tests/system/common.sh
. "$(dirname "$0")/../system/common.sh"
export LINK_RATE=${3-2gbit}
model=$2

# measure NAME VARIABLE=VALUE FLAG...
measure() {
    "$here/../system/on_two_hosts.sh" 1 -x TESSERA_THREADS=1 -x "$2" "$bin/tessera-llama" \
        --model "$model" --data "$model/tokens.bin" --steps 4 --json "${@:3}" |
        tail -n 3 >>"$scratch/$1"
    grep -qxF "$1" "$scratch/rows" || echo "$1" >>"$scratch/rows"
}

# median FIELD NAME, with the least and the most
median() {
    field "$1" "$scratch/$2" | sort -g -k 2 | awk '{ v[NR] = $2 } END {
        printf "%.2f (%.2f-%.2f)", (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2, v[1], v[NR] }'
}

: >"$scratch/rows"
for _ in 1 2; do
    measure "2x1, prefetch on" TESSERA_STREAMS=auto --dp 2
    measure "2x1, prefetch off" TESSERA_STREAMS=auto --dp 2 --prefetch 0
    measure "2x1, inline streams" TESSERA_STREAMS=inline --dp 2 --prefetch 0
    for flags in "" --sequence-parallel; do
        row=1x2${flags:+ sequence parallel}
        measure "$row, in chunks" TESSERA_TP_CHUNKS=0 --tp 2 ${flags:+"$flags"}
        measure "$row, whole" TESSERA_TP_CHUNKS=1 --tp 2 ${flags:+"$flags"}
    done
done
echo "| two hosts, $LINK_RATE/s | step, s | exposed communication, s |"
echo "| --- | --- | --- |"
while read -r name; do
    echo "| $name | $(median seconds "$name") | $(median exposed_seconds "$name") |"
done <"$scratch/rows"
