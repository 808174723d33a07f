"""Programs from the persistent cache, from ahead-of-time compilation and from jax.export."""

import json

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import TESTS, python

import jax_rocm_ar as jra
from jax_rocm_ar._src.model import catalogue

GATHERED = [[5, 7], [5, 7]]


def in_new_process(*arguments):
    script = TESTS / "scripts" / "stored_programs.py"
    return json.loads(python(script, *arguments, env={"JAX_PLATFORMS": "cpu"}).stdout)


def test_persistent_cache_tells_devices_and_options_apart(tmp_path):
    for devices, algorithm, hit in [
        ("0,1", "bulk", False),
        ("0,1", "bulk", True),
        ("0,1", "packets", False),
        ("3,2", "bulk", False),
    ]:
        report = in_new_process(tmp_path, "cache", devices, algorithm)
        assert report == {"result": GATHERED, "hit": hit, "algorithm": algorithm}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    assert in_new_process(folder, "store", "0,1")["result"] == GATHERED
    return folder


@pytest.mark.parametrize("action", ["load", "import"])
def test_stored_program_runs_in_a_process_that_never_called_init(stored, action):
    report = in_new_process(stored, action, "0,1")
    assert report["result"] == GATHERED and report["algorithm"] != "jax.lax"


@pytest.mark.parametrize(
    ("devices", "message"), [("2,3", "compiled for other devices"), ("1,0", "in another order")]
)
def test_exported_program_refuses_other_devices(stored, devices, message):
    assert message in in_new_process(stored, "import", devices)["error"]


@pytest.mark.devices(4)
def test_program_exported_for_an_abstract_mesh_runs_on_any_devices():
    mesh = AbstractMesh((2,), ("x",))
    program = jax.shard_map(lambda x: jra.psum(x, "x"), mesh=mesh, in_specs=P("x"), out_specs=P())
    shape = jax.ShapeDtypeStruct((2,), np.float32, sharding=NamedSharding(mesh, P("x")))
    platform = jax.export.default_export_platform()
    exported = jax.export.export(jax.jit(program), platforms=[platform])(shape)
    concrete = jax.sharding.Mesh(np.array(jax.devices()[3:1:-1]), ("x",))
    x = jax.device_put(np.array([5, 7], np.float32), NamedSharding(concrete, P("x")))
    np.testing.assert_array_equal(exported.call(x), [12])


@pytest.mark.parametrize("count", [0, 2, 7, 8])
def test_call_with_other_attributes_is_refused(count):
    attributes = {f"name{index}": "text" for index in range(count)}
    call = jax.ffi.ffi_call("jax_rocm_ar_psum", jax.ShapeDtypeStruct((4,), "float32"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="not the attributes of a call"):
        call(**attributes)


def test_call_from_another_catalogue_asks_for_a_new_export(some_ranks, monkeypatch):
    jra.init(timeout=100)
    monkeypatch.setattr(catalogue, "HASH", catalogue.HASH ^ 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Compile or export it again"):
        some_ranks.run(lambda x: jra.psum(x, "x"), np.ones((some_ranks.count, 4), np.float32))
