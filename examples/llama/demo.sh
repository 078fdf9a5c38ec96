#!/usr/bin/env bash
# demo.sh BUILD_DIR [FLAG...]
#
# Trains a small byte-level Llama from random weights on 2 x 2 ranks, resumes its half-way checkpoint
# on 3 x 1 to the same bits, and prints what it has learnt to write. Further flags go to tessera-llama. Its files stay in
# BUILD_DIR/demo.
set -euo pipefail

[ $# -ge 1 ] || { echo "usage: $0 BUILD_DIR [FLAG...]" >&2; exit 2; }
trainer=$1/bin/tessera-llama
work=$1/demo
repository=$(dirname "$0")/../..
shift
[ -x "$trainer" ] || { echo "$trainer is missing: build it with ./run build" >&2; exit 1; }

# Lets Open MPI run as root and with more ranks than cores. All ranks are on this host.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
export OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader

rm -rf "$work"
mkdir -p "$work/model"
cat >"$work/model/config.json" <<JSON
{
  "architectures": ["LlamaForCausalLM"],
  "model_type": "llama",
  "vocab_size": 256,
  "hidden_size": 96,
  "intermediate_size": 256,
  "num_hidden_layers": 2,
  "num_attention_heads": 6,
  "num_key_value_heads": 2,
  "initializer_range": 0.05
}
JSON

# The text is the licences that Debian and Ubuntu ship, or else Tessera's own manual.
texts=(/usr/share/common-licenses/{GPL-2,GPL-3,LGPL-2.1,GFDL-1.3,MPL-2.0,Apache-2.0})
[ -f "${texts[-1]}" ] || texts=("$repository"/docs/*.md)
# One line of it in each paragraph, and paragraphs of all the files in turn.
awk -v RS= '{ $1 = $1; print FNR, $0 }' "${texts[@]}" | sort -n -s | cut -d ' ' -f 2- >"$work/text.txt"

flags=(--model "$work/model" --data "$work/text.txt" --batch 12 --seq 64 --steps 800 --exact --digest
    --lr 6e-3 --warmup 30 --decay-steps 800 --min-lr 3e-4 --log-every 100)

echo "== Training on 2 x 2 ranks: FSDP over tensor parallelism"
mpirun -n 4 "$trainer" "${flags[@]}" --dp 2 --tp 2 --save "$work/checkpoints" --save-every 400 "$@" |
    tee "$work/unbroken.log"

echo
echo "== Running the second half again on 3 x 1 ranks, then writing from a prompt"
mpirun -n 3 "$trainer" "${flags[@]}" --dp 3 --resume "$work/checkpoints/step-400" \
    --sample 400 --temperature 0.6 --prompt "You may " "$@" | tee "$work/moved.log"

last_digest() {
    grep -oE 'digest\W+[0-9a-f]{16}' "$1" | tail -n 1 | grep -oE '[0-9a-f]{16}'
}
unbroken=$(last_digest "$work/unbroken.log")
moved=$(last_digest "$work/moved.log")
echo
echo "== Weights and optimizer state: $unbroken on 2 x 2, and $moved after the move to 3 x 1"
[ "$unbroken" = "$moved" ]
