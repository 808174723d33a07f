"""Builds what the installed ROCm plugin links to: the locking driver, and stubs of all the rest."""

import collections
import importlib.util
import re
import subprocess
from pathlib import Path

_DRIVER = Path(__file__).with_name("locking_driver.cc")
_ROCM_LIBRARY = re.compile(r"lib(amd|hip|hsa|roc|rccl|MIOpen)")
_ROCM_SYMBOL = re.compile(r"hip|roc(blas|prof|tx|m_)|miopen|nccl|smi_|hsa_")
# The plugin compiles nothing without these handles. Every other call of a library fails.
_SUCCEEDING = re.compile(r"_*hip[A-Z]|miopenCreateWithStream|rocblas_create_handle|hipblasLtCreate")
_GIVING_TEXT = re.compile(r"ErrorString|LastError|status_string")


def plugin_binaries() -> list[Path]:
    """Nothing, if the plugin is not installed."""
    if not (spec := importlib.util.find_spec("jax_rocm7_plugin")):
        return []
    folder = Path(spec.origin).parent
    return [*folder.glob("*.so"), *folder.parent.glob("jax_plugins/xla_rocm7/*.so")]


def _read(*command: str | Path) -> str:
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, timeout=200
    ).stdout


def _stub(name: str) -> str:
    result = '(long)"a stub"' if _GIVING_TEXT.search(name) else int(not _SUCCEEDING.match(name))
    return f"__attribute__((weak)) long {name}() {{ return {result}; }}\n"


def build(extension: Path, toolchain: Path, folder: Path) -> Path:
    """Returns the one library, which has a link in `folder` under every name that is asked for."""
    names, versions = set(), {}
    for binary in [extension, *plugin_binaries()]:
        needed = re.findall(r"NEEDED.*\[(.+)\]", _read("readelf", "--dynamic", binary))
        names.update(filter(_ROCM_LIBRARY.match, needed))
        for symbol in re.findall(r" U (\S+)", _read("nm", "--dynamic", binary)):
            name, _, version = symbol.partition("@")
            if _ROCM_SYMBOL.search(name):
                versions[name] = version or versions.get(name, "")
    by_version = collections.defaultdict(list)
    for name, version in versions.items():
        by_version[version].append(f"{name};")
    del by_version[""]

    script, stubs, library = folder / "versions", folder / "stubs.c", folder / "locking_driver.so"
    script.write_text("".join(f"{v} {{ {' '.join(s)} }};\n" for v, s in by_version.items()))
    stubs.write_text("".join(map(_stub, versions)))
    _read("cc", "-fPIC", "-c", stubs, "-o", stubs.with_suffix(".o"))
    _read(
        *("c++", "-std=c++20", "-O1", "-Wall", "-fPIC", "-shared", "-D__HIP_PLATFORM_AMD__"),
        *("-isystem", toolchain / "include", f"-Wl,--version-script,{script}", "-o", library),
        *(_DRIVER, stubs.with_suffix(".o")),
    )
    for name in names:
        (folder / name).symlink_to(library.name)
    return library
