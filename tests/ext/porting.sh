#!/usr/bin/env bash
# Compares the porting example's losses before the port with those after it, where it trains on 2
# ranks and resumes on 3.
#
# usage: porting.sh MPIEXEC BEFORE AFTER
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$2" 30 >"$work/before"
{
    "$1" -n 2 "$3" 12 "$work/checkpoint"
    "$1" -n 3 "$3" 30 "$work/checkpoint"
} >"$work/after"
awk -v steps=30 -f "$(dirname "$0")/same_losses.awk" "$work/before" "$work/after"
