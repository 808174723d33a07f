"""Long series of calls, in which ranks drift apart and buffers and epochs are reused."""

import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import multihost_utils
from support import (
    assert_on_every_rank,
    assert_rows,
    extension,
    local,
    round_bytes,
    small_integers,
    with_algorithm,
)

import jax_rocm_ar as jra
from jax_rocm_ar._src.compiler.explain import records_of
from jax_rocm_ar._src.model import OPERATIONS
from jax_rocm_ar._src.planning import planner
from jax_rocm_ar._src.runtime import lifecycle


def pattern(shape, rank, step):
    position = jnp.arange(np.prod(shape), dtype=jnp.int32).reshape(shape)
    return (position * (rank + 1) + step * 5 + rank) % 13


def late_on_one_rank(x, step, count):
    """Returns x, after extra work on a different rank each step."""
    work = jnp.where(lax.axis_index("x") == step % count, 3, 0)
    start = lax.pcast(jnp.eye(48), "x", to="varying")
    busy = lax.fori_loop(0, work, lambda _, m: jnp.tanh(m @ m), start)
    return jnp.where(jnp.isnan(busy[0, 0]), 0, x)


def test_fast_rank_leaves_a_slow_ones_data_alone(some_ranks):
    n, shape = some_ranks.count, (4, 8192)

    def body(buffer):
        def step(buffer, index):
            fresh = pattern(shape, lax.axis_index("x"), index).astype(buffer.dtype)
            total = jra.psum(late_on_one_rank(jnp.fmax(buffer, fresh), index, n), "x")
            expected = sum(pattern(shape, rank, index) for rank in range(n))
            return buffer * jnp.nan, jnp.sum(total != expected)

        return lax.scan(step, buffer, jnp.arange(2000))

    buffer = np.full((n, *shape), np.nan, jnp.bfloat16)
    _, errors = some_ranks.run(body, buffer, donate_argnums=0)
    assert not local(errors).any()


@pytest.mark.parametrize("calls", [1, 2, 3])
def test_replayed_program_gives_each_run_its_own_sum(some_ranks, calls):
    def body(x):
        for _ in range(calls):
            x = jra.psum(x + lax.axis_index("x"), "x")
        return x

    inputs = small_integers((1000, some_ranks.count, 64), "int32")
    on_gpu = jax.default_backend() != "cpu"
    graphs = {"xla_gpu_graph_min_graph_size": 1} if on_gpu else {}
    program = some_ranks.compile(body, inputs[0], compiler_options=graphs)
    for x in inputs:
        result = program(some_ranks.put(x))
        for _ in range(calls):
            total = (x + np.arange(some_ranks.count)[:, None]).sum(0, dtype=np.int32)
            x = np.broadcast_to(total, x.shape)
        assert_rows(result, x)


def test_independent_gathers_with_skew(some_ranks):
    n, shape = some_ranks.count, (1, 896)

    def body(step):
        rank = late_on_one_rank(lax.axis_index("x"), step, n)
        errors = 0
        for call in range(7):
            gathered = jra.all_gather(pattern(shape, rank, step + call).astype(jnp.bfloat16), "x")
            expected = jnp.stack([pattern(shape, other, step + call) for other in range(n)])
            errors += jnp.sum(gathered != expected)
        return step + 1, errors

    step = some_ranks.put(np.zeros(n, np.int32))
    program = some_ranks.compile(body, np.zeros(n, np.int32))
    for _ in range(1000):
        step, errors = program(step)
        assert not local(errors).any()


def move_epochs(epoch):
    multihost_utils.sync_global_devices("idle")
    for device in jax.local_devices():
        extension().set_epochs(jax.devices().index(device), epoch)
    multihost_utils.sync_global_devices("moved")


@pytest.mark.parametrize("tiny_algorithm", jra.algorithms("psum"))
def test_old_packets_do_not_pass_for_new_ones_after_the_epochs_wrap(
    some_ranks, tiny_algorithm, restarted
):
    n, elements = some_ranks.count, extension().PACKET_ROUND_BYTES // 4

    def summing(algorithm, x):
        def body(x):
            return with_algorithm(algorithm, jra.psum, late_on_one_rank(x, 1, n), "x")

        program = some_ranks.compile(body, x)
        return lambda x: assert_on_every_rank(program(some_ranks.put(x)), x.sum(0))

    large, tiny = small_integers((n, elements)), small_integers((n, 2))
    check_large, check_tiny = summing("one_shot_packets", large), summing(tiny_algorithm, tiny)
    jra.shutdown()
    jra.init(timeout=100)
    move_epochs(0x80000010)
    check_large(large)
    check_large(large + 1)
    move_epochs(0xFFFFFFFA)
    for step in range(22 // (2 if tiny_algorithm.startswith("two") else 1)):
        check_tiny(tiny + step)
    # On a GPU the tiny calls have moved only the first block's epochs, so the others still wrap.
    for step in range(24):
        check_large(large + 2 + step)


def test_exact_around_every_threshold_and_bank_size(some_ranks):
    n = some_ranks.count
    topology = lifecycle.start_if_alone(lifecycle.default_platform())
    _, rule = planner.find_rule(OPERATIONS["psum"], [some_ranks.mesh.device_ids], topology)
    blocks = min(topology.resident_blocks([[d.id for d in some_ranks.devices]]), 64)
    cases = [("auto", edge) for edge in (*(start - 1 for start, _ in rule.steps[1:]), rule.limit)]
    for algorithm in jra.algorithms("psum"):
        bank = round_bytes(extension(), algorithm)
        cases.append((algorithm, bank * blocks * (n if algorithm.startswith("two") else 1)))

    def body(step):
        errors = []
        for algorithm, edge in cases:
            for shape in [(edge // 4 - 1,), (edge // 4,), (edge // 4 + 1,)]:
                x = pattern(shape, lax.axis_index("x"), step)
                total = with_algorithm(algorithm, jra.psum, x, "x")
                errors.append(
                    jnp.sum(total != sum(pattern(shape, rank, step) for rank in range(n)))
                )
        return jnp.stack(errors)

    assert not local(some_ranks.run(body, np.ones(n, np.int32))).any()


def test_vmap_across_the_limit_falls_back(some_ranks):
    n = some_ranks.count
    topology = lifecycle.start_if_alone(lifecycle.default_platform())
    limit = planner.find_rule(OPERATIONS["psum"], [some_ranks.mesh.device_ids], topology)[1].limit
    x = small_integers((n, 2, limit // 4))
    program = jax.jit(some_ranks.map(jax.vmap(lambda row: jra.psum(row, "x"))))
    for rows, on_kernels in [(x[:, :1], True), (x, False)]:
        compiled = program.lower(some_ranks.put(rows)).compile()
        assert [r.algorithm != "jax.lax" for r in records_of(compiled)] == [on_kernels]
        assert_on_every_rank(compiled(some_ranks.put(rows)), rows.sum(0))


@pytest.mark.parametrize("mix", ["ours", "loops", "lax"])
def test_24_independent_branches(some_ranks, mix):
    def branch(index, x):
        def step(x):
            return jra.psum(x @ x, "x") % 5

        if mix == "loops" and index % 3 == 0:
            return (
                lax.fori_loop(0, 2, lambda _, t: t + step(x), jnp.zeros_like(x, shape=x.shape)) / 2
            )
        if mix == "lax" and index % 2:
            gathered = lax.all_gather(x @ x, "x").sum(0) if index % 4 == 1 else lax.psum(x @ x, "x")
            return gathered % 5
        return step(x)

    def body(xs):
        return [branch(index, x) for index, x in enumerate(xs)]

    xs = list(small_integers((24, some_ranks.count, 96, 96)))
    program = some_ranks.compile(body, xs, only_kernels=mix != "lax")
    placed, expected = some_ranks.put(xs), [(x @ x).sum(0) % 5 for x in xs]
    for _ in range(10):
        for result, total in zip(program(placed), expected, strict=True):
            assert_on_every_rank(result, total)


def test_between_lax_collectives(some_ranks):
    def body(library, x):
        for _ in range(3):
            x = library.psum(lax.psum(x, "x") % 7 + x, "x") % 11 + x
        return lax.psum(x, "x")

    some_ranks.assert_like_lax(body, small_integers((some_ranks.count, 300)), only_kernels=False)


def test_two_threads_with_a_program_each(some_ranks):
    n, runs = some_ranks.count, 100
    inputs = [small_integers((n, 500), seed=seed) for seed in range(2)]
    programs = [
        some_ranks.compile(lambda x: jra.psum(x, "x"), inputs[0]),
        some_ranks.compile(lambda x: jra.psum(jra.all_gather(x, "x"), "x").sum(0) / n, inputs[1]),
    ]
    # Processes must start their programs in one order, as with jax.lax; then they run at once.
    turns = [threading.Semaphore(1 - i if jax.process_count() > 1 else runs) for i in range(2)]
    correct = [0, 0]

    def work(index):
        for run in range(runs):
            x = inputs[index] + run
            placed = some_ranks.put(x)
            turns[index].acquire(timeout=60)
            result = programs[index](placed)
            turns[1 - index].release()
            correct[index] += (local(result) == x.sum(0)).all()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert correct == [runs, runs]


def test_exact_while_xla_allocates_frees_and_compiles(some_ranks):
    def body(x):
        return lax.fori_loop(0, 200, lambda _, t: t + jra.psum(x, "x"), jra.psum(x, "x"))

    x = small_integers((some_ranks.count, 4096))
    program = some_ranks.compile(body, x)
    for run in range(5):
        result = program(some_ranks.put(x + run))
        garbage = jax.jit(lambda run=run: jnp.full(2**22 + run, jnp.nan))()
        garbage.block_until_ready().delete()
        gc.collect(0)
        assert_on_every_rank(result, 201 * (x + run).sum(0))
