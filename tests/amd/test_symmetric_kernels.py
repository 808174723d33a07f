"""The kernels of symmetric memory as machine code, run from jax.jit and checked bit for bit."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import SUMMED_DTYPES, Ranks, assert_on_every_rank, assert_rows

import jax_rocm_ar as jra
from amd.machine_code.rules import ARCHITECTURES
from amd.stand_in import build
from amd.symmetric_cases import (
    DIRECT_READ_CASES,
    DirectReadCase,
    TransferCase,
    assert_launched,
    check,
    neighbour,
    one_sided_cases,
)
from amd.test_stand_in import altered

ALL_GPUS = [list(range(8))]


def move_rows(hip, ranks):
    launches = check(hip, one_sided_cases(ranks), seed=ranks)
    grids = {(launch.kernel, launch.blocks) for launch in launches if launch.threads > 64}
    assert grids >= {(kernel, blocks) for kernel in ("Put", "Get") for blocks in (1, 2)}


def pull_short_and_long(hip, cases):
    # Moving bytes is slow, and the cases with 3 ranks take the unaligned kernels further.
    long = [case.lengthened(hip) for case in cases if not case.unaligned]
    launches = check(hip, cases + long + cases, seed=1)
    full = {launch.kernel for launch in launches if (launch.blocks, launch.threads) == (2, 512)}
    assert full >= {case.kernel for case in long}


def pull_in_two_groups(hip, cases):
    """The pool spans both, so the one-shot kernels end with a round of headers."""
    jra.init(timeout=100)
    size = cases[0].ranks
    ranks = Ranks(jax.devices()[: 2 * size], y=2, x=size)
    with contextlib.closing(jra.symmetric.Pool(ranks.mesh, name="both")) as pool:
        for seed, case in enumerate(case.lengthened(hip) for case in cases):
            halves = [case.inputs(2 * seed + half) for half in range(2)]
            x = np.concatenate(halves)
            buffer = pool.empty(case.buffer_shape(x), x.dtype, name=str(case))
            compiled = ranks.compile(functools.partial(case.call, buffer), x)
            hip.seed(seed, ranks.count, len(case.kernels))
            result, launches = hip.run(compiled, ranks.put(x))
            assert_launched(hip, launches, [case])
            assert_rows(result, [row for half in halves for row in case.expected(half)])
    jra.check()


def pulls_of(ranks):
    return [case for case in DIRECT_READ_CASES if case.ranks == ranks]


@pytest.mark.parametrize("count", [2, 3, 4, 8], ids="{}ranks".format)
@pytest.mark.parametrize("architecture", ARCHITECTURES, scope="class")
class TestEveryKernel:
    def test_puts_gets_signals_and_the_table_are_exact(self, shared_host, architecture, count):
        shared_host(ALL_GPUS, architecture=architecture).run(move_rows, count)

    def test_three_rounds_of_two_blocks_are_exact(self, shared_host, architecture, count):
        shared_host(ALL_GPUS, architecture=architecture).run(pull_short_and_long, pulls_of(count))

    def test_every_type_of_sum_is_exact(self, shared_host, architecture, count):
        """Each kernel has its own copy of the code for each type."""
        cases = [
            dataclasses.replace(case, dtype=dtype, shard=(1, 173 if case.unaligned else 176))
            for case in pulls_of(count)
            for dtype in SUMMED_DTYPES
            if case.op == "psum"
            # An odd number of 8-byte values still fills a packet pair, so those are not unaligned.
            and not (case.unaligned and dtype.endswith("64") and "packets" in case.algorithm)
        ]
        shared_host(ALL_GPUS, architecture=architecture).run(check, cases, 2)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_groups_that_are_part_of_their_pool_are_exact(shared_host, architecture):
    for count in (2, 3, 4):
        cases = [case for case in pulls_of(count) if case.algorithm != "two_shot_bulk"]
        shared_host(ALL_GPUS, architecture=architecture).run(pull_in_two_groups, cases)


@pytest.mark.parametrize("visible", [[[0], [1], [2]], [[0, 1], [2, 3]]], ids=["3x1", "2x2"])
def test_every_call_is_exact_between_processes(host, visible):
    ranks, processes = sum(map(len, visible)), host(visible)
    processes.run(move_rows, ranks)
    processes.run(pull_short_and_long, pulls_of(ranks))


def pass_messages(hip, rounds):
    """A rank in a ring leads its receiver by fewer rounds than there are ranks."""
    jra.init(timeout=100)
    ranks = Ranks(jax.devices())
    slots = ranks.count + 1
    buffer = jra.symmetric.empty((slots, 8), "int32", name="ring", signals=1)

    def message(step, rank):
        return (step * 1000 + rank * 100 + jnp.arange(8)).astype(jnp.int32)

    def one_round(step, wrong):
        buffer.put(message(step, neighbour(0)), "x", peer=neighbour(1), at=step % slots, signal=0)
        received = buffer.read(at=step % slots, rows=1, signal=0)[0]
        return wrong + jnp.sum(received != message(step, neighbour(-1)))

    zeros = np.zeros(ranks.count, np.int64)
    compiled = ranks.compile(lambda wrong: lax.fori_loop(0, rounds, one_round, wrong), zeros)
    wrong, launches = hip.run(compiled, ranks.put(zeros))
    assert_on_every_rank(wrong, np.int64(0))
    jra.check()
    puts, skew = dict.fromkeys(hip.gpus, 0), 0
    for launch in launches:
        puts[launch.gpu] += launch.kernel == "Put"
        skew = max(skew, max(puts.values()) - min(puts.values()))
    assert {launch.kernel for launch in launches} == {"Put", "Get"}
    return list(puts.values()), skew


def test_10000_rounds_of_put_and_wait_with_skew_and_no_barrier(host):
    """The skew is the scheduler's, which gives every launch a random start and pace."""
    [(puts, skew)] = host([[0, 1, 2]]).run(pass_messages, 10_000)
    assert puts == [10_000] * 3
    assert skew >= 2


def check_under_many_seeds(hip, case):
    case = case.lengthened(hip) if isinstance(case, DirectReadCase) else case
    for seed in range(8):
        check(hip, [case], seed)


SCRATCH = DirectReadCase("psum", "two_shot_bulk", 2, "int32", (1, 256))
SIGNALLED = TransferCase(2, "int32", (4, 256))


@pytest.mark.parametrize(
    ("case", "kernel", "pattern"),
    [
        (SIGNALLED, "Put", "buffer_wbl2 .*"),
        (SCRATCH, SCRATCH.kernel, "buffer_wbl2 .*"),
        (SCRATCH, SCRATCH.kernel, "buffer_inv .*"),
    ],
    ids=["put, no write-back", "two-shot, no write-back", "two-shot, no acquire"],
)
def test_a_kernel_without_its_fence_gives_wrong_bits(
    host, kernels, tmp_path, case, kernel, pattern
):
    listings = build.write_listings(altered(kernels, kernel, pattern, "s_nop 0"), tmp_path)
    with pytest.raises(AssertionError, match="wrong bits"):
        host([[0, 1]], listings=listings).run(check_under_many_seeds, case)
