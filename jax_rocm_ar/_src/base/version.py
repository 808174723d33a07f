import re

__version__ = "0.1.0"

Version = tuple[int, ...]


def release_of(version: str) -> Version:
    """Without what a build appends, as in 0.11.2+rocm7.2.0."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
