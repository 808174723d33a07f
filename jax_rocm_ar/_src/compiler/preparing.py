"""What happens around the compilation of a program that holds our calls, and of no other."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jax_rocm_ar._src import compat, native, options
from jax_rocm_ar._src.compiler import marker, runs


def _has_our_calls(module: ir.Module) -> bool:
    found = []

    def visit(call: Any) -> ir.WalkResult:
        if not call.attributes["call_target_name"].value.startswith(native.TARGET_PREFIX):
            return ir.WalkResult.ADVANCE
        found.append(call)
        return ir.WalkResult.INTERRUPT

    module.operation.walk(visit, op_class=stablehlo.CustomCallOp)
    return bool(found)


@contextlib.contextmanager
def prepared(module: ir.Module, devices: list[jax.Device]) -> Iterator[ir.Module]:
    """Gives the module that is to be compiled in the place of JAX's."""
    platform = compat.platform_of(devices[0])
    is_ours = (marker.is_on(module) and not options.disabled()) or _has_our_calls(module)
    if (
        is_ours
        and platform != "cpu"
        and native.backend(platform).module
        and runs.is_needed(devices)
    ):
        module = runs.with_meetings(module, devices)
    yield module
