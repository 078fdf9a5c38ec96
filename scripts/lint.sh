#!/usr/bin/env bash
# Formatters, linters and type checks over the checkout.    lint.sh BUILD_FOLDER [STEP...]
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/packages.sh
. scripts/packages.sh
build=$(realpath "$1")
shift

sources() {
    git ls-files --cached --others --exclude-standard -- "$@"
}

# Other versions format and warn differently, so take 14 wherever the system has it.
clang_tool() {
    command -v "$1-14" >/dev/null || need_packages "$1-14" >&2 || need_packages "$1" >&2
    command -v "$1-14" || command -v "$1"
}

lint_format() {
    sources '*.c' '*.h' '*.cu' '*.cuh' '*.cpp' | xargs "$(clang_tool clang-format)" --dry-run --Werror
}

# Every C and C++ file that the build compiles. CUDA sources come in as their copies for the kernel
# harness, and of the copies of a vectorised source one is enough. Each gets a process of its own,
# since clang-tidy 14 misreads va_start in any file but its first.
lint_tidy() {
    need_packages libomp-dev
    sed -n 's/^ *"file": "\(.*\)",\{0,1\}$/\1/p' "$build/compile_commands.json" | sort -u |
        grep -Ev '\.cu$|/isa/.*_(baseline|avx512)\.c$' |
        xargs -d '\n' -P "$(nproc)" -n 1 "$(clang_tool clang-tidy)" -p "$build" --quiet \
            --config-file=.clang-tidy 2> >(grep -v 'warnings\? generated\.$' >&2)
}

lint_python() {
    need_environment "$build/linters" ruff==0.17.8 mypy==2.5.0
    "$build/linters/bin/ruff" check --quiet .
    "$build/linters/bin/ruff" format --quiet --check .
    sources '*.py' | xargs "$build/linters/bin/mypy" --no-error-summary
}

lint_shell() {
    need_packages shellcheck
    sources '*.sh' run .ci/run | xargs shellcheck --external-sources
}

lint_layers() {
    sources '*.c' '*.h' '*.cu' '*.cuh' '*.cpp' | xargs scripts/check-includes.sh
}

lint_docs() {
    sources '*.md' | xargs scripts/check-docs.sh
}

need_packages git
[ $# -gt 0 ] || set -- format shell layers docs python tidy
for step in "$@"; do
    echo "lint: $step"
    "lint_$step"
done
