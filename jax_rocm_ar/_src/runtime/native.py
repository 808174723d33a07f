"""Loads the compiled extension of each platform, and registers its handlers with XLA."""

import dataclasses
import functools
import importlib.machinery
import importlib.util
from typing import Any

import jax
import jaxlib.version

from jax_rocm_ar._src.base import build
from jax_rocm_ar._src.base.version import release_of
from jax_rocm_ar._src.model import OPERATIONS, catalogue

TARGET_PREFIX = "jax_rocm_ar_"
GATE_TARGET = TARGET_PREFIX + "gate"
RUN_TARGET = TARGET_PREFIX + "run"
LOOP_END_TARGET = TARGET_PREFIX + "loop_end"
ITERATION_TARGET = TARGET_PREFIX + "iteration"
HELPER_TARGETS = (GATE_TARGET, RUN_TARGET, ITERATION_TARGET, LOOP_END_TARGET)

# By JAX's name for a platform. XLA accepts "rocm" as well as "ROCM", and then never finds it.
EXTENSIONS = {"cpu": "host", "rocm": "hip", "cuda": "cuda"}
_XLA_PLATFORMS = {"cpu": "cpu", "rocm": "ROCM", "cuda": "CUDA"}


@dataclasses.dataclass(frozen=True)
class Backend:
    """A platform's extension, or why there is none."""

    module: Any = None
    problem: str = ""
    target_prefix: str = TARGET_PREFIX


def _load_extension(extension: str) -> Any:
    name = f"jax_rocm_ar._src.lib._{extension}"
    spec = importlib.machinery.PathFinder.find_spec(name, [str(build.library_folder())])
    if not spec or not spec.loader:
        raise ImportError(f"{build.library_folder()} has no build for this Python")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import(extension: str) -> Backend:
    name = "CPU" if extension == "host" else extension.upper()
    status = build.report().get(extension, "not built")
    if not status.startswith("built"):
        setting = "" if extension == "host" else f"JRA_{name}=ON "
        return Backend(
            problem=f"the {name} backend was {status}. "
            f"Build it with `{setting}pip install .` in the source folder"
        )
    try:
        module = _load_extension(extension)
    except ImportError as error:
        return Backend(
            problem=f"the {name} backend does not load ({error}). "
            "Put any missing library on LD_LIBRARY_PATH, or install jax_rocm_ar again here"
        )
    # Registering a handler that is newer than XLA would keep the whole platform from starting.
    if release_of(module.JAXLIB_VERSION) > release_of(jaxlib.version.__version__):
        return Backend(
            problem=f"the {name} backend was built against jaxlib {module.JAXLIB_VERSION}, which "
            "is newer than the one installed. Install jax_rocm_ar again, with build isolation"
        )
    if getattr(module, "CATALOGUE_HASH", None) != catalogue.HASH:
        return Backend(
            problem=f"the {name} backend has other kernels than the rest of the build. "
            "Install jax_rocm_ar again"
        )
    return Backend(module)


def register_targets(backend: Backend, platform: str) -> None:
    targets = {backend.target_prefix + name: "stream" for name in OPERATIONS}
    helpers: tuple[str, ...] = (RUN_TARGET, ITERATION_TARGET, LOOP_END_TARGET)
    if platform == "cpu":
        targets, helpers = dict.fromkeys(targets, "blocking"), ()
    targets |= {target: target.removeprefix(TARGET_PREFIX) for target in helpers}
    for name in set(targets.values()):
        if state := backend.module.HANDLERS[name][1]:
            jax.ffi.register_ffi_type(TARGET_PREFIX + name, state, _XLA_PLATFORMS[platform])
    for target, name in targets.items():
        jax.ffi.register_ffi_target(
            target, backend.module.HANDLERS[name][0], _XLA_PLATFORMS[platform]
        )


@functools.cache
def backend(platform: str) -> Backend:
    """Never raises, and starts no JAX backend."""
    if platform not in EXTENSIONS:
        return Backend(problem=f"there are no kernels for platform {platform}")
    loaded = _import(EXTENSIONS[platform])
    if loaded.module:
        register_targets(loaded, platform)
        if platform == "cpu":
            jax.ffi.register_ffi_target(GATE_TARGET, loaded.module.HANDLERS["gate"][0])
    return loaded
