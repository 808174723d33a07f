"""Pools between processes.

The stand-in itself refuses to open a handle twice, or to free what another process has open.
"""

import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from support import Ranks, assert_rows, small_integers

import jax_rocm_ar as jra
from amd.stand_in.library import INVALID_VALUE, OUT_OF_MEMORY
from amd.symmetric_cases import TransferCase, check, neighbour

TWO_BY_TWO = [[0, 1], [2, 3]]


def start(hip):
    """The arenas."""
    jra.init(timeout=100)
    return hip.mappings()


def gpus_of(mappings):
    """Whose memory this process owns, and whose it has opened."""
    return [sorted(m.gpu for m in mappings if m.imported == imported) for imported in (0, 1)]


def open_and_close(hip, axis_name):
    arenas = start(hip)
    with contextlib.closing(
        jra.symmetric.Pool(Ranks(jax.devices(), a=2, b=2).mesh, axis_name, name="p")
    ) as pool:
        for name in "abc":
            pool.empty(8, "float32", name=name)
        added = hip.mappings() - arenas
    assert hip.mappings() == arenas
    return gpus_of(added)


def test_a_process_opens_each_peers_pool_once_and_close_undoes_it(shared_host):
    two = shared_host(TWO_BY_TWO)
    for axis_name in (None, "a"):
        assert two.run(open_and_close, axis_name) == [[[0, 1], [2, 3]], [[2, 3], [0, 1]]]
    assert two.run(open_and_close, "b") == [[[0, 1], []], [[2, 3], []]]


def shut_down_with_an_open_pool(hip):
    arenas = start(hip)
    jra.symmetric.empty(8, "float32", name="left open")
    jra.shutdown()
    # Only the next init knows that every peer has closed them.
    assert gpus_of(hip.mappings() - arenas) == [hip.gpus, []]
    assert start(hip) == arenas


def test_shutdown_closes_the_peers_pools_and_the_next_init_frees_its_own(shared_host):
    shared_host(TWO_BY_TWO).run(shut_down_with_an_open_pool)


@contextlib.contextmanager
def failing(hip, call, error):
    """On the last GPU that makes such calls, so that there is something to undo."""
    hip.fail(call, 2 if call == "hipIpcOpenMemHandle" else 3, error)
    with pytest.raises(jra.CollectiveError) as raised:
        yield raised
    hip.api.StandInStopFailing()


def fail_to_create(hip, call, error):
    arenas = start(hip)
    with failing(hip, call, error) as raised:
        jra.symmetric.Pool(name="cases")
    assert hip.mappings() == arenas
    check(hip, [TransferCase(4, "float32", (1, 8))], seed=1)
    return str(raised.value)


@pytest.mark.parametrize(
    ("call", "error", "phrases"),
    [
        ("hipExtMallocWithFlags", OUT_OF_MEMORY, ["allocates", "out of memory"]),
        ("hipIpcGetMemHandle", INVALID_VALUE, ["HSA_ENABLE_IPC_MODE_LEGACY"]),
        ("hipIpcOpenMemHandle", INVALID_VALUE, ["maps", "HSA_ENABLE_IPC_MODE_LEGACY"]),
    ],
    ids=["allocation", "export", "open"],
)
def test_a_failure_in_one_process_is_an_error_in_all_and_leaves_nothing(
    shared_host, call, error, phrases
):
    first, second = shared_host(TWO_BY_TWO).run(fail_to_create, call, error)
    assert first == second
    assert all(phrase in first for phrase in ["Process 1 failed", f"{call} failed", *phrases])


def fail_to_zero(hip):
    start(hip)
    with contextlib.closing(jra.symmetric.Pool(name="p", nbytes=256)) as pool:
        with failing(hip, "hipMemsetAsync", INVALID_VALUE) as raised:
            pool.empty(256, "int8", name="all")
        assert pool.usage().used == 0
        pool.empty(256, "int8", name="all")
    return str(raised.value)


def test_a_buffer_that_one_process_cannot_zero_is_allocated_in_none(shared_host):
    for message in shared_host(TWO_BY_TWO).run(fail_to_zero):
        assert "Process 1 failed while it zeroes" in message


def allocate_and_free(hip, rounds):
    """Some buffers are freed with their work still queued, and the next must start as zeros."""
    arenas, ranks = start(hip), Ranks(jax.devices())

    @jax.jit
    @jax.shard_map(mesh=ranks.mesh, in_specs=(PartitionSpec(), ranks.spec), out_specs=ranks.spec)
    def pass_on(buffer, x):
        before = buffer.read()
        buffer.barrier("x")
        buffer.put(x, "x", peer=neighbour(1), signal=0)
        buffer.wait(0, 1, until="equal")
        return before + buffer.read()

    x = small_integers((ranks.count, 64))
    with contextlib.closing(jra.symmetric.Pool(name="room for one", nbytes=512)) as pool:
        with_pool = hip.mappings()
        for step in range(rounds):
            buffer = pool.empty((1, 64), "float32", name="again", signals=1)
            result = pass_on(buffer, ranks.put(x)) if step % 20 == 0 else None
            assert hip.mappings() == with_pool
            buffer.free()
            if result is not None:
                assert_rows(result, np.roll(x, 1, axis=0))
    assert hip.mappings() == arenas
    jra.check()


def test_1000_rounds_of_allocating_and_freeing_map_no_more_memory(shared_host):
    shared_host(TWO_BY_TWO).run(allocate_and_free, 1000)
