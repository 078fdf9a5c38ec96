#!/usr/bin/env bash
# mpirun for ranks that share one GPU.    mpiexec-one-gpu.sh -n RANKS COMMAND...
# NCCL refuses two ranks on a GPU unless it takes them for different hosts, which then talk over
# loopback sockets. That shows correctness, and nothing about speed.
export NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_P2P_DISABLE=1
export NCCL_SHM_DISABLE=1 NCCL_NVLS_ENABLE=0 NCCL_RAS_ENABLE=0
visible=${CUDA_VISIBLE_DEVICES-0}
export CUDA_VISIBLE_DEVICES=${visible%%,*}
# shellcheck disable=SC2016 # each rank expands it
exec mpirun "$1" "$2" sh -c \
    'export NCCL_HOSTID=rank${OMPI_COMM_WORLD_RANK:-$PMI_RANK}; exec "$0" "$@"' "${@:3}"
