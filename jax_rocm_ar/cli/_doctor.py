"""Check this machine's set-up, and say how to cure what is wrong."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_rocm_ar as jra
from jax_rocm_ar._src.base import build
from jax_rocm_ar._src.model import LIMITS, options
from jax_rocm_ar._src.model.topology import Topology, xla_has_graphs_off, xla_overlaps_calls
from jax_rocm_ar._src.runtime import lifecycle, native
from jax_rocm_ar.cli import _arguments, _baselines, _cases, _ranks
from jax_rocm_ar.cli._versions import Installation

OK, NOTE, FAILED = "ok", "note", "FAILED"

_AMD_DRIVER = "/dev/kfd"
_GRAPHS_PROBE = [sys.executable, "-P", "-m", "jax_rocm_ar.cli._graphs_probe"]
_RISKY_VARIABLES = {
    "HSA_ENABLE_IPC_MODE_LEGACY": "Either value breaks IPC on some systems; then unset it.",
    "HSA_OVERRIDE_GFX_VERSION": "The kernels' fences differ between architectures; unset it.",
    "HSA_DISABLE_CACHE": "It changes how arenas are cached; unset it.",
    "HSA_CU_MASK": "All blocks of a kernel must run at once; leave it 64 compute units.",
    "ROC_GLOBAL_CU_MASK": "All blocks of a kernel must run at once; leave it 64 compute units.",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "All blocks of a kernel must run at once; unset it.",
    "HIP_LAUNCH_BLOCKING": "Launches that block are slow, and may wait for each other; unset it.",
    "AMD_SERIALIZE_KERNEL": "Launches that block are slow, and may wait for each other; unset it.",
    "CUDA_LAUNCH_BLOCKING": "Launches that block are slow, and may wait for each other; unset it.",
}


@dataclasses.dataclass(frozen=True)
class Finding:
    status: str
    detail: str
    cure: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_devices(parser, cpu_default=4)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--timeout",
        type=_arguments.seconds,
        default=120.0,
        metavar="SECONDS",
        help="for each check (default: 120)",
    )


def _topology() -> Topology:
    return lifecycle.start_if_alone(lifecycle.default_platform())


def _versions(arguments: argparse.Namespace) -> Iterator[Finding]:
    found = Installation.find()
    yield Finding(OK, f"jax_rocm_ar {jra.__version__}, {found}")
    if not (mismatch := found.mismatch()):
        return
    try:
        platform = lifecycle.default_platform()
    except RuntimeError:  # Such as for JAX_PLATFORMS=rocm with a plugin that does not load.
        platform = None
    if found.plugins:
        yield Finding(FAILED if platform in ("cpu", None) else NOTE, mismatch, found.cure())
    elif platform in ("cpu", None) and os.path.exists(_AMD_DRIVER):
        yield Finding(NOTE, f"there is an AMD GPU, but {mismatch}", found.cure())


def _environment(arguments: argparse.Namespace) -> Iterator[Finding]:
    if options.disabled():
        yield Finding(FAILED, "JAX_ROCM_AR_DISABLE sends every call to jax.lax", "Unset it.")
    if xla_overlaps_calls():
        cure = "Take --xla_gpu_command_buffer_scheduling_mode out of XLA_FLAGS."
        yield Finding(FAILED, "concurrent scheduling sends every call on a GPU to jax.lax", cure)
    if xla_has_graphs_off():
        cure = "AMD advises that, but launches then take most of a small call's time (docs/amd.md)."
        yield Finding(NOTE, "XLA_FLAGS turns graphs off", cure)
    risky = [name for name in _RISKY_VARIABLES if name in os.environ]
    for name in risky:
        yield Finding(NOTE, f"{name}={os.environ[name]}", _RISKY_VARIABLES[name])
    if not risky:
        yield Finding(OK, "no risky variable of HIP or CUDA is set")


def _backends(arguments: argparse.Namespace) -> Iterator[Finding]:
    in_use = lifecycle.default_platform()
    for platform, extension in native.EXTENSIONS.items():
        status = build.report().get(extension, "not built")
        if platform == in_use and (problem := native.backend(platform).problem):
            cause, _, cure = problem.rpartition(". ")
            yield Finding(FAILED, cause, cure + ".")
        else:
            yield Finding(OK if status.startswith("built") else NOTE, f"{extension}: {status}")
    if in_use == "cpu" and os.path.exists(_AMD_DRIVER):
        cure = "Cure the versions above, unset JAX_PLATFORMS, and check access to /dev/kfd."
        yield Finding(NOTE, "there is an AMD GPU, but JAX runs on the CPU", cure)


def _devices(arguments: argparse.Namespace) -> Iterator[Finding]:
    with warnings.catch_warnings(action="ignore"):  # The findings say the same.
        jra.init(arguments.timeout / 2)
    if problem := _topology().problem:
        yield Finding(FAILED, problem, "Cure the findings above, or do as this one says.")
    for member in _topology().members.values():
        yield Finding(OK, f"device {member.id}: {member.model}, {member}")


def _links(arguments: argparse.Namespace) -> Iterator[Finding]:
    topology = _topology()
    for own in topology.members:
        row = (topology.links.get((min(own, p), max(own, p)), "-") for p in topology.members)
        yield Finding(OK, f"device {own:>4}: " + " ".join(f"{link:6}" for link in row).rstrip())
    if "shared" in topology.links.values():
        yield Finding(NOTE, "some ranks share a GPU", "Outside tests, give each process its own.")


def _peer_writes(arguments: argparse.Namespace) -> Iterator[Finding]:
    topology = _topology()
    for (low, high), cause in topology.closed.items():
        cure = "Until that is cured, groups that hold both use jax.lax."
        yield Finding(FAILED, f"devices {low} and {high}: {cause}", cure)
    if working := len(topology.links) - len(topology.closed):
        yield Finding(OK, f"{working} pairs wrote to each other, both ways")


def _ipc(arguments: argparse.Namespace) -> Iterator[Finding]:
    if _topology().problem:
        return
    if jax.process_count() > 1:
        yield Finding(OK, "the test writes above went between processes")
        return
    one_gpu = _topology().platform != "cpu" and jax.device_count() == 1
    launch = [sys.executable, "-P", "-m", "jax_rocm_ar", "launch", "-n", "2"]
    command = [*launch, *["--share-gpu"] * one_gpu, "-m", "jax_rocm_ar.cli._ipc_probe"]
    probe = subprocess.run(command, capture_output=True, text=True, timeout=0.9 * arguments.timeout)
    if probe.returncode == 0:
        yield Finding(OK, "two new processes mapped each other's arenas and wrote to them")
    else:
        cause = probe.stdout.strip() or probe.stderr.strip()[-1000:]
        yield Finding(FAILED, cause, "Until that is cured, drive all GPUs from one process.")


def check_operations(arguments: argparse.Namespace, flags: dict[str, Any]) -> Iterator[Finding]:
    topology = _topology()
    if topology.problem or topology.closed or jax.device_count() == 1:
        yield Finding(NOTE, "not run: that needs two or more devices which reach each other")
        return
    ranks = _ranks.Ranks(arguments, arguments.timeout / 2)
    hosts = [topology.members[device.id].host for device in ranks.devices]
    fits = (n for n in range(LIMITS["ranks"], 1, -1) if all(hosts.count(h) % n == 0 for h in hosts))
    if not (size := next(fits, 0)):
        yield Finding(NOTE, "not run: the devices of a host do not split into groups of 2 to 8")
        return
    groups = tuple(map(tuple, np.argsort(hosts, kind="stable").reshape(-1, size).tolist()))
    for op, operation in _cases.OPERATIONS.items():
        if len(groups) > 1 and not operation.takes_groups:
            continue
        names = jra.algorithms(op)
        cases = [_cases.Case(op, name, "bfloat16", (2, 1024 * size), groups) for name in names]
        program = ranks.jit(
            lambda step, cases=cases: jnp.stack([c.count_errors(step) for c in cases]),
            compiler_options=flags,
        )
        step = ranks.spread(lambda rank: np.array(1, np.uint32))
        # XLA records a program's graphs in its second run, and replays them in the third.
        errors = [_ranks.local_rows(program(step)) for _ in range(3)]
        jra.check()
        if wrong := sum(ranks.gather(int(np.sum(errors)))):
            cure = "Set JAX_ROCM_AR_DISABLE=1, and report this output."
            yield Finding(FAILED, f"{op} gave {wrong} wrong values", cure)
        else:
            yield Finding(OK, f"{op} on {size} ranks is right with {', '.join(names)}")


def _operations(arguments: argparse.Namespace) -> Iterator[Finding]:
    return check_operations(arguments, _baselines.NO_GRAPHS)


def _graphs_in_a_child(arguments: argparse.Namespace) -> Iterator[Finding]:
    """Graphs crash some releases of ROCm, and a crash here would take the report with it."""
    command = [*_GRAPHS_PROBE, str(arguments.devices or jax.device_count()), str(arguments.timeout)]
    probe = subprocess.run(command, capture_output=True, text=True, timeout=0.9 * arguments.timeout)
    if probe.returncode == 0:
        yield from (Finding(*row) for row in json.loads(probe.stdout.splitlines()[-1]))
        return
    cause = (
        f"with graphs on, a process ended with status {probe.returncode}. {probe.stderr[-1000:]}"
    )
    cure = "Keep --xla_gpu_enable_command_buffer= in XLA_FLAGS, which turns them off."
    yield Finding(NOTE if xla_has_graphs_off() else FAILED, cause.strip(), cure)


def _graphs(arguments: argparse.Namespace) -> Iterator[Finding]:
    if _topology().platform == "cpu":
        yield Finding(OK, "a CPU has none")
    elif jax.process_count() == 1:
        yield from _graphs_in_a_child(arguments)
    elif xla_has_graphs_off():
        yield Finding(NOTE, "not run, since they are off", "Without `launch`, doctor tries them.")
    else:
        yield from check_operations(arguments, _baselines.ALL_IN_GRAPHS)


_CHECKS: dict[str, Callable[[argparse.Namespace], Iterator[Finding]]] = {
    "versions": _versions,
    "environment": _environment,
    "backends": _backends,
    "devices": _devices,
    "links": _links,
    "peer writes": _peer_writes,
    "ipc": _ipc,
    "operations": _operations,
    "graphs": _graphs,
}


def _run_check(name: str, arguments: argparse.Namespace) -> tuple[list[Finding], bool]:
    """The findings, and whether the check ended. One that hangs in a driver cannot be stopped."""
    findings: list[Finding] = []

    def check() -> None:
        try:
            findings.extend(_CHECKS[name](arguments))
        except Exception as error:
            findings.append(
                Finding(FAILED, str(error), "If that names no cure, report this output.")
            )

    thread = threading.Thread(target=check, daemon=True)
    thread.start()
    thread.join(arguments.timeout)
    if thread.is_alive():
        cure = "Raise --timeout on a slow machine; otherwise look for GPU errors in dmesg."
        return [*findings, Finding(FAILED, f"no answer in {arguments.timeout:g} s", cure)], False
    return findings, True


def run(arguments: argparse.Namespace) -> int:
    _ranks.request_cpu_devices(arguments, spare_threads=True)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The IPC check needs room.
    report = []
    for name in _CHECKS:
        findings, ended = _run_check(name, arguments)
        report += [{"check": name, **dataclasses.asdict(finding)} for finding in findings]
        if not ended:
            break
    is_well = all(row["status"] != FAILED for row in report)

    if not ended or not jax.distributed.is_initialized() or jax.process_index() == 0:
        if arguments.json:
            print(json.dumps({"ok": is_well, "findings": report}, indent=2))
        else:
            for row in report:
                print(f"{row['status']:6}  {row['check']:11}  {row['detail']}")
                if row["cure"]:
                    print(f"{'':21}{row['cure']}")
            print("All is well." if is_well else "Something is wrong; see the lines marked FAILED.")
    if not ended:
        sys.stdout.flush()
        os._exit(1)  # An ordinary exit would wait for the device.
    return 0 if is_well else 1
