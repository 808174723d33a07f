import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_bits_equal, assert_on_every_rank, local, rank_order_sum, with_algorithm

import jax_rocm_ar as jra

EPS = 1e-5


def make_inputs(count, shape, dtype, weight_dtype=None):
    rng = np.random.default_rng(shape)
    x = rng.normal(size=(count, *shape)) * rng.uniform(0.01, 10, (*shape[:-1], 1))
    shared = [rng.normal(size=shape), rng.normal(1, 0.5, shape[-1])]
    residual, weight = (np.broadcast_to(a, (count, *a.shape)) for a in shared)
    return x.astype(dtype), residual.astype(dtype), weight.astype(weight_dtype or dtype)


def fused(x, residual, weight, **options):
    return jra.psum_rms_norm(x, "x", residual=residual, weight=weight, eps=EPS, **options)


def reference(x, residual, weight):
    total = rank_order_sum(np.stack([rank_order_sum(x), residual[0]]))
    wide = total.astype(np.float64)
    root = np.sqrt(np.mean(wide**2, axis=-1, keepdims=True) + EPS)
    return wide / root * weight[0].astype(np.float64), total


def assert_rounded_from(actual, exact):
    """Within half a step of its type, and the error of float32 arithmetic."""
    info = jnp.finfo(actual.dtype)
    bound = np.maximum(
        np.abs(exact) * (float(info.eps) / 2 + 4e-6), float(info.smallest_subnormal) / 2
    )
    assert (np.abs(actual.astype(np.float64) - exact) <= bound * 1.001).all()


def test_any_shape_with_every_algorithm_gives_the_same_bits(ranks):
    cases = [((1, 4096), jnp.bfloat16), ((3, 8192), jnp.bfloat16, np.float32), ((7,), np.float16)]
    cases += [((2, 67, 576), jnp.bfloat16), ((128, 512), np.float32, jnp.bfloat16)]
    cases += [((2, 30001), np.float32), ((32, 4096), np.float16)]
    inputs = [make_inputs(ranks.count, *case) for case in cases]

    def body(inputs):
        def everywhere(y):
            return jra.all_gather(y.reshape(-1)[-64:], "x")

        names = jra.algorithms("psum_rms_norm")
        results = [[with_algorithm(name, fused, *arrays) for name in names] for arrays in inputs]
        return results, [everywhere(by_algorithm[1][0]) for by_algorithm in results]

    for arrays, by_algorithm, tails in zip(inputs, *ranks.run(body, inputs), strict=True):
        normed, total = reference(*arrays)
        first = local(by_algorithm[0][0])[0]
        assert_rounded_from(first, normed)
        assert_bits_equal(local(tails)[0], np.tile(first.reshape(-1)[-64:], (ranks.count, 1)))
        for our_normed, our_total in by_algorithm:
            assert_on_every_rank(our_total, total)
            assert_on_every_rank(our_normed, first)


@pytest.mark.parametrize("fp8", [jnp.float8_e4m3fn, jnp.float8_e4m3fnuz])
def test_fp8_result_has_a_scale_for_each_token(some_ranks, fp8):
    inputs = [make_inputs(some_ranks.count, s, jnp.bfloat16) for s in [(2, 8192), (70, 131)]]
    for x, residual, _ in inputs:
        x[:, 1], residual[:, 1] = 0, 0

    def body(inputs):
        results = [fused(*arrays, quantize=fp8) for arrays in inputs]
        return [(lax.bitcast_convert_type(q, jnp.uint8), *rest) for q, *rest in results]

    for arrays, (bits, our_total, scale) in zip(inputs, some_ranks.run(body, inputs), strict=True):
        normed, total = reference(*arrays)
        assert_on_every_rank(our_total, total)
        peak = np.maximum(np.abs(normed).max(-1, keepdims=True), 1e-12)
        for own_bits, own_scale in zip(local(bits), local(scale), strict=True):
            np.testing.assert_allclose(own_scale, peak / float(jnp.finfo(fp8).max), rtol=1e-5)
            assert_rounded_from(own_bits.view(fp8), normed / own_scale)


def test_nan_in_a_weight_makes_every_fp8_scale_nan(some_ranks):
    """As it does on jax.lax."""
    x, residual, weight = make_inputs(some_ranks.count, (2, 4096), jnp.bfloat16)
    weight[:, 3] = np.nan
    scale = some_ranks.run(
        lambda a: fused(*a, quantize=jnp.float8_e4m3fn)[2], (x, residual, weight)
    )
    assert np.isnan(local(scale)).all()


def test_many_calls_in_a_row_with_teams_of_different_sizes(some_ranks):
    inputs = [make_inputs(some_ranks.count, (rows, 8192), np.float32) for rows in (4, 1, 16, 2)]

    def body(inputs):
        def step(errors, index):
            for x, residual, weight in inputs:
                normed, total = fused(x * (index + 1), residual, weight)
                expected = total * lax.rsqrt(jnp.mean(total**2, -1, keepdims=True) + EPS) * weight
                errors += jnp.sum(~jnp.isclose(normed, expected, 1e-4, 1e-6))
            return errors, None

        return lax.scan(step, 0, jnp.arange(200.0))[0]

    assert not local(some_ranks.run(body, inputs, check_vma=False)).any()


def unfused(x, residual, weight):
    total = lax.psum(x, "x") + residual
    return total * lax.rsqrt(jnp.mean(total**2, -1, keepdims=True) + EPS) * weight, total


def loss(function):
    def scalar(*arrays):
        normed, total = function(*arrays)
        return jnp.sum(jnp.sin(normed) + total**2 / 100)

    return scalar


TRANSFORMATIONS = {
    "jvp": lambda f: lambda *a: jax.jvp(f, a, a),
    "grad": lambda f: jax.grad(loss(f), (0, 1, 2)),
    "second order": lambda f: jax.grad(lambda *a: jnp.sum(jax.grad(loss(f))(*a) ** 2), (0, 1, 2)),
    "vmap": lambda f: jax.vmap(f, (0, 0, None)),
    "vmap of x": lambda f: lambda x, r, w: jax.vmap(f, (0, None, None))(x, r[0], w),
    "vmap of weight": lambda f: lambda x, r, w: jax.vmap(f)(x, r, w * r),
}


@pytest.mark.parametrize("check_vma", [True, False])
def test_transformations_equal_those_of_the_unfused_form(some_ranks, check_vma):
    def body(function):
        def transformed(x, residual, weight):
            weight = lax.pmax(weight, "x")  # The same value, with the type of a replicated one.
            results = {k: t(function)(x, residual, weight) for k, t in TRANSFORMATIONS.items()}
            types.append(jax.tree.map(jax.typeof, results))
            return results

        return transformed

    types = []
    arrays = make_inputs(some_ranks.count, (3, 40), np.float32)
    ours = some_ranks.run(body(fused), *arrays, check_vma=check_vma, only_kernels=False)
    theirs = jax.jit(some_ranks.map(body(unfused), check_vma))(*some_ranks.put(arrays))
    assert types[0] == types[1]
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(local(a), local(b), 2e-3, 2e-3), ours, theirs
    )


def test_falls_back_to_lax_with_the_same_results(some_ranks, monkeypatch):
    arrays = make_inputs(some_ranks.count, (4, 256), np.float32)
    normed, _ = reference(*arrays)
    monkeypatch.setenv("JAX_ROCM_AR_DISABLE", "1")
    program = some_ranks.map(lambda *a: (fused(*a)[0], fused(*a, quantize=jnp.float8_e4m3fn)))
    assert {r.algorithm for r in jra.explain(program, *some_ranks.put(arrays))} == {"jax.lax"}
    plain, (quantized, _, scale) = jax.tree.map(local, jax.jit(program)(*some_ranks.put(arrays)))
    np.testing.assert_allclose(plain[0], normed, 1e-4, 1e-5)
    np.testing.assert_allclose(quantized[0].astype(np.float32) * scale[0], normed, 0.07, 1e-4)


def test_wider_residual_takes_our_psum_and_an_unfused_norm(some_ranks):
    x, residual, weight = make_inputs(some_ranks.count, (4, 64), jnp.bfloat16)
    normed, total = some_ranks.run(fused, x, residual.astype(np.float32), weight)
    assert normed.dtype == jnp.bfloat16
    assert_on_every_rank(
        total, rank_order_sum(x).astype(np.float32) + residual[0].astype(np.float32)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(residual=np.ones((2, 7), np.float32)), "must have one shape"),
        (dict(weight=np.ones((1, 8), np.float32)), "must have one shape"),
        (dict(weight=np.ones(8, np.int32)), "weight must be a float"),
        (dict(eps=-1), "eps must be"),
        (dict(quantize=jnp.int8), "quantize must be"),
        (dict(quantize="fp8"), "quantize must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    x = np.ones((2, 8), np.float32)
    with pytest.raises((TypeError, ValueError), match=message):
        jra.psum_rms_norm(x, "x", **{"residual": x, "weight": x[0], **change})
