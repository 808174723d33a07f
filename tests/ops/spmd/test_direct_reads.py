"""All-reduces whose ranks read each other's operands where they lie."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    assert_on_every_rank,
    assert_rows,
    extension,
    is_direct,
    random_values,
    rank_order_sum,
    run_into_fault,
    small_integers,
    with_algorithm,
)

import jax_rocm_ar as jra

DIRECT = list(filter(is_direct, jra.algorithms("psum")))
STAGED = dict(zip(DIRECT, ["one_shot_bulk", "two_shot_pull"], strict=True))


def psum(algorithm, x):
    return with_algorithm(algorithm, jra.psum, x, "x")


def test_they_run_in_one_process_on_whole_words_and_give_way_elsewhere(ranks):
    """With 32 bytes, most ranks' slices lie past the buffer."""
    inputs = [random_values((ranks.count, n), "float32") for n in (8, 8 * 1031, 3 << 16, 9)]
    compiled = ranks.compile(lambda xs: [[psum(a, x) for a in DIRECT] for x in xs], inputs)
    for record in jra.explain(compiled):
        may_read = jax.process_count() == 1 and record.nbytes != 36
        assert record.algorithm in (DIRECT if may_read else STAGED.values())
        assert may_read or "set by options, in place of" in record.reason
    for x, sums in zip(inputs, compiled(ranks.put(inputs)), strict=True):
        for total in sums:
            assert_on_every_rank(total, rank_order_sum(x))


@pytest.mark.parametrize("algorithm", DIRECT)
def test_a_loop_may_overwrite_operands_and_results_at_once(some_ranks, algorithm):
    def step(index, x):
        return (psum(algorithm, x) + index + lax.axis_index("x")) % 1009

    x = small_integers((some_ranks.count, 8200), "int32")
    body = functools.partial(lax.fori_loop, 0, 200, step)
    result = some_ranks.run(lambda x: body(x) - lax.axis_index("x"), x)
    for index in range(200):
        first = x.sum(0, dtype="int32") + index
        x = (first + np.arange(some_ranks.count, dtype="int32")[:, None]) % 1009
    assert_rows(result, x - np.arange(some_ranks.count, dtype="int32")[:, None])


@pytest.mark.usefixtures("restarted")
@pytest.mark.parametrize("algorithm", DIRECT)
def test_a_rank_that_comes_after_its_peers_gave_up_reads_nothing(some_ranks, algorithm):
    """Their buffers are so large that the CPU's allocator unmaps them."""

    def body(x):
        is_late = lax.axis_index("x") == 1
        delay = lax.cond(is_late, lambda: jax.pure_callback(sleep, x[0], x[0]), lambda: x[0])
        return psum(algorithm, jnp.broadcast_to(delay, (10 << 20,)))[:1]

    def sleep(x):
        end = time.monotonic() + 10  # Another process may hear of the fault only in its own call.
        while time.monotonic() < end and not extension().find_fault(None):
            time.sleep(0.01)
        time.sleep(0.5)  # for the peers to end
        return x

    x = small_integers((some_ranks.count, 1))
    program = some_ranks.compile(body, x, check_vma=False)
    jra.init(timeout=0.2)
    message, _ = run_into_fault(program, some_ranks.put(x))
    assert "waited 0.2 s for rank 1 " in message
