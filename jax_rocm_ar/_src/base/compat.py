"""Every private JAX import, and every difference between JAX's versions."""

import contextvars
import ctypes
import functools
import inspect
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax._src import (
    compiler,
    core,
    dispatch,
    distributed,
    effects,
    pjit,
    shard_map,
    source_info_util,
    util,
    xla_bridge,
)
from jax._src import mesh as mesh_lib
from jax._src.interpreters import mlir as mlir_lib
from jax._src.interpreters import pxla
from jax._src.lax import parallel
from jax._src.lax.control_flow import loops, solves
from jax._src.lib import _jax, _xla
from jax.extend import xla
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir, partial_eval

_PASS_STAGE = xla.PipelineStage.PRE_SCHEDULER.value
_OUTERMOST_FRAMES = ("<module>", "_run_module_as_main", "_bootstrap")  # of a script, -m, a thread


def _in_place_of(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function of JAX's by the decorated one, which gets the original first."""
    original = getattr(owner, name)
    return lambda new: setattr(
        owner, name, functools.wraps(original)(lambda *a, **k: new(original, *a, **k))
    )


def key_value_store() -> Any:
    """The client of `jax.distributed`."""
    return distributed.global_state.client


def context_mesh() -> jax.sharding.Mesh | None:
    """The mesh of `jax.set_mesh`, with its devices."""
    mesh = mesh_lib.get_concrete_mesh()
    return None if mesh.empty else mesh


_placed_primitives: set[Primitive] = set()
_lowering_mesh = jax.make_user_context(None)
_lowered_jaxpr: contextvars.ContextVar[Any] = contextvars.ContextVar("jaxpr", default=None)


@util.weakref_lru_cache
def _has_equation(jaxpr: Any, matches: Callable[[Any], bool]) -> bool:
    inner = core.subjaxprs(jaxpr)
    return any(map(matches, jaxpr.eqns)) or any(_has_equation(each, matches) for each in inner)


def _is_placed(equation: Any) -> bool:
    return equation.primitive in _placed_primitives


def lowered_program_has(matches: Callable[[Any], bool]) -> bool:
    """Whether any equation of the whole program matches, for the rule of a placed primitive."""
    jaxpr = _lowered_jaxpr.get()
    return jaxpr is not None and _has_equation(jaxpr, matches)


def lower_again_for_other_devices(primitive: Primitive) -> None:
    """Keeps JAX from reusing a lowering of `primitive` under another `jax.set_mesh`.

    JAX's own `prim_requires_devices_during_lowering` would refuse a program with several meshes.
    """
    if not _placed_primitives:

        @_in_place_of(pxla, "_cached_lowering_to_hlo")
        def lower(original: Any, closed: Any, *args: Any, **kwargs: Any) -> Any:
            mesh, outer = context_mesh(), _lowered_jaxpr.set(closed.jaxpr)
            is_placed = mesh and _has_equation(closed.jaxpr, _is_placed)
            try:
                with _lowering_mesh(mesh if is_placed else None):  # It is in the cache's key.
                    return original(closed, *args, **kwargs)
            finally:
                _lowered_jaxpr.reset(outer)

    _placed_primitives.add(primitive)


def after_lowering(callback: Callable[[ir.Module, Any, Sequence[bool]], None]) -> None:
    """Shows `callback` each program's module, its jaxpr, and which arguments are donated."""

    @_in_place_of(mlir_lib, "lower_jaxpr_to_module")
    def lower(original: Any, name: str, closed: Any, **kwargs: Any) -> Any:
        result = original(name, closed, **kwargs)
        callback(result.module, closed.jaxpr, kwargs["donated_args"][kwargs["num_const_args"] :])
        return result


def shardings_of(compiled: jax.stages.Compiled) -> list[Any]:
    """Of its arguments and results. The public properties raise for a program with a `jax.Ref`."""
    executable: Any = compiled._executable
    return [*executable._in_shardings, *executable._out_shardings]


def is_jitted(function: Any) -> bool:
    return isinstance(function, _jax.PjitFunction) and hasattr(function, "_jit_info")


def jit_again(jitted: Any, decorate: Callable[[Any], Any]) -> Any:
    """What `jit` would have given for the decorated function, with all the same options."""
    return pjit._cpp_pjit(decorate(jitted._fun), jitted._jit_info)


def keep_when_unused(primitive: Primitive) -> None:
    """An effect would do the same, but would take `jit` off its fast path."""

    def rule(*arguments: Any) -> Any:  # 0.12 has one more, before the equation.
        equation = arguments[-1]
        return [True] * len(equation.invars), equation

    partial_eval.dce_rules[primitive] = rule


def register_effect(kind: type, *, ordered: bool) -> None:
    """JAX threads a token through the calls with an ordered effect, on several devices too."""
    effects.lowerable_effects.add_type(kind)
    effects.control_flow_allowed_effects.add_type(kind)
    effects.custom_derivatives_allowed_effects.add_type(kind)
    if ordered:
        effects.ordered_effects.add_type(kind)
        effects.shardable_ordered_effects.add_type(kind)


def pass_tokens_on_without_waiting(kind: type) -> None:
    """JAX would block the caller until the last program with such an effect has ended.

    A program on other devices starts a chain of its own, since the last one may be waiting for it.
    Where the two share a device, that runs them in the order of their starts.
    """

    @_in_place_of(dispatch.RuntimeTokenSet, "get_token_input")
    def get_token_input(original: Any, tokens: Any, effect: Any, devices: Any) -> Any:
        last = tokens.current_tokens.get(effect) if isinstance(effect, kind) else None
        last_devices = () if last is None else tuple(last._buf.sharding._device_assignment)
        if last_devices == tuple(devices):
            return last
        if last_devices and set(last_devices) != set(devices):
            del tokens.current_tokens[effect]
        return original(tokens, effect, devices)


def keep_inside_scans(kind: type) -> None:
    """Before 0.12, `grad` moves what does not depend on the loop out of a scan, effects or not."""
    if jax.__version_info__ >= (0, 12):
        return

    @_in_place_of(loops, "_scan_known_hoisting")
    def hoist(original: Any, body: Any, constants: Any, residuals: int, *rest: Any) -> Any:
        if any(isinstance(effect, kind) for effect in body.effects):
            return body, constants, [False] * residuals, []
        return original(body, constants, residuals, *rest)


def keep_inside_transposed_solves(kind: type) -> None:
    """`gmres` and others transpose their operator at once, and run what has no linear operand."""

    @_in_place_of(solves, "_transpose_one_output")
    def transpose(original: Any, operator: Any, like: Any) -> Any:
        if any(isinstance(effect, kind) for effect in jax.make_jaxpr(operator)(like).effects):
            return lambda x: original(operator, like)(x)
        return original(operator, like)


def before_differentiating_checkpoint(inspect_effects: Callable[[Iterable[Any]], None]) -> None:
    """Shows the effects of the function to `inspect_effects`, where JAX itself checks them."""

    @_in_place_of(effects.remat_allowed_effects, "filter_not_in")
    def filter_not_in(original: Any, found: Iterable[Any]) -> Any:
        inspect_effects(found)
        return original(found)


def before_linearizing_while_loop(inspect_effects: Callable[[Iterable[Any]], None]) -> None:
    """Shows the effects of a loop to `inspect_effects`, if its linear function runs it again."""
    original = partial_eval.custom_partial_eval_rules[loops.while_p]

    def rule(trace: Any, *tracers: Any, **params: Any) -> Any:
        if not all(tracer.is_known() for tracer in tracers):
            inspect_effects(params["cond_jaxpr"].effects | params["body_jaxpr"].effects)
        return original(trace, *tracers, **params)

    partial_eval.custom_partial_eval_rules[loops.while_p] = rule


def before_postponing(primitive: Primitive, callback: Callable[..., None]) -> None:
    """Calls `callback` with the parameters of a call that JAX moves into a linear function.

    What `callback` binds stays behind, with the calls that do not depend on tangents.
    """

    def rule(trace: Any, *tracers: Any, **params: Any) -> Any:
        if not all(tracer.is_known() for tracer in tracers):
            callback(**params)
        return trace.default_process_primitive(primitive, tracers, params)

    partial_eval.custom_partial_eval_rules[primitive] = rule


def is_tracing() -> bool:
    return not core.trace_state_clean()


def drop_tokens(kind: type) -> None:
    """This thread's next program with such an effect will not depend on its last one."""
    tokens = dispatch.runtime_tokens
    for effect in [effect for effect in tokens.current_tokens if isinstance(effect, kind)]:
        del tokens.current_tokens[effect]
    tokens.output_runtime_tokens.clear()


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    """That of the program that is being lowered."""
    context: Any = ctx.module_context.axis_context
    return context.mesh.size if isinstance(context, mlir.SPMDAxisContext) else context.num_devices


def lower_unreduced_like(ours: Any, original: Any, redirect: Callable[..., Any]) -> None:
    """Since 0.12, a step before lowering rewrites the collectives of unreduced values."""
    if "to_lojax" not in vars(original):
        return

    def to_lojax(x: Any, *, origin: Any, **params: Any) -> Any:
        aval, _ = original.abstract_eval(jax.typeof(x), **params)
        lowered = redirect(lambda: aval.lower_val(original.to_lojax(x, **params)), origin)
        return aval.raise_val(*lowered)

    ours.is_high = lambda aval, *, origin, **params: original.is_high(aval, **params)
    ours.to_lojax = to_lojax


def varying_alike(axes: tuple[Any, ...], first: Any, *others: Any) -> list[Any]:
    """Under `check_vma`, casts all to vary over `axes`, and over what any of them varies over."""
    return list(core.auto_insert_reshard(parallel.insert_collective_pvary(axes, first), *others))


def physical_aval(aval: Any) -> Any:
    """For PRNG keys and other extended dtypes, the array of numbers that holds them."""
    return core.physical_aval(aval)


def partition_groups(
    ctx: mlir.LoweringRuleContext, axes: Any, axis_index_groups: Any
) -> tuple[tuple[int, ...], ...]:
    """The groups that `jax.lax` would use, as positions in the flattened mesh."""
    groups = parallel._replica_groups(ctx.module_context.axis_context, axes, axis_index_groups)
    return tuple(tuple(map(int, group)) for group in groups)


def partition_pairs(
    ctx: mlir.LoweringRuleContext, axes: Any, perm: Any
) -> tuple[tuple[int, int], ...]:
    """The pairs of `jax.lax.ppermute`, whose order of axes changed in 0.11. Raises as it does."""
    pairs, _ = parallel._pcollectives_lowering_common(
        ctx, axis_name=axes, perm=perm, op_name="ppermute"
    )
    return tuple((int(source), int(target)) for source, target in pairs)


def calling_line() -> tuple[str, int]:
    """The innermost line of the user's code on the stack."""
    frame = source_info_util.user_frame(source_info_util.current().traceback)
    return (frame.file_name, frame.start_line) if frame else ("", 0)


def warn_at_calling_line(message: str) -> None:
    """No `stacklevel` finds the user's line from inside one of JAX's rules."""
    warnings.warn_explicit(f"jax_rocm_ar: {message}", RuntimeWarning, *calling_line())


def _frames_inside_trace(stack: Any) -> list[Any]:
    """JAX ends a traceback where the innermost trace began. Outside any, we end it at shard_map."""
    codes, positions = stack.raw_frames() if stack else ([], [])
    if codes and codes[-1].co_name in _OUTERMOST_FRAMES:
        inside = (i for i, code in enumerate(codes) if code.co_filename == shard_map.__file__)
        codes = codes[: max(inside, default=0)]
    return [
        source_info_util.raw_frame_to_frame(code, position)
        for code, position in zip(codes, positions, strict=False)
        if source_info_util.is_user_filename(code.co_filename)
    ]


def traced_frames() -> list[Any]:
    return _frames_inside_trace(source_info_util.current().traceback)


def enclosing_frames() -> list[Any]:
    """Those of each equation that is being lowered. Only JAX's own stack has the outer ones."""
    frames = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is mlir.jaxpr_subcomp.__code__:
            frames += _frames_inside_trace(frame.f_locals["eqn"].source_info.traceback)
    return frames


def around_compilation(
    wrapper: Callable[[ir.Module, list[jax.Device], Callable[[ir.Module], Any]], Any],
) -> None:
    """`wrapper` gets each module and its devices, and the function that compiles a module.

    That also looks in the persistent cache, whose key so covers whatever `wrapper` changes.
    """
    signature = inspect.signature(compiler.compile_or_get_cached)

    @_in_place_of(compiler, "compile_or_get_cached")
    def compile_or_get_cached(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        return wrapper(
            given["computation"],
            list(given["executable_devices"]),
            lambda module: original(**{**given, "computation": module}),
        )


@functools.cache
def dispatch_in_python(is_chosen: Callable[[Any], bool]) -> None:
    """Keeps the chosen executables off the fast path of `jit`, which raises only ValueError."""
    verdicts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def unless_chosen(original: Any, executable: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(executable, pxla.MeshExecutable):
            if executable not in verdicts:
                verdicts[executable] = is_chosen(executable.xla_executable)
            if verdicts[executable]:
                return None
        return original(executable, *args, **kwargs)

    _in_place_of(pjit, "_get_fastpath_data")(unless_chosen)
    _in_place_of(pxla.MeshExecutable, "create_cpp_call")(unless_chosen)


def _plugin(platform: str) -> Any:
    """In 0.10 the public functions look for "cuda" or "rocm" among clients that all say "gpu"."""
    if jax.__version_info__ < (0, 11):
        return xla_bridge.backends()[platform]
    return _jax.get_pjrt_plugin(platform)


def register_pass(platform: str, name: str, rewrite: Callable[[bytes], bytes | None]) -> None:
    if platform == "cpu":
        _xla.register_xla_transform(name, _PASS_STAGE, rewrite)
    else:
        _xla.register_xla_transform_c_api(_plugin(platform), name, _PASS_STAGE, rewrite)


def remove_pass(platform: str, name: str) -> None:
    if platform == "cpu":
        _xla.clear_xla_transform(name, _PASS_STAGE)
    else:
        _xla.clear_xla_transform_c_api(_plugin(platform), name, _PASS_STAGE)


def passes_lose_donation() -> bool:
    """Whether XLA forgets which arguments were donated when a pass hands a module back."""
    return jax.__version_info__ < (0, 11)


def options_without_xla_kernels() -> dict[str, Any]:
    """Compiler options that leave XLA's collectives to NCCL or RCCL. 0.11 ignores the older one."""
    if jax.__version_info__ < (0, 11):
        return {"xla_gpu_unsupported_use_all_reduce_one_shot_kernel": False}
    return {"xla_gpu_experimental_use_collective_kernels": ""}


def set_eager_shard_map_rule(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Outside `jit`, `shard_map` would compile the primitive as a program of its own."""
    shard_map.eager_rules[primitive] = rule


def on_plugin_load(callback: Callable[[set[str]], None]) -> None:
    """Calls `callback` with the names of JAX's platforms whenever it loads a plugin."""
    xla_bridge.register_plugin_callbacks(lambda c_api: callback(set(xla_bridge._backend_factories)))


def backends_have_started() -> bool:
    return xla_bridge.backends_are_initialized()


def is_distributed() -> bool:
    """Whether there are other processes. It starts no backend."""
    return distributed.global_state.num_processes > 1


def after_each_backend_starts(callback: Callable[[], None]) -> None:
    """JAX holds its lock meanwhile, so `callback` must not ask for a device itself."""

    @_in_place_of(xla_bridge, "_init_backend")
    def start(original: Any, platform: str) -> Any:
        backend = original(platform)
        callback()
        return backend


def platform_of(device: jax.Device) -> str:
    """Returns "rocm" or "cuda" where `device.platform` says "gpu"."""
    names = (name for name, client in xla_bridge.backends().items() if client is device.client)
    return next(names, "")  # A device for compiling only has no backend here.


def skip_barrier_at_exit() -> None:
    """JAX would wait for all other processes, and so would its objects' destructors."""
    state = distributed.global_state
    for name in ("preemption_sync_manager", "client", "service"):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(getattr(state, name)))
        setattr(state, name, None)


def keep_gloo_on_loopback() -> None:
    """Gloo would listen on the address of the host's name."""

    def make_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(key_value_store(), hostname="127.0.0.1")
        return xla_bridge.make_cpu_client(gloo)

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
