# shellcheck shell=bash
# Shared by the scripts here that run tessera-llama. Source it with the build folder as $1.
set -euo pipefail
here=$(realpath "$(dirname "$0")")
bin=$(realpath "$1")/bin
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

model=$here/../oracle/fixtures/uneven
# shellcheck disable=SC2034
trainer=("$bin/tessera-llama" --model "$model" --data "$model/tokens.bin" --batch 5 --seq 24 --json)

fail() {
    echo "FAILED: $*"
    exit 1
}

# field NAME FILE: "step value" for each step in the trainer's output.
field() {
    sed -n "s/^{\"step\": \([0-9]*\),.* \"$1\": \([^,]*\),.*/\1 \2/p" "$2"
}

# same_losses REFERENCE OTHER TOLERANCE: OTHER has steps, and each has the reference's loss.
same_losses() {
    awk -v tolerance="$3" '
        NR == FNR { wanted[$1] = $2; next }
        { gap = $2 - wanted[$1]; if (gap < 0) gap = -gap; if (gap > worst) worst = gap; steps++ }
        $2 == "null" { worst = 1e9 }
        END {
            printf "%d steps, largest difference in loss %.2g\n", steps, worst
            exit !(steps > 0 && worst <= tolerance)
        }' <(field loss "$1") <(field loss "$2")
}
