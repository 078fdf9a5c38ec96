#!/usr/bin/env bash
# A rank that dies, stalls or skips a collective ends the whole job with a message, and leaves
# nothing in shared memory. A suspended job goes on.    stuck_rank.sh MPIEXEC PROGRAM
set -euo pipefail
mpiexec=$1 program=$2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# ends FAULT PATTERN [NAME=VALUE...]
ends() {
    local fault=$1 pattern=$2 status=0 log=$scratch/$BASHPID
    shift 2
    env TESSERA_TIMEOUT=3 "$@" timeout 60 "$mpiexec" -n 3 "$program" "$fault" \
        >"$log" 2>&1 || status=$?
    if ((status == 0 || status == 124)) || ! grep -Eq "$pattern" "$log"; then
        echo "a rank that $fault ($*): exit status $status, and no match for '$pattern' in:"
        cat "$log"
        return 1
    fi
}

# The jobs mostly sleep, so they run side by side.
jobs=()
stage='; rank 2 \(pipeline stage 1\) has'
ends stalls-in-line "$stage stalled" TESSERA_STREAMS=threads & jobs+=($!)
ends stalls-in-line-receiving "$stage probably stalled" TESSERA_STREAMS=threads & jobs+=($!)
ends waits-in-line '; all ranks are waiting' TESSERA_STREAMS=threads & jobs+=($!)
if [ "${TESSERA_TEST_DEVICE-}" = cuda ]; then
    for job in "${jobs[@]}"; do wait "$job"; done
    exit
fi
for shm in 0 1; do
    ends stalls 'all-reduce.*backward layer\.7.*; rank 2 has stalled' TESSERA_SHM=$shm & jobs+=($!)
done
ends stalls-in-set-up 'mesh dp=3: another rank did not arrive.*; rank 2 has stalled' & jobs+=($!)
ends stays-out-of-a-group 'rank 1: creating a group: another rank did not arrive' & jobs+=($!)
for shm in 0 1; do
    TESSERA_TIMEOUT=3 TESSERA_SHM=$shm timeout 60 "$mpiexec" -n 3 "$program" suspends & jobs+=($!)
done
TESSERA_TIMEOUT=3 timeout 60 "$mpiexec" -n 3 "$program" suspends-in-set-up & jobs+=($!)
for job in "${jobs[@]}"; do wait "$job"; done
ends skips "backward layer\.7'.*, but rank 2 is at tess_group_agree" TESSERA_CHECK=1 TESSERA_TIMEOUT=30
ends dies '[Rr]ank 2|[Kk]illed' TESSERA_TIMEOUT=30
