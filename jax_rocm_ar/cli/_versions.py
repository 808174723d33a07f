"""Whether ROCm, JAX and its plugin fit together. docs/amd.md has the same table as `TESTED`."""

import dataclasses
import importlib.metadata
import os
import re
import sys
from pathlib import Path

from jax_rocm_ar._src.base.version import Version, release_of

# For each ROCm, the versions of JAX and its plugin, oldest first, with the Python that they need.
TESTED: dict[int, dict[Version, Version]] = {
    7: {(0, 10, 2): (3, 11), (0, 11, 2): (3, 12), (0, 12, 0): (3, 12)},
    10: {(0, 11, 2): (3, 12), (0, 12, 0): (3, 12)},
}
_FIRST_TO_NEED_SYSDEPS = (0, 12)
_PLUGIN = re.compile(r"jax-rocm(\d+)-(plugin|pjrt)")


def _text(version: Version) -> str:
    return ".".join(map(str, version))


@dataclasses.dataclass(frozen=True)
class Installation:
    python: Version
    packages: dict[str, str]
    rocm: str = ""  # Empty if none was found.
    has_sysdeps: bool = False  # AMD's own copies of libdrm and libnuma, which its wheels have.

    @classmethod
    def find(cls) -> "Installation":
        named = [d for d in importlib.metadata.distributions() if d.name]
        packages = {d.name.lower().replace("_", "-"): d.version for d in reversed(named)}
        if "rocm-sdk-core" in packages:
            return cls(sys.version_info[:3], packages, packages["rocm-sdk-core"], True)
        root = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
        stamps = [*root.glob(".info/version"), *root.glob("core/.info/version")]
        rocm = stamps[0].read_text().strip() if stamps else ""
        has_sysdeps = any((root / lib / "rocm_sysdeps").exists() for lib in ("lib", "core/lib"))
        return cls(sys.version_info[:3], packages, rocm, has_sysdeps)

    def __str__(self) -> str:
        plugins = sorted(name for name in self.packages if re.match(r"jax-(rocm|cuda)\d", name))
        versions = {name: self.packages.get(name) for name in ("jax", "jaxlib", *plugins)}
        versions = {"python": _text(self.python), **versions, "ROCm": self.rocm}
        return ", ".join(f"{name} {version}" for name, version in versions.items() if version)

    @property
    def plugins(self) -> dict[str, int]:
        """The packages of JAX's ROCm plugins, with the ROCm that each is for."""
        return {name: int(m[1]) for name in sorted(self.packages) if (m := _PLUGIN.fullmatch(name))}

    @property
    def rocm_major(self) -> int:
        return release_of(self.rocm)[0] if self.rocm else max(self.plugins.values(), default=7)

    def _has_libraries_for(self, version: Version) -> bool:
        return version < _FIRST_TO_NEED_SYSDEPS or self.has_sysdeps or not self.rocm

    def mismatch(self) -> str:
        """Why JAX may find no AMD GPU, or nothing."""
        major, jax = self.rocm_major, release_of(self.packages["jax"])
        for name, wanted in self.plugins.items():
            if wanted != major:
                return f"{name} is not for ROCm {major}"
        for name in ("jaxlib", f"jax-rocm{major}-plugin", f"jax-rocm{major}-pjrt"):
            if name not in self.packages:
                return f"{name} is not installed"
            if release_of(self.packages[name]) != jax:
                return f"{name} {self.packages[name]} is not for jax {self.packages['jax']}"
        if not self._has_libraries_for(jax):
            return f"the plugin needs the librocm_sysdeps libraries, which ROCm {self.rocm} lacks"
        return ""

    def cure(self) -> str:
        """A command that leads to a tested row: the newest that does not raise JAX's version."""
        major = self.rocm_major
        if major not in TESTED:
            return f"Install ROCm {' or '.join(map(str, TESTED))}."
        rows = TESTED[major]
        usable = [v for v in rows if rows[v] <= self.python and self._has_libraries_for(v)]
        if not usable:
            return f"Install again under Python {_text(min(rows.values()))} or later."
        older = [v for v in usable if v <= release_of(self.packages["jax"])]
        version = _text(max(older, default=usable[0]))
        command = f"pip install jax=={version} jaxlib=={version} jax-rocm{major}-plugin=={version}"
        if foreign := [name for name, wanted in self.plugins.items() if wanted != major]:
            command = f"pip uninstall -y {' '.join(foreign)} && {command}"
        return f"Run: {command}"
