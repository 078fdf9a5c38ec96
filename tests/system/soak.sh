#!/usr/bin/env bash
# Kills training at random moments while it saves after every step, and resumes on a random mesh.
# No published checkpoint may be lost or damaged, and every step must have the loss of a run that
# was never interrupted. Then memory must stay flat over 2,000 steps.
#     soak.sh BUILD_FOLDER [KILLS [SEED]]
# shellcheck source=tests/system/common.sh
. "$(dirname "$0")/common.sh"
kills=${2-50}
RANDOM=${3-1}
meshes=("1 1 1" "1 2 1" "1 1 2" "1 2 2" "1 3 1" "1 1 3" "2 2 1" "2 1 2")
storages=(flat per-param)
series=$scratch/series

# A step's folder is a checkpoint from the moment that it has an index.
published_folders() {
    find "$series" -regex '.*/step-[0-9]+/index.h5' -printf '%h\n'
}

newest_step() {
    { echo 0 && published_folders | sed 's/.*-//'; } | sort -n | tail -n 1
}

# Starts a run that resumes the series on a random mesh, and sets $launcher to its process.
start() {
    local replicate dp tp
    read -r replicate dp tp <<<"${meshes[RANDOM % ${#meshes[@]}]}"
    local storage=${storages[RANDOM % 2]}
    : >"$scratch/run"
    mpirun -n $((replicate * dp * tp)) "${trainer[@]}" --replicate "$replicate" --dp "$dp" \
        --tp "$tp" --storage "$storage" --save "$series" --save-every 1 --keep 2 --resume auto \
        --steps "$1" >"$scratch/run" 2>"$scratch/errors" &
    launcher=$!
}

# Ends one of the launcher's ranks, or all at once, a little after the first step.
interrupt() {
    until [ -s "$scratch/run" ]; do
        kill -0 "$launcher" || fail "the run ended by itself: $(cat "$scratch/errors")"
        sleep 0.01
    done
    sleep "$(printf '0.%03d' $((RANDOM % 120)))"
    local ranks
    read -ra ranks <<<"$(cat /proc/"$launcher"/task/*/children)"
    if ((RANDOM % 2)); then kill -KILL "${ranks[@]}"; else kill -KILL "${ranks[RANDOM % ${#ranks[@]}]}"; fi
    if wait "$launcher"; then fail "the launcher did not notice the kill"; fi
}

check_run() {
    local first
    first=$(field loss "$scratch/run" | awk 'NR == 1 { print $1 }')
    [ "$first" -eq $(($1 + 1)) ] || fail "step $1 was published, but the run began with step $first"
    [ "$(newest_step)" -ge "$1" ] || fail "step $1 was published, and is gone"
    while read -r folder; do
        "$bin/tessera" verify "$folder" >/dev/null || fail "$folder is published but damaged"
    done < <(published_folders)
    cat "$scratch/run" - <<<"" >>"$scratch/interrupted"
}

mkdir "$series"
in_a_save=0
for ((round = 0; round < kills; round++)); do
    published=$(newest_step)
    start 1000000
    interrupt
    check_run "$published"
    if [ "$(find "$series" -maxdepth 1 -name 'step-*' | wc -l)" -gt "$(published_folders | wc -l)" ]; then
        in_a_save=$((in_a_save + 1))
    fi
done
published=$(newest_step)
last=$(($(field loss "$scratch/interrupted" | sort -n | awk 'END { print $1 }') + 5))
start $last
wait "$launcher" || fail "the last run failed: $(cat "$scratch/errors")"
check_run "$published"
left=$(find "$series" -mindepth 1 -maxdepth 1 -printf '%f\n' | sort -V | xargs)
[ "$left" = "step-$((last - 1)) step-$last" ] || fail "the series ends as: $left"
echo "$kills kills, $in_a_save of which left a save unfinished; ended at step $last"
"${trainer[@]}" --steps $last >"$scratch/reference"
same_losses "$scratch/reference" "$scratch/interrupted" 1e-4 || fail "the losses differ"

mpirun -n 4 "${trainer[@]}" --dp 2 --tp 2 --steps 2000 --save "$scratch/long" --save-every 20 \
    --keep 1 >"$scratch/run" 2>"$scratch/errors" || fail "$(cat "$scratch/errors")"
for name in peak_rss_mb device_bytes host_bytes; do
    read -r early late < <(field $name "$scratch/run" | awk '$1 == 200 || $1 == 2000 { print $2 }' | xargs)
    echo "$name: $early at step 200, $late at step 2000"
    # The first is in whole MiB, so it may round up once.
    [ "$late" -le $((early + 1)) ] || fail "$name grows"
done
