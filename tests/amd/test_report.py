"""tools/amd_report.py, on CPU devices."""

import importlib.util
from pathlib import Path

from support import python

TOOL = Path(__file__).parents[2] / "tools/amd_report.py"
ON_CPU = {"JAX_PLATFORMS": "cpu"}


def test_report_has_every_step_and_its_measurements(toolchain, hip_extension, tmp_path):
    report = tmp_path / "report.md"
    options = ["--quick", "--soak-seconds", "1", "--skip", "tests", "--output", report]
    python(TOOL, *options, env=ON_CPU, timeout=230)
    text = report.read_text()
    assert text.count("| passed |") == 9
    assert "| soak, one process, graphs off | passed |" in text
    assert "| tests | not run |" in text
    assert "ok   gfx942 AllGather Bulk Exactly 8" in text
    assert '"rules":' in text


def test_a_failed_step_is_reported_and_the_next_still_runs(tmp_path):
    report = tmp_path / "report.md"
    skipped = ["machine-code", "tests", "soak", "bench"]
    broken = {"JAX_PLATFORMS": "absent"}
    result = python(TOOL, "--skip", *skipped, "--output", report, env=broken, check=False)
    assert result.returncode == 1
    assert "| doctor | FAILED with status 1 |" in report.read_text()
    assert "| tune | FAILED with status 1 |" in report.read_text()


def test_a_step_that_hangs_is_ended():
    spec = importlib.util.spec_from_file_location("amd_report", TOOL)
    tool = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(tool)
    outcome = tool.run(tool.Step("soak", "soak", ["-c", "import time; time.sleep(1000)"], 0.1))
    assert outcome.verdict == "FAILED: not done after 0.1 s"


def test_an_unwritable_report_is_refused_before_any_step(tmp_path):
    result = python(TOOL, "--output", tmp_path / "absent/report.md", check=False)
    assert result.returncode == 2
    assert "cannot write" in result.stderr
