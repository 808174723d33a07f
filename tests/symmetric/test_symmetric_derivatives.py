"""Under differentiation, symmetric calls run once each and in order, or are refused."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.lax.control_flow import loops, solves
from support import Ranks, assert_rows, python, small_integers

ROWS = small_integers((2, 3, 4))  # for each rank, three steps


@pytest.fixture
def pair():
    return Ranks(jax.devices()[:2])


@pytest.fixture
def swap(pair, pool_of):
    """Gives the other rank's `x`. `swap.count()` is the number of swaps since it was last asked."""
    pool = pool_of(pair)
    inbox = pool.empty(4, "float32", name="inbox", signals=1)
    tally = pool.empty(1, "int32", name="tally")

    def swap(x):
        inbox.put(x, "x", peer=1 - lax.axis_index("x"), signal=0)
        received = inbox.read(signal=0)
        tally.write(tally.read() + 1)
        inbox.barrier("x")
        return received

    def count():
        swaps = tally.read()
        tally.write(jnp.zeros(1, jnp.int32))
        return swaps[0]

    swap.count = count
    return swap


def lax_swap(x):
    return lax.ppermute(x, "x", [(0, 1), (1, 0)])


def with_vjp(swap):
    ruled = jax.custom_vjp(lambda x: swap(x))
    ruled.defvjp(lambda x: (swap(x), None), lambda _, cotangent: (swap(cotangent),))
    return ruled


def with_jvp(swap):
    ruled = jax.custom_jvp(lambda x: swap(x))
    ruled.defjvp(lambda primals, tangents: (swap(*primals), swap(*tangents)))
    return ruled


def summed(term, w, xs, **options):
    return lax.scan(lambda total, x: (total + term(x), None), 0 * w, xs, **options)[0]


def in_scan(swap, xs, w):
    return summed(lambda x: w * w * swap(x), w, xs)


def in_fori_loop(swap, xs, w):
    return lax.fori_loop(0, 3, lambda i, total: total + w * swap(xs[i]), 0 * w)


def in_while_loop(swap, xs, w):
    def step(state):
        return state[0] + 1, state[1] + w * swap(xs[state[0]])

    return lax.while_loop(lambda state: state[0] < 3, step, (0, 0 * w))[1]


def in_nested_scans(swap, xs, w):
    return summed(lambda x: in_scan(swap, xs + x, w), w, xs, reverse=True, unroll=2)


def on_a_constant_of_the_loop(swap, xs, w):
    return summed(lambda x: w * x * swap(xs[0]), w, xs)


def in_jit_and_cond_in_scan(swap, xs, w):
    branch = jax.jit(lambda x: w * swap(x))
    return summed(lambda i: lax.cond(i != 1, branch, lambda x: w, xs[i]), w, jnp.arange(3))


def with_a_rule_in_scan(swap, xs, w):
    return summed(lambda x: x * with_vjp(swap)(w * x), w, xs)


def with_a_jvp_rule_in_scan(swap, xs, w):
    return summed(lambda x: x * with_jvp(swap)(w * x), w, xs)


def beside_checkpoint_in_scan(swap, xs, w):
    return summed(lambda x: jax.checkpoint(lambda w, y: w * w * y)(w, swap(x)), w, xs)


def in_checkpoint(swap, xs, w):
    return jax.checkpoint(lambda w: w * swap(xs[0]))(w)


def in_scan_in_checkpoint(swap, xs, w):
    return jax.checkpoint(functools.partial(in_scan, swap))(xs, w)


def in_checkpoint_in_scan(swap, xs, w):
    return summed(lambda x: in_checkpoint(swap, x[None], w), w, xs)


def grad(f, w):
    return jax.grad(lambda w: f(w).sum())(w)


def second_grad(f, w):
    return grad(functools.partial(grad, f), w)


def jvp(f, w):
    return jax.jvp(f, (w,), (w,))[1]


def linearize_and_apply_twice(f, w):
    linear = jax.linearize(f, w)[1]
    return linear(w) + linear(w + 1)


def vjp_and_apply_twice(f, w):
    pull_back = jax.vjp(f, w)[1]
    return pull_back(w)[0] + pull_back(w + 1)[0]


def derivative(transform, function, swap, xs):
    return transform(functools.partial(function, swap, xs), xs[1])


def assert_right(pair, swap, transform, function, swaps):
    def body(xs):
        return derivative(transform, function, swap, xs), swap.count()

    reference = functools.partial(derivative, transform, function, lax_swap)
    result, count = pair.run(body, ROWS)
    assert_rows(result, jax.jit(pair.map(reference))(pair.put(ROWS)))
    assert_rows(count, np.int32([swaps, swaps]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("transform", "function", "swaps"),
    [
        (grad, in_scan, 3),
        (grad, in_fori_loop, 3),
        (grad, in_nested_scans, 9),
        (grad, on_a_constant_of_the_loop, 3),
        (grad, in_jit_and_cond_in_scan, 2),
        (grad, with_a_rule_in_scan, 6),
        (grad, beside_checkpoint_in_scan, 3),
        (second_grad, in_scan, 3),
        (linearize_and_apply_twice, in_scan, 3),
        (vjp_and_apply_twice, with_a_rule_in_scan, 9),
        (jvp, in_while_loop, 3),
        (jvp, with_a_jvp_rule_in_scan, 6),
    ],
)
def test_derivative_is_that_of_ppermute_and_each_call_runs_once(
    pair, swap, transform, function, swaps
):
    assert_right(pair, swap, transform, function, swaps)


def test_grad_around_shard_map_keeps_the_calls_in_their_loop(pair, swap):
    def gradient(swap):
        mapped = pair.map(functools.partial(in_scan, swap))
        return jax.jit(lambda xs: grad(functools.partial(mapped, xs), xs[:, 1]))(pair.put(ROWS))

    assert_rows(gradient(swap), gradient(lax_swap))


@pytest.mark.parametrize("function", [in_checkpoint, in_scan_in_checkpoint, in_checkpoint_in_scan])
def test_checkpoint_runs_but_its_gradient_is_refused(pair, swap, function):
    assert_right(pair, swap, lambda f, w: f(w), function, 1 if function is in_checkpoint else 3)
    message = r"on symmetric buffer 'inbox' .* at test_.*\.py:\d+ .* jax\.checkpoint.* outside"
    with pytest.raises(TypeError, match=message):
        pair.compile(functools.partial(derivative, grad, function, swap), ROWS)


@pytest.mark.parametrize("transform", [grad, linearize_and_apply_twice])
def test_call_on_a_tangent_is_refused_where_jax_would_move_it(pair, swap, transform):
    with pytest.raises(TypeError, match=r"put on symmetric buffer 'inbox' .*tangent.*custom_vjp"):
        pair.compile(functools.partial(derivative, transform, with_a_jvp_rule_in_scan, swap), ROWS)


def test_solver_runs_until_its_derivative_needs_the_transposed_calls(pair, swap):
    def solved(swap, xs, w):
        def solve(matvec, b):
            return matvec(b)  # A swap is its own inverse.

        return lax.custom_linear_solve(swap, w * xs[0], solve, transpose_solve=solve)

    assert_right(pair, swap, lambda f, w: f(w), solved, 1)
    with pytest.raises(TypeError, match=r"put on symmetric buffer 'inbox' .*transposed"):
        pair.compile(functools.partial(derivative, grad, solved, swap), ROWS)


def test_linearized_while_loop_warns_that_it_runs_again(pair, swap):
    with pytest.warns(RuntimeWarning, match="symmetric buffer 'inbox' .* while_loop") as caught:
        assert_right(pair, swap, linearize_and_apply_twice, in_while_loop, 9)
    assert {warning.filename for warning in caught} == {__file__}


def test_cond_whose_branches_vmap_would_both_run_is_refused(pair, swap):
    def body(xs):
        return jax.vmap(lambda x: lax.cond(x[0] > 0, lambda: swap.count(), lambda: x.argmax()))(xs)

    with pytest.raises(TypeError, match="cannot be batched"):
        pair.compile(body, ROWS)


def test_scans_of_other_programs_still_lose_what_jax_moves_out(swap):
    def loss(w):
        return summed(lambda x: w * x * jnp.exp(ROWS[0, 0]), w, ROWS[0]).sum()

    outside = {eqn.primitive.name for eqn in jax.make_jaxpr(jax.grad(loss))(ROWS[0, 0]).eqns}
    assert ("exp" in outside) == (jax.__version_info__ < (0, 12))


def test_the_functions_of_jax_that_move_them_are_as_we_know_them():
    transpose = inspect.signature(solves._transpose_one_output)
    assert list(transpose.parameters) == ["linear_fun", "primals"]
    known = {
        (0, 10): ["jaxpr_known", "known_consts", "num_res"],
        (0, 11): ["jaxpr_known", "known_consts", "num_ures", "num_sres"],
    }
    function = getattr(loops, "_scan_known_hoisting", None)
    parameters = function and list(inspect.signature(function).parameters)
    assert parameters == known.get(jax.__version_info__[:2])


def test_jax_is_left_as_it_is_until_there_is_a_pool():
    script = """
import jax
from jax._src import dispatch, effects
from jax._src.lax.control_flow import loops, solves
from jax.interpreters import partial_eval

def functions():
    return [
        dispatch.RuntimeTokenSet.get_token_input,
        solves._transpose_one_output,
        effects.remat_allowed_effects.filter_not_in,
        partial_eval.custom_partial_eval_rules[loops.while_p],
        *([loops._scan_known_hoisting] if jax.__version_info__ < (0, 12) else []),
    ]

before = functions()
import jax_rocm_ar as jra
assert functions() == before
jra.symmetric.Pool(name="first")
wrapped = functions()
assert all(new != old for new, old in zip(wrapped, before))
jra.symmetric.Pool(name="second")
assert functions() == wrapped
"""
    python("-c", script, env={"JAX_PLATFORMS": "cpu"})
