"""Which calls count as the same in two processes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import ALONE, assert_on_every_rank, run_into_fault, small_integers

import jax_rocm_ar as jra

pytestmark = pytest.mark.launched


def total(x):
    return jra.psum(x, "x")


@pytest.fixture
def x(some_ranks):
    return small_integers((some_ranks.count, 8))


def test_programs_of_one_name_that_share_a_helper_are_told_apart(some_ranks, x, restarted):
    odd = jax.process_index() == 1
    program = some_ranks.compile(
        (lambda x: total(x + 1)) if odd else (lambda x: total(x * x)), x, compiler_options=ALONE
    )
    message, _ = run_into_fault(program, some_ranks.put(x))
    assert " met " in message and "(process 1, " in message


def test_gathers_of_different_numbers_of_rows_are_told_apart(some_ranks, restarted, pool_of):
    buffer = pool_of(some_ranks).empty((8, 16), jnp.float32, name="rows")
    rows = 4 if jax.process_index() == 1 else 2
    gather = jax.shard_map(
        lambda buffer: buffer.all_gather("x", rows=rows, axis=1, tiled=True),
        mesh=some_ranks.mesh,
        in_specs=jax.P(),
        out_specs=jax.P("x"),
        check_vma=False,
    )
    message, _ = run_into_fault(jax.jit(gather, compiler_options=ALONE), buffer)
    assert " met " in message


def test_one_program_may_differ_in_constants_local_work_and_starting_line(some_ranks, x):
    process = jax.process_index()
    shared = jax.jit(total)
    if process == 1:  # JAX will reuse the trace that this program has made.
        jax.jit(some_ranks.map(lambda x: shared(x) * 2)).trace(some_ranks.put(x))

    def body(x):
        if process == 1:
            x = jnp.abs(x)
        return lax.fori_loop(0, 2, lambda _, t: t + shared(x + process), 0 * x)

    program = jax.jit(some_ranks.map(body), compiler_options=ALONE)
    if process == 1:  # noqa: SIM108
        result = program(some_ranks.put(x))
    else:
        result = program(some_ranks.put(x + 0))
    offsets = sum(device.process_index for device in some_ranks.devices)
    assert_on_every_rank(result, 2 * (x.sum(0) + offsets))


@pytest.mark.parametrize("transform", ["none", "grad"])
def test_eager_program_may_be_started_from_different_lines(some_ranks, x, transform):
    program, expected = some_ranks.map(total, check_vma=False), x.sum(0)
    if transform == "grad":
        program = functools.partial(lambda f, x: jax.vjp(f, x)[1](x)[0], program)
    with jra.options(fallback="never"):
        if jax.process_index() == 1:
            result = program(some_ranks.put(x))
        else:
            result = program(some_ranks.put(np.abs(x)))
    assert_on_every_rank(result, expected)
