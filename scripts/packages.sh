# shellcheck shell=bash
# Installs what ./run needs. Source it from the root of the checkout.

# shellcheck disable=SC2034
BUILD_PACKAGES=(gcc g++ libc6-dev cmake ninja-build pkg-config libopenmpi-dev openmpi-bin
    libhdf5-dev libdnnl-dev libxxhash-dev libjansson-dev zlib1g-dev libdlpack-dev libcmocka-dev)

is_installed() {
    [ "$(dpkg-query -W -f='${db:Status-Status}' "$1:$(dpkg --print-architecture)" 2>/dev/null ||
        dpkg-query -W -f='${db:Status-Status}' "$1" 2>/dev/null)" = installed ]
}

# need_packages PACKAGE...: elsewhere than on Debian and its relatives, CMake says what is missing.
need_packages() {
    command -v dpkg-query >/dev/null && [ -z "${TESSERA_NO_INSTALL-}" ] || return 0
    local package missing=() as_root=()
    for package in "$@"; do is_installed "$package" || missing+=("$package"); done
    [ ${#missing[@]} -gt 0 ] || return 0
    if [ "$(id -u)" -ne 0 ]; then
        if ! command -v sudo >/dev/null; then
            echo "Packages are missing, and there is no sudo. As root, run:" >&2
            echo "    apt-get install ${missing[*]}" >&2
            return 1
        fi
        as_root=(sudo)
    fi
    echo "Installing with apt (TESSERA_NO_INSTALL=1 skips this): ${missing[*]}"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# need_environment FOLDER REQUIREMENT...: a Python virtual environment with those packages.
need_environment() {
    local folder=$1
    shift
    [ "$(cat "$folder/requirements" 2>/dev/null)" != "$*" ] || return 0
    need_packages python3 python3-venv ca-certificates
    echo "Installing with pip, into $folder: $*"
    python3 -m venv "$folder"
    "$folder/bin/pip" install --quiet "$@"
    echo "$*" >"$folder/requirements"
}

# need_cudnn_frontend BUILD_FOLDER: where there is a CUDA toolkit, puts the headers of cuDNN's front
# end where CMake looks. Without them the build goes on, and says what it lacks.
need_cudnn_frontend() {
    local folder=$1/cudnn-frontend wheel=nvidia-cudnn-frontend==1.18.0
    [ ! -d "$folder/include" ] && [ -z "${CUDNN_FRONTEND_ROOT-}${TESSERA_NO_INSTALL-}" ] || return 0
    PATH=${CUDAToolkit_ROOT-/usr/local/cuda}/bin:$PATH command -v nvcc >/dev/null || return 0
    python3 -m pip --version >/dev/null 2>&1 || need_packages python3-pip ca-certificates || return 0
    echo "Installing with pip, into $folder: $wheel"
    # Only its headers are used, so the wheel for any Python will do.
    if python3 -m pip install --quiet --no-deps --no-compile --only-binary=:all: \
        --python-version 3.12 --retries 1 --target "$folder" "$wheel"; then
        rm -f "$1/build.ninja" # so that CMake looks again
    fi
}

# Points TESSERA_PYTHON at a Python with PyTorch, unless the caller has.
need_pytorch() {
    [ -z "${TESSERA_PYTHON-}" ] || return 0
    local folder=$PWD/build/pytorch others=(transformers safetensors h5py numpy peft pyarrow
        tensorboard ml_dtypes)
    if ! command -v micromamba >/dev/null; then
        need_environment "$folder" torch matplotlib "${others[@]}"
    elif [ ! -x "$folder/bin/python" ]; then
        # This build leaves out several gigabytes of CUDA libraries.
        echo "Installing with micromamba, into $folder: pytorch-cpu matplotlib-base ${others[*]}"
        micromamba create -y -q -p "$folder" -c conda-forge python=3.12 pytorch-cpu \
            matplotlib-base "${others[@]}"
    fi
    export TESSERA_PYTHON=$folder/bin/python
}
