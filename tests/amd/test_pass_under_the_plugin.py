"""What the pass recognises in the modules of XLA's GPU compiler. The programs are not run."""

import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import norm_forms
import numpy as np
import pytest
from accelerate_support import mesh_of, place
from jax import lax
from support import ALONE, TESTS, launches_in

import jax_rocm_ar as jra
from jax_rocm_ar._src.runtime import draining

pytestmark = [pytest.mark.timeout(600), pytest.mark.plugin]


def compiled(function, *args, **options):
    jra.init(timeout=100)
    return jax.jit(jra.accelerate(function)).lower(*args).compile(ALONE | options)


def like(mesh, shape, *spec, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))


def fuses_the_norms_of_models(hip):
    mesh = mesh_of(x=2)
    forms = (*norm_forms.FORMS, norm_forms.weight_by_einsum)
    layers = [norm_forms.layer_with(form, mesh) for form in forms]
    kinds = [((1, 256), jnp.bfloat16), ((2, 3, 128), jnp.bfloat16), ((4, 128), jnp.float32)]
    arguments = [
        (like(mesh, (2, *shape), "x"), like(mesh, shape), like(mesh, shape[-1:], dtype=weight))
        for shape, weight in kinds
        for _ in layers
    ]

    def model(arguments):
        return [layer(*args) for layer, args in zip(layers * 3, arguments, strict=True)]

    records = jra.explain(compiled(model, arguments))
    assert [record.op for record in records] == ["psum_rms_norm"] * len(arguments), str(records)


def makes_the_fused_llama_of_the_plain_one(hip):
    sys.path.insert(0, str(TESTS.parent / "examples"))
    import llama_model
    import llama_weights

    mesh, config = mesh_of(**{llama_model.AXIS: 2}), llama_weights.SHAPES["tiny"]
    dtype, prompts = np.dtype(jnp.bfloat16), np.zeros((1, 1), int)
    arguments = (
        jax.jit(lambda: llama_weights.seeded(config, mesh, dtype)).eval_shape(),
        jax.jit(lambda: llama_model.initial_state(config, mesh, dtype, prompts, 8)).eval_shape(),
    )
    specs = {**llama_model.MODEL_SPECS, "layers": [llama_model.LAYER_SPECS] * config.layers}
    weights = jax.tree.map(lambda x, spec: like(mesh, x.shape, *spec), arguments[0], specs)
    arguments = weights, arguments[1]
    decode = llama_model.decoder(config, mesh, "accelerate").lower(*arguments).compile(ALONE)
    assert [record.op for record in jra.explain(decode)].count("psum_rms_norm") == 2 * config.layers


def combines_independent_sums(hip):
    mesh = mesh_of(x=2)
    parts = [like(mesh, (2, size), "x") for size in (8, 100, 3000)]
    program = compiled(lambda parts: [place(mesh, lax.reduce_sum(x, [0])) for x in parts], parts)
    assert (launches_in(program), len(jra.explain(program))) == (1, 3)


def sums_a_tree_in_place_only_where_a_loop_carries_it(hip):
    def once(leaves):
        return jra.psum(leaves, "x")

    def in_a_loop(leaves):
        return lax.fori_loop(0, 10, lambda _, leaves: once(leaves), leaves)

    mesh = mesh_of(x=2)
    specs = dict(in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False)
    jra.init(timeout=100)
    for body, donated in (once, ()), (in_a_loop, 0):
        function = jax.jit(jax.shard_map(body, mesh=mesh, **specs), donate_argnums=donated)
        program = function.lower([like(mesh, (2048,), "x")] * 5).compile(ALONE)
        assert launches_in(program) == 1
        assert not re.search(r"\[1024\]\S* (copy|fusion)\(", program.as_text())


def moves_a_ragged_all_to_all(hip):
    def body(x, sizes, matrix):
        return lax.ragged_all_to_all(x, 0 * x, *[sizes] * 4, axis_name="x"), matrix @ matrix

    mesh = mesh_of(x=2)
    function = jax.shard_map(body, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    rows, sizes = like(mesh, (512, 7168), "x"), like(mesh, (8,), "x", dtype=jnp.int32)
    program = compiled(function, rows, sizes, like(mesh, (8192, 4096), "x"))
    assert [(r.op, r.algorithm) for r in jra.explain(program)] == [("ragged_all_to_all", "bulk")]
    assert "output_to_operand_aliasing={{}: (1, {})}" in program.as_text()


def keeps_the_alias_of_a_ragged_all_to_all_between_slices(hip):
    mesh = mesh_of(x=2)
    rows, sizes = like(mesh, (6, 512, 512), None, "x"), like(mesh, (6, 256), None, "x", dtype="i4")
    for library in jra, lax:

        def step(slices, library=library):
            x, output, sizes = slices
            return library.ragged_all_to_all(x, output, *[sizes] * 4, axis_name="x")

        specs = dict(in_specs=jax.P(None, "x"), out_specs=jax.P(None, "x"))
        function = jax.shard_map(lambda *xs, step=step: lax.map(step, xs), mesh=mesh, **specs)
        program = compiled(function, rows, rows, sizes)
        assert launches_in(program) == 1
        assert "kind=kCustom" not in program.as_text()


def leaves_the_slices_around_a_symmetric_call(hip):
    def body(x, peers):
        buffer.put(x[0, :2], "x", peer=peers[0])
        x = x.at[0, :2].set(buffer.in_order(x[0, :2]))
        return lax.map(buffer.in_order, x.reshape(2, 256))  # XLA would fuse these larger slices.

    jra.init(timeout=100)
    mesh = mesh_of(x=2)
    with mock.patch.object(draining, "queue_fences", lambda _: []):  # They are XLA's kernels.
        pool = jra.symmetric.Pool(mesh, name="sliced", nbytes=1 << 20)
        buffer = pool.empty(2, "float32", name="pair")
        function = jax.shard_map(body, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        arrays = (
            like(mesh, shape, "x", dtype=t) for shape, t in [((2, 512), "f4"), ((512,), "i4")]
        )
        assert "kind=kCustom" not in jax.jit(function).lower(*arrays).compile(ALONE).as_text()


def says_why_a_ragged_all_to_all_stays(hip):
    def body(x, sizes):
        return jra.ragged_all_to_all(x, x, *[sizes] * 4, axis_name="x")

    jra.init(timeout=100)
    mesh = mesh_of(x=2)
    function = jax.shard_map(body, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    lowered = jax.jit(function).lower(like(mesh, (8, 8), "x"), like(mesh, (4096,), "x", dtype="i4"))
    (record,) = jra.explain(lowered.compile(ALONE))
    assert record.reason == "2048 slices are more than 1024"


def folds_the_gradients_into_an_optimizer_with_no_switch(hip):
    def step(params, state, x):
        def loss(params):
            return jnp.mean(jnp.square(jnp.tanh(x + params["bias"]) * params["gain"]))

        updates, state = transform.update(jax.grad(loss)(params), state, params)
        return jax.tree.map(lambda p, u: (p + u).astype(p.dtype), params, updates), state

    jra.init(timeout=100)
    mesh = mesh_of(x=2)
    transform = jra.optim.distributed_adam(0.1, "x").as_optax(mesh=mesh, param_specs=jax.P())
    params = {"bias": like(mesh, (1 << 20,), dtype=jnp.float32), "gain": like(mesh, (1 << 20,))}
    state = jax.jit(transform.init).eval_shape(params)
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        params, state, like(mesh, (4, 1 << 20), "x")
    )
    program = lowered.compile(ALONE)
    assert [record.algorithm for record in jra.explain(program)] == ["adam"] * 2
    assert not re.search(r"\[1048576\]\S* (copy|subtract)\(", program.as_text())


def accumulating(mesh):
    def step(total, part):
        return total + place(mesh, lax.reduce_sum(part, [0])), None

    return lambda parts: lax.scan(step, jnp.zeros(64), parts)[0]


def leaves_what_xla_hoists(hip):
    mesh = mesh_of(x=2)

    def stack(parts):
        return lax.map(lambda part: place(mesh, lax.reduce_sum(part, [0])), parts)

    for function in accumulating(mesh), stack:
        program = compiled(function, like(mesh, (9, 2, 64), None, "x", dtype=jnp.float32))
        (record,) = jra.explain(program)
        assert (record.algorithm, record.reason) == ("jax.lax", "XLA hoists it out of its loop")
        assert 'custom_call_target="jax_rocm_ar' not in program.as_text()


def lets_xla_remove_a_scan_of_one_step(hip):
    mesh = mesh_of(x=2)

    program = compiled(accumulating(mesh), like(mesh, (1, 2, 64), None, "x", dtype=jnp.float32))
    assert " while(" not in program.as_text()
    assert launches_in(program) == 1
    alone = compiled(lambda x: lax.map(jnp.exp, x), like(mesh, (1, 2, 64), None, "x"))
    assert 'custom_call_target="jax_rocm_ar' not in alone.as_text()


def leaves_what_xla_hides(hip):
    mesh = mesh_of(x=2)
    parts, matrix = like(mesh, (2, 1 << 20), "x"), like(mesh, (2048, 2048))
    program = compiled(lambda x, m: (place(mesh, lax.reduce_sum(x, [0])), m @ m), parts, matrix)
    (record,) = jra.explain(program)
    assert (record.algorithm, record.reason) == ("jax.lax", "XLA can hide it behind computation")


@pytest.mark.parametrize(
    "check",
    [
        fuses_the_norms_of_models,
        makes_the_fused_llama_of_the_plain_one,
        combines_independent_sums,
        sums_a_tree_in_place_only_where_a_loop_carries_it,
        moves_a_ragged_all_to_all,
        keeps_the_alias_of_a_ragged_all_to_all_between_slices,
        leaves_the_slices_around_a_symmetric_call,
        says_why_a_ragged_all_to_all_stays,
        folds_the_gradients_into_an_optimizer_with_no_switch,
        leaves_what_xla_hoists,
        lets_xla_remove_a_scan_of_one_step,
        leaves_what_xla_hides,
    ],
)
def test_the_pass(shared_host, plugin_stand_in, check):
    shared_host([[0, 1]], library=plugin_stand_in, platform="rocm").run(check)
