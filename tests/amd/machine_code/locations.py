"""Finds the installed HIP extension, and LLVM tools that can read it."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from jax_rocm_ar._src.base import build


def installed_extension() -> Path | None:
    return next(build.library_folder().glob("_hip.*so"), None)


def _roots() -> Iterator[Path]:
    for variable in ("JRA_HIP_TOOLCHAIN", "ROCM_PATH"):
        if root := os.environ.get(variable):
            yield Path(root)
    for command in (("rocm-sdk", "path", "--root"), ("hipconfig", "--rocmpath")):
        if shutil.which(command[0]):
            answer = subprocess.run(command, capture_output=True, text=True, timeout=300)
            if answer.returncode == 0:
                yield Path(answer.stdout.strip())
    yield Path("/opt/rocm")
    yield from sorted(Path("/opt").glob("rocm-*"), reverse=True)


def llvm_tools() -> Path | None:
    """The folder with llvm-objdump and llvm-readelf."""
    for root in _roots():
        for folder in (root / "lib/llvm/bin", root / "llvm/bin", root / "bin"):
            if all((folder / tool).exists() for tool in ("llvm-objdump", "llvm-readelf")):
                return folder
    return None
