#!/usr/bin/env bash
# Everything that needs a real GPU, in under 10 minutes. Goes on past failures and ends with a table.
#
#   check.sh BUILD_FOLDER [--only PATTERN] [--logs FOLDER] [--alone] [--rehearse]
#   check.sh BUILD_FOLDER --pack BUNDLE.tar.xz
#
#   --only      run the checks whose names match this extended regular expression
#   --logs      where gpu-check.md and gpu-check.log go; default: the build folder
#   --alone     time the training steps without PyTorch
#   --rehearse  run the same steps on the CPU back end, to test this script or a bundle
#   --pack      write a bundle for a GPU host with no network, MPI, HDF5 or CMocka
#
# Exit status: 0 if nothing failed, 1 if something did, 2 for wrong usage, 77 without a GPU.
# shellcheck disable=SC2317 # some functions are reached only through `check` and the trap
set -uo pipefail
root=$(realpath "$(dirname "$0")/../..")
# shellcheck source=scripts/mpi-environment.sh
. "$root/scripts/mpi-environment.sh"
# shellcheck source=tests/gpu/suites.sh
. "$root/tests/gpu/suites.sh"

# Seconds from the start, for three stages that never overlap. Processes take turns on a GPU, and a
# waiting NCCL kernel uses its whole turn, so beside one each of a suite's thousands of waits would
# take milliseconds. The benchmarks need the GPU to themselves.
ONE_RANK_DEADLINE=130
NCCL_DEADLINE=320
FINAL_DEADLINE=590
SKIP=77

usage() {
    sed -n '2,/^# shellcheck/{/shellcheck/d;s/^# \{0,1\}//;p}' "$0" >&2
    exit 2
}

[ -d "${1-}" ] || usage
build=$(realpath "$1")
shift
only='' logs=$build device=cuda alone=''
while [ $# -gt 0 ]; do
    [[ $1 == --rehearse || $1 == --alone || $# -ge 2 ]] || usage
    case $1 in
    --only) only=$2 && shift ;;
    --logs) logs=$2 && shift ;;
    --alone) alone=yes ;;
    --rehearse) device=cpu ;;
    --pack) exec "$root/tests/gpu/pack.sh" "$build" "$2" ;;
    *) usage ;;
    esac
    shift
done

bin=$build/tests/bin
python=${TESSERA_PYTHON:-python3}
work=$(mktemp -d)
mkdir -p "$logs" "$work"/{checks,bin} || exit 1

clean_up() {
    local running
    for running in "$work"/checks/*/pid; do
        [ ! -f "$running" ] || kill "$(<"$running")"
    done 2>/dev/null
    rm -rf "$work"
}
trap clean_up EXIT
trap 'touch "$work/stop"; exit 130' INT TERM

# Our programs get the bundle's libraries, and NVIDIA's from the toolkit or from PyTorch's
# wheels. Python must not get the bundle's, so it keeps the caller's path.
callers_libraries=${LD_LIBRARY_PATH-}
wheels=$("$python" -c 'import glob, nvidia
print(*(folder for top in nvidia.__path__ for folder in glob.glob(top + "/*/lib")), sep=":")' \
    2>/dev/null)
libraries=$(printf '%s\n' "${TESSERA_BUNDLED_LIBRARIES-}" "$callers_libraries" "$wheels" \
    /usr/local/cuda/lib64 | grep . | paste -sd:)
ours=(env "LD_LIBRARY_PATH=$libraries")
printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' "$libraries" \
    "$build/bin/tessera-llama" >"$work/bin/tessera-llama"
chmod +x "$work/bin/tessera-llama"

export TESSERA_TEST_DEVICE=$device TESSERA_TIMEOUT=60 PYTHONUNBUFFERED=1
export TESSERA_FIXTURES=$root/tests/oracle/fixtures
export TESSERA_MPIEXEC=$root/tests/gpu/mpiexec-one-gpu.sh
export NCCL_DEBUG=${NCCL_DEBUG-WARN} NCCL_DEBUG_FILE=$work/nccl.%p.log OMPI_MCA_mpi_yield_when_idle=1

wanted() {
    [[ $1 =~ $only ]]
}

# record NAME RESULT SECONDS NOTE
record() {
    mkdir -p "$work/checks/$1"
    echo "| $1 | $2 | $3 | ${4//|/;} |" >"$work/checks/$1/row"
    echo "$1: $2"
}

# The line of a failed check's output that says most.
first_complaint() {
    { grep -m1 -E 'failed|ERROR|rror|missing' "$1" || tail -n1 "$1"; } | cut -c1-160
}

# check NAME SECONDS SUMMARY COMMAND...
# Runs the command for at most that long, and never past $deadline. SUMMARY is a function that turns
# its output into the table's note, and may fail the check.
check() {
    local name=$1 limit=$2 summary=$3 began=$SECONDS result=pass status note
    wanted "$name" && [ ! -e "$work/stop" ] || return 0
    limit=$((limit < deadline - began ? limit : deadline - began))
    if ((limit < 3)); then
        record "$name" FAIL 0 "no time was left for it; run it with --only"
        return
    fi
    local folder=$work/checks/$name
    mkdir -p "$folder"
    # timeout leads a process group of its own, and ends all of it.
    timeout --kill-after=3 "$limit" "${@:4}" </dev/null >"$folder/log" 2>&1 &
    echo $! >"$folder/pid"
    wait $! 2>/dev/null
    status=$?
    rm "$folder/pid"
    if ((status == 0)); then
        note=$("$summary" <"$folder/log") || result=FAIL
    elif grep -q 'Device not supported' "$folder/log"; then
        result=skipped note="compute-sanitizer does not support this device"
    elif ((SECONDS - began >= limit)); then
        result=FAIL note="stopped after $limit s in: $(tail -n1 "$folder/log" | cut -c1-120)"
    else
        result=FAIL note=$(first_complaint "$folder/log")
    fi
    record "$name" "$result" $((SECONDS - began)) "$note"
}

# skip NAME REASON
skip() {
    ! wanted "$1" || record "$1" skipped 0 "$2"
}

tests_passed() {
    grep -m1 -oP 'PASSED +\] \K[1-9][0-9]* test\(s\)' || ! echo "no test ran"
}

bandwidths() {
    awk -F ' *[|] *' '$2 == "copy" { printf "copy %s GB/s", $3 }
        $2 == "cast" || $2 == "AdamW" { printf ", %s %s", $2, $4 }
        END { print " (goal: 80%)" }'
}

last_line() {
    tail -n1
}

attention_times() {
    awk -F ' *[|] *' '$2 ~ /^attention [(]/ { name = $2; forward = $3; getline
        printf "%s%s: %s + %s ms", gap, name, forward, $3; gap = ", " }' | grep .
}

# suite NAME RANKS [SECONDS]
suite() {
    local name="suite $1" launcher=()
    if (($2 > 1)); then
        name="NCCL suite $1, $2 ranks" launcher=("$TESSERA_MPIEXEC" -n "$2")
    fi
    if [[ $1 == cuda && $device == cpu ]]; then
        skip "$name" "needs a GPU"
    else
        check "$name" "${3-60}" tests_passed "${ours[@]}" "${launcher[@]}" "$bin/test_$1"
    fi
}

# trainer NAME SECONDS SUITE GROUP
trainer() {
    check "$1" "$2" tests_passed "${ours[@]}" "$bin/test_$3" "$build/bin/tessera-llama" "$device" "$4"
}

# sanitize TOOL SUITE [OPTION...]
sanitize() {
    local name="sanitizer $1 $2" program
    program=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer)
    if [ "$device" = cpu ]; then
        skip "$name" "needs a GPU"
    elif [ -z "$program" ]; then
        skip "$name" "compute-sanitizer is not installed"
    else
        # Some tests provoke errors of the CUDA API.
        check "$name" 100 tests_passed "${ours[@]}" "$program" --tool "$1" --error-exitcode 1 \
            --report-api-errors no "${@:3}" "$bin/test_$2"
    fi
}

one_rank_checks() {
    for name in "${KERNEL_SUITES[@]}" "${NCCL_SUITES[@]}"; do
        suite "$name" 1
    done
}

parity_checks() {
    trainer "parity 1x1" 60 llama_parity single
    trainer "parity of the families" 80 llama_parity families
    trainer "parity of experts" 40 llama_parity_axes experts
}

layer_checks() {
    for name in "${LAYER_SUITES[@]}"; do
        suite "$name" 1
    done
}

# sanitizer_checks SUITE
sanitizer_checks() {
    sanitize memcheck "$1"
    # Our kernels are those in anonymous namespaces; cuBLAS's would take most of the time. Even so
    # racecheck has failed internally in attention's products, and our kernels there share no memory.
    [ "$1" != nn_kernels ] || local -x TESSERA_TEST_FILTER='[!a]*'
    sanitize racecheck "$1" --kernel-name kns=_GLOBAL__N_
}

float8_checks() {
    trainer "fp8 loss on real text" 60 llama_float8 text
}

nccl_suite_checks() {
    for name in "${NCCL_SUITES[@]}"; do
        [ "$name" = nn_context ] || suite "$name" 2 100
    done
}

# The other tests of nn_context would build too many of cuDNN's graphs.
axis_checks() {
    TESSERA_TEST_FILTER='long*' suite nn_context 2 100
    trainer "NCCL context parallelism" 90 llama_parity_axes cp
    trainer "NCCL pipeline" 40 llama_parity_axes pp
    trainer "NCCL experts" 60 llama_parity_axes expert_mesh
}

nccl_trainer_checks() {
    trainer "NCCL parity 2x2" 110 llama_parity meshes
    trainer "NCCL checkpoint round trip" 120 llama_resume round_trip
    trainer "NCCL fp8 round trip" 60 llama_float8 round_trip
    trainer "NCCL masks and documents" 60 llama_datasets masks
    trainer "NCCL exact mode" 200 llama_exact few
}

# step NAME SHAPE [OPTION...]
step() {
    check "benchmark $1" 150 last_line "$python" "$root/tests/bench/gpu.py" \
        "$work/bin/tessera-llama" --device "$device" "${@:2}"
}

step_checks() {
    local options=() shape
    [ ! -f "$bin/kernel_times.so" ] || options+=(--profiler "$bin/kernel_times.so")
    if [ "$device" = cpu ] || [ -n "$alone" ]; then
        options+=(--alone)
    elif ! "$python" -c 'import importlib.util as u; assert u.find_spec("torch")' 2>/dev/null; then
        skip "benchmark step of PyTorch" "$python has no torch"
        options+=(--alone)
    fi
    step "odd sizes" "${shapes[0]}" --odd
    for shape in "${shapes[@]}"; do
        step "step $shape" "$shape" "${options[@]}"
    done
    step "step ${shapes[-1]} in fp8" "${shapes[-1]}" --dtype fp8 "${options[@]}"
}

print_report() {
    if [ "$device" = cpu ]; then
        echo "A rehearsal on the CPU back end. Nothing below ran on a GPU."
    else
        head -n1 "$work/probe.log"
    fi
    printf '\n| check | result | seconds | note |\n| --- | --- | --- | --- |\n'
    cat "$work"/checks/*/row
    printf '\n%d seconds in all.\n' "$SECONDS"
}

if [ "$device" = cuda ]; then
    shapes=(291M 1B 3B) bandwidth=() layers=()
    if ! timeout 60 "${ours[@]}" "$bin/bench_bandwidth" --numel 64 --repeats 1 \
        >"$work/probe.log" 2>&1 && grep -E 'NVIDIA driver|no CUDA back end' "$work/probe.log"; then
        echo "The GPU check is skipped: nothing has run on a GPU."
        exit $SKIP
    fi
else
    shapes=(tiny) bandwidth=(--cpu 1 --numel 1000000) layers=(--cpu 1 --samples 1 --seq 4)
fi

deadline=$ONE_RANK_DEADLINE
parity_checks &
one_rank_checks &
layer_checks &
float8_checks &
for name in "${KERNEL_SUITES[@]}"; do
    sanitizer_checks "$name" &
done
wait

deadline=$NCCL_DEADLINE
nccl_suite_checks &
nccl_trainer_checks &
axis_checks &
wait

deadline=$FINAL_DEADLINE
check "benchmark bandwidth" 30 bandwidths "${ours[@]}" "$bin/bench_bandwidth" "${bandwidth[@]}"
check "benchmark layers" 60 attention_times "${ours[@]}" "$bin/bench_layers" "${layers[@]}"
step_checks

if ! compgen -G "$work/checks/*/row" >/dev/null; then
    echo "check.sh: no check matches '$only'" >&2
    exit 2
fi
shopt -s nullglob
tail -v -n +1 /dev/null "$work"/checks/*/log "$work"/*.log >"$logs/gpu-check.log"
print_report >"$logs/gpu-check.md"
printf '\nThe output of every check is in %s.\n\n' "$logs/gpu-check.log"
cat "$logs/gpu-check.md"
! grep -q '| FAIL |' "$logs/gpu-check.md"
