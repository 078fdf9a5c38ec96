#!/usr/bin/env bash
# Trains an example on one mesh, resumes from its checkpoint on another, perhaps in another program,
# and compares every loss with that of an unsharded run of a reference program.
#
# usage: examples.sh MPIEXEC REFERENCE  FIRST RANKS TP  SECOND RANKS TP  [cuda]
set -euo pipefail
mpiexec=$1 reference=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$reference" 1 30 "$work/unsharded" >"$work/expected"
"$mpiexec" -n "$4" "$3" "$5" 12 "$work/checkpoint" "${@:9}" >"$work/found"
"$mpiexec" -n "$7" "$6" "$8" 30 "$work/checkpoint" "${@:9}" >>"$work/found"
awk -v steps=30 -f "$(dirname "$0")/same_losses.awk" "$work/expected" "$work/found"
