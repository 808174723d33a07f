"""Usage: endings.py SCENARIO, alone or under `launch`: the ways in which a process can end."""

import atexit
import os
import signal
import sys
import threading
import time

import jax
import numpy as np
from jax import lax
from support import Ranks, local, meet

import jax_rocm_ar as jra

if not jax.distributed.is_initialized():
    jax.config.update("jax_num_cpu_devices", 2)
ranks = Ranks(jax.devices())
ones = np.ones((ranks.count, 1024), np.float32)
x = ranks.put(ones)


def many_calls(count):
    return ranks.compile(
        lambda x: lax.fori_loop(0, count, lambda _, t: jra.pmax(x, "x") + t, x), ones
    )


def say(text):
    os.write(1, f"{text}\n".encode())


def exit_with_queued_work():
    program = many_calls(2000)
    for _ in range(5):
        program(x)


def one_is_killed():
    """The last rank waits on the host, so that no kernel of its own dies with it."""
    program = many_calls(100)
    local(program(x))
    if jax.process_index() == jax.process_count() - 1:
        if os.fork() == 0:  # Like a data loader's worker, it outlives its parent.
            os.closerange(0, 3)
            time.sleep(10)
            os._exit(0)
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        local(program(x))
        jra.check()
    except (jra.CollectiveError, jax.errors.JaxRuntimeError) as error:
        say(f"raised: {error}")
    sys.exit(3)


def _wait_for_signal(seconds_late, last_rank_leaves):
    """Rank 0 waits for rank 1, which is slow. The last rank has no part in it."""
    buffer = jra.symmetric.empty((1, 1024), "float32", name="late", signals=1)
    wait = ranks.compile(
        lambda x: lax.cond(
            lax.axis_index("x") == 0, lambda: buffer.read(signal=0)[0], lambda: x * 0
        ),
        ones,
    )
    send = ranks.compile(
        lambda x: lax.cond(
            lax.axis_index("x") == 1, lambda: buffer.put(x, "x", peer=0, signal=0), lambda: None
        ),
        ones,
    )
    meet()
    if jax.process_index() == 2:
        return last_rank_leaves()
    if jax.process_index() == 1:
        time.sleep(seconds_late)
        return send(x)
    try:
        total = local(wait(x)).sum()
        jra.check()
        say(f"received: {total}")
    except (jra.CollectiveError, jax.errors.JaxRuntimeError) as error:
        say(f"raised: {error}")


def bystander_shuts_down():
    _wait_for_signal(2, jra.shutdown)
    jra.shutdown()


def bystander_is_killed():
    _wait_for_signal(60, lambda: time.sleep(0.3) or os.kill(os.getpid(), signal.SIGKILL))


def interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    jra.shutdown()
    jra.init()
    program = ranks.compile(
        lambda x: lax.cond(lax.axis_index("x") == 0, lambda: jra.psum(x, "x") + x, lambda: x), ones
    )
    if jax.process_index() != 0:
        local(program(x))
        time.sleep(4)
    else:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            local(program(x))
            time.sleep(60)
        except (KeyboardInterrupt, jax.errors.JaxRuntimeError, ValueError):
            say("interrupted")
        try:
            time.sleep(2.5)
        except KeyboardInterrupt:
            time.sleep(2.5)
    try:
        jra.check()
    except jra.CollectiveError as error:
        say(f"raised: {error}")
    jra.shutdown()
    jra.init()
    say(f"recovered: {local(many_calls(1)(x)).max()}")


def _report(program, *arguments):
    try:
        jax.block_until_ready(program(*arguments))
        jra.check()
    except RuntimeError as error:
        say(f"raised: {error}")


def last_ends_early(end=lambda: None):
    program = many_calls(1)
    program(x)  # It has only been queued when the last one ends.
    if jax.process_index() == jax.process_count() - 1:
        return end()
    _report(program, x)


def last_raises_early():
    last_ends_early(lambda: {}["a bug in the data loader"])


def last_ends_before_its_signal():
    buffer = jra.symmetric.empty(4, "float32", name="never", signals=1)
    program = ranks.compile(lambda x: buffer.read(signal=0), ones)
    if jax.process_index() == 0:
        _report(program, x)


def calls_at_exit():
    program = many_calls(1)
    atexit.register(lambda: say(f"at exit: {local(program(x)).max()}"))


def one_raises():
    if jax.process_index() == 1:
        raise RuntimeError("a bug in the script")
    say(f"pid {os.getpid()}")
    time.sleep(600)


globals()[sys.argv[1]]()
