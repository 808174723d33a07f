"""A transformer's decode loop, tensor-parallel, with jax_rocm_ar and with jax.lax.

    python examples/tensor_parallel.py                       # all GPUs, or 2 CPU devices
    jax-rocm-ar launch -n 8 examples/tensor_parallel.py      # one process for each GPU

Each rank holds some attention heads, some of the MLP and some of the vocabulary. A token costs two
all-reduces a layer and one all-gather, and the two versions differ only in whose they are.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_rocm_ar as jra

HEAD_SIZE = 32
# Each rank's share, so that the model splits among any number of them.
HEADS, MLP_WIDTH, VOCABULARY = 1, 64, 128


def make_weights(mesh: Mesh, layers: int, hidden: int) -> tuple[dict, dict]:
    """The weights, and how each is split."""
    rng = np.random.default_rng(0)
    heads, width, words = (mesh.size * share for share in (HEADS, MLP_WIDTH, VOCABULARY))

    def draw(shape: tuple[int, ...], fan_in: int, spec: P) -> jax.Array:
        values = (rng.normal(size=shape) / np.sqrt(fan_in)).astype(np.float32)
        return jax.make_array_from_callback(shape, NamedSharding(mesh, spec), values.__getitem__)

    weights = {
        "embedding": draw((words, hidden), 1, P()),
        "layers": [
            {
                "qkv": draw((hidden, heads * 3 * HEAD_SIZE), hidden, P(None, "tp")),
                "out": draw((heads * HEAD_SIZE, hidden), heads * HEAD_SIZE, P("tp")),
                "up": draw((hidden, width), hidden, P(None, "tp")),
                "down": draw((width, hidden), width, P("tp")),
            }
            for _ in range(layers)
        ],
        "unembedding": draw((hidden, words), hidden, P(None, "tp")),
    }
    return weights, jax.tree.map(lambda weight: weight.sharding.spec, weights)


def rms_norm(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x) + 1e-6)


def attend(qkv: jax.Array, cache: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns this rank's heads for one token, and the cache with that token's keys and values."""
    qkv = qkv.reshape(HEADS, 3, HEAD_SIZE)
    cache = cache.at[position].set(qkv[:, 1:])
    scores = jnp.sum(qkv[:, 0] * cache[:, :, 0], axis=-1, keepdims=True) / HEAD_SIZE**0.5
    seen = (jnp.arange(len(cache)) <= position)[:, None, None]
    shares = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf), axis=0)
    return jnp.sum(shares * cache[:, :, 1], axis=0).reshape(-1), cache


def decode(collectives, tokens: int, weights: dict) -> jax.Array:
    """Runs on each rank. `collectives` is jax_rocm_ar or jax.lax."""

    def step(carry: tuple, position: jax.Array) -> tuple[tuple, jax.Array]:
        token, caches = carry
        hidden = weights["embedding"].shape[1]
        x = weights["embedding"][token] + jnp.sin(position * jnp.arange(hidden))
        new_caches = []
        for layer, cache in zip(weights["layers"], caches, strict=True):
            heads, cache = attend(rms_norm(x) @ layer["qkv"], cache, position)
            new_caches.append(cache)
            x += collectives.psum(heads @ layer["out"], "tp")
            x += collectives.psum(jax.nn.gelu(rms_norm(x) @ layer["up"]) @ layer["down"], "tp")
        logits = rms_norm(x) @ weights["unembedding"]
        token = jnp.argmax(collectives.all_gather(logits, "tp", tiled=True, to="invarying"))
        return (token, new_caches), token

    empty = lax.pcast(jnp.zeros((tokens, HEADS, 2, HEAD_SIZE)), "tp", to="varying")
    return lax.scan(step, (jnp.int32(1), [empty] * len(weights["layers"])), jnp.arange(tokens))[1]


def seconds_for(program: jax.stages.Wrapped, weights: dict) -> float:
    start = time.perf_counter()
    program(weights).block_until_ready()
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--cpu-devices", type=int, default=2, help="used if there is no GPU")
    arguments = parser.parse_args()
    if min(vars(arguments).values()) < 1:
        parser.error("every number must be at least 1")
    with contextlib.suppress(RuntimeError):  # Under `launch`, the devices are already chosen.
        jax.config.update("jax_num_cpu_devices", arguments.cpu_devices)
    # Rounding to TF32 could turn a last-bit difference between two sums into another token.
    jax.config.update("jax_default_matmul_precision", "highest")

    mesh = Mesh(np.array(jax.devices()), ("tp",))
    weights, specs = make_weights(mesh, arguments.layers, arguments.hidden)
    programs = {
        library.__name__: jax.jit(
            jax.shard_map(
                functools.partial(decode, library, arguments.tokens),
                mesh=mesh,
                in_specs=(specs,),
                out_specs=P(),
            )
        )
        for library in (lax, jra)
    }
    theirs, ours = (np.asarray(program(weights)) for program in programs.values())
    samples = [[seconds_for(program, weights) for program in programs.values()] for _ in range(9)]
    speeds = [arguments.tokens / statistics.median(times) for times in zip(*samples, strict=True)]
    jra.check()
    records = jra.explain(programs[jra.__name__], weights)

    if jax.process_index() == 0:
        on_kernels = sum(record.algorithm != "jax.lax" for record in records)
        print(f"{mesh.size} ranks on {jax.devices()[0].device_kind}")
        print(f"{on_kernels} of a token's {len(records)} collectives run on our kernels")
        print(f"tokens: {' '.join(map(str, ours[:12]))} ...")
        for name, speed in zip(programs, speeds, strict=True):
            print(f"{name:12} {speed:8.0f} tokens/s  {speed / speeds[0]:.2f}x")
    if not np.array_equal(ours, theirs):
        print(f"The tokens differ from those of jax.lax:\n{ours}\n{theirs}", file=sys.stderr)
        return 1
    if jax.process_index() == 0:
        print(f"All {len(ours)} tokens equal those of jax.lax.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
