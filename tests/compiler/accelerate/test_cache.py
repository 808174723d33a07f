"""The persistent cache keeps rewritten and plain programs apart."""

import dataclasses

import pytest
from support import python

from jax_rocm_ar._src.compiler import marker
from jax_rocm_ar._src.model import Options, Rule, Topology, catalogue
from jax_rocm_ar._src.planning import thresholds

SCRIPT = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
import jax_rocm_ar as jra
from accelerate_support import mesh_of, put

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
x = put(mesh_of(x=2), np.arange(8.0).reshape(2, 4), "x")

def total(x):
    return x.sum(0)

for form in sys.argv[2:]:
    events.clear()
    with jra.options(algorithm="auto" if form == "plain" else form):
        f = jax.jit(total if form == "plain" else jra.accelerate(total))
        (record,) = jra.explain(f, x)
        assert np.asarray(f(x)).tolist() == [4, 6, 8, 10]
    print(record.algorithm, any(event.endswith("/cache_hits") for event in events))
"""


def test_each_form_of_a_program_gets_its_own_entry(tmp_path):
    def run(*forms):
        return python("-c", SCRIPT, tmp_path, *forms).stdout.splitlines()

    assert run("one_shot_bulk", "plain", "two_shot_packets") == [
        "one_shot_bulk False",
        "jax.lax False",
        "two_shot_packets False",
    ]
    assert run("plain", "two_shot_packets", "two_shot_bulk", "one_shot_bulk") == [
        "jax.lax True",
        "two_shot_packets True",
        "two_shot_bulk False",
        "one_shot_bulk True",
    ]


TOPOLOGY = Topology.assumed("cuda", [0, 1, 2])
TABLE = {"psum": {8: Rule(((0, "one_shot_bulk"),), 1)}}


def encoded(topology=TOPOLOGY, devices=(0, 1, 2)):
    return marker.Marker(devices, Options(), topology).encode()


def with_member(**changes):
    changed = dataclasses.replace(TOPOLOGY.members[1], **changes)
    return {"members": {**TOPOLOGY.members, 1: changed}}


@pytest.mark.parametrize(
    "changes",
    [
        {"closed": {(0, 1): "no access"}},
        {"links": {**TOPOLOGY.links, (0, 1): "pcie"}},
        {"tuned": TABLE},
        {"problem": "no extension"},
        with_member(host="another"),
        with_member(address="0"),
        with_member(compute_units=8),
    ],
)
def test_the_marker_changes_with_the_topology(changes):
    assert encoded(dataclasses.replace(TOPOLOGY, **changes)) != encoded()


def test_the_marker_changes_with_the_devices_flags_tables_and_version(monkeypatch):
    seen = [encoded(), encoded(devices=(1, 0, 2))]
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT")
    seen.append(encoded(Topology.assumed("cuda", [0, 1, 2])))
    monkeypatch.setattr(catalogue, "HASH", catalogue.HASH + 1)
    seen.append(encoded())
    monkeypatch.setattr(thresholds, "built_in", lambda link: TABLE)
    seen.append(encoded())
    monkeypatch.setattr(marker, "__version__", "0")
    assert len({*seen, encoded()}) == 6


@pytest.mark.parametrize("name", ["cpu", "gloo"])
def test_the_marker_changes_with_each_table_of_the_cpu(monkeypatch, name):
    topology, real = Topology.assumed("cpu", [0, 1, 2]), thresholds.built_in
    before = encoded(topology)
    monkeypatch.setattr(thresholds, "built_in", lambda link: TABLE if link == name else real(link))
    assert encoded(topology) != before


def test_like_machines_have_the_same_marker():
    members = {
        i: dataclasses.replace(member, host="another", address=f"bus {i}")
        for i, member in TOPOLOGY.members.items()
    }
    assert encoded(dataclasses.replace(TOPOLOGY, members=members)) == encoded()
