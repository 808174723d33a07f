"""What a server does beside decoding, in one process. Every token is checked.

    python server_life.py CASE [--library lax] [--lock] [--seconds 5]

With jax.lax it shows what XLA's own collectives survive. On one GPU neither library survives
`compiles_products` or `runs_on_one_device` without --lock, the cure that docs/sharp-bits.md gives.
"""

import argparse
import contextlib
import faulthandler
import gc
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import Ranks, assert_on_every_rank

import jax_rocm_ar as jra
from jax_rocm_ar._src.compiler.explain import records_of

LAYERS, WIDTH = 12, 64
NO_LOCK = contextlib.nullcontext()
STALL_SECONDS = 20


def by_elements(x, weights):
    """A product that XLA compiles without using the GPU."""
    return jnp.sum(x[:, :, None] * weights, axis=1)


class Model:
    """A decode step for one size of batch. It rotates each token's features, and adds LAYERS."""

    def __init__(self, ranks, library, batch, multiply=jnp.dot):
        def step(x, weights):
            for _ in range(LAYERS):
                x = library.psum(multiply(x, weights), "x") + 1
            return x

        self._ranks, self._batch = ranks, batch
        shares = np.arange(WIDTH) % ranks.count == np.arange(ranks.count)[:, None]
        rotation = np.roll(np.eye(WIDTH, dtype=np.float32), 1, axis=1)
        self._weights = ranks.put(rotation * shares[:, None])
        options = {"xla_gpu_autotune_level": 0} if multiply is by_elements else {}
        jitted = jax.jit(ranks.map(step), compiler_options=options)
        self._step = jitted.lower(self._tokens(0), self._weights).compile()
        algorithms = {record.algorithm for record in records_of(self._step)}
        assert algorithms and ("jax.lax" in algorithms) == (library is lax), algorithms

    def _first(self, seed):
        return np.arange(self._batch * WIDTH, dtype=np.float32).reshape(-1, WIDTH) + seed

    def _tokens(self, seed):
        return self._ranks.put(np.stack([self._first(seed)] * self._ranks.count))

    def decode(self, seed, steps=8, lock=NO_LOCK):
        x = self._tokens(seed)
        for _ in range(steps):
            with lock:
                x = self._step(x, self._weights)
        turns = steps * LAYERS
        assert_on_every_rank(x, np.roll(self._first(seed), turns, axis=1) + turns)


def runs_new_shapes(ranks, library, turn):
    Model(ranks, library, 2 + turn, by_elements).decode(turn)
    if turn % 2:  # That unloads the programs.
        jax.clear_caches()
        gc.collect()
    allocates_and_copies(ranks, library, turn)


def compiles_products(ranks, library, turn):
    Model(ranks, library, 2 + turn).decode(turn)


def runs_on_one_device(ranks, library, turn):
    x = jax.device_put(np.ones(100 + turn, np.float32), ranks.devices[turn % ranks.count])
    total = jax.jit(jnp.sum)(x)
    assert total == x.size


def allocates_and_copies(ranks, library, turn):
    """The arrays grow, so that XLA's pools of device memory and of pinned memory must too."""
    rows = np.full((ranks.count, 1024 << min(turn, 13)), turn, np.float32)
    placed = ranks.put(rows)
    np.testing.assert_array_equal(np.asarray(placed)[:, -1], turn)
    placed.delete()


BESIDE_DECODING = {
    chore.__name__: chore
    for chore in (allocates_and_copies, runs_new_shapes, compiles_products, runs_on_one_device)
}


def turns(seconds):
    end = time.monotonic() + seconds
    return itertools.takewhile(lambda turn: turn < 3 or time.monotonic() < end, itertools.count())


def decode_beside(chore, ranks, library, seconds, lock):
    def do(turn):
        with lock:
            chore(ranks, library, turn)
        time.sleep(0.01)  # Otherwise the decoding thread might never get the lock.

    model = Model(ranks, library, 1)
    model.decode(0)
    with ThreadPoolExecutor(1) as other:
        chores = other.submit(lambda: list(map(do, turns(seconds))))
        for decoded in itertools.count():
            model.decode(decoded % 1000, lock=lock)
            if lock is NO_LOCK:  # NCCL would wait for ever.
                faulthandler.dump_traceback_later(STALL_SECONDS, exit=True)
            if chores.done():
                faulthandler.cancel_dump_traceback_later()
                return f"{len(chores.result())} chores beside {decoded + 1} decodings"


def take_turns(ranks, library, seconds):
    """Each compilation evicts the graphs of all earlier programs."""
    models = []
    for turn in turns(seconds):
        models = [*models[-3:], Model(ranks, library, 2 + turn)]
        for model in models:
            model.decode(turn, steps=1 + turn % 4)
    return f"{turn + 1} programs"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("case", choices=[*BESIDE_DECODING, "takes_turns"])
    parser.add_argument("--library", choices=["jra", "lax"], default="jra")
    parser.add_argument("--lock", action="store_true")
    parser.add_argument("--seconds", type=float, default=5)
    arguments = parser.parse_args()
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_default_matmul_precision", "highest")
    ranks, library = Ranks(jax.devices()), {"jra": jra, "lax": lax}[arguments.library]
    jra.init(timeout=10)
    with jra.options(fallback="never"):
        if chore := BESIDE_DECODING.get(arguments.case):
            lock = threading.Lock() if arguments.lock else NO_LOCK
            done = decode_beside(chore, ranks, library, arguments.seconds, lock)
        else:
            done = take_turns(ranks, library, arguments.seconds)
    jra.check()
    print(f"{arguments.case} survived: {done}")


if __name__ == "__main__":
    main()
