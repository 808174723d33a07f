"""A bad call on a symmetric buffer is reported, writes nothing, and gives NaN."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import Ranks, local, with_algorithm

import jax_rocm_ar as jra
from amd.machine_code.rules import ARCHITECTURES
from amd.stand_in.library import HOST
from amd.symmetric_cases import DIRECT_READ_CASES, TransferCase, assert_launched, prepared

ROWS, COLUMNS, SIGNALS = 8, 2048, 2
# Five rows are too many for one block.
ONE_SIDED = {
    "put": lambda b, peer, at, signal: b.put(ones(1), "x", peer=peer, at=at, signal=signal),
    "long put": lambda b, peer, at, signal: b.put(ones(5), "x", peer=peer, at=at, signal=signal),
    "signal": lambda b, peer, at, signal: b.signal(signal, "x", peer=peer),
    "get": lambda b, peer, at, signal: b.get("x", peer=peer, at=at, rows=5),
    "read": lambda b, peer, at, signal: b.read(at=at, rows=1, signal=signal),
    "long read": lambda b, peer, at, signal: b.read(at=at, rows=5, signal=signal),
}
# These tell their peers that they have begun, in the arenas.
COLLECTIVE = {
    "barrier": lambda b, *_: b.barrier("x"),
    "all_gather": lambda b, *_: b.all_gather("x", rows=1),
    "one-shot psum": lambda b, *_: with_algorithm("one_shot_bulk", b.psum, "x", rows=1),
    "packet psum": lambda b, *_: with_algorithm("two_shot_packets", b.psum, "x", rows=1),
    "bulk psum": lambda b, *_: with_algorithm("two_shot_bulk", b.psum, "x", rows=1),
}
CALLS = {
    **ONE_SIDED,
    **COLLECTIVE,
    "call": lambda b, *_: b.call(lambda table: jnp.where(table[:16].any(), 0, jnp.nan), "x"),
}
CAUSES = {"peer": "a peer outside", "at": "pass the buffer's end", "signal": "does not have"}


def ones(rows):
    return jnp.ones((rows, COLUMNS), jnp.float32)


def restart(hip, timeout=100):
    """With the fault's record kept from the host, a call returns its result as on a GPU."""
    for gpu in hip.gpus:
        hip.api.StandInDropWrites(gpu, HOST)
    jra.shutdown()
    jra.init(timeout=timeout)


def new_pool():
    return jra.symmetric.Pool(name="small", nbytes=1 << 20)


def new_buffer(pool=None):
    pool = pool or new_pool()
    return pool.empty((ROWS, COLUMNS), "float32", name="guarded", signals=SIGNALS)


def program_of(call):
    """Takes a buffer, and an array with the peer, the row and the signal."""

    def body(buffer, operands):
        result = CALLS[call](buffer, *operands)
        return [] if result is None else [result[None]]

    ranks = Ranks(jax.devices())
    specs = dict(in_specs=PartitionSpec(), out_specs=ranks.spec)
    return jax.jit(jax.shard_map(body, mesh=ranks.mesh, check_vma=False, **specs))


def changed_words(hip, action):
    """The result of `action`, and which 8-byte words it changed in each allocation."""
    before = {mapping: mapping.contents() for mapping in hip.mappings()}
    result = action()
    jax.effects_barrier()  # A put has no result to wait for.
    return result, {m: np.flatnonzero(m.contents() != old).tolist() for m, old in before.items()}


def run_into_fault(hip, arenas, program, buffer, operands, *, sends_headers=False):
    """Returns the message. Every rank makes the bad call, so none has anything to write."""
    operands = np.array(operands, np.int32)
    results, changes = changed_words(hip, lambda: list(map(local, program(buffer, operands))))
    assert all(np.isnan(result).all() for result in results)
    assert len(changes) == 2 * len(arenas)
    for mapping, words in changes.items():
        if mapping not in arenas:
            assert words == [], "a pool was written"
        elif not sends_headers:
            assert words == [0], "an arena has more than its abort word"
    with pytest.raises(jra.CollectiveError) as raised:
        jra.check()
    return str(raised.value)


def go_out_of_range(hip, call, names):
    rows = 1 if call in ("put", "read") else 5
    # The last row's offset is a multiple of 2**32 bytes.
    bad = {"peer": [2, 8, -1], "at": [ROWS - rows + 1, -1, 2**19], "signal": [SIGNALS, -1]}
    program = program_of(call)
    for name, value in [(each, value) for each in names for value in bad[each]]:
        restart(hip)
        arenas = hip.mappings()
        operands = [value * (name == each) for each in CAUSES]
        message = run_into_fault(hip, arenas, program, new_buffer(), operands)
        assert re.search(f"{call.split()[-1]} on symmetric .*{CAUSES[name]}", message), value


@pytest.mark.parametrize(
    ("call", "names"),
    [
        ("put", ["peer", "at", "signal"]),
        ("long put", ["peer", "at", "signal"]),
        ("signal", ["peer", "signal"]),
        ("get", ["peer", "at"]),
        ("read", ["at", "signal"]),
        ("long read", ["at", "signal"]),
    ],
    ids=ONE_SIDED,
)
def test_an_operand_out_of_range_is_a_fault_that_writes_nothing(shared_host, call, names):
    shared_host([[0, 1]]).run(go_out_of_range, call, names)


def use_after_free(hip, call):
    """An id on the devices is checked by the kernel alone."""
    restart(hip)
    arenas, pool = hip.mappings(), new_pool()
    old = new_buffer(pool)
    stale = jax.device_put(old, NamedSharding(Ranks(jax.devices()).mesh, PartitionSpec()))
    old.free()
    new_buffer(pool)
    return run_into_fault(
        hip, arenas, program_of(call), stale, [0, 0, 0], sends_headers=call in COLLECTIVE
    )


@pytest.mark.parametrize("call", CALLS)
def test_a_freed_buffer_is_a_fault_that_leaves_its_successor_alone(shared_host, call):
    [message] = shared_host([[0, 1]]).run(use_after_free, call)
    assert re.search(f"{call.split()[-1]} on symmetric buffer 'guarded'.*has been freed", message)


def words_that_free_changes(hip):
    restart(hip)
    _, changes = changed_words(hip, new_buffer().free)
    return sorted(map(len, changes.values()))


def test_free_changes_one_word_of_each_directory(shared_host):
    """Otherwise another thread's kernel could find the key still there, and an address gone."""
    assert shared_host([[0, 1]]).run(words_that_free_changes) == [[0, 0, 1, 1]]


def wait_in_vain(hip):
    restart(hip, timeout=0.2)
    arenas = hip.mappings()
    return run_into_fault(hip, arenas, program_of("long read"), new_buffer(), [0, 0, 0])


def test_a_wait_times_out_and_writes_nothing(shared_host):
    [message] = shared_host([[0, 1]]).run(wait_in_vain)
    assert re.search(r"read on symmetric buffer 'guarded'.* waited 0.2 s for its signal", message)


def fill_results(hip):
    restart(hip, timeout=0.2)
    [unsent] = program_of("read")(new_buffer(), np.zeros(3, np.int32))
    assert np.isnan(local(unsent)).all()
    with pytest.raises(jra.CollectiveError, match=r"waited 0.2 s for its signal"):
        jra.check()

    for ranks in sorted({case.ranks for case in DIRECT_READ_CASES}):
        cases = [case for case in DIRECT_READ_CASES if case.ranks == ranks]
        cases.append(TransferCase(ranks, "float32", (2, 37)))
        with prepared(cases, seed=0) as (compiled, operands, _):
            results, launches = hip.run(compiled, operands)
        assert_launched(hip, launches, cases)
        assert all(np.isnan(local(result)).all() for result in jax.tree.leaves(results))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_after_a_fault_every_kernel_fills_its_result_with_nan(host, architecture):
    host([list(range(8))], architecture=architecture).run(fill_results)
