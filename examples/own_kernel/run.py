"""Builds add_neighbour.cc against the installed package, and runs it on a symmetric buffer.

    python examples/own_kernel/run.py                       # all GPUs, or 4 CPU devices
    jax-rocm-ar launch -n 8 examples/own_kernel/run.py      # one process for each GPU

It needs c++, nvcc or hipcc on PATH, for the CPU, NVIDIA or AMD.
"""

import contextlib
import ctypes
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_rocm_ar as jra

COLUMNS, STEPS = 1000, 100
COMPILERS = {
    "cpu": ["c++", "-fPIC"],
    "CUDA": ["nvcc", "-x", "cu", "-arch=native", "-Xcompiler", "-fPIC"],
    "ROCM": ["hipcc", "-x", "hip", "-fPIC"],
}


def build_and_register() -> None:
    device = jax.local_devices()[0]
    is_amd = "rocm" in device.client.platform_version.lower()
    platform = "cpu" if device.platform == "cpu" else "ROCM" if is_amd else "CUDA"
    source = Path(__file__).with_name("add_neighbour.cc")
    includes = ["-I", jra.symmetric.include_dir(), "-isystem", jax.ffi.include_dir()]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/add_neighbour.so"
        command = [*COMPILERS[platform], "-std=c++20", "-O2", "-shared", *includes, str(source)]
        subprocess.run([*command, "-o", path], check=True)
        handler = jax.ffi.pycapsule(ctypes.CDLL(path).add_neighbour)
    jax.ffi.register_ffi_target("add_neighbour", handler, platform=platform)


def add_neighbour(inbox: jra.symmetric.Buffer, x: jax.Array) -> jax.Array:
    kernel = jax.ffi.ffi_call("add_neighbour", jax.ShapeDtypeStruct(x.shape, x.dtype))
    return inbox.call(lambda table: kernel(table, x), "ring")


def main() -> None:
    with contextlib.suppress(RuntimeError):  # Under `launch`, the devices are already chosen.
        jax.config.update("jax_num_cpu_devices", 4)
    build_and_register()
    mesh = Mesh(np.array(jax.devices()), ("ring",))
    inbox = jra.symmetric.empty(COLUMNS, jnp.float32, name="inbox", signals=2)

    def step(_, x):
        return (add_neighbour(inbox, x) + jra.pmax(x, "ring")) % 101

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("ring"), out_specs=P("ring"), check_vma=False)
    def program(x):
        return lax.fori_loop(0, STEPS, step, x)

    expected = np.random.default_rng(0).integers(101, size=(mesh.size, COLUMNS)).astype(np.float32)
    by_rank = NamedSharding(mesh, P("ring"))
    result = program(jax.make_array_from_callback(expected.shape, by_rank, expected.__getitem__))
    for _ in range(STEPS):
        expected = (expected + np.roll(expected, 1, axis=0) + expected.max(0)) % 101
    for part in result.addressable_shards:
        np.testing.assert_array_equal(part.data, expected[part.index])
    jra.check()
    if jax.process_index() == 0:
        print(f"{STEPS} steps on {mesh.size} ranks of {jax.devices()[0].device_kind} are exact.")


if __name__ == "__main__":
    main()
