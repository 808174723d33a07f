"""options, algorithms, explain, and what goes to jax.lax."""

import dataclasses
import inspect
import os

import jax
import numpy as np
import pytest
from jax import lax
from support import Ranks, assert_on_every_rank, python, small_integers

import jax_rocm_ar as jra
from jax_rocm_ar._src.model import (
    LINKS,
    OPERATIONS,
    Call,
    Topology,
    Unsuitable,
    catalogue,
    collectives,
    options,
)
from jax_rocm_ar._src.planning import planner, thresholds
from jax_rocm_ar._src.runtime import lifecycle, native


def psum(x):
    return jra.psum(x, "x")


@pytest.mark.parametrize("name", sorted(set(collectives()) - {"psum_rms_norm", "moe"}))
def test_signature_is_that_of_lax(name):
    def parameters(library):
        found = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in found]

    assert parameters(jra) == parameters(lax)


def test_options_are_part_of_the_key_of_jit(some_ranks):
    x = some_ranks.put(small_integers((some_ranks.count, 8)))
    program = jax.jit(some_ranks.map(psum))
    for name in jra.algorithms("psum"):
        with jra.options(algorithm=name):
            (record,) = jra.explain(program, x)
        assert (record.op, record.nbytes, record.algorithm) == ("psum", 32, name)
        assert str(record).startswith("psum of 32 bytes") and name in str(record)


def test_options_hold_for_the_derivative_that_is_made_later(some_ranks):
    def body(x):
        with jra.options(algorithm="packets"):
            return jra.all_gather(x, "x")

    x = some_ranks.put(small_integers((some_ranks.count, 2**18)))
    records = jra.explain(lambda x: jax.vjp(some_ranks.map(body), x)[1](some_ranks.map(body)(x)), x)
    assert {(r.op, r.algorithm) for r in records} == {
        ("all_gather", "packets"),
        ("psum_scatter", "packets"),
    }


def test_inner_options_inherit_from_outer_ones():
    with jra.options(fallback="never"), jra.options(algorithm="bulk"):
        assert options.current() == options.Options("bulk", "never")
    assert options.current() == options.Options("auto", "auto")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jra.options(algorithm="ring").__enter__(), "Use one of auto, one_shot_packets"),
        (lambda: jra.options(fallback="always").__enter__(), "Use 'auto' or 'never'"),
        (lambda: jra.algorithms("allreduce"), "Use one of psum"),
        (lambda: jra.init(timeout=0), "positive, finite"),
        (lambda: jra.init(timeout=float("nan")), "positive, finite"),
        (lambda: jra.init(timeout="60"), "positive, finite"),
    ],
)
def test_bad_settings_name_the_good_ones(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_large_message_goes_to_lax_unless_fallback_is_never(some_ranks):
    x = small_integers((some_ranks.count, 2**22 + 1))
    (record,) = jra.explain(some_ranks.map(psum), some_ranks.put(x))
    assert (record.algorithm, record.nbytes) == ("jax.lax", x[0].nbytes)
    assert "past the limit" in record.reason
    assert_on_every_rank(some_ranks.run(psum, x), x.sum(0))


def test_call_that_the_kernels_cannot_take_raises_if_fallback_is_never(some_ranks):
    x = np.ones((some_ranks.count, 3, 2), np.float32)
    body = jax.vmap(lambda x: jra.psum(x, ("x", "v")), axis_name="v")
    with pytest.raises(jra.CollectiveError, match=r"axis of vmap.*fallback='auto'"):
        some_ranks.compile(body, x, check_vma=False)


def test_explain_lists_the_collectives_of_lax_too(some_ranks):
    x = some_ranks.put(small_integers((some_ranks.count, 8)))
    records = jra.explain(some_ranks.map(lambda x: lax.all_gather(psum(x) + x, "x")), x)
    assert [(r.op, r.algorithm == "jax.lax") for r in records] == [
        ("psum", False),
        ("all_gather", True),
    ]
    assert str(jra.explain(lambda x: x + 1, 1.0)) == "no collectives"


def test_one_rank_needs_no_kernel():
    alone, x = Ranks(jax.devices()[:1]), small_integers((1, 5))
    with jra.options(fallback="never"):
        program = jax.jit(alone.map(lambda x: (psum(x), jra.all_gather(x, "x", tiled=True))))
        for result in program(alone.put(x)):
            np.testing.assert_array_equal(result, x)


SIXTEEN_DEVICES = """
import sys, jax, numpy as np, jax_rocm_ar as jra
assert not jax._src.xla_bridge.backends_are_initialized()
jax.config.update("jax_num_cpu_devices", 16)
from support import Ranks, assert_on_every_rank
ranks, x = Ranks(jax.devices(), a=2, b=8), np.arange(16, dtype=np.float32)
program = ranks.map(lambda x: (jra.psum(x, ("a", "b")), jra.psum(jra.psum(x, "b"), "a")))
for result in jax.jit(program)(ranks.put(x)):
    assert_on_every_rank(result, x.sum())
print(*jra.explain(program, ranks.put(x)), sep="\\n")
"""


def test_import_starts_no_backend_and_groups_over_8_ranks_go_to_lax():
    lines = python("-c", SIXTEEN_DEVICES, env={"JAX_PLATFORMS": "cpu"}).stdout.splitlines()
    (fallback,) = [line for line in lines if "jax.lax" in line]
    assert len(lines) == 3 and "a group of 16 ranks is more than 8" in fallback


def test_disable_sends_everything_to_lax():
    environment = {"JAX_PLATFORMS": "cpu", "JAX_ROCM_AR_DISABLE": "1"}
    output = python("-W", "error::RuntimeWarning", "-c", SIXTEEN_DEVICES, env=environment).stdout
    assert "JAX_ROCM_AR_DISABLE is set" in output
    assert all("jax.lax" in line for line in output.splitlines())


NOT_BUILT = """
import pathlib
read = pathlib.Path.read_text
pathlib.Path.read_text = lambda *a, **k: read(*a, **k).replace("host: built", "host: not built")
"""
OLDER_JAXLIB = """
import jax, jaxlib.version
jaxlib.version.__version__ = "0.9.0"
"""
OTHER_CATALOGUE = """
import pathlib
read = pathlib.Path.read_text
pathlib.Path.read_text = lambda *a, **k: read(*a, **k).replace('"hash": ', '"hash": 1')
"""
NO_BUILD = """
import pathlib
exists = pathlib.Path.exists
pathlib.Path.exists = lambda path, **k: "_src/lib" not in str(path) and exists(path, **k)
"""
MISSING_LIBRARY = """
from importlib.machinery import ExtensionFileLoader
def refuse(self, spec, create=ExtensionFileLoader.create_module):
    if "jax_rocm_ar" in spec.name:
        raise ImportError("libsomething.so: no such file")
    return create(self, spec)
ExtensionFileLoader.create_module = refuse
"""


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        (NOT_BUILT, "was not built. Build it with `pip install .`"),
        (OLDER_JAXLIB, "newer than the one installed"),
        (MISSING_LIBRARY, "does not load (libsomething.so: no such file)"),
        (OTHER_CATALOGUE, "has other kernels than the rest of the build"),
        (NO_BUILD, "was not built. Build it with `pip install .`"),
    ],
    ids=["not built", "older jaxlib", "missing library", "other catalogue", "no build"],
)
def test_platform_without_its_backend_gets_one_warning_and_lax(sabotage, cause):
    script = sabotage + SIXTEEN_DEVICES
    result = python("-W", "always::RuntimeWarning", "-c", script, env={"JAX_PLATFORMS": "cpu"})
    (warning,) = [line for line in result.stderr.splitlines() if "RuntimeWarning" in line]
    assert cause in warning and "uses jax.lax" in warning
    assert all("jax.lax" in line for line in result.stdout.splitlines())


def test_without_a_build_the_norm_and_a_chosen_algorithm_fall_back():
    script = """
import jax, numpy as np, jax_rocm_ar as jra
from support import Ranks
jax.config.update("jax_num_cpu_devices", 2)
ranks = Ranks(jax.devices())
norm = ranks.map(lambda x: jra.psum_rms_norm(x, "x", residual=x, weight=x)[1], check_vma=False)
with jra.options(algorithm="one_shot_bulk"):
    print(jax.jit(norm)(ranks.put(np.ones((2, 1), "f4"))).tolist(), jra.algorithms("psum"))
"""
    result = python("-c", NO_BUILD + script, env={"JAX_PLATFORMS": "cpu"})
    assert result.stdout == "[[3.0], [3.0]] ()\n"


def choose(topology, size=1024, ranks=2):
    call = Call(OPERATIONS["psum"], np.dtype("float32"), (size // 4,), (tuple(range(ranks)),))
    return planner.plan(call, topology, options.Options(fallback="never"))


def test_concurrent_scheduling_keeps_a_gpu_off_the_kernels(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT")
    with pytest.raises(Unsuitable, match="out of XLA_FLAGS"):
        choose(Topology.assumed("rocm", range(2)))
    assert choose(Topology.assumed("cpu", range(2)))


def test_message_over_2_gib_is_refused():
    assert choose(Topology.assumed("cuda", range(2)), 2**31)
    with pytest.raises(Unsuitable, match="2 GiB"):
        choose(Topology.assumed("cuda", range(2)), 2**31 + 4)


def test_ranks_on_one_gpu_share_its_compute_units():
    apart = Topology.assumed("cuda", range(8))
    members = {
        i: dataclasses.replace(m, address="0", compute_units=132) for i, m in apart.members.items()
    }
    step = choose(dataclasses.replace(apart, members=members))
    fields = step.call.operation.kernels[step.choice.algorithm].fields
    assert step.plan[fields.index("max_blocks")] == 16


def test_a_table_has_its_own_best_choice_where_ranks_cannot_read_operands():
    apart = Topology.assumed("cuda", range(4))
    processes = dataclasses.replace(apart, links=dict.fromkeys(apart.links, "shared"))
    threads = dataclasses.replace(processes, shares_operands=True)
    assert choose(threads, 2**20, 4).choice.algorithm == "one_shot_direct"
    assert choose(threads, 2**20 - 4, 4).choice.algorithm == "two_shot_packets"
    assert choose(processes, 2**20, 4).choice.algorithm == "two_shot_packets"


def test_large_messages_stay_on_the_kernels_where_lax_would_use_sockets():
    alone = Topology.assumed("cpu", range(3))
    members = {i: dataclasses.replace(member, process=i) for i, member in alone.members.items()}
    large = Call(OPERATIONS["psum"], np.dtype("float32"), (2**18,), ((0, 1, 2),))
    step = planner.plan(large, dataclasses.replace(alone, members=members), options.Options())
    assert "the gloo table" in step.choice.reason
    with pytest.raises(Unsuitable, match="past the limit"):
        planner.plan(large, alone, options.Options())


@pytest.mark.parametrize("link", [*LINKS, "gloo"])
@pytest.mark.parametrize("may_read", [False, True])
def test_built_in_tables_have_a_kernel_for_every_call(link, may_read):
    for op in (*collectives().values(), OPERATIONS["symmetric_psum"]):
        for ranks in range(2, 9):
            rule = thresholds.find_rule(thresholds.built_in(link), op, ranks, may_read=may_read)
            assert rule.steps[0][0] == 0 and list(rule.steps) == sorted(rule.steps)
            assert {name for _, name in rule.steps} <= set(op.kernels)


def test_every_kernel_belongs_to_an_operation_and_the_reverse():
    assert {op.kernels_of or op.name for op in OPERATIONS.values()} == set(catalogue.KERNELS)


def test_field_that_the_sources_do_not_know_asks_for_a_new_build(monkeypatch):
    kernels = catalogue.KERNELS["psum"]
    for name, kernel in kernels.items():
        monkeypatch.setitem(kernels, name, dataclasses.replace(kernel, fields=("brand_new",)))
    with pytest.raises(jra.CollectiveError, match=r"'brand_new'.*pip install"):
        choose(Topology.assumed("cpu", range(2)))


def test_arena_has_the_documented_size():
    lifecycle.start_if_alone("cpu")
    module, peers = native.backend("cpu").module, len(jax.devices("cpu")) - 1
    _, descriptor = module.export_arena(0)
    for_peers = os.fstat(descriptor).st_size - module.arena_bytes(1)
    assert 176 < for_peers / peers / 1024 <= 177
