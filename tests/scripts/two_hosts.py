"""Under `launch -n 4`: processes 0 and 1 pass for one host, and 2 and 3 for another."""

import os

import jax
import numpy as np
import optax
import pytest
from optim_support import Training, assert_close, make_noise, make_params, with_optax
from support import Ranks, assert_rows, small_integers

import jax_rocm_ar as jra

ranks = Ranks(jax.devices(), hosts=2, inside=2)
x = small_integers((4, 6))


def body(library, x):
    inside = library.psum(x, "inside")
    return library.all_gather(inside, "hosts"), library.pmax(x, ("hosts", "inside"))


assert os.environ["JAX_ROCM_AR_HOST"] == f"host {jax.process_index() // 2}"
records = jra.explain(ranks.map(lambda x: body(jra, x)), ranks.put(x))
assert {r.op: r.reason == "the group spans hosts" for r in records} == {
    "psum": False,
    "all_gather": True,
    "pmax": True,
}
ours, theirs = (jax.jit(ranks.map(lambda x, c=c: body(c, x)))(ranks.put(x)) for c in (jra, jax.lax))
assert all(
    (a.addressable_data(0) == b.addressable_data(0)).all()
    for a, b in zip(ours, theirs, strict=True)
)

with pytest.raises(jra.CollectiveError, match="spans hosts"):
    jra.symmetric.Pool(ranks.mesh, name="all")
buffer = jra.symmetric.Pool(ranks.mesh, "inside", name="inside").empty(6, "float32", name="b")
summed = ranks.run(lambda x: buffer.write(x) or buffer.psum("inside"), x)
assert_rows(summed, np.repeat(x.reshape(2, 2, 6).sum(1), 2, axis=0))
buffer.free()
jra.check()

# The kernels reduce inside a host, and jax.lax between the hosts.
optimizer = jra.optim.distributed_adam(0.01, "inside", replica_axis_name="hosts", eps=0.5)
params = make_params()
noise = make_noise(params, 4, 3)
trained, _ = Training(ranks, optimizer)(params, noise)
assert_close(trained, with_optax(optax.adam(0.01, eps=0.5), params, noise)[0])
jra.check()
