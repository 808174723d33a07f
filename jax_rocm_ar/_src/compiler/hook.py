"""Our compiler pass, as XLA calls it: with every partitioned module of a platform."""

import functools
import threading
import warnings
from typing import Any

import jax

from jax_rocm_ar._src import compat, native
from jax_rocm_ar._src.compiler import hlo, marker, ordering, schema, swapping

_NAME = "jax_rocm_ar"
_lock = threading.Lock()
_registered: set[str] = set()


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


def rewrite(platform: str, serialized: bytes) -> bytes | None:
    """Returns None for a module that is to stay as it is."""
    sign = native.TARGET_PREFIX if platform == "cpu" else marker.KEY
    if sign.encode() not in serialized:
        return None
    module = schema.Module.FromString(serialized)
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


def register(platform: str) -> None:
    """For a GPU's platform, JAX's backend must have started."""
    with _lock:
        if platform in _registered:
            return
        if platform == "cpu":
            compat.register_cpu_pass(_NAME, functools.partial(rewrite, platform))
        else:
            compat.register_gpu_pass(platform, _NAME, functools.partial(rewrite, platform))
        _registered.add(platform)
