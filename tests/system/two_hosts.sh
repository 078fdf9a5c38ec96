#!/usr/bin/env bash
# Training across two hosts gives one host's losses, whichever axis crosses the link, and resumes
# from a background save.    two_hosts.sh BUILD_FOLDER
# shellcheck source=tests/system/common.sh
. "$(dirname "$0")/common.sh"

"${trainer[@]}" --steps 12 >"$scratch/one"
"$here/on_two_hosts.sh" 2 "${trainer[@]}" --dp 2 --tp 2 --steps 7 --save "$scratch/saved" \
    --save-every 6 >"$scratch/two" || { status=$? && cat "$scratch/two" && exit $status; }
"$here/on_two_hosts.sh" 1 "${trainer[@]}" --tp 2 --sequence-parallel --steps 12 \
    --resume "$scratch/saved/step-6" >>"$scratch/two"
[ "$(field loss "$scratch/two" | wc -l)" -eq 13 ] || fail "steps are missing"
same_losses "$scratch/one" "$scratch/two" 1e-4
