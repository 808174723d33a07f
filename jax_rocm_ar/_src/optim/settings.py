"""What the user chose when making an optimizer."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rocm_ar._src.lowering.placement import as_axes

FLOAT32 = np.dtype(np.float32)
DTYPES = (FLOAT32, np.dtype(jnp.bfloat16), np.dtype(np.float16))

Axes = tuple[Hashable, ...]


def axes_of(names: Any) -> Axes:
    if names is None:
        return ()
    return as_axes(names)


def dtype_of(name: str, dtype: Any) -> np.dtype:
    if not any(known == dtype for known in DTYPES):
        raise ValueError(f"{name} must be float32, bfloat16 or float16, not {dtype!r}.")
    return np.dtype(dtype)


def _require_number(name: str, value: Any, low: float, high: float, expected: str) -> None:
    if not isinstance(value, numbers.Real) or not low <= float(value) < high:
        raise ValueError(f"{name} must be a Python number {expected}, not {value!r}.")


def _require_count(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")


def _require_rate(name: str, value: Any) -> None:
    if isinstance(value, numbers.Real):
        _require_number(name, value, 0, math.inf, "that is 0 or more, or a schedule")
    elif not callable(value) and getattr(value, "shape", None) != ():
        raise ValueError(f"{name} must be a scalar, or a function of the count, not {value!r}.")


def for_each_leaf(
    name: str, expected: str, types: Any, convert: Callable[[Any], Any], option: Any, params: Any
) -> list[Any]:
    """`option` is a tree of `types` like the parameters, a prefix of one, or a function of them."""
    # A model that is a pytree can be called too.
    are_values = {isinstance(x, types) for x in jax.tree.leaves(option)}
    if callable(option) and (are_values != {True} or isinstance(option, jax.tree_util.Partial)):
        option = option(params)
    try:
        return list(map(convert, jax.tree.leaves(jax.tree.broadcast(option, params))))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be {expected} with the parameters' structure or a prefix of it, or a "
            f"function that returns one. {error}"
        ) from None


def flags_for(name: str, option: Any, params: Any) -> list[bool]:
    return for_each_leaf(name, "a tree of Python booleans", bool, bool, option, params)


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    learning_rate: Any
    axes: Axes
    b1: float
    b2: float
    eps: float
    eps_root: float
    weight_decay: Any
    mask: Any
    learning_rate_scale: Any
    frozen: Any
    decoupled_weight_decay: bool
    trust_ratio: str | None  # None for Adam
    bias_correction: bool
    average_grads: bool
    max_grad_norm: float | None
    clip_before_reduction: bool
    accumulation_steps: int
    gather_params: bool
    replica_axes: Axes
    state_dtype: np.dtype
    grad_transfer_dtype: np.dtype | None
    param_transfer_dtype: np.dtype | None
    bucket_bytes: int

    def __post_init__(self) -> None:
        _require_rate("learning_rate", self.learning_rate)
        _require_rate("weight_decay", self.weight_decay)
        _require_number("b1", self.b1, 0, 1, "from 0 to below 1")
        _require_number("b2", self.b2, 0, 1, "from 0 to below 1")
        # With none, the zeros that pad a shard would give 0 / 0.
        smallest = float(np.finfo(np.float32).tiny)
        _require_number("eps", self.eps, smallest, math.inf, "that is above 0 in float32")
        _require_number("eps_root", self.eps_root, 0, math.inf, "that is 0 or more")
        if self.max_grad_norm is not None:
            _require_number("max_grad_norm", self.max_grad_norm, smallest, math.inf, "above 0")
        elif self.clip_before_reduction:
            raise ValueError("clip_before_reduction needs a max_grad_norm to clip to.")
        if self.frozen is not False and not self.gather_params:
            raise ValueError(
                "With gather_params=False the state holds the parameters, and frozen ones have no "
                "state. Leave them out of the tree instead."
            )
        _require_count("accumulation_steps", self.accumulation_steps)
        _require_count("bucket_bytes", self.bucket_bytes)
        if not self.axes or len(set(self.data_axes)) < len(self.data_axes):
            raise ValueError(
                "axis_name must name a mesh axis, and replica_axis_name only others; they are "
                f"{self.axes} and {self.replica_axes}."
            )

    @property
    def accumulates(self) -> bool:
        return self.accumulation_steps > 1

    @property
    def clips_after_reduction(self) -> bool:
        return self.max_grad_norm is not None and not self.clip_before_reduction

    @property
    def data_axes(self) -> Axes:
        return (*self.axes, *self.replica_axes)

    def parameter_wire(self, dtype: np.dtype) -> np.dtype:
        return dtype if self.param_transfer_dtype is None else self.param_transfer_dtype

    def needs_master(self, dtype: np.dtype) -> bool:
        """Otherwise a rank's slices of the parameters are its float32 weights."""
        return not (self.gather_params and dtype == self.parameter_wire(dtype) == FLOAT32)

    def decayed_leaves(self, tree: Any) -> list[bool]:
        decays = not (isinstance(self.weight_decay, numbers.Real) and self.weight_decay == 0)
        mask = True if self.mask is None else self.mask
        return [flag and decays for flag in flags_for("mask", mask, tree)]
