"""Whole programs for programs.py, each as its users would write it without us.

A workload makes its arrays with `draw`, and returns a step and that step's arguments. The step
takes its first argument by donation and returns the next. Values stay bounded however long it runs.
"""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.sharding import Mesh, NamedSharding

from jax_rocm_ar.cli._ranks import AXIS

Workload = tuple[Callable[..., Any], tuple[Any, ...]]
WHOLE, ROWS, COLUMNS = P(), P(AXIS), P(None, AXIS)


@functools.cache
def _drawer(sharding: NamedSharding, shape: tuple[int, ...], dtype: Any) -> Any:
    def normal(seed: int, scale: float) -> jax.Array:
        return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)

    return jax.jit(normal, out_shardings=sharding)


def draw(mesh: Mesh, name: object, shape: Any, spec: P, dtype: Any = "float32") -> jax.Array:
    """A matrix that multiplies from the right keeps the size of its input."""
    scale = shape[-2] ** -0.5 if len(shape) > 1 else 1.0
    seed = zlib.crc32(repr(name).encode()) >> 1
    return _drawer(NamedSharding(mesh, spec), shape, dtype)(seed, scale)


def _placed(mesh: Mesh, x: Any, spec: P) -> Any:
    return lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def _by_hand(mesh: Mesh, body: Any, *specs: P) -> Any:
    return jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False)


def _norm(x: jax.Array, weight: Any = 1) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5) * weight).astype(
        x.dtype
    )


def tensor_parallel(mesh: Mesh, tokens: int, hidden: int = 512) -> Workload:
    """Eight transformer layers, whose tokens attend to each other."""
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    shapes = {
        "qkv": ((hidden, 3 * hidden), COLUMNS),
        "out": ((hidden, hidden), ROWS),
        "up": ((hidden, 2 * hidden), COLUMNS),
        "down": ((2 * hidden, hidden), ROWS),
        "first": ((hidden,), WHOLE),
        "second": ((hidden,), WHOLE),
    }
    layers = [{k: draw(mesh, (k, n), *v, dtype) for k, v in shapes.items()} for n in range(8)]

    def step(x: jax.Array, layers: Any) -> jax.Array:
        for layer in layers:
            qkv = (_norm(x, layer["first"]) @ layer["qkv"]).reshape(tokens, 8, 3, -1)
            q, k, v = (qkv[:, :, index] for index in range(3))
            shares = jax.nn.softmax(jnp.einsum("thd,shd->hts", q, k) / 8)
            x += jnp.einsum("hts,shd->thd", shares, v).reshape(tokens, -1) @ layer["out"]
            x += jax.nn.silu(_norm(x, layer["second"]) @ layer["up"]) @ layer["down"]
        return _norm(x)

    return step, (draw(mesh, "x", (tokens, hidden), WHOLE, dtype), layers)


def training(
    mesh: Mesh, depth: int, width: int, rows: int, specs: tuple[P, P], data: P, parts: int = 1
) -> Workload:
    """A step of SGD. The layers' matrices take the two `specs` in turn. A rank has `rows` rows."""
    layers = [
        (draw(mesh, n, (width, width), specs[n % 2]), draw(mesh, ("b", n), (width,), WHOLE) / 8)
        for n in range(depth)
    ]

    def loss(layers: Any, x: jax.Array) -> jax.Array:
        for w, b in layers:
            x = _placed(mesh, jnp.tanh(x @ w + b), data) if data != WHOLE else jnp.tanh(x @ w + b)
        return jnp.mean((x - 0.5) ** 2)

    def step(layers: Any, batches: jax.Array) -> Any:
        def accumulate(total: Any, x: jax.Array) -> Any:
            return jax.tree.map(jnp.add, total, jax.grad(loss)(layers, x)), None

        gradients = lax.scan(accumulate, jax.tree.map(jnp.zeros_like, layers), batches)[0]
        return jax.tree.map(lambda w, g: w - 1e-3 * g, layers, gradients)

    return step, (layers, draw(mesh, "x", (parts, rows * mesh.size, width), P(None, *data)))


def pipeline(mesh: Mesh, width: int = 256) -> Workload:
    """A layer on each rank, through which 16 small batches pass."""
    onwards = [(rank, (rank + 1) % mesh.size) for rank in range(mesh.size)]

    def body(batches: jax.Array, w: jax.Array) -> jax.Array:
        def tick(held: jax.Array, fresh: jax.Array) -> Any:
            y = jnp.tanh(jnp.where(lax.axis_index(AXIS) == 0, fresh, held) @ w[0] + 0.1)
            return lax.ppermute(y, AXIS, onwards), y

        return lax.scan(tick, batches[0], batches)[1]

    batches = draw(mesh, "x", (16 * mesh.size, 8, width), ROWS)
    return _by_hand(mesh, body, ROWS, ROWS), (
        batches,
        draw(mesh, "w", (mesh.size, width, width), ROWS),
    )


def stencil(mesh: Mesh) -> Workload:
    """Twenty steps of diffusion on a ring. XLA inserts the exchange of halos."""

    def step(u: jax.Array, source: jax.Array) -> jax.Array:
        def diffuse(_: Any, u: jax.Array) -> jax.Array:
            return sum(jnp.roll(u, by, axis) for by in (1, -1) for axis in (0, 1)) / 5 + source

        return lax.fori_loop(0, 20, diffuse, u)

    return step, tuple(draw(mesh, name, (64 * mesh.size, 512), ROWS) for name in "us")


def fft(mesh: Mesh, size: int = 256) -> Workload:
    """A two-dimensional transform and its inverse, with a transposition between the dimensions."""

    def body(x: jax.Array) -> jax.Array:
        columns = lax.all_to_all(jnp.fft.fft(x, axis=1), AXIS, 1, 0, tiled=True)
        columns = jnp.fft.ifft(jnp.conj(jnp.fft.fft(columns, axis=0)), axis=0)
        return jnp.fft.ifft(lax.all_to_all(columns, AXIS, 0, 1, tiled=True), axis=1).real

    return _by_hand(mesh, body, ROWS), (draw(mesh, "x", (size, size), ROWS),)


def sort(mesh: Mesh) -> Workload:
    """Neighbours merge their sorted runs in turn, until all keys are in order."""
    ranks = range(mesh.size)

    def body(keys: jax.Array) -> jax.Array:
        keys, rank = jnp.sort(-keys), lax.axis_index(AXIS)
        for phase in ranks:
            partners = [r + (1 if (r + phase) % 2 == 0 else -1) for r in ranks]
            partners = [p if p in ranks else r for r, p in enumerate(partners)]
            theirs = lax.ppermute(keys, AXIS, list(enumerate(partners)))
            low, high = jnp.split(jnp.sort(jnp.concatenate([keys, theirs])), 2)
            partner = jnp.array(partners)[rank]
            keys = jnp.where(partner == rank, keys, jnp.where(rank < partner, low, high))
        return keys

    return _by_hand(mesh, body, ROWS), (draw(mesh, "keys", (1024 * mesh.size,), ROWS),)


def conjugate_gradients(mesh: Mesh) -> Workload:
    """Twenty iterations on a tridiagonal system, each with scalar sums and halos."""

    def step(x: jax.Array, b: jax.Array) -> jax.Array:
        def apply(v: jax.Array) -> jax.Array:
            return 2.01 * v - jnp.roll(v, 1) - jnp.roll(v, -1)

        return jax.scipy.sparse.linalg.cg(apply, b + x / 200, tol=0, maxiter=20)[0]

    return step, tuple(draw(mesh, name, (4096 * mesh.size,), ROWS) for name in "xb")


def experts(mesh: Mesh, hidden: int = 256) -> Workload:
    """Four layers in which every rank sends 16 tokens to each rank's expert, and gets them back."""

    def body(x: jax.Array, matrices: jax.Array) -> jax.Array:
        for w in matrices[0]:
            routed = lax.all_to_all(x, AXIS, 0, 0, tiled=True)
            x = _norm(x + lax.all_to_all(jnp.tanh(routed @ w), AXIS, 0, 0, tiled=True))
        return x

    x = draw(mesh, "x", (16 * mesh.size**2, hidden), ROWS)
    return _by_hand(mesh, body, ROWS, ROWS), (
        x,
        draw(mesh, "w", (mesh.size, 4, hidden, hidden), ROWS),
    )


def tree_sum(mesh: Mesh, psum: Any = lax.psum, *, averages: bool = False) -> Workload:
    """Ten sums of 300 leaves of 4 KiB. Unless it `averages`, they overflow, which costs no time."""

    def body(leaves: Any, share: jax.Array) -> Any:
        def step(_: Any, leaves: Any) -> Any:
            return [leaf * share if averages else leaf for leaf in psum(leaves, AXIS)]

        return lax.fori_loop(0, 10, step, leaves)

    leaves = [draw(mesh, n, (1024 * mesh.size,), ROWS) for n in range(300)]
    share = 0 * draw(mesh, "share", (mesh.size,), ROWS) + 1 / mesh.size
    return _by_hand(mesh, body, ROWS, ROWS), (leaves, share)


_data_parallel = functools.partial(training, specs=(WHOLE, WHOLE), data=ROWS)
WORKLOADS: dict[str, Callable[[Mesh], Workload]] = {
    "decode, 1 token": functools.partial(tensor_parallel, tokens=1),
    "decode, 16 tokens": functools.partial(tensor_parallel, tokens=16),
    "prefill, 256 tokens": functools.partial(tensor_parallel, tokens=256),
    "data parallel, 100 small layers": functools.partial(
        _data_parallel, depth=100, width=128, rows=32
    ),
    "data parallel, 4 wide layers": functools.partial(
        _data_parallel, depth=4, width=1024, rows=128
    ),
    "data parallel, 8 accumulations": functools.partial(
        _data_parallel, depth=8, width=128, rows=32, parts=8
    ),
    "FSDP": functools.partial(
        training, depth=12, width=256, rows=64, specs=(ROWS, ROWS), data=ROWS
    ),
    "tensor-parallel training": functools.partial(
        training, depth=12, width=512, rows=8, specs=(COLUMNS, ROWS), data=WHOLE
    ),
    "pipeline": pipeline,
    "stencil": stencil,
    "FFT": fft,
    "sort": sort,
    "conjugate gradients": conjugate_gradients,
    "experts": experts,
    "sum of a tree": tree_sum,
    "mean of a tree": functools.partial(tree_sum, averages=True),
}
