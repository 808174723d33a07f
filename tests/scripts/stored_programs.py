"""Usage: stored_programs.py FOLDER ACTION DEVICE,DEVICE [ALGORITHM]. Prints one line of JSON."""

import json
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental import serialize_executable
from support import Ranks

import jax_rocm_ar as jra
from jax_rocm_ar._src.compiler.explain import records_of

folder, action, indices, *algorithm = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 4)
ranks = Ranks([jax.devices()[int(index)] for index in indices.split(",")])
x = ranks.put(np.array([[5], [7]], np.float32))
program = jax.jit(ranks.map(lambda x: jra.all_gather(x, "x", tiled=True)))
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))


def compiled():
    if action == "cache":
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        with jra.options(algorithm=algorithm[0]):
            return program.lower(x).compile()
    if action == "store":
        check = jax.export.DisabledSafetyCheck.custom_call("jax_rocm_ar_all_gather")
        exported = jax.export.export(program, disabled_checks=[check])(x)
        Path(folder, "exported").write_bytes(exported.serialize())
        executable = program.lower(x).compile()
        Path(folder, "compiled").write_bytes(
            pickle.dumps(serialize_executable.serialize(executable))
        )
        return executable
    if action == "load":
        stored = pickle.loads(Path(folder, "compiled").read_bytes())
        return serialize_executable.deserialize_and_load(*stored, execution_devices=ranks.devices)
    exported = jax.export.deserialize(bytearray(Path(folder, "exported").read_bytes()))
    return jax.jit(exported.call).lower(x).compile()


try:
    executable = compiled()
    report = {"result": np.asarray(executable(x)).tolist(), "hit": any(hits)}
    report["algorithm"] = records_of(executable)[0].algorithm
except (jax.errors.JaxRuntimeError, ValueError) as error:
    report = {"error": str(error)}
print(json.dumps(report))
