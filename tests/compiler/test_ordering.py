"""The pass that orders a CPU program's collectives. A race shows by luck; its cause always does."""

import itertools

import jax
import pytest
from jax import lax
from support import Ranks, python, small_integers

import jax_rocm_ar as jra
from jax_rocm_ar._src.compiler import hlo, schema


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's stream keeps the order")
def test_calls_loops_branches_and_lax_collectives_form_one_chain():
    def loop(collective, x):
        return lax.fori_loop(0, 3, lambda _, t: collective(t, "x") + t, x)

    def body(xs):
        return (
            jra.psum(xs[0], "x"),
            loop(jra.psum, xs[1]),
            lax.all_gather(xs[2], "x"),
            lax.cond(xs[3][0] > 0, lambda x: jra.pmax(x, "x") + x, lambda x: x, xs[3]),
            loop(lax.psum, xs[4]),
            jra.all_gather(xs[5], "x"),
        )

    inputs = list(small_integers((6, 2, 300)))
    compiled = Ranks(jax.devices()[:2]).compile(body, inputs, only_kernels=False)
    serialized = compiled.runtime_executable().hlo_modules()[0].as_serialized_hlo_module_proto()
    module = schema.Module.FromString(serialized)
    (entry,) = [c for c in module.computations if c.id == module.entry_computation_id]

    ancestors, waiting = {}, []
    for instruction in entry.instructions:
        operands = instruction.operand_ids
        ancestors[instruction.id] = set(operands).union(*(ancestors[i] for i in operands))
        is_collective = hlo.is_our_collective(instruction) or hlo.is_xla_collective(instruction)
        if is_collective or instruction.opcode in ("while", "conditional"):
            waiting.append(instruction.id)
    assert len(waiting) == 6
    assert all(first in ancestors[second] for first, second in itertools.pairwise(waiting))


WITHOUT_THE_PASS = """
import jax, numpy as np, jax_rocm_ar as jra
from jax_rocm_ar._src.compiler import ordering
from support import Ranks
ordering.order_collectives = lambda module, **_: None
jax.config.update("jax_num_cpu_devices", 2)
print(Ranks(jax.devices()).run(lambda x: jra.psum(x, "x"), np.ones((2, 3))))
"""


def test_call_without_a_token_is_refused():
    result = python("-c", WITHOUT_THE_PASS, env={"JAX_PLATFORMS": "cpu"}, check=False)
    assert result.returncode != 0 and "has no token to order it" in result.stderr
