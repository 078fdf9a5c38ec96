#!/usr/bin/env bash
# Holds Markdown pages to the code.    check-docs.sh [--links] PAGE...
#
# A C code block follows a line `<!-- from: path -->`, and its lines stand in that file, in order
# and next to each other but for blank lines and indentation. A line of `...` skips any number.
# Relative links must lead to a file and a heading, and every tess_ name must be in a public header.
# With --links only the links are checked.
set -euo pipefail
cd "$(dirname "$0")/.."

check_excerpts() {
    awk '
    function trim(text) { gsub(/^[ \t]+|[ \t]+$/, "", text); return text }
    function complain(text) { print FILENAME ":" FNR ": " text; failed = 1 }
    function load(path,    line) {
        count = 0; at = 0; run = 0
        while ((getline line < path) > 0) if (trim(line) != "") source[++count] = trim(line)
        close(path)
        if (count == 0) complain("cannot read " path)
    }
    # Finds the lines gathered since the last skip, after those that were found before.
    function place(    start, i) {
        for (start = at; run > 0 && start + run <= count; start++) {
            for (i = 1; i <= run && source[start + i] == wanted[i]; i++) {}
            if (i > run) { at = start + run; run = 0 }
        }
        if (run > 0) complain("the excerpt from \"" wanted[1] "\" on is not in " from)
        run = 0
    }
    inside && /^ *```/ { place(); inside = 0; from = ""; next }
    inside { if (trim($0) == "...") place(); else if (trim($0) != "") wanted[++run] = trim($0); next }
    /^ *<!-- from: .* -->/ { from = $3; next }
    /^ *```(c|cpp|cuda)$/ {
        if (from == "") complain("this code names no source"); else { load(from); inside = 1 }
    }
    END { exit failed }' "$1"
}

anchors() {
    sed -n 's/^##* //p' "$1" | tr 'A-Z ' 'a-z-' | tr -cd 'a-z0-9_\n-'
}

check_links() {
    local target anchor file status=0
    while IFS='#' read -r target anchor; do
        file=$(dirname "$1")/${target:-$(basename "$1")}
        if [ ! -e "$file" ]; then
            echo "$1: no such file: $target" && status=1
        elif [ -n "$anchor" ] && ! grep -qxF -- "$anchor" <(anchors "$file"); then
            echo "$1: no such heading: $target#$anchor" && status=1
        fi
    done < <(grep -oP '\]\(\K(?!https?:)[^)]+' "$1")
    return $status
}

check_names() {
    local name status=0
    while read -r name; do
        grep -rqF "$name" include || { echo "$1: no public header has $name" && status=1; }
    done < <(grep -oP '`\K(tess|TESS)_\w+' "$1" | sort -u)
    return $status
}

status=0 only_links=false
[ "${1-}" != --links ] || { only_links=true && shift; }
for page in "$@"; do
    [ -f "$page" ] || { echo "no such page: $page" && exit 1; }
    check_links "$page" || status=1
    ! $only_links || continue
    check_excerpts "$page" || status=1
    [[ $page == CONTRIBUTING.md ]] || check_names "$page" || status=1
done
exit $status
