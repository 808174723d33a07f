"""The benchmarks' JSON becomes the tables of docs/performance.md."""

import os
import re
import sys

import pytest
from support import TESTS, python

BENCHMARKS = TESTS.parent / "benchmarks"
sys.path.insert(0, str(BENCHMARKS))
import report  # noqa: E402

PAGE = (TESTS.parent / "docs" / "performance.md").read_text()


def test_the_page_has_each_table_once_and_agrees_with_the_saved_samples():
    assert sorted(re.findall(r"<!-- (?!end)(\w+) -->", PAGE)) == sorted(report.TABLES)
    assert report.rewritten(PAGE, BENCHMARKS / "results") == PAGE


def test_a_row_has_medians_and_the_range_of_the_speed_up():
    samples = {"unfused": [6, 12, 8], "fused": [3, 4, 5]}
    run = {"hardware": "a GPU", "results": [{"hidden": 64, "tokens": 1, "samples_us": samples}]}
    row = report.render(report.TABLES["norm"], [run]).splitlines()[-1]
    assert row == "| a GPU | 64 | 1 | 8.0 | 4.0 | **2.00x** (1.60 to 3.00) |"
    run["results"].append({"hidden": 64, "tokens": 2, "samples_us": {"psum": [1], **samples}})
    headings, _, row, _ = report.render(report.TABLES["norm"], [run]).splitlines()
    assert headings == "| set-up | hidden | tokens | psum | unfused | fused | speed-up |"
    assert row.startswith("| a GPU | 64 | 1 |  | 8.0 | 4.0 |")


@pytest.mark.parametrize(
    ("table", "command"),
    [
        ("norm", ["norm.py", "--hidden", 64, "--tokens", 1]),
        ("halos", ["symmetric.py", "--steps", 4, "--columns", 8, "--sizes"]),
        ("ragged", ["experts.py", "--hidden", 32, "--rows", 1, "--tokens"]),
        ("programs", ["programs.py", "--programs", "pipeline"]),
    ],
)
def test_a_benchmark_fills_its_table(tmp_path, table, command):
    script, *arguments = command
    path = os.pathsep.join(filter(None, [str(BENCHMARKS), os.environ.get("PYTHONPATH")]))
    settings = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path}
    python(BENCHMARKS / script, *arguments, "--json", tmp_path / f"{table}.2.json", env=settings)
    assert "| 2 x cpu, 1 process |" in report.rewritten(f"<!-- {table} -->\n<!-- end -->", tmp_path)
