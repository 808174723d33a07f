#!/bin/bash
# The GPU tests, with all ranks on one NVIDIA GPU. Install the package first, and put NCCL 2.32 or
# later in LD_PRELOAD. Takes about twenty minutes.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

cmake -S . -B "$build" -DJRA_PYTHON=OFF -DJRA_HIP=OFF -DJRA_CUDA=ON -DJRA_NATIVE_TESTS=ON \
  -DCMAKE_CUDA_ARCHITECTURES=native
cmake --build "$build" --target ranks_test_cuda --parallel "$(nproc)"
timeout 120 "$build/ranks_test_cuda"
timeout 300 compute-sanitizer --tool memcheck --error-exitcode 1 "$build/ranks_test_cuda" 1

# Some tests run NCCL beside our kernels, and on one GPU all blocks of both must fit together.
export NCCL_MAX_CTAS=2
launch() {
  timeout 600 jax-rocm-ar launch --share-gpu -n "$@"
}
for processes in 2 4 8; do
  for graphs in "" --xla_gpu_enable_command_buffer=; do
    XLA_FLAGS=$graphs launch "$processes" -m pytest -q -p no:cacheprovider tests/spmd
  done
done
for processes in 3 6; do
  launch "$processes" -m pytest -q -p no:cacheprovider tests/optim/test_options.py
done
launch 8 -m jax_rocm_ar doctor
launch 8 -m jax_rocm_ar soak
# Last, since it kills a client of MPS.
pytest -q tests/test_processes.py -k "queued_work or ctrl_c or killed"
