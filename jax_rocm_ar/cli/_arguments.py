"""Argument types that several commands share."""

import argparse
import math
import os
import re
from pathlib import Path

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


class UsageError(Exception):
    """The command cannot do what was asked. The message says what to change."""


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?([kmg]?)(i?b)?", text.lower())
    if not match or not 0 < (count := int(match[1]) * _UNITS[match[2]]) <= 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512, 16K or 8M, up to 2G")
    return count


def format_size(count: int) -> str:
    for unit, name in ((2**20, "MiB"), (2**10, "KiB")):
        if count % unit == 0:
            return f"{count // unit} {name}"
    return f"{count} B"


def output_file(text: str) -> Path:
    """Refused at once, and not after minutes of measuring."""
    path = Path(text)
    try:
        if not path.exists():
            path.touch()
            path.resolve().unlink(missing_ok=True)  # Under `launch`, every process tries.
        elif path.is_dir() or not os.access(path, os.W_OK):
            raise OSError(0, "it is a folder, or read-only")
    except OSError as error:
        raise argparse.ArgumentTypeError(
            f"cannot write {text!r} ({error.strerror}); name a file in an existing folder"
        ) from None
    return path


def add_devices(parser: argparse.ArgumentParser, cpu_default: int) -> None:
    parser.add_argument(
        "--devices",
        type=positive_int,
        metavar="N",
        help=f"how many devices to use (default: all GPUs, or {cpu_default} CPU devices)",
    )
    parser.set_defaults(cpu_devices=cpu_default)
