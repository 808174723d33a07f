"""Our compiler pass, as XLA calls it: with each partitioned module while it is registered."""

import collections
import contextlib
import functools
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from jax_rocm_ar._src.base import compat
from jax_rocm_ar._src.base.errors import CollectiveError
from jax_rocm_ar._src.compiler import donation, folding, hlo, marker, ordering, schema, swapping
from jax_rocm_ar._src.runtime import native

_NAME = "jax_rocm_ar"
_lock = threading.Lock()
_compilations: collections.Counter[str] = collections.Counter()  # under way, by platform
# These are meant for the user, or could strike one process alone. Were that to leave the program
# to XLA, it would wait for peers that run our kernels.
_NOT_OF_THE_MODULE = (CollectiveError, Warning, MemoryError, OSError)


def _has_our_collectives(module: Any) -> bool:
    return any(hlo.is_our_collective(i) for c in module.computations for i in c.instructions)


def _drop_idle_meetings(module: Any) -> bool:
    """Loops got them in case a collective would move. They cost time, and bind XLA's hands."""
    targets = {i.custom_call_target for c in module.computations for i in c.instructions}
    if native.LOOP_END_TARGET not in targets:
        return False
    if _has_our_collectives(module) or donation.copied_bytes(module):
        return False
    for computation in module.computations:
        used = {computation.root_id}.union(*(each.operand_ids for each in computation.instructions))
        for index, each in reversed(list(enumerate(computation.instructions))):
            if each.custom_call_target in native.HELPER_TARGETS and each.id not in used:
                del computation.instructions[index]
    return True


def _rewrite(platform: str, serialized: bytes) -> bytes | None:
    module = schema.Module.FromString(serialized)
    if module.ByteSize() != len(serialized):
        raise ValueError("the module has fields that our schema would drop")
    marked = marker.marker_of(module)
    has_failed = marked and marked.topology.problem
    may_fold = folding.KEY.encode() in serialized and not has_failed
    # Folding would not make up for the loss of donation, unless that is lost anyway.
    may_fold &= platform == "cpu" or not donation.copied_bytes(module)
    needs_order = platform == "cpu" and _has_our_collectives(module)
    is_folded = may_fold and folding.fold(module, platform)
    if marked and swapping.swap_collectives(module, marked):
        may_stay = not needs_order and marked.options.fallback != "never"
        if may_stay and (objection := donation.objection(module, marked.topology)):
            message = f"jax_rocm_ar: accelerate leaves {module.name} to XLA, because {objection}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return None
    elif not (needs_order or is_folded or _drop_idle_meetings(module)):
        return None
    if platform == "cpu":
        ordering.order_collectives(module)
    else:
        hlo.spell_out_entry_layouts(module)
    donation.warn_if_lost(module)
    hlo.spell_out_source_lines(module)
    return module.SerializeToString()


def rewrite(platform: str, serialized: bytes) -> bytes | None:
    """Returns None for a module that is to stay as it is."""
    signs = [native.TARGET_PREFIX] if platform == "cpu" else [marker.KEY, folding.KEY]
    if not any(sign.encode() in serialized for sign in signs):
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
    refusal = r"RET_CHECK failure|apply-xla-transforms|jax_rocm_ar\.\d|jra\.[\w.-]+\.\d"
    return str(error).splitlines()[0] if re.search(refusal, str(error)) else ""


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
