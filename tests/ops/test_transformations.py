"""Under every transformation, our kernels give the values and types of jax.lax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import Ranks, assert_on_every_rank, local, small_integers

import jax_rocm_ar as jra

pytestmark = pytest.mark.devices(4)

LINEAR = {
    "psum": lambda lib, x: lib.psum(x, "x"),
    "pmean": lambda lib, x: lib.pmean(x, "x"),
    "all_gather": lambda lib, x: lib.all_gather(x, "x", axis=1),
    "tiled all_gather": lambda lib, x: lib.all_gather(x, "x", axis=1, tiled=True),
    "invarying all_gather": lambda lib, x: lib.all_gather(x, "x", to="invarying"),
    "psum_scatter": lambda lib, x: lib.psum_scatter(x, "x", scatter_dimension=1, tiled=True),
    "all_to_all": lambda lib, x: lib.all_to_all(x, "x", 0, 1, tiled=True),
    "ppermute": lambda lib, x: lib.ppermute(x, "x", [(0, 1), (1, 3), (3, 0)]),
}
EVERY = LINEAR | {"pmax": lambda lib, x: lib.pmax(x, "x"), "pmin": lambda lib, x: lib.pmin(x, "x")}


def squares(f):
    return lambda x: jnp.sum(f(x) ** 2)


def with_custom_vjp(f):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda x: (f(x), x), lambda x, ct: (2 * jax.vjp(f, x)[1](ct)[0],))
    return jax.grad(squares(wrapped))


DERIVATIVES = {
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (2 * x,)),
    "grad": lambda f: jax.grad(squares(f)),
    "second order": lambda f: jax.grad(lambda x: jnp.sum(jax.grad(squares(f))(x) * x)),
    "linear_transpose": lambda f: lambda x: jax.linear_transpose(f, x)(f(x)),
    "remat": lambda f: jax.grad(squares(jax.checkpoint(lambda x: f(x * x % 3)))),
    "custom_vjp": with_custom_vjp,
    "jacfwd": lambda f: lambda x: jax.jacfwd(lambda s: f(s[0] * x + s[1]))(x[0, :2]),
    "grad of scan": lambda f: jax.grad(squares(lambda x: lax.map(f, jnp.stack([x, 2 * x])))),
}
CONTROL = {
    "vmap": lambda f: lambda x: [jax.vmap(f, d, d)(jnp.stack([x, 2 * x], d)) for d in range(2)],
    "unmapped vmap": lambda f: lambda x: jax.vmap(lambda s: s * f(x))(x[0]),
    "scan": lambda f: lambda x: lax.scan(lambda c, s: (c + f(s * x), c), f(x), jnp.arange(3.0)),
    "while": lambda f: (
        lambda x: lax.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + f(c[0] * x)), (0, f(x))
        )
    ),
    "cond": lambda f: lambda x: [lax.cond(p, f, lambda x: f(2 * x), x) for p in (True, False)],
    "jit": jax.jit,
}


@pytest.fixture
def four():
    return Ranks(jax.devices()[:4])


@pytest.fixture
def x():
    return small_integers((4, 4, 8)) % 4


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("op", EVERY)
def test_inside_shard_map(four, x, op, check_vma):
    transformations = CONTROL | (DERIVATIVES if op in LINEAR else {})

    def body(library, x):
        return {k: t(functools.partial(EVERY[op], library))(x) for k, t in transformations.items()}

    # JAX's own casts of replicated values have jax.lax.psum as their transpose.
    has_lax_casts = check_vma and op in ("psum", "pmean", "invarying all_gather")
    four.assert_like_lax(body, x, check_vma=check_vma, only_kernels=not has_lax_casts)


@pytest.mark.parametrize("check_vma", [True, False])
def test_outside_shard_map(four, x, check_vma):
    def program(library, x):
        f = four.map(lambda x: [g(library, x) for g in LINEAR.values()], check_vma)
        loss = lambda x: sum(jnp.sum(y**2, axis=range(1, y.ndim)) for y in f(x))  # noqa: E731
        return jax.vjp(loss, x)[1](x[:, 0, 0]), jax.vmap(f, 1, 1)(jnp.stack([x, 2 * x], 1))

    ours, theirs = (jax.jit(functools.partial(program, library)) for library in (jra, lax))
    left = {r.op for r in jra.explain(ours, four.put(x)) if r.algorithm == "jax.lax"}
    assert left == ({"psum"} if check_vma else set())  # from JAX's casts of replicated results
    jax.tree.map(np.testing.assert_array_equal, ours(four.put(x)), theirs(four.put(x)))


def test_derivative_of_a_gather_of_a_replicated_value_runs_on_our_kernels(four):
    def body(library, x):
        shared = library.pmax(x, "x")
        return jax.grad(lambda w: jnp.sum(library.all_gather(w, "x") * x))(shared)

    four.assert_like_lax(body, small_integers((4, 3)))


@pytest.mark.parametrize("op", LINEAR)
def test_remat_saves_no_more_than_lax(four, x, op):
    saved = []
    for library in (jra, lax):
        body = jax.checkpoint(lambda x, library=library: jnp.sin(LINEAR[op](library, jnp.sin(x))))
        _, pullback = jax.vjp(four.map(body), four.put(x))
        saved.append([leaf.size for leaf in jax.tree.leaves(pullback)])
    assert saved[0] == saved[1] == [x.size]


@pytest.mark.parametrize("check_vma", [True, False])
def test_eager_shard_map(four, check_vma):
    # Summed in another order, this would not be 257.
    x = np.tile(np.array([2.0**24, 1, -(2.0**24), 257], np.float32)[:, None, None], (1, 4, 4))
    with jra.options(fallback="never"):
        ours = four.map(lambda x: [f(jra, x) for f in EVERY.values()], check_vma)(four.put(x))
    theirs = jax.jit(four.map(lambda x: [f(lax, x) for f in EVERY.values()], check_vma))(
        four.put(x)
    )
    assert_on_every_rank(ours[0], np.full((4, 4), 257, np.float32))
    for op, a, b in zip(EVERY, ours, theirs, strict=True):
        if "sum" not in op and op != "pmean":
            np.testing.assert_array_equal(a, b)


def test_donated_operand(four, x):
    program = four.compile(lambda x: jra.psum(x, "x") + x, x, donate_argnums=0)
    np.testing.assert_array_equal(program(four.put(x)), x.sum(0) + x)


@pytest.mark.parametrize("op", [op for op in EVERY if op != "invarying all_gather"])
def test_axis_of_vmap(op, x):
    if op == "ppermute":
        functions = [
            lambda x, lib=lib: lib.ppermute(x, "x", [(0, 1), (1, 2), (2, 3), (3, 0)])
            for lib in (jra, lax)
        ]
    else:
        functions = [functools.partial(EVERY[op], library) for library in (jra, lax)]
    with jra.options(fallback="never"):
        ours, theirs = (jax.vmap(f, axis_name="x")(x) for f in functions)
    np.testing.assert_array_equal(ours, theirs)


def test_axes_of_vmap_and_of_the_mesh_together(four, x):
    def body(library):
        return four.map(jax.vmap(lambda x: library.psum(x, ("x", "v")), axis_name="v"), False)

    np.testing.assert_array_equal(*(jax.jit(body(library))(four.put(x)) for library in (jra, lax)))


def test_unreduced_and_reduced_values(x):
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=jax.devices()[:4])

    def program(library, x):
        def body(x):
            partial = lax.pcast(x[0], "x", to="unreduced")
            gathered = library.all_gather(x[0], "x", to="reduced", tiled=True)
            scattered = library.psum_scatter(partial, "x", tiled=True)
            results = library.psum(partial, "x"), scattered, lax.pcast(gathered, "x", to="varying")
            types[library] = jax.tree.map(jax.typeof, (results, gathered))
            return results

        f = jax.shard_map(body, out_specs=(P(), P("x"), P("x")))
        return f(x), jax.grad(lambda x: sum(jnp.sum(y**2) for y in f(x)))(x)

    types = {}
    with jax.set_mesh(mesh):
        placed = jax.device_put(x, P("x"))
        ours, theirs = (jax.jit(functools.partial(program, library)) for library in (jra, lax))
        on_kernels = {r.op for r in jra.explain(ours, placed) if r.algorithm != "jax.lax"}
        assert on_kernels == {"psum", "psum_scatter", "all_gather"}
        jax.tree.map(np.testing.assert_array_equal, ours(placed), theirs(placed))
    assert types[jra] == types[lax]


def test_sum_over_one_axis_of_a_value_that_is_unreduced_over_another(x):
    def body(x):
        return jra.psum(jra.psum(lax.pcast(x, "a", to="unreduced"), "b"), "a")

    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2, devices=jax.devices()[:4])
    with jax.set_mesh(mesh):
        placed = jax.device_put(x, P(("a", "b")))
        ours = jax.jit(jax.shard_map(body, out_specs=P()))
        assert [r.algorithm != "jax.lax" for r in jra.explain(ours, placed)] == [True, True]
        np.testing.assert_array_equal(ours(placed)[0], x.sum(0))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_one_function_under_meshes_of_other_devices(axis_type):
    gather = jax.shard_map(lambda x: jra.all_gather(x, "x"), in_specs=P("x"), out_specs=P("x"))
    program = jax.jit(gather)
    for indices in ([0, 1], [2, 3], [3, 2]):
        devices = np.array([jax.devices()[i] for i in indices])
        with jax.set_mesh(jax.sharding.Mesh(devices, ("x",), axis_types=(axis_type,))):
            x = jax.device_put(np.array([5, 7]), P("x"))
            assert jra.explain(program, x)[0].algorithm != "jax.lax"
            np.testing.assert_array_equal(program(x).reshape(-1), [5, 7, 5, 7])


@pytest.mark.parametrize(("other", "on_kernels"), [(2, False), (1, True)])
def test_partly_manual_shard_map(other, on_kernels):
    mesh = Ranks(jax.devices()[: 2 * other], a=2, b=other).mesh
    program = jax.shard_map(
        lambda x: jra.psum(x, "a"), mesh=mesh, in_specs=P("a"), out_specs=P(), axis_names={"a"}
    )
    x = small_integers((2, 4))
    placed = jax.device_put(x, NamedSharding(mesh, P("a", "b")))
    (record,) = jra.explain(program, placed)
    assert (record.algorithm != "jax.lax") == on_kernels
    np.testing.assert_array_equal(jax.jit(program)(placed), x.sum(0, keepdims=True))


BAD_CALLS = [
    lambda lib, x: lib.psum(x, "nowhere"),
    lambda lib, x: lib.psum(x, "x", axis_index_groups=[[0, 1], [2]]),
    lambda lib, x: lib.psum(x, ("x", 0), axis_index_groups=[[0, 1], [2, 3]]),
    lambda lib, x: lib.psum("text", "x"),
    lambda lib, x: jax.grad(lambda x: lib.pmax(x, "x").sum())(x),
    lambda lib, x: lib.all_gather(x, "x", axis=5),
    lambda lib, x: lib.all_gather(x, "x", to="nowhere"),
    lambda lib, x: lib.all_gather([], "x", to="nowhere"),
    lambda lib, x: lib.psum_scatter(x[:3], "x", tiled=True),
    lambda lib, x: lib.psum_scatter(x, "x", scatter_dimension=1),
    lambda lib, x: lib.all_to_all(x, "x", 1, 0),
    lambda lib, x: lib.all_to_all(x[:1], "x", 0, 0, axis_index_groups=[[0], [1, 2, 3]]),
    lambda lib, x: lib.ppermute(x, "x", [(0, 1), (0, 2)]),
    lambda lib, x: lib.ppermute(x, "x", [(0, 9)]),
    lambda lib, x: lib.psum(x, "x", axis_index_groups=[[0], [1, 2, 3]]),
    lambda lib, x: lib.all_gather(x, "x", axis_index_groups=[[0, 1], [2, 3]], to="invarying"),
]


@pytest.mark.parametrize("check_vma", [True, False])
def test_bad_arguments_end_as_they_do_with_lax(four, x, check_vma):
    def outcome(library, call):
        try:
            result = jax.jit(four.map(lambda x: call(library, x), check_vma))(four.put(x))
            return local(result).tolist()
        except Exception as error:
            return type(error), str(error).partition("\n")[0].partition("metadata=")[0]

    outcomes = [(outcome(jra, call), outcome(lax, call)) for call in BAD_CALLS]
    assert sum(isinstance(theirs, tuple) for _, theirs in outcomes) >= 12
    for ours, theirs in outcomes:
        assert ours == theirs
