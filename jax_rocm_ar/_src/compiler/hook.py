"""Our compiler pass, as XLA calls it: with each partitioned module while it is registered."""

import collections
import contextlib
import functools
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from jax_rocm_ar._src.base import compat
from jax_rocm_ar._src.base.errors import CollectiveError
from jax_rocm_ar._src.compiler import hlo, marker, ordering, schema, swapping
from jax_rocm_ar._src.runtime import native

_NAME = "jax_rocm_ar"
_lock = threading.Lock()
_compilations: collections.Counter[str] = collections.Counter()  # under way, by platform
# These are meant for the user, or could strike one process alone. Were that to leave the program
# to XLA, it would wait for peers that run our kernels.
_NOT_OF_THE_MODULE = (CollectiveError, Warning, MemoryError, OSError)


def _warn_if_donation_is_lost(module: Any) -> None:
    donates = module.input_output_alias.entries or module.buffer_donor.entries
    if donates and compat.passes_lose_donation():
        warnings.warn(
            f"jax_rocm_ar: {module.name} copies its donated arguments instead of updating them in "
            f"place, because JAX {jax.__version__} forgets donation after a compiler pass. Results "
            "are right. JAX 0.11 and later keep it.",
            RuntimeWarning,
            stacklevel=1,
        )


def _rewrite(platform: str, serialized: bytes) -> bytes | None:
    module = schema.Module.FromString(serialized)
    if module.ByteSize() != len(serialized):
        raise ValueError("the module has fields that our schema would drop")
    marked = marker.marker_of(module)
    changed = marked is not None and swapping.swap_collectives(module, marked)
    instructions = (i for computation in module.computations for i in computation.instructions)
    if platform == "cpu" and any(map(hlo.is_our_collective, instructions)):
        ordering.order_collectives(module)
        changed = True
    if not changed:
        return None
    _warn_if_donation_is_lost(module)
    hlo.spell_out_source_lines(module)
    if platform != "cpu":
        hlo.spell_out_entry_layouts(module)
    return module.SerializeToString()


def rewrite(platform: str, serialized: bytes) -> bytes | None:
    """Returns None for a module that is to stay as it is."""
    sign = native.TARGET_PREFIX if platform == "cpu" else marker.KEY
    if sign.encode() not in serialized:
        return None
    try:
        return _rewrite(platform, serialized)
    except _NOT_OF_THE_MODULE:
        raise
    except Exception as error:
        raise RuntimeError(f"jax_rocm_ar's pass failed: <<{error!r}>>") from error


def cause_of_failure(error: Exception) -> str:
    """Nothing, unless the compilation failed because of our pass, and did so in every process."""
    if raised := re.search(r"jax_rocm_ar's pass failed: <<(.*?)>>", str(error), re.DOTALL):
        return raised[1]
    # XLA has refused the module that it got back: in reading it, in verifying it, or later.
    is_refusal = re.search(r"RET_CHECK failure|apply-xla-transforms|jax_rocm_ar\.\d", str(error))
    return str(error).splitlines()[0] if is_refusal else ""


@contextlib.contextmanager
def registered(platform: str) -> Iterator[None]:
    """XLA serialises every module for a pass, constants included. So we stay only while needed."""
    with _lock:
        if not _compilations[platform]:
            compat.register_pass(platform, _NAME, functools.partial(rewrite, platform))
        _compilations[platform] += 1
    try:
        yield
    finally:
        with _lock:
            _compilations[platform] -= 1
            if not _compilations[platform]:
                compat.remove_pass(platform, _NAME)
