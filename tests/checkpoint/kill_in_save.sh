#!/bin/bash
# kill_in_save.sh RANKS COMMAND...
# Kills each rank at each call that a save makes to the disk. COMMAND launches RANKS ranks of
# test_checkpoint_victim, which also checks what the launch before it left.
set -eu
ranks=$1
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fail() {
    echo "$format, $mode, rank $rank, call $call: $1"
    cat "$work/log"
    exit 1
}

for format in sharded full; do
    for mode in series replace; do
        for ((rank = 0; rank < ranks; rank++)); do
            # Only rank 0 writes a full checkpoint.
            if [ $format = full ] && [ $rank -gt 0 ]; then continue; fi
            : >"$work/all"
            for ((call = 0; ; call++)); do
                status=0
                { "$@" "$work/run" $format $mode $rank $call; } >"$work/log" 2>&1 || status=$?
                cat "$work/log" >>"$work/all"
                grep -q "ready to die" "$work/log" || fail "could not resume"
                if [ $status = 0 ]; then break; fi
                if grep -q FAILED "$work/log"; then fail "failed instead of dying"; fi
            done
            [ $call -ge 5 ] || fail "too few calls were seen"
            grep -q "from version 1" "$work/all" || fail "no kill left the old checkpoint"
            if [ $rank = 0 ]; then
                grep -q "from version 2" "$work/all" || fail "no kill left the new checkpoint"
            fi
            echo "$format, $mode: rank $rank was killed at each of $call calls"
        done
    done
done
