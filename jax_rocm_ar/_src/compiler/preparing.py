"""What happens around the compilation of a program that holds our calls, and of no other."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jax_rocm_ar._src.base import compat
from jax_rocm_ar._src.compiler import hook, marker, runs
from jax_rocm_ar._src.model import options
from jax_rocm_ar._src.runtime import native

Compile = Callable[[ir.Module], Any]


def _has_our_calls(module: ir.Module) -> bool:
    found = []

    def visit(call: Any) -> ir.WalkResult:
        if not call.attributes["call_target_name"].value.startswith(native.TARGET_PREFIX):
            return ir.WalkResult.ADVANCE
        found.append(call)
        return ir.WalkResult.INTERRUPT

    module.operation.walk(visit, op_class=stablehlo.CustomCallOp)
    return bool(found)


def _copy(module: ir.Module) -> ir.Module:
    """JAX may compile the module again, or show it to the user."""
    with module.context, ir.Location.unknown():
        copy = ir.Module.create()
        for name in module.operation.attributes:
            copy.operation.attributes[name] = module.operation.attributes[name]
        for operation in module.body.operations:
            operation.operation.clone(ip=ir.InsertionPoint(copy.body))
    return copy


def _compile(module: ir.Module, devices: list[jax.Device], compile_it: Compile) -> Any:
    marked = marker.marker_on(module)
    # With fallback="never" the pass has an error to raise.
    swaps = marked and (not marked.topology.problem or marked.options.fallback == "never")
    if not swaps and not _has_our_calls(module):
        return compile_it(module)
    platform = "cpu" if devices[0].platform == "cpu" else compat.platform_of(devices[0])
    if platform not in native.EXTENSIONS:
        return compile_it(module)
    if platform != "cpu" and native.backend(platform).module and runs.is_needed(devices):
        module = _copy(module)
        runs.add_meetings(module, devices)
    if platform != "cpu" and not swaps:
        return compile_it(module)
    with hook.registered(platform):
        return compile_it(module)


def compile_program(module: ir.Module, devices: list[jax.Device], compile_it: Compile) -> Any:
    """If the rewrite of an accelerated program fails, XLA gets the program as it was."""
    try:
        return _compile(module, devices, compile_it)
    except jax.errors.JaxRuntimeError as error:
        marked, cause = marker.marker_on(module), hook.cause_of_failure(error)
        if not (marked and cause) or marked.options.fallback == "never" or marked.topology.problem:
            raise
    problem = f"our compiler pass failed ({cause})"
    topology = dataclasses.replace(marked.topology, problem=problem)
    module = _copy(module)
    dataclasses.replace(marked, options=options.Options(), topology=topology).replace_on(module)
    executable = _compile(module, devices, compile_it)
    name = ir.StringAttr(module.operation.attributes["sym_name"]).value
    warnings.warn(
        f"jax_rocm_ar: accelerate leaves {name} to XLA, because {problem}. Results are right. "
        "Please report this.",
        RuntimeWarning,
        stacklevel=1,
    )
    return executable
