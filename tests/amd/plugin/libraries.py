"""Builds what the installed ROCm plugin links to: a driver of ours, and stubs of all the rest."""

import importlib.util
import re
import subprocess
from pathlib import Path

from amd.stand_in.build import imports_of, version_script
from jax_rocm_ar.cli._versions import TESTED

LOCKING_DRIVER = Path(__file__).with_name("locking_driver.cc")
_ROCM_LIBRARY = re.compile(r"lib(amd|hip|hsa|roc|rccl|MIOpen)")
_ROCM_SYMBOL = re.compile(r"hip|roc(blas|prof|tx|m_)|miopen|nccl|smi_|hsa_|SYSDEPS")
# The plugin compiles nothing without these handles. Every other call of a library fails.
_SUCCEEDING = re.compile(r"_*hip[A-Z]|miopenCreateWithStream|rocblas_create_handle|hipblasLtCreate")
_GIVING_TEXT = re.compile(r"ErrorString|LastError|status_string")


def plugin_binaries() -> list[Path]:
    """Nothing, if the plugin is not installed."""
    for major in TESTED:
        if spec := importlib.util.find_spec(f"jax_rocm{major}_plugin"):
            folder = Path(spec.origin).parent
            return [*folder.glob("*.so"), *folder.parent.glob(f"jax_plugins/xla_rocm{major}/*.so")]
    return []


def _read(*command: str | Path) -> str:
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, timeout=200
    ).stdout


def _stub(name: str) -> str:
    result = '(long)"a stub"' if _GIVING_TEXT.search(name) else int(not _SUCCEEDING.match(name))
    return f"__attribute__((weak)) long {name}() {{ return {result}; }}\n"


def build(driver: Path, extension: Path, toolchain: Path, folder: Path) -> Path:
    """Returns the one library, which has a link in `folder` under every name that is asked for."""
    names, versions = set(), {}
    for binary in [extension, *plugin_binaries()]:
        needed = re.findall(r"NEEDED.*\[(.+)\]", _read("readelf", "--dynamic", binary))
        names.update(filter(_ROCM_LIBRARY.match, needed))
        for name, version in imports_of(binary, _ROCM_SYMBOL).items():
            versions[name] = version or versions.get(name, "")

    script, stubs, library = folder / "versions", folder / "stubs.c", folder / "driver.so"
    script.write_text(version_script(versions))
    stubs.write_text("".join(map(_stub, versions)))
    _read("cc", "-fPIC", "-c", stubs, "-o", stubs.with_suffix(".o"))
    _read(
        *("c++", "-std=c++20", "-O1", "-Wall", "-fPIC", "-shared", "-D__HIP_PLATFORM_AMD__"),
        *("-isystem", toolchain / "include", f"-Wl,--version-script,{script}", "-o", library),
        *("-I", Path(__file__).parents[1], driver, stubs.with_suffix(".o")),
    )
    for name in names:
        (folder / name).symlink_to(library.name)
    return library
