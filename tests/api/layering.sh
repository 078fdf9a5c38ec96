#!/usr/bin/env bash
# scripts/check-includes.sh names each kind of fault in a small tree that has just that one.
set -euo pipefail
check=$(realpath "$(dirname "$0")/../../scripts/check-includes.sh")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# report FILE:INCLUDED...    prints the check's complaints, and then its exit status
report() (
    cd "$(mktemp -d -p "$scratch")"
    for pair in "$@"; do
        mkdir -p "$(dirname "${pair%:*}")"
        echo "#include \"${pair#*:}\"" >>"${pair%:*}"
    done
    find . -type f -printf '%P\n' | xargs "$check" && echo passed || echo failed
)

# expect TEXT FILE:INCLUDED...
expect() {
    local found
    found=$(report "${@:2}")
    [[ $found == *"$1"* && ($1 == passed || $found == *failed) ]] && return
    echo "expected '$1' from ${*:2}, but got: $found" && exit 1
}

expect passed shard/a/x.c:dtensor/b/y.h dtensor/b/y.h:stdio.h dtensor/c/z.c:mpi.h
expect "against ext/p/b/ -> ext/p/c/ -> ext/p/a/" \
    ext/p/a/x.h:ext/p/b/y.h ext/p/b/y.h:../c/z.h ext/p/c/z.h:ext/p/a/x.h
expect "against ext/a/ -> ext/*" ext/x.h:a/y.h ext/a/y.h:ext/x.h
expect "from a layer above" ext/x.c:shard/y.h shard/y.h:stdio.h
expect "not public" examples/x.c:ext/y.h ext/y.h:stdio.h
expect "shard/x.c -> dtensor/y.h -> mpi.h" shard/x.c:dtensor/y.h dtensor/y.h:mpi.h
expect "inside of the runtime" ext/x.c:dtensor/runtime/runtime.h dtensor/runtime/runtime.h:stdio.h
