"""The user's choices, which JAX reads while tracing and keys its caches with."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from jax_rocm_ar._src.model.operation import collectives


@dataclasses.dataclass(frozen=True)
class Options:
    algorithm: str = "auto"
    fallback: str = "auto"


_context = jax.make_user_context(Options())


def current() -> Options:
    return _context.value


def disabled() -> bool:
    return os.environ.get("JAX_ROCM_AR_DISABLE", "").strip().lower() not in ("", "0", "false")


def algorithms(operation: str) -> tuple[str, ...]:
    """The names that `options(algorithm=...)` takes for an operation, such as "psum"."""
    if operation not in (known := collectives()):
        raise ValueError(f"Unknown operation {operation!r}. Use one of {', '.join(known)}.")
    return tuple(known[operation].kernels)


@contextmanager
def options(*, algorithm: str | None = None, fallback: str | None = None) -> Iterator[None]:
    """Sets how the collectives traced inside the `with` block run. What is not given is inherited.

    Args:
      algorithm: "auto", the default, chooses by size. A name from `algorithms` is used at every
        size by the operations that have it; the others still choose.
      fallback: "auto", the default, leaves to `jax.lax` what the kernels cannot take or would lose
        at. "never" keeps every size on the kernels, and raises `CollectiveError` for a call that
        they cannot take.
    """
    if algorithm not in (None, "auto"):
        names = dict.fromkeys(name for op in collectives() for name in algorithms(op))
        if names and algorithm not in list(names):
            raise ValueError(
                f"Unknown algorithm {algorithm!r}. Use one of auto, {', '.join(names)}."
            )
    if fallback not in (None, "auto", "never"):
        raise ValueError(f"Unknown fallback {fallback!r}. Use 'auto' or 'never'.")
    outer = current()
    with _context(Options(algorithm or outer.algorithm, fallback or outer.fallback)):
        yield
