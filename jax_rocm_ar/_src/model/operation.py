"""What is particular to an operation. Each one's file describes it, and all else looks it up."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

from jax import lax

from jax_rocm_ar._src.model import catalogue

Groups = tuple[tuple[int, ...], ...]  # each in rank order


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """Only the name is needed, which is that of its function and ends that of its FFI target.

    Attributes:
      kernels_of: the operation under which the catalogue lists its kernels, if another.
      thresholds_of: the operation whose entry in the tables it follows, if another.
      substitutes: for each algorithm of that entry which it lacks, the one to take.
      reduction: how it combines the ranks' values, if it does.
      splits: whether it cuts its operand into a shard for each rank.
      concatenates: whether its result has a shard from each rank.
      size_limit: the name of the limit for the bytes of its buffers.
      require: raises `Unsuitable` for a `Call` that passes a limit of its own.
      primitives: the names of those of `jax.lax` that it takes over.
      read_primitive: from a lowering context, a `Call` on the usual groups and a primitive's
        parameters, to the fields in which the real `Call` differs.
      with_lax: what runs in its place, if not the function of `jax.lax`.
      transpose: its rule, if not that of `jax.lax`.
      opcode: of XLA's instruction that the pass swaps for it.
      loses_its_name: whether XLA's GPU compiler rewrites that instruction without its metadata.
      example: from a function with its signature, an array, an axis name and groups, to the result
        of a typical call. The commands time and check that one. It splits the last dimension.
      expected: from each member's array and this rank's index in the group, to that result.
      takes_groups: whether it works on parts of an axis too.
    """

    name: str
    kernels_of: str = ""
    thresholds_of: str = ""
    substitutes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    reduction: Literal["sum", "max", "min"] | None = None
    splits: bool = False
    concatenates: bool = False
    size_limit: str = "buffer_bytes"
    require: Callable[[Any], None] = lambda call: None
    primitives: tuple[str, ...] = ()
    read_primitive: Callable[..., dict[str, Any]] = lambda ctx, call, params: {}
    with_lax: Callable[..., Any] | None = None
    transpose: Callable[..., Any] | None = None
    opcode: str = ""
    loses_its_name: bool = False
    example: Callable[..., Any] | None = None
    expected: Callable[..., Any] | None = None
    takes_groups: bool = True

    @property
    def kernels(self) -> dict[str, catalogue.Kernel]:
        """By algorithm."""
        if not catalogue.KERNELS:  # With no build at all, every call falls back.
            return {}
        return catalogue.KERNELS[self.kernels_of or self.name]

    @property
    def lax_function(self) -> Callable[..., Any] | None:
        return self.with_lax or getattr(lax, self.name, None)


OPERATIONS: dict[str, Operation] = {}


def register(name: str, **description: Any) -> Operation:
    OPERATIONS[name] = Operation(name, **description)
    return OPERATIONS[name]


def collectives() -> dict[str, Operation]:
    """Those that the package exports as functions, in the catalogue's order."""
    order = {name: index for index, name in enumerate(catalogue.KERNELS)}
    found = (operation for operation in OPERATIONS.values() if operation.example)
    return {
        op.name: op for op in sorted(found, key=lambda op: order.get(op.kernels_of or op.name, 0))
    }
