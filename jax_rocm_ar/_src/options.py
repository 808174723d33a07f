"""The user's choices, which JAX reads while tracing and keys its caches with."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax

_PUSHED = ("one_shot_packets", "two_shot_packets", "one_shot_bulk", "two_shot_bulk")
_ALL_REDUCE = (*_PUSHED, "two_shot_pull")
_ONE_HOP = ("packets", "bulk")
ALGORITHMS = {
    **dict.fromkeys(("psum", "pmean", "pmax", "pmin"), _ALL_REDUCE),
    "psum_rms_norm": _PUSHED,
    **dict.fromkeys(("all_gather", "psum_scatter", "all_to_all", "ppermute"), _ONE_HOP),
}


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
    if operation not in ALGORITHMS:
        raise ValueError(f"Unknown operation {operation!r}. Use one of {', '.join(ALGORITHMS)}.")
    return ALGORITHMS[operation]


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
    names = ("auto", *_ALL_REDUCE, *_ONE_HOP)
    if algorithm not in (None, *names):
        raise ValueError(f"Unknown algorithm {algorithm!r}. Use one of {', '.join(names)}.")
    if fallback not in (None, "auto", "never"):
        raise ValueError(f"Unknown fallback {fallback!r}. Use 'auto' or 'never'.")
    outer = current()
    with _context(Options(algorithm or outer.algorithm, fallback or outer.fallback)):
        yield
