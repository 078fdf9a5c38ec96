#!/usr/bin/env bash
# Holds the #include lines of some sources to the layering.    check-includes.sh SOURCE...
#
# - Among the entries of any folder includes run one way. A folder's own files are one entry.
# - The top folders stand in the order dtensor, ext, shard, checkpoint.
# - Examples and the tool see public headers only, and the programs' command-line parser.
# - Outside dtensor/ the library sees neither MPI nor the context's fields, even at second hand.
#
# Paths are relative to the working folder, which is the top of the tree.
set -euo pipefail

awk '
function complain(text) { print text; failed = 1 }
function folder(path) { sub(/[^\/]*$/, "", path); return path }
function top(path) { sub(/\/.*/, "", path); return path }
function resolve(file, name,    path) {
    path = folder(file) name
    while (sub(/[^\/.]+\/\.\.\//, "", path)) {}
    return path in known ? path : name
}
# Notes the include as one between two entries of the deepest folder that holds both files.
function link_entries(from, to,    a, b, m, n, i, parent, x, y) {
    m = split(from, a, "/"); n = split(to, b, "/")
    for (i = 1; i < m && i < n && a[i] == b[i]; i++) parent = parent a[i] "/"
    x = parent (i < m ? a[i] "/" : "*"); y = parent (i < n ? b[i] "/" : "*")
    if (x != y && !((x, y) in why)) { why[x, y] = from " includes " to; after[x] = after[x] " " y }
}
# The path from `node` to `goal` along `edges`, or "".
function route(edges, node, goal, seen,    names, n, i, rest) {
    if (node in seen) return ""
    seen[node]
    n = split(edges[node], names, " ")
    for (i = 1; i <= n; i++) {
        rest = names[i] == goal ? goal : route(edges, names[i], goal, seen)
        if (rest != "") return node " -> " rest
    }
    return ""
}
BEGIN {
    for (i = 1; i < ARGC; i++) known[ARGV[i]]
    for (i = split("dtensor ext shard checkpoint", order, " "); i > 0; i--) layer[order[i]] = i
}
/^ *# *include *["<]/ {
    split($0, quoted, /["<>]/)
    from = FILENAME; to = resolve(from, quoted[2])
    includes[from] = includes[from] " " to
    if (!(to in known)) next
    link_entries(from, to)
    if (!(top(to) in layer)) next
    if (top(from) in layer && layer[top(from)] < layer[top(to)])
        complain(from ": includes " to " from a layer above it")
    if (from ~ /^(examples|checkpoint\/tool)\// && folder(to) != folder(from))
        complain(from ": includes " to ", which is not public")
}
END {
    for (pair in why) {
        split(pair, ends, SUBSEP); split("", seen)
        back = route(after, ends[2], ends[1], seen)
        if (back != "") complain(why[pair] ", against " back)
    }
    for (file in known) {
        if (!(top(file) in layer) || top(file) == "dtensor") continue
        split("", seen)
        found = route(includes, file, "dtensor/runtime/runtime.h", seen)
        split("", seen)
        if (found == "") found = route(includes, file, "mpi.h", seen)
        if (found != "") complain(file ": sees the inside of the runtime: " found)
    }
    exit failed
}' "$@" | sort
