#!/bin/bash
# Measures tables of docs/performance.md again. Then `python benchmarks/report.py` writes them.
# Usage: benchmarks/measure.sh TABLE...    All but `cpu` put their ranks on one NVIDIA GPU, and need
# NCCL 2.32 in LD_PRELOAD. The tables of kernels need the programs that the page says how to build.
set -euo pipefail
cd "$(dirname "$0")/.."
to=$PWD/benchmarks/results
mkdir -p "$to"

devices() { NCCL_MAX_CTAS=${NCCL_MAX_CTAS:-16} timeout 400 tools/several_devices.sh "$1" python "${@:2}"; }
processes() { timeout 400 python -P -m jax_rocm_ar launch --share-gpu -n "$@"; }
bench=(-m jax_rocm_ar bench --ops psum --graphs both)

# Takes a table, a number of ranks and a command.
in_both_set_ups() {
  devices "${@:2}" --json "$to/$1.$2.json"
  processes "${@:2}" --json "$to/$1.processes.$2.json"
}

# Each of these takes a number of ranks.
one_process() { devices "$1" -P "${bench[@]}" --sizes 16K 1M --json "$to/one_process.$1.json"; }
between_processes() { processes "$1" "${bench[@]}" --sizes 16K 1M 8M --json "$to/processes.$1.json"; }
norm() { processes "$1" benchmarks/norm.py --json "$to/norm.$1.json"; }
ragged() { in_both_set_ups ragged "$1" benchmarks/experts.py --tokens; }
experts() { in_both_set_ups experts "$1" benchmarks/experts.py --rows; }
programs() { in_both_set_ups programs "$1" benchmarks/programs.py; }
halos() { processes "$1" benchmarks/symmetric.py --columns 1024 --sizes --json "$to/halos.$1.json"; }

symmetric_sums() {
  processes "$1" benchmarks/symmetric.py --columns --json "$to/symmetric_sums.$1.json"
}

optimizers() {
  NCCL_MAX_CTAS=$((128 / $1)) XLA_PYTHON_CLIENT_MEM_FRACTION=0.1 processes "$1" \
    benchmarks/optimizers.py --layers 4 --json "$to/optimizers.$1.json"
  (($1 == 4)) || return 0
  NCCL_MAX_CTAS=32 devices 4 benchmarks/optimizers.py --layers 4 --json "$to/optimizers.devices.4.json"
}

models() {
  in_both_set_ups models "$1" benchmarks/models.py
  XLA_FLAGS=--xla_gpu_enable_command_buffer= \
    in_both_set_ups models.no_graphs "$1" benchmarks/models.py
  (($1 == 4)) || return 0
  devices 4 benchmarks/models.py --shape llama-3-8b --json "$to/models.with_8b.4.json"
}

cpu() {
  export JAX_PLATFORMS=cpu
  python -P -m jax_rocm_ar bench --json "$to/cpu.1.json"
  python -P -m jax_rocm_ar launch -n 2 -m jax_rocm_ar bench --ops psum --json "$to/cpu.2.json"
  PJRT_NPROC=16 python -P -m jax_rocm_ar bench --ops psum --sizes 16K 128K 1M \
    --json "$to/cpu_spare_threads.1.json"
  python benchmarks/programs.py --json "$to/programs.cpu.json"
  python benchmarks/optimizers.py --parameters 1e7 --layers 4 --json "$to/optimizers.cpu.json"
  python benchmarks/experts.py --tokens --json "$to/ragged.cpu.json"
  python benchmarks/experts.py --rows --json "$to/experts.cpu.json"
}

for table; do
  case $table in
    cpu | cpu_spare_threads) (cpu) ;;
    compile_time) JAX_PLATFORMS=cpu python benchmarks/compile_time.py --json "$to/compile_time.cpu.json" ;;
    kernels | direct_kernels | symmetric_kernels) timeout 120 build/benchmarks/kernels --json "$to" ;;
    ragged_kernel) timeout 120 build/benchmarks/ragged "$to" ;;
    routing_kernels) timeout 120 build/benchmarks/routing "$to" ;;
    processes) for ranks in 2 4 8; do between_processes $ranks; done ;;
    one_process | norm | ragged | experts | halos | symmetric_sums | optimizers | models | programs)
      began=$(date +%s)
      for ranks in 2 4 8; do "$table" $ranks; done
      find "$to" -name "$table.*.json" ! -name '*.cpu.json' ! -newermt "@$began" -delete ;;
    *) echo "$0: no table '$table'; docs/performance.md names each beside its figures" >&2; exit 2 ;;
  esac
done
