"""Finds what the build has installed beside the Python sources."""

import sys
from pathlib import Path


def library_folder() -> Path:
    """Run from a source folder, or installed as editable, the package's build lies elsewhere."""
    beside = Path(__file__).parents[1] / "lib"
    installed = (Path(entry, "jax_rocm_ar", "_src", "lib") for entry in sys.path)
    return next((folder for folder in (beside, *installed) if folder.is_dir()), beside)


def include_dir() -> str:
    """The folder of `jax_rocm_ar.h`, which has device primitives for your own kernels."""
    return str(library_folder() / "include")


def report() -> dict[str, str]:
    """What the build said of each extension."""
    path = library_folder() / "build_report.txt"
    lines = path.read_text().splitlines() if path.exists() else []
    return dict(line.split(": ", 1) for line in lines)
