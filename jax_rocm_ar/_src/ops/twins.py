"""Our primitives: a twin of each collective primitive of `jax.lax`.

A twin differs from its original in its lowering alone. Our functions, derivatives and batching
rules run those of `jax.lax` and swap the primitives that they bind, so arguments, types and errors
are those of the installed JAX, whichever it is.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_rocm_ar._src import compat, options, sites
from jax_rocm_ar._src.ops import lowering

Result = TypeVar("Result")

# By the name of the original. `pvary` moves no data, but its transpose is a sum.
_describers: dict[str, lowering.Describer | None] = {"pvary": None}


def takes_over(*names: str) -> Callable[[lowering.Describer], lowering.Describer]:
    """Registers the function that says which collective these primitives of `jax.lax` stand for."""

    def register(describer: lowering.Describer) -> lowering.Describer:
        _describers.update(dict.fromkeys(names, describer))
        return describer

    return register


def current_origin() -> lowering.Origin:
    path, line = compat.calling_line()
    return lowering.Origin(
        options.current(), f"{os.path.basename(path)}:{line}", sites.traced_stack()
    )


def redirect(function: Callable[[], Result], origin: lowering.Origin) -> Result:
    """Calls `function`, with twins in place of the collectives that it binds."""
    traced, result_shapes = jax.make_jaxpr(function, return_shape=True)()
    equations = traced.jaxpr.eqns
    if not any(equation.primitive.name in _describers for equation in equations):
        return function()  # For one thing, psum(1, ...) must stay a Python number.
    pinned = compat.context_mesh() is not None
    swapped = [
        equation.replace(
            primitive=_twin(equation.primitive, pinned),
            params={**equation.params, "origin": origin},
        )
        if equation.primitive.name in _describers
        else equation
        for equation in equations
    ]
    results = jax.core.eval_jaxpr(traced.jaxpr.replace(eqns=swapped), traced.consts)
    return jax.tree.unflatten(jax.tree.structure(result_shapes), results)


def like_lax(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies a collective of `jax.lax` to a pytree, on our primitives."""
    if not jax.tree.leaves(tree):
        return function(tree)
    origin = current_origin()
    return jax.tree.map(lambda leaf: redirect(lambda: function(leaf), origin), tree)


@functools.cache
def _twin(original: Primitive, pinned: bool) -> Primitive:
    """`pinned` twins are for `jax.set_mesh`, whose devices JAX's lowering cache would ignore.

    The cure makes JAX refuse programs with several meshes, so the other twins go without it.
    """
    twin = Primitive(f"jra_{original.name}")
    if pinned:
        compat.lower_again_for_other_devices(twin)

    def abstract_eval(aval: Any, *, origin: lowering.Origin, **params: Any) -> Any:
        return original.abstract_eval(aval, **params)

    def evaluate(x: Any, *, origin: lowering.Origin, **params: Any) -> Any:
        return original.bind(x, **params)

    def jvp(primals: Any, tangents: Any, *, origin: lowering.Origin, **params: Any) -> Any:
        bind = functools.partial(original.bind, **params)
        return redirect(lambda: jax.jvp(bind, tuple(primals), tuple(tangents)), origin)

    def transpose(cotangent: Any, x: Any, *, origin: lowering.Origin, **params: Any) -> Any:
        return redirect(lambda: ad.primitive_transposes[original](cotangent, x, **params), origin)

    def batch(axis: Any, values: Any, dims: Any, *, origin: lowering.Origin, **params: Any) -> Any:
        result_dims = []

        def apply() -> Any:
            result, dim = batching.fancy_primitive_batchers[original](axis, values, dims, **params)
            result_dims.append(dim)
            return result

        return redirect(apply, origin), result_dims[-1]

    twin.def_impl(evaluate)
    compat.lower_unreduced_like(twin, original, redirect)
    twin.def_effectful_abstract_eval(abstract_eval)
    if original in ad.primitive_transposes:
        ad.deflinear2(twin, transpose)
    else:
        ad.primitive_jvps[twin] = jvp
    if original in batching.fancy_primitive_batchers:
        batching.fancy_primitive_batchers[twin] = batch
    rule = functools.partial(lowering.lower_twin, original, _describers[original.name], pinned)
    # Not cacheable: each call gets a number of its own.
    mlir.register_lowering(twin, rule, cacheable=False)
    return twin
