#!/usr/bin/env bash
# Runs an Open MPI job on two hosts that are network namespaces of this machine, joined by one link
# and cut off from every other network. Exits with 77 where namespaces cannot be made.
#     [LINK_RATE=200mbit] on_two_hosts.sh RANKS_PER_HOST PROGRAM [ARGUMENT...]
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

case $1 in
--shell) # mpirun's stand-in for ssh: --shell PID HOST COMMAND...
    exec nsenter --target "$2" --net --uts sh -c "${*:4}"
    ;;
--inside) shift ;;
*)
    isolate=(unshare --net --uts)
    [ "$(id -u)" -eq 0 ] || isolate+=(--map-root-user)
    if ! "${isolate[@]}" ip link add first type veth peer name second; then
        echo "skipped: cannot make network namespaces"
        exit 77
    fi
    exec "${isolate[@]}" "$0" --inside "$@"
    ;;
esac

# This process is the first host. The second lives as long as a process that holds its namespaces.
unshare --net --uts sleep 3600 &
second=$!
trap 'kill "$second"' EXIT
while [ "$(readlink "/proc/$second/ns/net")" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.01; done
ip link add wire type veth peer name wire netns "$second"

# set_up PID NUMBER
set_up() {
    local on=(nsenter --target "$1" --net --uts)
    "${on[@]}" hostname "host$2"
    "${on[@]}" ip link set lo up
    "${on[@]}" ip address add "192.0.2.$2/24" dev wire
    "${on[@]}" ip link set wire up
    [ -z "${LINK_RATE-}" ] ||
        "${on[@]}" tc qdisc add dev wire root tbf rate "$LINK_RATE" burst 256kb latency 100ms
}
set_up $$ 1
set_up "$second" 2

OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
    mpirun --host "192.0.2.1:$1,192.0.2.2:$1" -n $((2 * $1)) --bind-to none \
    --mca plm_rsh_agent "$(realpath "$0") --shell $second" --mca pml ob1 --mca btl self,vader,tcp \
    --mca oob_tcp_if_include wire --mca btl_tcp_if_include wire "${@:2}"
