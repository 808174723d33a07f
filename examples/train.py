"""Data-parallel training of a small Flax NNX transformer, with checkpoints.

The model learns to sort digits. Run it again with the same --checkpoints and more --steps, on any
number of devices, and it goes on where it stopped. Needs the `train` extra.

    python examples/train.py --checkpoints /tmp/sorter --devices 4 --steps 100
    python examples/train.py --checkpoints /tmp/sorter --devices 3 --steps 300
"""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from rich.console import Console
from rich.progress import track

import jax_rocm_ar as jra

DIGITS, LENGTH, WIDTH, HEADS, LAYERS = 10, 8, 32, 4, 2
BATCH = 48  # over all devices
OPTIMIZERS = {"adam": jra.optim.distributed_adam, "lamb": jra.optim.distributed_lamb}


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.digits = nnx.Embed(DIGITS, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(LAYERS)))
        self.head = nnx.Linear(WIDTH, DIGITS, rngs=rngs)

    def __call__(self, digits: jax.Array) -> jax.Array:
        return self.head(self.blocks(self.digits(digits) + self.positions(jnp.arange(LENGTH))))


def batch_of(step: int, mesh: Mesh) -> jax.Array:
    """It depends on the step alone, so a resumed run sees what an unbroken one would."""
    digits = np.random.default_rng(step).integers(DIGITS, size=(BATCH, LENGTH), dtype=np.int32)
    sharding = NamedSharding(mesh, P("data"))
    return jax.make_array_from_callback(digits.shape, sharding, digits.__getitem__)


def make_train_step(
    graph: Any, optimizer: jra.optim.DistributedOptimizer, state_specs: Any, mesh: Mesh
) -> Any:
    def loss_of(params: Any, digits: jax.Array) -> jax.Array:
        # This device's own loss. The optimizer averages over the devices, so a pmean here would
        # divide the gradients by their number twice.
        logits = nnx.merge(graph, params)(digits)
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.sort(digits)).mean()

    @jax.jit(donate_argnums=(0, 1))
    @jax.shard_map(
        mesh=mesh, in_specs=(P(), state_specs, P("data")), out_specs=(P(), state_specs, P())
    )
    def train_step(params: Any, state: Any, digits: jax.Array) -> Any:
        # Without the cast, JAX would sum the gradients over the devices by itself.
        own = jax.lax.pcast(params, "data", to="varying")
        loss, grads = jax.value_and_grad(loss_of)(own, digits)
        params, state = optimizer.step(grads, state, params)
        return params, state, jra.pmean(loss, "data")

    return train_step


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=300, help="in all, with those of earlier runs")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adam")
    parser.add_argument("--checkpoints", type=Path, help="the folder to save to and resume from")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    sizes = [n for n in range(1, BATCH + 1) if BATCH % n == 0]
    parser.add_argument("--devices", type=int, choices=sizes, help="default: all GPUs, or 2 CPUs")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.save_every) < 1:
        parser.error("--steps and --save-every must be 1 or more")
    if not jax.distributed.is_initialized():
        jax.config.update("jax_num_cpu_devices", arguments.devices or 2)
    count = arguments.devices = arguments.devices or jax.device_count()
    if count not in sizes or count > jax.device_count():
        parser.error(f"--devices must divide {BATCH}, and there are {jax.device_count()}")
    if count < jax.device_count() and jax.process_count() > 1:
        parser.error("with several processes all devices take part; leave out --devices")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    console = Console(quiet=jax.process_index() > 0, markup=False, highlight=False, soft_wrap=True)
    mesh = Mesh(np.array(jax.devices()[: arguments.devices]), ("data",))
    optimizer = OPTIMIZERS[arguments.optimizer](
        optax.warmup_cosine_decay_schedule(1e-3, 1e-2, 20, 1000, end_value=1e-4),
        "data",
        weight_decay=0.01,
        mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params),
        max_grad_norm=1.0,
    )

    graph, shapes = nnx.split(nnx.eval_shape(lambda: Transformer(nnx.Rngs(0))))
    state, done = None, 0
    if arguments.checkpoints:
        with contextlib.suppress(FileNotFoundError):
            params, state, done = optimizer.restore(arguments.checkpoints, shapes, mesh=mesh)
            console.print(f"Resumed after step {done}, on {mesh.size} devices.")
    if state is None:
        everywhere = NamedSharding(mesh, P())
        params = jax.jit(lambda: nnx.state(Transformer(nnx.Rngs(0))), out_shardings=everywhere)()
        state = optimizer.init(params)

    train_step = make_train_step(graph, optimizer, optimizer.partition_specs(state), mesh)
    for step in track(range(done + 1, arguments.steps + 1), "Training", console=console):
        params, state, loss = train_step(params, state, batch_of(step, mesh))
        loss = float(loss)
        if step == 1 or step % arguments.save_every == 0 or step == arguments.steps:
            console.print(f"step {step}: loss {loss:.4f}")
            if arguments.checkpoints:
                optimizer.save(arguments.checkpoints, step, state, params)
    jra.check()


if __name__ == "__main__":
    main()
