#!/bin/bash
# The GPU tests, with all ranks on one NVIDIA GPU: as devices of one process, and as processes.
# Install the package first, and put NCCL 2.32 or later in LD_PRELOAD.
#
# Usage: tools/one_gpu_tests.sh [STEP...]    With no step it runs all; --list names them.
# Each ends within 8 minutes. JOBS is how many test processes share the GPU in a step.
set -euo pipefail
cd "$(dirname "$0")/.."
jobs=${JOBS:-4}
pytest=(-m pytest -q -p no:cacheprovider)
# A source folder, if it is the current one, must not hide the build.
export PYTHONSAFEPATH=1 PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$PWD/tests:$PWD/examples
# Some tests run NCCL beside our kernels, and on one GPU all blocks of both must fit together.
export NCCL_MAX_CTAS=2

devices() { tools/several_devices.sh "$1" python "${@:2}"; }
processes() { python -m jax_rocm_ar launch --share-gpu -n "$@"; }

# Each of these takes a number of ranks.
spmd_devices() {
  # The smaller groups have their turn in the steps with fewer devices.
  local -A sizes=([2]="" [4]="not 2ranks" [8]="not 2ranks and not 3ranks and not 4ranks")
  devices "$1" "${pytest[@]}" -n "$jobs" -k "${sizes[$1]}" tests/*/spmd
}
spmd_processes() { processes "$1" "${pytest[@]}" tests/*/spmd; }
optimizer_processes() { processes "$1" "${pytest[@]}" tests/optim/test_options.py; }

soak_devices() { devices "$1" -m jax_rocm_ar soak --seconds 30 --programs 4; }
soak_processes() { processes "$1" -m jax_rocm_ar soak; }
doctor_devices() { devices "$1" -m jax_rocm_ar doctor; }
doctor_processes() { processes "$1" -m jax_rocm_ar doctor; }

examples_devices() {
  devices "$1" examples/tensor_parallel.py
  devices "$1" examples/llama.py --seeded smollm2-135m --compare --tokens 16 --repeats 1
  devices "$1" examples/moe.py --seeded tiny --tokens 16
}

cold_starts() {
  seq 20 | xargs -P "$jobs" -I{} tools/several_devices.sh "$1" python examples/tensor_parallel.py
}

server_devices() {
  printf '%s\n' allocates_and_copies runs_new_shapes takes_turns \
    'compiles_products --lock' 'runs_on_one_device --lock' |
    xargs -P "$jobs" -L 1 tools/several_devices.sh "$1" python tests/scripts/server_life.py
}

native() {
  build=$(mktemp -d)
  trap 'rm -rf "$build"' EXIT
  cmake -S . -B "$build" -DJRA_PYTHON=OFF -DJRA_HIP=OFF -DJRA_CUDA=ON -DJRA_NATIVE_TESTS=ON \
    -DCMAKE_CUDA_ARCHITECTURES=native
  cmake --build "$build" --target ranks_test_cuda --parallel "$(nproc)"
  "$build/ranks_test_cuda"
  compute-sanitizer --tool memcheck --error-exitcode 1 "$build/ranks_test_cuda" 1
}

endings() { python "${pytest[@]}" tests/runtime/test_processes.py -k "queued_work or ctrl_c or killed"; }

# `endings` is last, since it kills a client of MPS.
steps=(
  native
  {spmd_devices,soak_devices,examples_devices,server_devices}:{2,4,8}:{graphs,no_graphs}
  cold_starts:8:{graphs,no_graphs} doctor_devices:8
  spmd_processes:{2,4,8}:{graphs,no_graphs}
  optimizer_processes:{3,6} doctor_processes:8 soak_processes:8
  endings
)

case ${1:-} in
  --list) printf '%s\n' "${steps[@]}" ;;
  --unbounded)
    IFS=: read -r name ranks graphs <<< "$2"
    [[ $graphs != no_graphs ]] || export XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_enable_command_buffer="
    # XLA's autotuner would take most of the time of their many programs. The other steps keep it.
    [[ $name != @(spmd|soak|optimizer)_* ]] || export XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_autotune_level=0"
    "$name" "$ranks"
    ;;
  *)
    (($#)) || set -- "${steps[@]}"
    for step; do
      [[ " ${steps[*]} " == *" $step "* ]] || { echo "$0: no step '$step'; see --list" >&2; exit 2; }
    done
    for step; do
      echo "== $step, after $SECONDS s"
      timeout --kill-after 10 470 tools/one_gpu_tests.sh --unbounded "$step"
    done
    echo "== passed, after $SECONDS s"
    ;;
esac
