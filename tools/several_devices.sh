#!/bin/bash
# Runs a command in which JAX sees the first NVIDIA GPU as several devices of one process.
# Usage: tools/several_devices.sh COUNT COMMAND...    For jax.lax, put NCCL 2.32 in LD_PRELOAD.
set -euo pipefail
if (($# < 2)) || [[ $1 != [2-8] ]]; then
  echo "usage: $0 COUNT COMMAND...    (COUNT is from 2 to 8)" >&2
  exit 2
fi
export JRA_TEST_DEVICES=$1
shift

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cc -O2 -Wall -shared -fPIC "$(dirname "$0")/several_devices.c" -o "$folder/several_devices.so" -ldl

export CUDA_DEVICE_MAX_CONNECTIONS=32 XLA_PYTHON_CLIENT_PREALLOCATE=false
export NCCL_MULTI_RANK_GPU_ENABLE=1 NCCL_NVLS_ENABLE=0 NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
export NCCL_MAX_CTAS=${NCCL_MAX_CTAS:-8}
# XLA's own kernel for ragged_all_to_all can stall on one GPU. These make it use NCCL.
export XLA_FLAGS="--xla_gpu_unsupported_use_ragged_all_to_all_one_shot_kernel=false \
--xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback=true \
--xla_gpu_experimental_ragged_all_to_all_use_barrier_with_nccl=false ${XLA_FLAGS:-}"
if ((JRA_TEST_DEVICES > 4)); then
  # With more ranks on one GPU, XLA's own all-reduce kernel stalls, and so can conditionals in graphs.
  XLA_FLAGS="--xla_gpu_enable_command_buffer=-CONDITIONAL $XLA_FLAGS"
  XLA_FLAGS+=" --xla_gpu_experimental_use_collective_kernels="
fi
LD_PRELOAD="$folder/several_devices.so ${LD_PRELOAD:-}" "$@"
