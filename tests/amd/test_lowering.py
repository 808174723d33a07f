"""What JAX is told about the platform "rocm". None of it needs a GPU or a HIP compiler."""

import jax
import numpy as np
import pytest
from jax._src.lib import xla_client
from support import Ranks

import jax_rocm_ar as jra
from jax_rocm_ar._src.runtime import native

CALLS = {
    "psum": lambda x: jra.psum(x, "x"),
    "pmax": lambda x: jra.pmax(x, "x"),
    "pmin": lambda x: jra.pmin(x, "x"),
    "all_gather": lambda x: jra.all_gather(x, "x"),
    "psum_scatter": lambda x: jra.psum_scatter(x, "x", tiled=True),
    "all_to_all": lambda x: jra.all_to_all(x, "x", 0, 0, tiled=True),
    "ppermute": lambda x: jra.ppermute(x, "x", [(0, 1)]),
    "pbroadcast": lambda x: jra.pbroadcast(x, "x", 3),
}


@pytest.fixture
def eight():
    if jax.default_backend() != "cpu" or jax.local_device_count() < 8:
        pytest.skip("needs 8 CPU devices")
    return Ranks(jax.devices()[:8])


def lowered_for_rocm(ranks, body, nbytes):
    x = ranks.put(np.zeros((ranks.count, nbytes // 4), np.float32))
    return jax.jit(ranks.map(body)).trace(x).lower(lowering_platforms=("rocm",)).as_text()


@pytest.mark.parametrize("op", CALLS)
def test_lowers_to_our_call_with_the_xgmi_table(eight, op):
    text = lowered_for_rocm(eight, CALLS[op], 1024)
    assert f"custom_call @jax_rocm_ar_{op}(" in text
    assert "the xgmi table" in text


@pytest.mark.parametrize(
    ("nbytes", "expected"),
    [
        (32 << 10, "one_shot_packets"),
        ((32 << 10) + 4, "two_shot_packets"),
        ((1 << 20) + 4, "two_shot_bulk"),
        ((8 << 20) + 4, "stablehlo.all_reduce"),
    ],
)
def test_size_chooses_the_algorithm(eight, nbytes, expected):
    assert expected in lowered_for_rocm(eight, CALLS["psum"], nbytes)


def test_stream_handlers_are_registered_under_the_name_that_the_plugin_reads(monkeypatch):
    """JAX queues a platform's targets until its plugin, which says "ROCM", hands in a registry."""
    monkeypatch.setattr(xla_client, "_custom_callback", {})
    monkeypatch.setattr(xla_client, "_custom_callback_handler", {})
    monkeypatch.setattr(xla_client, "_custom_type_id", {})
    monkeypatch.setattr(xla_client, "_custom_type_id_handler", {})
    native.register_targets(native.backend("cpu"), "rocm")

    received = {}
    xla_client.register_custom_call_handler(
        "ROCM", lambda name, stages, *rest, **named: received.update({name: stages})
    )
    assert set(received) >= {f"jax_rocm_ar_{op}" for op in CALLS}
    assert set(received.pop(native.RUN_TARGET)) == {"prepare", "execute"}
    del received[native.ITERATION_TARGET], received[native.LOOP_END_TARGET]
    assert all(set(s) == {"instantiate", "initialize", "execute"} for s in received.values())
