"""Heat spreading on a torus, with the grid's rows split among the ranks.

    python examples/halo.py                       # all GPUs, or 4 CPU devices
    jax-rocm-ar launch -n 8 examples/halo.py      # one process for each GPU

In every step a rank puts its first and last row into its neighbours' symmetric buffers, with a
signal. It waits only for those two neighbours: there is no barrier.
"""

import argparse
import contextlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_rocm_ar as jra


def allocate_halos(columns: int) -> jra.symmetric.Buffer:
    """A neighbour can be one step ahead, so even and odd steps have their own rows and signal."""
    return jra.symmetric.empty((4, columns), jnp.float32, name="halos", signals=2)


def exchange(halos, axis_name, parity: int, first_row, last_row):
    """Returns the row above this rank's first, and the row below its last."""
    rank, ranks = lax.axis_index(axis_name), lax.axis_size(axis_name)
    above, below = (rank - 1) % ranks, (rank + 1) % ranks
    halos.put(last_row, axis_name, peer=below, at=2 * parity, signal=parity)
    halos.put(first_row, axis_name, peer=above, at=2 * parity + 1, signal=parity)
    return halos.read(at=2 * parity, rows=2, signal=parity, count=2)


def relax(heat, row_above, row_below):
    padded = jnp.concatenate([row_above[None], heat, row_below[None]])
    return (
        (padded[:-2] + padded[2:]) + (jnp.roll(heat, 1, 1) + jnp.roll(heat, -1, 1))
    ) / 8 + heat / 2


def solve(halos, heat, steps: int):
    """One rank's part."""

    def two_steps(_, heat):
        for parity in (0, 1):
            heat = relax(heat, *exchange(halos, "rows", parity, heat[0], heat[-1]))
        return heat

    return lax.fori_loop(0, steps // 2, two_steps, heat)


def solve_on_one_device(heat, steps: int):
    return lax.fori_loop(0, steps, lambda _, heat: relax(heat, heat[-1], heat[0]), heat)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=16, help="on each rank")
    parser.add_argument("--columns", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=200, help="an even number")
    parser.add_argument("--cpu-devices", type=int, default=4, help="used if there is no GPU")
    arguments = parser.parse_args()
    if min(vars(arguments).values()) < 1 or arguments.steps % 2:
        parser.error("every number must be at least 1, and --steps even")
    with contextlib.suppress(RuntimeError):  # Under `launch`, the devices are already chosen.
        jax.config.update("jax_num_cpu_devices", arguments.cpu_devices)

    mesh = Mesh(np.array(jax.devices()), ("rows",))
    shape = (mesh.size * arguments.rows, arguments.columns)
    start = np.random.default_rng(0).random(shape, np.float32)
    halos = allocate_halos(arguments.columns)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))
    def program(halos, heat):
        return solve(halos, heat, arguments.steps)

    by_rows = NamedSharding(mesh, P("rows"))
    heat = program(halos, jax.make_array_from_callback(shape, by_rows, start.__getitem__))
    expected = np.asarray(jax.jit(solve_on_one_device, static_argnums=1)(start, arguments.steps))
    error = max(np.abs(part.data - expected[part.index]).max() for part in heat.addressable_shards)
    jra.check()
    halos.free()

    if not error <= 1e-6:
        print(f"The result differs from one device's by {error}.", file=sys.stderr)
        return 1
    if jax.process_index() == 0:
        print(f"{mesh.size} ranks on {jax.devices()[0].device_kind}, {arguments.steps} steps")
        print(f"The spread of the heat fell from {start.std():.4f} to {expected.std():.4f}.")
        print(f"The result equals that of one device, to {error:.0e}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
