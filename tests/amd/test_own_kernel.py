"""examples/own_kernel, compiled as HIP against the public header and run in the interpreter."""

import ctypes
import itertools
import re
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from support import Ranks, local, small_integers

import jax_rocm_ar as jra
from amd.machine_code import rules
from amd.machine_code.kernels import read_kernels
from amd.stand_in import build
from amd.test_stand_in import Dim3

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/own_kernel/add_neighbour.cc"
COLUMNS, STEPS = 1000, 5


def compile_as_hip(toolchain, include_dir, source, *options):
    compiler = [toolchain / "bin/clang++-22", "-x", "hip", "-std=c++20", "-O2"]
    includes = ["-I", include_dir, "-isystem", jax.ffi.include_dir()]
    subprocess.run([*compiler, *includes, *options, source], check=True, timeout=200)


@pytest.fixture(scope="module")
def example(toolchain, llvm_tools, hip_extension, tmp_path_factory):
    """Its kernel, for each architecture."""
    binary = tmp_path_factory.mktemp("own_kernel") / "add_neighbour.o"
    targets = [f"--offload-arch={architecture}" for architecture in rules.ARCHITECTURES]
    compile_as_hip(toolchain, jra.symmetric.include_dir(), EXAMPLE, *targets, "-c", "-o", binary)
    return {kernel.architecture: kernel for kernel in read_kernels(binary, llvm_tools)}


def test_it_compiles_against_the_headers_that_the_wheel_installs(toolchain, cmake, tmp_path):
    """In a source tree, `include_dir` may hold every header."""
    [rule] = re.findall(
        r"install\(DIRECTORY .*?\)$", (ROOT / "CMakeLists.txt").read_text(), re.S | re.M
    )
    shutil.copytree(ROOT / "xla_ffi", tmp_path / "xla_ffi")
    (tmp_path / "install.cmake").write_text(rule.replace("install(DIRECTORY", "file(COPY"))
    subprocess.run([cmake, "-P", "install.cmake"], cwd=tmp_path, check=True, timeout=60)
    installed = tmp_path / "jax_rocm_ar/_src/lib/include"
    assert not (installed / "protocol/channels.h").exists()
    compile_as_hip(toolchain, installed, EXAMPLE, "--offload-arch=gfx942", "-fsyntax-only")


def launch(hip, entry, device, *arrays):
    """As the example's handler does, which needs one of XLA's streams."""
    values = [*(ctypes.c_void_p(array.ctypes.data) for array in arrays), ctypes.c_size_t(COLUMNS)]
    arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    grid = (Dim3(1, 1, 1), Dim3(256, 1, 1))
    assert hip.api.hipSetDevice(device) == 0
    assert hip.api.hipFuncGetAttributes(ctypes.create_string_buffer(256), entry) == 0
    assert hip.api.hipLaunchKernel(entry, *grid, arguments, ctypes.c_size_t(0), None) == 0


def add_neighbours(hip, symbol):
    jra.init(timeout=100)
    ranks, entry = Ranks(jax.devices()), ctypes.c_void_p(1)
    getattr(hip.api, "__hipRegisterFunction")(entry, entry, None, symbol.encode(), *[None] * 6)
    inbox = jra.symmetric.empty(COLUMNS, "float32", name="inbox", signals=2)
    steps = np.stack([small_integers((ranks.count, COLUMNS))] * (STEPS + 1))
    tables = local(ranks.run(lambda _: inbox.call(lambda table: table, "x"), steps[0]))

    def run(devices, count):
        for step in range(count):
            for device in devices:
                launch(hip, entry, device, tables[device], *steps[step : step + 2, device])
        for device in devices:
            hip.api.hipSetDevice(device)
            assert hip.api.hipStreamSynchronize(None) == 0

    run(range(ranks.count), STEPS)
    for before, after in itertools.pairwise(steps):
        np.testing.assert_array_equal(after, before + np.roll(before, 1, axis=0))
    jra.check()

    jra.init(timeout=0.2)
    run([1], 1)
    assert np.isnan(steps[1, 1]).all()
    with pytest.raises(jra.CollectiveError, match=r"on rank 1 .* waited 0.2 s for its signal"):
        jra.check()


@pytest.mark.parametrize("architecture", rules.ARCHITECTURES)
def test_it_is_exact_and_its_wait_times_out(host, kernels, example, tmp_path, architecture):
    ours = [kernel for kernel in kernels if kernel.architecture == architecture]
    listings = build.write_listings([*ours, example[architecture]], tmp_path)
    three = host([[0, 1, 2]], architecture=architecture, listings=listings)
    three.run(add_neighbours, example[architecture].symbol)
