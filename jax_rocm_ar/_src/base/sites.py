"""Tells apart the calls of programs that share a name, and reach a collective through one helper.

A place in the source is the same in every process that runs the same code, whatever its constants
and wherever the program is started from.
"""

import functools
import inspect
import os
from collections.abc import Iterable
from typing import Any

from jax_rocm_ar._src.base import compat

Place = tuple[str, int, int]  # the file's name, a line and a column
Stack = tuple[Place, ...]


def _places(frames: Iterable[Any]) -> Stack:
    return tuple((os.path.basename(f.file_name), f.start_line, f.start_column) for f in frames)


def traced_stack() -> Stack:
    """The user's calls since the innermost trace began. JAX may reuse that for other callers."""
    return _places(compat.traced_frames())


def enclosing_stack() -> Stack:
    """While lowering: the user's calls that led to each `jit`, `shard_map` and loop around us."""
    return _places(compat.enclosing_frames())


def definition_of(function: Any) -> Stack:
    """Where the function behind any decorators, partials and methods was written."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if not code:
        return ()
    # Lambdas may share a line.
    column = next((column for _, _, column, _ in code.co_positions() if column), 0)
    return ((os.path.basename(code.co_filename), code.co_firstlineno, column),)
