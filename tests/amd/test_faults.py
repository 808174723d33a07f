"""The fault paths of the HIP kernels: every wait ends, and no result looks right."""

import dataclasses
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import Ranks, local, run_into_fault, small_integers, with_algorithm

import jax_rocm_ar as jra
from amd.cases import CASES, NORM_CASES, Case, calls_of, check
from amd.machine_code.rules import ARCHITECTURES
from amd.stand_in.library import HOST

ELEMENTS = 4096  # Enough for two blocks.
PERIOD_SECONDS = 2**23 / 25e6  # on the stand-in's clock
LOADS_OF_A_LOOK = 2  # the timeout, and who has departed


def run_until_fault(hip, ranks, body, timeout):
    jra.shutdown()
    jra.init(timeout=timeout)
    x = small_integers((ranks.count, ELEMENTS))
    compiled = ranks.compile(body, x, check_vma=False)
    hip.take_launches()
    with pytest.raises(jax.errors.JaxRuntimeError) as raised:
        jax.block_until_ready(compiled(ranks.put(x)))
    assert {launch.blocks for launch in hip.take_launches() if "Reduce" in launch.kernel} == {2}
    with pytest.raises(jra.CollectiveError):
        jra.check()
    return str(raised.value)


def recover(hip, count, algorithm):
    jra.shutdown()
    check(hip, [Case("psum", algorithm, count, "float32", (1, ELEMENTS))], [1])


def meet_another_call(hip, count, algorithm):
    def body(x):
        calls = [lambda x, f=f: with_algorithm(algorithm, f, x, "x") for f in (jra.psum, jra.pmax)]
        return lax.cond(lax.axis_index("x") == 1, *calls, x)

    message = run_until_fault(hip, Ranks(jax.devices()[:count]), body, timeout=100)
    recover(hip, count, algorithm)
    return message


def without_rank_1(algorithm):
    def call(x):
        return with_algorithm(algorithm, jra.psum, x, "x")

    return lambda x: lax.cond(lax.axis_index("x") == 1, jnp.negative, call, x)


def wait_in_vain(hip, count, algorithm):
    ranks = Ranks(jax.devices()[:count])
    message = run_until_fault(hip, ranks, without_rank_1(algorithm), timeout=0.2)
    recover(hip, count, algorithm)
    return message


@pytest.mark.parametrize(
    ("count", "algorithm"),
    [
        (2, "one_shot_packets"),
        (3, "two_shot_packets"),
        (2, "two_shot_bulk"),
        (3, "two_shot_pull"),
        (3, "two_shot_direct"),
    ],
)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_faults_are_reported_and_init_recovers(shared_host, architecture, count, algorithm):
    three = shared_host([[0, 1, 2]], architecture=architecture)
    [message] = three.run(meet_another_call, count, algorithm)
    assert "Every rank must make the same calls" in message
    assert "rank 1 (process 0, GPU 0000:a1:00.0)" in message
    assert "waited" not in message
    [message] = three.run(wait_in_vain, count, algorithm)
    assert "waited 0.2 s for rank 1 (process 0, GPU 0000:a1:00.0)" in message


def is_poison(x):
    return x == np.iinfo(x.dtype).max if x.dtype.kind == "i" else np.isnan(x)


def fill_results(hip):
    """With the fault's record kept from the host, a call returns its result as on a GPU."""
    for gpu in hip.gpus:
        hip.api.StandInDropWrites(gpu, HOST)
    jra.init(timeout=0.2)
    everyone = Ranks(jax.devices())
    x = small_integers((everyone.count, ELEMENTS))
    total = local(everyone.run(without_rank_1("one_shot_packets"), x, check_vma=False))
    assert np.isnan(np.delete(total, 1, axis=0)).all()
    with pytest.raises(jra.CollectiveError, match=r"waited 0.2 s for rank 1"):
        jra.check()

    for count in sorted({case.ranks for case in CASES}):
        all_bf16 = [dataclasses.replace(case, weight_dtype="bfloat16") for case in NORM_CASES]
        cases = [case for case in CASES + all_bf16 if case.ranks == count]
        ranks, inputs = Ranks(jax.devices()[:count]), [case.inputs(0) for case in cases]
        results, launches = hip.run(ranks.compile(calls_of(cases), inputs), ranks.put(inputs))
        assert {launch.kernel for launch in launches} == {case.kernel for case in cases}
        for case, result in zip(cases, results, strict=True):
            assert all(is_poison(local(part)).all() for part in jax.tree.leaves(result)), case


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_after_a_fault_every_kernel_fills_its_result_with_nan(host, architecture):
    host([list(range(8))], architecture=architecture).run(fill_results)


def looks_of_a_long_wait(hip):
    """How often each thread has read the host page, and the periods that it had for that."""
    ranks = Ranks(jax.devices())
    x = small_integers((ranks.count, 256))
    jra.init(timeout=1)
    compiled = ranks.compile(without_rank_1("one_shot_packets"), x, check_vma=False)
    hip.take_launches()
    hip.api.StandInTakeLoadsFromHost()
    began = time.monotonic()
    run_into_fault(compiled, ranks.put(x))
    periods = (time.monotonic() - began) / PERIOD_SECONDS
    [launch] = hip.take_launches()
    return hip.api.StandInTakeLoadsFromHost() / LOADS_OF_A_LOOK / launch.threads, periods


def test_a_wait_reads_host_memory_only_once_in_a_period(host):
    """More often, the waiting waves would hold up every other launch on their GPU."""
    [(looks, periods)] = host([[0, 1]]).run(looks_of_a_long_wait)
    assert 0 < looks <= periods
