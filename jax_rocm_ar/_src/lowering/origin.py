"""Where a call was made, and how one that is left to `jax.lax` remembers it."""

import dataclasses
import math
import os
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from jax_rocm_ar._src.base import compat, sites
from jax_rocm_ar._src.base.errors import CollectiveError
from jax_rocm_ar._src.model import Call, Unsuitable, options

FALLBACK_KEY = "jra_fallback"  # of a frontend attribute, for a label that XLA would drop
# The operation, its bytes, the reason and the line.
FALLBACK_LABEL = re.compile(r"jax_rocm_ar\[(\w+) (\d+) ([^\]]*)\]\[([^\]]*)\]")


@dataclasses.dataclass(frozen=True)
class Origin:
    """What was true where the user called. A `with` block has ended by the time of lowering."""

    options: options.Options
    line: str
    stack: sites.Stack
    # The leaves of one pytree share this. It is left out of the keys of JAX's caches.
    tree: object = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def current(cls) -> "Origin":
        path, line = compat.calling_line()
        return cls(
            options.current(), path and f"{os.path.basename(path)}:{line}", sites.traced_stack()
        )


def as_fallback(
    function: Callable[..., Any], call: Call, origin: Origin, reason: Unsuitable
) -> Callable[..., Any]:
    """`function`, in a scope that tells `explain` the reason. Raises if the options forbid it."""
    if origin.options.fallback == "never" and not options.disabled():
        raise CollectiveError(
            f"{call} at {origin.line} cannot run on our kernels: {reason}. "
            "With options(fallback='auto') it runs on jax.lax."
        ) from None
    elements = math.prod(call.shape)
    nbytes = elements * call.dtype.itemsize if isinstance(elements, int) else 0
    why, line = (re.sub(r"[][/]", " ", text) for text in (str(reason), origin.line))
    label = f"jax_rocm_ar[{call.operation.name} {nbytes} {why}][{line}]"

    def labelled(*args: Any) -> Any:
        attributes = {FALLBACK_KEY: label} if call.operation.loses_its_name else {}
        with jax.named_scope(label), set_xla_metadata(**attributes):
            return function(*args)

    return labelled
