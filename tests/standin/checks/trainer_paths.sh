#!/usr/bin/env bash
# The trainer takes a GPU's fast paths in bf16, and says when it cannot.
#   trainer_paths.sh FIXTURES TRAINER MPIEXEC...
set -euo pipefail
fixtures=$1 trainer=$2 launcher=("${@:3}")

# train MODEL RANKS OPTION...
train() {
    output=$(STANDIN_REPORT=1 "${launcher[@]}" "$2" "$trainer" --model "$fixtures/$1" --steps 1 \
        --data "$fixtures/$1/tokens.bin" --device cuda --dtype bf16 --batch 2 --seq 5 "${@:3}" 2>&1) ||
        { echo "$output" && return 1; }
}

# expect COUNT PATTERN
expect() {
    [ "$(grep -cE "$2" <<<"$output")" = "$1" ] || { echo "not $1 of '$2' in: $output" && return 1; }
}

train tiny 1
expect 1 'cuDNN, deterministic'
expect 0 warning
train tiny 1 --fast-attention
expect 1 'cuDNN, fast backward'
STANDIN_MISSING=cudnn train tiny 2 --tp 2
expect 1 'warning: attention is not fused.*cuDNN is missing'
train uneven 3 --tp 3
expect 1 'warning: attention is not fused.*not 12'
expect 3 'misaligned_products=0 '
