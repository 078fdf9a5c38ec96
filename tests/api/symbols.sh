#!/usr/bin/env bash
# The shared library exports exactly the functions in symbols.txt. Programs rely on each of them, so
# lines may be added to that list, but never removed.    symbols.sh LIBRARY
set -euo pipefail
nm --dynamic --defined-only --format=just-symbols "$1" | LC_ALL=C sort |
    diff --unified=0 "$(dirname "$0")/symbols.txt" -
