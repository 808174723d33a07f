"""Seeded sharded programs give the same bits with and without accelerate.

Their values are small whole numbers, so a sum is exact in any order.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import assert_same_when_accelerated, mesh_of, place, put
from jax import lax
from jax.sharding import PartitionSpec as P
from support import small_integers

SIZE = 24
# Not 3 by 2: XLA's partitioner aborts on some changes of sharding there.
MESHES = [{"a": 2, "b": 4}, {"a": 3, "b": 1}, {"a": 2, "b": 2, "c": 2}, {"a": 2, "b": 2}]


class Generator:
    """Makes functions from one square matrix to another."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        axes = MESHES[seed % len(MESHES)]
        self.mesh = mesh_of(self.rng.permutation(8)[: np.prod([*axes.values()])], **axes)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def axes(self):
        return tuple(map(str, self.rng.permutation(self.mesh.axis_names)))

    def spec(self):
        axes = self.axes()
        first, second = sorted(self.rng.integers(len(axes) + 1, size=2))
        return axes[:first] or None, axes[first:second] or None

    def automatic(self):
        before, other, after = self.spec(), self.spec(), self.spec()
        shift, axis = int(self.rng.integers(1, SIZE)), self.pick(0, 1)
        function = self.pick(
            lambda x: x @ place(self.mesh, x.T % 3, *other),
            lambda x: x + x.sum(axis, keepdims=True),
            lambda x: x + x.max(axis, keepdims=True) * x.min(),
            lambda x: x + (x > 11).any(axis, keepdims=True) + (x > 0).all(axis, keepdims=True),
            lambda x: x + x.argmax(axis, keepdims=True).astype(x.dtype),
            lambda x: jnp.roll(x, shift, axis),
            lambda x: jnp.flip(x, axis).T,
        )
        return lambda x: place(self.mesh, function(place(self.mesh, x, *before)) % 13, *after)

    def manual(self):
        everything, axis = self.axes(), self.axes()[: self.pick(1, 2)]
        in_order = tuple(sorted(axis))  # ppermute insists
        n = int(np.prod([self.mesh.shape[name] for name in axis]))
        pairs = list(enumerate(map(int, self.rng.permutation(n))))[self.pick(0, 1) :]
        function = self.pick(
            lambda x: x + lax.psum(x, axis),
            lambda x: x + lax.all_gather(x, axis, axis=1)[:, -1],
            lambda x: x + jnp.tile(lax.psum_scatter(x, axis, scatter_dimension=1, tiled=True), n),
            lambda x: lax.all_to_all(x, axis, 1, 0, tiled=True).reshape(x.shape),
            lambda x: x + lax.ppermute(x.T, in_order, pairs).T,
        )
        spec = P(everything)
        return jax.shard_map(
            lambda x: function(x) % 13, mesh=self.mesh, in_specs=spec, out_specs=spec
        )

    def control_flow(self):
        # XLA wants the branches of a conditional to end in one sharding.
        spec, one, other = self.spec(), self.chain(1), self.chain(1)
        first, second = (lambda x, f=f: place(self.mesh, f(x), *spec) for f in (one, other))
        return self.pick(
            lambda x: lax.scan(lambda y, _: (second(first(y)), None), x, length=2)[0],
            lambda x: lax.cond(x.sum() % 2 == 0, first, second, x),
            lambda x: lax.fori_loop(0, 1 + x.sum().astype(int) % 2, lambda _, y: first(y), x),
        )

    def chain(self, length, *more):
        steps = [
            self.pick(self.automatic, self.automatic, self.manual, *more)() for _ in range(length)
        ]

        def run(x):
            for step in steps:
                x = step(x)
            return x

        return run


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_gives_the_same_bits(seed):
    generator = Generator(seed)
    branches = [generator.chain(3, generator.control_flow) for _ in range(2)]
    x = small_integers((SIZE, SIZE), generator.pick("float32", "int32"), seed)
    assert_same_when_accelerated(
        lambda x: [branch(x) for branch in branches], put(generator.mesh, x, *generator.spec())
    )


def test_24_independent_branches_some_inside_scans_give_the_same_bits():
    """XLA's CPU runtime starts such branches in a different order on each device."""
    mesh = mesh_of(x=4)

    def branch(number, x, w):
        def layer(y, _=None):
            # Odd branches gather, since XLA would combine all-reduces into one call.
            spec = ("x", None) if number % 2 else (None, "x")
            product = place(mesh, y, *spec) @ place(mesh, w, *spec[1:])
            return place(mesh, place(mesh, product % 7, *spec[:1]) + 1), None

        return lax.scan(layer, x, length=2)[0] if number % 3 == 0 else layer(x)[0]

    def f(xs, w):
        return [branch(number, x, w) for number, x in enumerate(xs)]

    xs = [put(mesh, small_integers((96 + 4 * seed, 96), seed=seed)) for seed in range(24)]
    w = put(mesh, small_integers((96, 96), seed=24))
    records = assert_same_when_accelerated(f, xs, w, runs=8)
    assert len(records) >= 24
