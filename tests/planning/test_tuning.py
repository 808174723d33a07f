"""`tune`, and the table that it writes."""

import json
import os

import jax
import numpy as np
import pytest
from support import TESTS, Ranks, launch

import jax_rocm_ar as jra
from jax_rocm_ar._src.model import Machine, Rule
from jax_rocm_ar._src.planning import tuning
from jax_rocm_ar.cli import _tune, main

# As the first release wrote it. It must load in every later one.
STORED = TESTS / "data" / "tuning_format_1.json"
CPU = Machine("cpu", "CPU", "cpu", "one")
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the table is for CPUs")


def chosen(op, *sizes):
    ranks = Ranks(jax.devices()[:2])
    program = ranks.map(lambda x: getattr(jra, op)(x, "x"))
    return [jra.explain(program, ranks.put(np.ones((2, n // 4), "f4")))[0] for n in sizes]


@on_cpu
def test_init_loads_a_table_of_format_1(restarted, monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, str(STORED))
    jra.shutdown()
    jra.init()
    names = [record.algorithm for record in chosen("pmax", 996, 1000, 4096, 4100)]
    assert names == ["two_shot_packets", "one_shot_packets", "one_shot_packets", "jax.lax"]
    assert "the cpu table" in chosen("all_gather", 64)[0].reason


@on_cpu
def test_init_finds_what_tune_wrote_even_over_a_damaged_table(restarted, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv(tuning.VARIABLE)
    tuning.default_path(CPU).parent.mkdir()
    tuning.default_path(CPU).write_text("{")
    jra.shutdown()
    assert main(["tune", "--devices", "2", "--ops", "all_gather", "--sizes", "1K", "4K"]) == 0
    assert tuning.VARIABLE not in os.environ
    jra.shutdown()
    jra.init()
    assert "the tuned table" in chosen("all_gather", 64)[0].reason


@on_cpu
def test_norm_pushes_where_the_table_has_psum_pull(restarted, monkeypatch, tmp_path):
    rule = Rule(((0, "two_shot_pull"),), 1024)
    tuning.write(tmp_path / "table.json", CPU, {"psum": {2: rule}})
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "table.json"))
    jra.shutdown()
    jra.init()
    ranks = Ranks(jax.devices()[:2])
    norm = ranks.map(lambda x: jra.psum_rms_norm(x, "x", residual=x, weight=x))
    assert chosen("psum", 64)[0].algorithm == "two_shot_pull"
    assert jra.explain(norm, ranks.put(np.ones((2, 16), "f4")))[0].algorithm == "two_shot_bulk"


def test_rule_follows_the_fastest_algorithm_until_lax_wins():
    times = {
        100: {"packets": 1.0, "bulk": 2.0, "jax.lax": 9.0},
        400: {"packets": 2.02, "bulk": 2.0, "jax.lax": 9.0},
        1600: {"packets": 5.0, "bulk": 3.0, "jax.lax": 9.0},
        6400: {"packets": 20.0, "bulk": 10.0, "jax.lax": 9.0},
        25600: {"packets": 40.0, "bulk": 20.0, "jax.lax": 21.0},
    }
    assert _tune.rule_from(times) == Rule(((0, "packets"), (800, "bulk")), 1600)


def load(content, tmp_path, monkeypatch):
    path = tmp_path / "table.json"
    path.write_bytes(content)
    monkeypatch.setenv(tuning.VARIABLE, str(path))
    return tuning.load(CPU)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_table_saved_on_windows_reads_the_same(encoding, tmp_path, monkeypatch):
    saved = STORED.read_text().replace("\n", "\r\n").encode(encoding)
    assert (
        load(saved, tmp_path, monkeypatch) == load(STORED.read_bytes(), tmp_path, monkeypatch) != {}
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"limit": 4096', '"limit": 4096,', "line 1[45] column"),
        ('"format": 1', '"format": 2', "it has format 2"),
        ('"format": 1,', "", "does not have the keys"),
        ('"CPU"', '"MI300X"', "measured on .*MI300X"),
        ('"psum"', '"allreduce"', "'allreduce' is not one of"),
        ('"4"', '"16"', "group size of 2 to 8"),
        ("4096", '"4K"', "limit '4K', not a number of bytes"),
        ("4096", '4096, "limit": 1', "'limit' twice"),
        ("two_shot_packets", "bulk", "has the step"),
        ("[0,", "[2000,", "start at 0 bytes and grow"),
    ],
)
def test_damaged_or_foreign_table_is_named(old, new, cause, tmp_path, monkeypatch):
    with pytest.raises(jra.CollectiveError, match=f"table.json cannot be used: .*{cause}.* tune"):
        load(STORED.read_text().replace(old, new).encode(), tmp_path, monkeypatch)


def test_deeply_nested_table_is_named(tmp_path, monkeypatch):
    with pytest.raises(jra.CollectiveError, match=r"table.json cannot be used: it is nested"):
        load(200_000 * b"[" + 200_000 * b"]", tmp_path, monkeypatch)


@pytest.mark.devices(2)
def test_tune_refuses_an_unwritable_place_before_it_measures(
    tmp_path, monkeypatch, capsys, restarted
):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "a file"))
    monkeypatch.setattr(_tune, "_measure", None)
    assert main(["tune", "--devices", "2"]) == 2
    assert "name another file with --output" in capsys.readouterr().err


def test_missing_table_is_an_error_only_if_it_was_named(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "missing.json"))
    with pytest.raises(jra.CollectiveError, match="No such file"):
        tuning.load(CPU)
    monkeypatch.delenv(tuning.VARIABLE)
    assert tuning.load(CPU) == {}


@on_cpu
def test_processes_with_different_tables_are_refused(tmp_path):
    table = json.loads(STORED.read_text())
    table["machine"]["processes"] = "several"
    (tmp_path / "table.json").write_text(json.dumps(table))
    (tmp_path / "script.py").write_text("""
import os, jax, jax_rocm_ar as jra
jra.shutdown()
if jax.process_index() == 1:
    os.environ["JAX_ROCM_AR_TUNING"] = "table.json"
jra.init()
""")
    result = launch(2, "script.py", cwd=tmp_path, check=False)
    assert "is absent in process 0 and one with checksum" in result.stderr
