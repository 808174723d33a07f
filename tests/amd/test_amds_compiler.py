"""The kernels as the LLVM of ROCm 7 and 10 compiles them. The front end is still upstream Clang."""

import concurrent.futures
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

from amd.cases import CASES, check
from amd.machine_code import amd_llvm, rules
from amd.machine_code.kernels import read_code_object
from amd.stand_in import build

pytestmark = [pytest.mark.timeout(900), pytest.mark.amd_llvm]

SOURCES = Path(__file__).parents[2] / "xla_ffi"
ARCHITECTURE = "gfx942"
# By ROCm, in the folders into which .ci/run installs the wheels.
LIBRARIES = {7: "7/rocm/llvm/librocmllvm.so", 10: "10/rocm/bindings/llvm/libLLVM.so"}
DTYPES = ("bfloat16", "float16", "float32")
MAIN_CASES = [case for case in CASES if not case.unaligned and case.ranks <= 4]


def run(*command):
    subprocess.run(command, check=True, timeout=600)


def for_each(function, items):
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(function, items))


@pytest.fixture(scope="module")
def unoptimised_ir(amd_llvm_folder, toolchain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ir")

    def emit(source):
        result = folder / f"{source.parent.name}_{source.stem}.ll"
        run(
            *(toolchain / "bin/clang++-22", "-x", "hip", "-std=c++20", "-O3", "-DNDEBUG"),
            *("-DJRA_PLATFORM_HIP", "-I", SOURCES, f"--offload-arch={ARCHITECTURE}"),
            *("--cuda-device-only", "-Xclang", "-disable-llvm-passes", "-emit-llvm", "-S"),
            *("-Wno-unused-command-line-argument", source, "-o", result),
        )
        return result

    return for_each(emit, [s for s in SOURCES.glob("kernels/*/*.cc") if s.parent.name != "host"])


@pytest.fixture(scope="module", params=LIBRARIES, ids="rocm{}".format)
def amds_kernels(request, amd_llvm_folder, unoptimised_ir, toolchain, llvm_tools):
    library = amd_llvm_folder / LIBRARIES[request.param]

    def compile_one(ir):
        code, linked = ir.with_suffix(".o"), ir.with_suffix(".hsaco")
        run(sys.executable, "-P", amd_llvm.__file__, library, ARCHITECTURE, ir, code)
        run(toolchain / "bin/ld.lld", "-shared", code, "-o", linked)
        return list(read_code_object(linked, ARCHITECTURE, llvm_tools))

    return [kernel for found in for_each(compile_one, unoptimised_ir) for kernel in found]


def test_every_kernel_obeys_every_rule(amds_kernels, kernels):
    built = {kernel.symbol for kernel in kernels if kernel.architecture == ARCHITECTURE}
    assert {kernel.symbol for kernel in amds_kernels} == built
    assert {k.name: found for k in amds_kernels if (found := rules.violations(k))} == {}


def test_main_kernels_are_exact(amds_kernels, host, tmp_path):
    four = host([[0, 1, 2, 3]], listings=build.write_listings(amds_kernels, tmp_path))
    for case in MAIN_CASES:
        four.run(check, [dataclasses.replace(case, dtype=dtype) for dtype in DTYPES], [1])
