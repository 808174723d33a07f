"""Compiles the stand-in, and writes the listings that its interpreter reads."""

import hashlib
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from amd.machine_code.kernels import Kernel

_SOURCES = Path(__file__).parent.parent


def compile_library(extension: Path, toolchain: Path, folder: Path) -> Path:
    """It gets the name and symbol version that the extension asks for, and so takes HIP's place."""
    soname = re.findall(rb"libamdhip64\.so\.\d+", extension.read_bytes())[0].decode()
    files = sorted(
        path
        for part in ("interpreter", "stand_in")
        for path in (_SOURCES / part).iterdir()
        if path.suffix in (".h", ".cc")
    )
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, [Path(__file__), *files]))).hexdigest()
    library = folder / f"{digest[:16]}-{soname}"
    if library.exists():
        return library
    unfinished = library.with_suffix(f".{os.getpid()}")
    unfinished.write_text("hip_4.2 { global: hip*; __hip*; StandIn*; local: *; };")
    subprocess.run(
        [
            *(os.environ.get("CXX", "c++"), "-x", "c++", "-", "-std=c++20", "-O2", "-Wall"),
            *("-ffp-contract=off", "-fPIC", "-shared", "-D__HIP_PLATFORM_AMD__"),
            *("-I", _SOURCES, "-isystem", toolchain / "include", "-o", f"{unfinished}.so"),
            f"-Wl,-soname,{soname},--version-script,{unfinished}",
        ],
        input="".join(f'#include "{path}"\n' for path in files if path.suffix == ".cc"),
        text=True,
        check=True,
        timeout=200,
    )
    unfinished.unlink()
    return Path(f"{unfinished}.so").replace(library)


def write_listings(kernels: Iterable[Kernel], folder: Path) -> Path:
    for kernel in kernels:
        start = kernel.instructions[0].address
        lines = [
            *(f"property {k} {v}" for k, v in (kernel.resources | kernel.descriptor).items()),
            *(f"argument {kind} {offset} {size}" for kind, offset, size in kernel.arguments),
            *(f"{i.address - start} {i.opcode} {i.operands}" for i in kernel.instructions),
        ]
        (folder / kernel.architecture).mkdir(exist_ok=True)
        (folder / kernel.architecture / kernel.symbol).write_text("\n".join(lines))
    return folder
