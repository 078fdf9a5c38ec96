#!/usr/bin/env bash
# Further steps of the trainer must allocate nothing, and wait for the device only to read the loss.
# That is two waits: for the step, and for the copy.
#   steady_trainer.sh MODEL_FOLDER COMMAND...
set -euo pipefail
model=$1
shift

# Prints the stand-in's counts of allocations, waits and reports, summed over the ranks.
count() {
    local output
    output=$(STANDIN_REPORT=1 "$@" --device cuda --model "$model" --data "$model/tokens.bin" \
        --batch 4 --seq 4 2>&1) || { echo "$output" >&2 && return 1; }
    awk -F '[ =]' '/^CUDA stand-in: alloc/ { made += $4; waits += $8; ranks++ }
                   END { print made + 0, waits + 0, ranks + 0 }' <<<"$output"
}

short=$(count "$@" --steps 2)
long=$(count "$@" --steps 8)
echo "allocations, waits and ranks: $short after 2 steps, $long after 8"
read -r made waits ranks <<<"$short"
read -r made_later waits_later _ <<<"$long"
# Set-up waits for a collective only if it is still running, so round to whole waits a step.
steps=$((6 * ranks))
((ranks > 0 && made_later == made && (waits_later - waits + steps / 2) / steps == 2))
