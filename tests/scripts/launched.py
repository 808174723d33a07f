"""Usage: launched.py SCENARIO [ARGS], under `launch`: what users' scripts do."""

import atexit
import os
import signal
import subprocess
import sys
import time

import jax

import jax_rocm_ar as jra

process = jax.process_index()
mesh = jax.sharding.Mesh(jax.devices(), ("x",))
specs = dict(mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
total = jax.jit(jax.shard_map(lambda x: jra.psum(x, "x"), **specs))


def say(text):
    os.write(1, f"{text}\n".encode())


def initializes():
    jax.distributed.initialize(cluster_detection_method="deactivate")
    jax.distributed.initialize("127.0.0.1:1", 2, process)
    jra.init()
    try:
        jax.distributed.initialize(num_processes=5)
    except ValueError as error:
        say(error)
    say(f"sum {total(1.0)}")


def cleans_up(folder):
    log = open(f"{folder}/{process}", "w")  # noqa: SIM115
    log.write("started")
    atexit.register(lambda: time.sleep(2 * (process < 2)) or log.write(", saved"))
    if process == 0:
        sys.exit(3)
    return 1 / (process - 1)


def has_children():
    in_background = ["sh", "-c", "sleep 600 & echo $!; wait"]
    child = subprocess.Popen(in_background, stdout=subprocess.PIPE, start_new_session=True)
    say(f"ready {os.getpid()} {child.pid} {int(child.stdout.readline())}")
    time.sleep(600)


def first_saves_on_ctrl_c():
    if process == 0:
        signal.signal(signal.SIGINT, lambda *_: time.sleep(2) or say("saved") or sys.exit(0))
    say("ready")
    time.sleep(600)


def ignores_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    say("ready")
    time.sleep(600)


def second_is_late():
    total(1.0).block_until_ready()
    jra.init(timeout=3)
    say("ready")
    for _ in range(10 * process):  # A suspension does not shorten this work.
        time.sleep(0.1)
    say(f"sum {total(1.0)}")


globals()[sys.argv[1]](*sys.argv[2:])
