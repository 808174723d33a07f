"""What an optimizer knows of each parameter: its name, how a mesh splits it, and its options."""

import dataclasses
import math
import numbers
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_rocm_ar._src.optim.settings import DTYPES, Axes, Settings, flags_for, for_each_leaf

Path = tuple[str, ...]


class Split(NamedTuple):
    dimension: int
    axis: Hashable
    parts: int


@dataclasses.dataclass(frozen=True)
class Leaf:
    index: int
    name: str
    shape: tuple[int, ...]  # on one device
    dtype: np.dtype
    splits: tuple[Split, ...] = ()
    rate_scale: float = 1.0
    is_frozen: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_trained(self) -> bool:
        return self.size > 0 and not self.is_frozen

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(
            size * math.prod(split.parts for split in self.splits if split.dimension == dimension)
            for dimension, size in enumerate(self.shape)
        )

    def spec(self, further: Mapping[int, Axes] = {}) -> PartitionSpec:
        """`further` has axes that cut a device's block again, by dimension."""
        entries = [
            (*(s.axis for s in self.splits if s.dimension == d), *further.get(d, ())) or None
            for d in range(len(self.shape))
        ]
        while entries and not entries[-1]:
            entries.pop()
        return PartitionSpec(*entries)


def plain_path(path: Any) -> Path:
    """Flax NNX has a variable around an array in some of its trees, and none in others."""
    keys = path[:-1] if path and path[-1] == jax.tree_util.GetAttrKey("value") else path
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def by_path(tree: Any) -> dict[Path, Any]:
    return {plain_path(path): array for path, array in jax.tree.leaves_with_path(tree)}


def spec_of(array: Any) -> PartitionSpec:
    """Under `jit`, it shows only explicit axes."""
    is_traced = isinstance(array, jax.core.Tracer)
    sharding = getattr(jax.typeof(array) if is_traced else array, "sharding", None)
    return sharding.spec if isinstance(sharding, NamedSharding) else PartitionSpec()


def _specs(param_specs: Any, params: Any) -> list[PartitionSpec]:
    if isinstance(param_specs, str) and param_specs == "auto":
        return list(map(spec_of, jax.tree.leaves(params)))

    def convert(spec: Any) -> PartitionSpec:
        if not isinstance(spec := getattr(spec, "spec", spec), PartitionSpec):
            raise TypeError(f"It holds {spec!r}.")
        return spec

    given = PartitionSpec() if param_specs is None else param_specs
    expected, types = '"auto", or a tree of PartitionSpecs', (PartitionSpec, jax.NamedSharding)
    return for_each_leaf("param_specs", expected, types, convert, given, params)


def _splits(
    name: str, shape: tuple[int, ...], spec: PartitionSpec, mesh: Mesh
) -> tuple[Split, ...]:
    axes = [(d, axis) for d, entry in enumerate(spec) for axis in jax.tree.leaves(entry)]
    is_known = all(axis in mesh.shape and d < len(shape) for d, axis in axes)
    splits = tuple(Split(d, axis, mesh.shape[axis]) for d, axis in axes if is_known)
    parts = Leaf(0, name, (1,) * len(shape), DTYPES[0], splits).whole_shape
    if not is_known or any(size % count for size, count in zip(shape, parts, strict=True)):
        raise ValueError(
            f"Parameter {name!r} has the shape {shape}, which {spec} does not split evenly on a "
            f"mesh of {dict(mesh.shape)}. Choose another PartitionSpec, or pad it."
        )
    return splits


def _rate_scale(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"It holds {value!r}.")
    return float(value)


def options_of(settings: Settings, shapes: Any) -> list[tuple[float, bool]]:
    """Each leaf's `rate_scale` and `is_frozen`."""
    scales = for_each_leaf(
        "learning_rate_scale",
        "a tree of Python numbers, 0 or more,",
        numbers.Real,
        _rate_scale,
        settings.learning_rate_scale,
        shapes,
    )
    return list(zip(scales, flags_for("frozen", settings.frozen, shapes), strict=True))


def leaves_of(settings: Settings, params: Any, param_specs: Any, mesh: Mesh) -> list[Leaf]:
    def shape_of(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(np.shape(array), getattr(array, "dtype", np.float32))

    found = jax.tree.leaves_with_path(params)
    leaves: list[Leaf] = []
    chosen = options_of(settings, jax.tree.map(shape_of, params))
    for (path, array), spec, options in zip(
        found, _specs(param_specs, params), chosen, strict=True
    ):
        name, is_frozen = jax.tree_util.keystr(path, simple=True, separator="."), options[1]
        dtype: Any = getattr(array, "dtype", type(array).__name__)
        if not hasattr(array, "shape") or not (is_frozen or dtype in DTYPES):
            raise TypeError(
                f"Parameter {name!r} is {dtype}, and must be an array of float32, bfloat16 or "
                "float16. Convert it, freeze it, or leave it out of the tree."
            )
        splits, shape = _splits(name, tuple(array.shape), spec, mesh), list(array.shape)
        for split in splits:
            shape[split.dimension] //= split.parts
        leaves.append(Leaf(len(leaves), name, tuple(shape), dtype, splits, *options))
    return leaves
