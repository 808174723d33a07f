"""cmake/rocm.cmake, against folders that look like ROCm's."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2]
CMAKE_FILE = "lib/cmake/hip-lang/hip-lang-config.cmake"
SCRIPT = f"""
cmake_minimum_required(VERSION 3.21)
include({SOURCE}/cmake/rocm.cmake)
jra_locate_rocm()
foreach(name PROBLEM ROOT COMPILER RUNTIME ARCHITECTURES)
  message("${{name}}=${{JRA_ROCM_${{name}}}}")
endforeach()
"""


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def fake_rocm(root, runtime="libamdhip64.so.7", compiler="lib/llvm/bin/clang++"):
    for name in (compiler, "include/hip/hip_runtime.h", f"lib/{runtime}", "lib/libamdhip64.so"):
        write(root / name)
    write(root / CMAKE_FILE)
    return root


def fake_gpus(folder, *versions):
    for node, version in enumerate([0, *versions]):
        write(
            folder / f"kfd/nodes/{node}/properties", f"simd_count 4\ngfx_target_version {version}\n"
        )


@pytest.fixture
def locate(cmake, tmp_path):
    write(tmp_path / "locate.cmake", SCRIPT)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/cat").symlink_to(shutil.which("cat"))

    def run(*definitions, **variables):
        places = [f"-DJRA_ROCM_PARENT={tmp_path}/opt", f"-DJRA_KFD_TOPOLOGY={tmp_path}/kfd"]
        result = subprocess.run(
            [cmake, *places, *definitions, "-P", tmp_path / "locate.cmake"],
            env={"PATH": str(tmp_path / "bin"), **variables},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert result.returncode == 0, result.stderr
        return dict(line.split("=", 1) for line in result.stderr.splitlines())

    return run


def test_without_rocm_it_says_where_it_looked(locate, tmp_path):
    assert f"no HIP compiler was found in {tmp_path}/opt/rocm" in locate()["PROBLEM"]


@pytest.mark.parametrize("folder", ["rocm", "rocm-7.0.2", "rocm/core-7.10", "rocm/core-10.0"])
@pytest.mark.parametrize("compiler", ["lib/llvm/bin/clang++", "llvm/bin/clang++"])
def test_finds_amds_packages(locate, tmp_path, folder, compiler):
    root = fake_rocm(tmp_path / "opt" / folder, compiler=compiler)
    assert locate() == {
        "PROBLEM": "",
        "ROOT": str(root),
        "COMPILER": str(root / compiler),
        "RUNTIME": f"{root}/lib/libamdhip64.so.7",
        "ARCHITECTURES": "gfx90a;gfx942;gfx950",
    }


def test_takes_the_newest_rocm_with_the_runtime_of_jax(locate, tmp_path):
    fake_rocm(tmp_path / "opt/rocm", runtime="libamdhip64.so.6")
    fake_rocm(tmp_path / "opt/rocm-8.0.0", runtime="libamdhip64.so.8")
    fake_rocm(tmp_path / "opt/rocm-7.2.0")
    newest = fake_rocm(tmp_path / "opt/rocm-7.10.0")
    assert locate()["ROOT"] == str(newest)


@pytest.mark.parametrize("command", ["rocm-sdk path --root", "hipconfig --rocmpath"])
def test_asks_rocms_own_tools_first(locate, tmp_path, command):
    fake_rocm(tmp_path / "opt/rocm")
    root = fake_rocm(tmp_path / "elsewhere")
    name, arguments = command.split(" ", 1)
    write(tmp_path / "bin" / name, f'#!/bin/sh\n[ "$*" = "{arguments}" ] && echo {root}\n')
    assert locate()["ROOT"] == str(root)


def test_rocm_path_is_never_passed_over(locate, tmp_path):
    fake_rocm(tmp_path / "opt/rocm")
    good = fake_rocm(tmp_path / "good")
    old = fake_rocm(tmp_path / "old", runtime="libamdhip64.so.6")
    assert locate(ROCM_PATH=good)["ROOT"] == str(good)
    assert "lacks libamdhip64.so.7" in locate(ROCM_PATH=old)["PROBLEM"]
    assert "no HIP compiler" in locate(ROCM_PATH=tmp_path / "absent")["PROBLEM"]


def test_only_the_test_toolchain_may_have_another_runtime(locate, tmp_path):
    root = fake_rocm(tmp_path / "tests", runtime="libamdhip64.so.6", compiler="bin/clang++-22")
    assert locate(JRA_HIP_TOOLCHAIN=root)["RUNTIME"] == f"{root}/lib/libamdhip64.so"


@pytest.mark.parametrize(
    ("versions", "expected"),
    [([90402, 90402], "gfx942"), ([90010, 90500], "gfx90a;gfx950"), ([110000, 90402], "gfx942")],
)
def test_builds_for_the_gpus_present(locate, tmp_path, versions, expected):
    fake_rocm(tmp_path / "opt/rocm")
    fake_gpus(tmp_path, *versions)
    found = locate()
    assert (found["PROBLEM"], found["ARCHITECTURES"]) == ("", expected)


def test_a_given_list_comes_before_the_gpus_present(locate, tmp_path):
    fake_rocm(tmp_path / "opt/rocm")
    fake_gpus(tmp_path, 90402)
    assert locate(JRA_HIP_ARCHITECTURES="gfx90a,gfx950")["ARCHITECTURES"] == "gfx90a;gfx950"
    assert locate("-DCMAKE_HIP_ARCHITECTURES=gfx90a:xnack-")["ARCHITECTURES"] == "gfx90a:xnack-"


def test_refuses_other_gpus_by_name(locate, tmp_path):
    fake_rocm(tmp_path / "opt/rocm")
    assert "gfx1100 has waves of 32" in locate(JRA_HIP_ARCHITECTURES="gfx942 gfx1100")["PROBLEM"]
    assert "gfx908 is not supported" in locate(JRA_HIP_ARCHITECTURES="gfx908")["PROBLEM"]
    fake_gpus(tmp_path, 120001)
    assert "gfx1201 has waves of 32" in locate()["PROBLEM"]


def test_wheels_without_devel_give_way_to_a_whole_rocm(locate, tmp_path):
    core = fake_rocm(tmp_path / "site-packages/_rocm_sdk_core")
    (core / CMAKE_FILE).unlink()
    write(tmp_path / "bin/rocm-sdk", "#!/bin/sh\nexit 1\n")
    write(tmp_path / "bin/hipconfig", f"#!/bin/sh\necho {core}\n")
    assert 'pip install "rocm[devel]"' in locate()["PROBLEM"]
    whole = fake_rocm(tmp_path / "opt/rocm")
    assert locate()["ROOT"] == str(whole)


@pytest.fixture
def configure(cmake, toolchain, tmp_path):
    def run(root, choice):
        options = [f"-DJRA_HIP={choice}", "-DJRA_CUDA=OFF", "-DJRA_PYTHON=OFF"]
        return subprocess.run(
            [cmake, "-S", SOURCE, "-B", tmp_path / choice, *options],
            env={**os.environ, "JRA_HIP_TOOLCHAIN": str(root)},
            capture_output=True,
            text=True,
            timeout=200,
        )

    return run


@pytest.mark.parametrize(
    ("has_devel", "reason"), [(False, "rocm[devel]"), (True, "cannot build a test program")]
)
def test_auto_goes_on_without_a_rocm_that_cannot_build(configure, tmp_path, has_devel, reason):
    root = fake_rocm(tmp_path / "rocm")
    write(root / "lib/llvm/bin/clang++", "#!/bin/sh\nexit 1\n")
    if not has_devel:
        (root / CMAKE_FILE).unlink()
    result = configure(root, "AUTO")
    assert result.returncode == 0, result.stderr
    assert reason in result.stdout
    assert configure(root, "ON").returncode != 0


def test_auto_takes_a_rocm_that_can_build(configure, toolchain):
    assert "HIP: built for" in configure(toolchain, "AUTO").stdout
