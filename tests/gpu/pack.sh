#!/usr/bin/env bash
# Packs the GPU check with its programs, their libraries and a minimal Open MPI (Debian's 4.1), for
# a GPU host with no network.    pack.sh BUILD_FOLDER BUNDLE.tar.xz
# There:  mkdir check && tar xf BUNDLE.tar.xz -C check && check/gpu-check
# The C and C++ runtimes, the driver, NVIDIA's libraries and Python are left to that host.
set -euo pipefail
[ $# -eq 2 ] || { sed -n '2,5s/^# //p' "$0" >&2 && exit 2; }
root=$(realpath "$(dirname "$0")/../..")
build=$(realpath "$1")
bundle=$(realpath -m "$2")
system=/usr/lib/$(uname -m)-linux-gnu
# shellcheck source=tests/gpu/suites.sh
. "$root/tests/gpu/suites.sh"

if [ ! -x /usr/bin/orterun ]; then
    echo "pack.sh: packing needs Open MPI 4 as Debian and Ubuntu install it" >&2
    exit 1
fi
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$stage"/{build/{bin,lib,tests/bin},mpi/{bin,etc,share,modules/{openmpi,pmix}},lib}

cp "$build/bin/tessera-llama" "$stage/build/bin"
cp -a "$build"/lib/libtessera.so* "$stage/build/lib"
cp "$build"/tests/bin/bench_{bandwidth,layers} "$stage/build/tests/bin"
[ ! -f "$build/tests/bin/kernel_times.so" ] || cp "$build/tests/bin/kernel_times.so" "$stage/build/tests/bin"
for suite in "${KERNEL_SUITES[@]}" "${NCCL_SUITES[@]}" "${LAYER_SUITES[@]}" "${TRAINER_SUITES[@]}"; do
    cp "$build/tests/bin/test_$suite" "$stage/build/tests/bin"
done
(cd "$root" && cp -r --parents scripts/mpi-environment.sh tests/gpu/*.sh tests/bench/gpu*.py \
    tests/oracle/fixtures "$stage")

cp /usr/bin/orterun /usr/bin/orted "$stage/mpi/bin"
ln -s orterun "$stage/mpi/bin/mpirun"
for module in allocator_{basic,bucket} bml_r2 btl_{self,vader} coll_{basic,libnbc,self,tuned} \
    errmgr_default_{app,hnp} ess_{hnp,pmi,singleton} filem_raw grpcomm_direct iof_hnp odls_default \
    oob_tcp osc_sm plm_isolated pmix_{ext3x,isolated} pml_ob1 reachable_weighted regx_fwd \
    rmaps_round_robin rml_oob routed_{direct,radix} rtc_hwloc schizo_{ompi,orte} shmem_mmap \
    state_{app,hnp}; do
    cp "$system/openmpi/lib/openmpi3/mca_$module.so" "$stage/mpi/modules/openmpi"
done
cp "$system"/pmix2/lib/pmix/*.so "$stage/mpi/modules/pmix"
for help in /usr/share/{openmpi,pmix} "$system/pmix2/share/pmix"; do
    [ ! -d "$help" ] || cp -rL "$help" "$stage/mpi/share"
done

# ldd fails on the scripts among them.
{ find "$stage" -type f \( -perm -u+x -o -name '*.so*' \) -exec ldd {} + 2>/dev/null || true; } |
    awk '/=> \// { print $3 }' | sort -u |
    grep -vE "^$stage|/lib(c|m|dl|pthread|rt|util|resolv|cupti|gcc_s|stdc\+\+)\.so" |
    xargs cp -L -t "$stage/lib"

cat >"$stage/gpu-check" <<'LAUNCHER'
#!/usr/bin/env bash
here=$(realpath "$(dirname "$0")")
export PATH=$here/mpi/bin:$PATH TESSERA_BUNDLED_LIBRARIES=$here/lib
export OPAL_PREFIX=$here/mpi OPAL_BINDIR=$here/mpi/bin OPAL_LIBDIR=$here/lib
export OPAL_PKGDATADIR=$here/mpi/share/openmpi OPAL_SYSCONFDIR=$here/mpi/etc
export PMIX_PREFIX=$here/mpi PMIX_INSTALL_PREFIX=$here/mpi PMIX_PKGDATADIR=$here/mpi/share/pmix
export OMPI_MCA_mca_base_component_path=$here/mpi/modules/openmpi
export PMIX_MCA_mca_base_component_path=$here/mpi/modules/pmix HWLOC_PLUGINS_PATH=/nonexistent
export OMPI_MCA_plm=isolated OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo
export OMPI_MCA_btl_vader_single_copy_mechanism=none
exec "$here/tests/gpu/check.sh" "$here/build" "$@"
LAUNCHER
chmod +x "$stage/gpu-check"

# Every test program holds the same kernels, which a long dictionary stores once.
XZ_OPT='--lzma2=preset=1,dict=32MiB' tar cJf "$bundle" --sort=name -C "$stage" .
du -h "$bundle"
