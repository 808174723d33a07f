"""What doctor says of the versions of ROCm, JAX and its plugin."""

import re
from pathlib import Path

import pytest
from support import python

from jax_rocm_ar.cli._versions import TESTED, Installation


def installation(jax, rocm="7.2.0", python=(3, 12, 1), has_sysdeps=False, **plugins):
    packages = {"jax": jax, "jaxlib": jax, "jax-rocm-ar": "0.1.0"}
    for family, version in plugins.items():
        packages |= {f"jax-{family}-plugin": version, f"jax-{family}-pjrt": version}
    return Installation(python, packages, rocm, has_sysdeps)


def command(major, version):
    return f"pip install jax=={version} jaxlib=={version} jax-rocm{major}-plugin=={version}"


@pytest.mark.parametrize(
    "fitting",
    [
        installation("0.10.2", rocm7="0.10.2", python=(3, 11, 7)),
        installation("0.11.0", rocm7="0.11.0+rocm7.2.0"),
        installation("0.11.2", rocm7="0.11.2.post1", rocm=""),
        installation("0.12.0", rocm7="0.12.0", rocm="7.14.0", has_sysdeps=True),
        installation("0.12.0", rocm10="0.12.0", rocm="10.0.0", has_sysdeps=True),
    ],
    ids=str,
)
def test_versions_that_fit_are_left_alone(fitting):
    assert fitting.mismatch() == ""


@pytest.mark.parametrize(
    ("found", "cause", "cure"),
    [
        (installation("0.12.2", rocm7="0.11.2"), "0.11.2 is not for jax", command(7, "0.11.2")),
        (installation("0.12.0", rocm7="0.12.0"), "librocm_sysdeps", command(7, "0.11.2")),
        (installation("0.10.2", python=(3, 11, 7)), "is not installed", command(7, "0.10.2")),
        (
            installation("0.12.2", rocm10="0.12.0", rocm="10.0.0", has_sysdeps=True),
            "0.12.0 is not for jax 0.12.2",
            command(10, "0.12.0"),
        ),
        (
            installation("0.10.2", rocm7="0.10.2", rocm="10.0.0"),
            "is not for ROCm 10",
            f"pip uninstall -y jax-rocm7-pjrt jax-rocm7-plugin && {command(10, '0.11.2')}",
        ),
        (installation("0.10.2", rocm="10.0.0", python=(3, 11, 7)), "not installed", "Python 3.12"),
        (installation("0.11.2", rocm7="0.11.2", rocm="6.4.3-128"), "for ROCm 6", "ROCm 7 or 10"),
    ],
    ids=str,
)
def test_a_mismatch_comes_with_its_cure(found, cause, cure):
    assert cause in found.mismatch()
    assert cure in found.cure()


def test_the_docs_have_the_same_table():
    text = (Path(__file__).parents[2] / "docs/amd.md").read_text()
    rows = re.findall(r"^\| .*`jax==(\S+) jax-rocm(\d+)-plugin==\1` \| (\S+) or later", text, re.M)
    assert rows == [
        (".".join(map(str, version)), str(major), ".".join(map(str, oldest_python)))
        for major, versions in TESTED.items()
        for version, oldest_python in versions.items()
    ]


def test_doctor_reads_the_installed_versions(tmp_path):
    (tmp_path / "rocm/.info").mkdir(parents=True)
    (tmp_path / "rocm/.info/version").write_text("7.1.1-38\n")
    (tmp_path / "jax_rocm7_plugin-0.9.1.dist-info").mkdir()
    metadata = "Name: jax_rocm7_plugin\nVersion: 0.9.1\n"
    (tmp_path / "jax_rocm7_plugin-0.9.1.dist-info/METADATA").write_text(metadata)
    script = f"""
import sys
from jax_rocm_ar.cli import _doctor, main
sys.path.insert(0, {str(tmp_path)!r})
_doctor._CHECKS = dict(versions=_doctor._versions)
sys.exit(main(["doctor"]))
"""
    settings = {"JAX_PLATFORMS": "cpu", "ROCM_PATH": str(tmp_path / "rocm")}
    result = python("-c", script, env=settings, check=False)
    assert result.returncode == 1
    assert "jax-rocm7-plugin 0.9.1 is not for jax" in result.stdout
    assert "Run: pip install jax==" in result.stdout
