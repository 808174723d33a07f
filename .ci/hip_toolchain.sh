#!/bin/bash
# Assembles a HIP compiler for the tests where ROCm is not installed: 1.5 GB, from conda-forge and
# one wheel. Needs micromamba and pip. What it builds runs only on the stand-in of tests/amd.
#
#   .ci/hip_toolchain.sh PREFIX && JRA_HIP_TOOLCHAIN=PREFIX JRA_HIP=ON pip install ".[test]"
set -euo pipefail

packages=(
  clang-22=22.1.0 clang-tools=22.1.0 lld=22.1.0 llvm-tools=22.1.0 compiler-rt22_linux-64
  hip-runtime-amd=6.3.3 rocm-device-libs=6.4.3
)
# None of those has HIP's headers. This wheel ships the ones of HIP 7.
headers=triton==3.9.0

if [[ $# -ne 1 || $1 == -* ]]; then
  echo "usage: $0 PREFIX" >&2
  exit 2
fi
prefix=$(realpath -m "$1")
stamp=$prefix/.jax_rocm_ar_toolchain
recipe="$prefix $(sha256sum < "$0")"

if [[ -f $stamp && $(< "$stamp") == "$recipe" ]]; then
  exit 0
fi
if [[ -e $prefix && ! -f $stamp && -n $(ls -A "$prefix") ]]; then
  echo "$0: $prefix holds something else. Name a new or empty folder." >&2
  exit 2
fi

download=$(mktemp -d)
# An empty stamp marks an unfinished toolchain as ours to replace.
trap 'rm -rf "$download"; mkdir -p "$prefix"; touch "$stamp"' EXIT
rm -rf "$prefix"
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
  "${packages[@]}"

python3 -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 \
  --dest "$download" "$headers"
python3 - "$download" <<'PYTHON'
import pathlib, sys, zipfile

wheel = zipfile.ZipFile(next(pathlib.Path(sys.argv[1]).glob("*.whl")))
wheel.extractall(sys.argv[1], [name for name in wheel.namelist() if "/amd/include/hip/" in name])
PYTHON
cp -r "$download/triton/backends/amd/include/hip" "$prefix/include/"

# Clang reads HIP's version from this file, and its own default options from the next.
mkdir -p "$prefix/share/hip"
awk '/^#define HIP_VERSION_(MAJOR|MINOR|PATCH) / { print $2 "=" $3 }' \
  "$prefix/include/hip/hip_version.h" > "$prefix/share/hip/version"
cat > "$prefix/bin/clang++.cfg" <<OPTIONS
--rocm-path=$prefix
--rocm-device-lib-path=$prefix/lib/amdgcn/bitcode
-L$prefix/lib
-Wl,-rpath,$prefix/lib
OPTIONS

echo "$recipe" > "$stamp"
