"""With two processes of four devices: `init` while the second may open only a few more files."""

import os
import resource
import warnings

import jax

import jax_rocm_ar as jra

limits = resource.getrlimit(resource.RLIMIT_NOFILE)
# Too few for its listener, for its connection, and for the other's handles.
for spare in (0, 1, 3):
    jra.shutdown()
    if jax.process_index() == 1:
        probes = [os.dup(0) for _ in range(spare + 1)]
        resource.setrlimit(resource.RLIMIT_NOFILE, (probes[-1], limits[1]))
        for probe in probes:
            os.close(probe)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            jra.init()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    print(*(warning.message for warning in caught))
    jra.shutdown()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        jra.init()
print("recovered")
