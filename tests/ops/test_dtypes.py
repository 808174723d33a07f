"""Every operation, with every dtype that the installed JAX lists.

NumPy is the reference for types of less than a byte, which XLA's own collectives on the CPU refuse,
garble or abort on.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import assert_on_kernels
from jax import lax
from support import Ranks, assert_rows, random_bits

import jax_rocm_ar as jra
from jax_rocm_ar._src.compiler.explain import records_of

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="the dtypes that XLA takes are those of the CPU"
)

NUMBERS = sorted(
    {np.dtype(t) for t in vars(jnp).values() if isinstance(t, type(jnp.float32))}, key=str
)
KEYS = [
    jax.eval_shape(functools.partial(jax.random.key, 0, impl=i)).dtype
    for i in ("threefry2x32", "rbg")
]
FLOAT0 = jax.dtypes.float0
QUICKLY = {"xla_backend_optimization_level": 0}

REDUCTIONS = {
    "psum": lambda library, x: library.psum(x, "x"),
    "pmean": lambda library, x: library.pmean(x, "x"),
    "pmax": lambda library, x: library.pmax(x, "x"),
    "pmin": lambda library, x: library.pmin(x, "x"),
    "psum_scatter": lambda library, x: library.psum_scatter(x, "x", tiled=True),
}
MOVES = {
    "all_gather": lambda library, x: library.all_gather(x, "x", tiled=True),
    "all_to_all": lambda library, x: library.all_to_all(x, "x", 0, 0, tiled=True),
    "ppermute": lambda library, x: library.ppermute(x, "x", [(0, 1), (1, 0)]),
    "partial ppermute": lambda library, x: library.ppermute(x, "x", [(0, 1)]),
}
OPERATIONS = REDUCTIONS | MOVES
IN_NUMPY = {
    "psum": lambda x: np.stack([x.sum(0)] * 2),
    "pmean": lambda x: np.stack([x.mean(0)] * 2),
    "pmax": lambda x: np.stack([x.max(0)] * 2),
    "pmin": lambda x: np.stack([x.min(0)] * 2),
    "psum_scatter": lambda x: x.sum(0).reshape(2, -1),
    "all_gather": lambda x: np.stack([np.concatenate(x)] * 2),
    "all_to_all": lambda x: x.reshape(2, 2, -1, *x.shape[2:]).swapaxes(0, 1).reshape(x.shape),
    "ppermute": lambda x: x[::-1],
    "partial ppermute": lambda x: np.stack([np.zeros_like(x[0]), x[0]]),
}


@pytest.fixture
def pair():
    with jax.enable_x64(True):
        yield Ranks(jax.devices()[:2])


def bits(dtype):
    return jax.dtypes.itemsize_bits(dtype)


@functools.cache
def operand(dtype):
    """Small numbers that the dtype holds, as it does their sums and means, or they wrap."""
    if dtype in KEYS:
        words = random_bits((2, 8, dtype.itemsize // 4), "uint32")
        return jax.random.wrap_key_data(words, impl=dtype._impl)
    if dtype == FLOAT0:
        return np.zeros((2, 8), FLOAT0)
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.float32([[1, 2, 1, 2, 0.5, 1, 2, 1], [1, 2, 2, 1, 0.5, 1, 1, 2]]).astype(dtype)
    return np.int8([[1, 0, 1, 0, 0, 0, 1, 1], [1, 1, 0, 0, 1, 0, 0, 0]]).astype(dtype)


def program(pair, function):
    """Unlike `Ranks.map`, this adds no operation, which XLA might not have for the dtype."""
    mapped = jax.shard_map(function, mesh=pair.mesh, in_specs=pair.spec, out_specs=pair.spec)
    return jax.jit(mapped)


def flat(rows):
    return rows.reshape(-1)


def host(result):
    is_key = result.dtype in KEYS
    return np.asarray(jax.random.key_data(result) if is_key else result)


@functools.cache
def refused_by_lax(name):
    """The error for each dtype. A number of several bits would fail the tests of the values."""
    function = program(Ranks(jax.devices()[:2]), functools.partial(OPERATIONS[name], lax))
    errors = {}
    for dtype in [np.dtype(bool), *(d for d in NUMBERS if bits(d) == 1), *KEYS, FLOAT0]:
        try:
            function.lower(flat(operand(dtype)))
        except (TypeError, ValueError) as error:
            errors[dtype] = error
    return errors


def accepted(name):
    every = [*NUMBERS, *KEYS, FLOAT0]
    return [d for d in every if d not in refused_by_lax(name) and compiles(name, d)]


def is_half_complex(dtype):
    return jnp.issubdtype(dtype, jnp.complexfloating) and dtype.itemsize < 8


def compiles(name, dtype):
    """Whether XLA can run a program with such an argument, with either library."""
    if dtype not in NUMBERS:
        return True
    if bits(dtype) == 1 or is_half_complex(dtype):
        return False
    if name in ("pmax", "pmin") and dtype.kind == "c":
        return False
    if name == "pmean":  # which divides
        return bits(dtype) != 6 and dtype.name != "float8_e5m3fnu"
    if bits(dtype) == 6 and name in MOVES:
        return jax.__version_info__ >= (0, 11) and name != "all_to_all"
    return bits(dtype) != 6 or jax.__version_info__ >= (0, 12)


def stays_with_lax(name, dtype):
    if dtype not in NUMBERS:
        return False
    if name == "partial ppermute" and dtype.name == "float8_e8m0fnu":
        return True
    return name in MOVES and bits(dtype) == 6


def lax_is_reliable(dtype):
    return dtype not in NUMBERS or (bits(dtype) >= 8 and dtype.name != "float8_e5m3fnu")


def lower(pair, name, library, dtypes, wrap=lambda f: f):
    """One program for all the dtypes."""
    function = program(pair, lambda *xs: [OPERATIONS[name](library, x) for x in xs])
    return jax.jit(wrap(function)).lower(*(flat(operand(dtype)) for dtype in dtypes))


def run(pair, name, library, dtypes, wrap=lambda f: f):
    """Returns the result for each dtype, and the program's collectives."""
    compiled = lower(pair, name, library, dtypes, wrap).compile(QUICKLY)
    operands = [flat(operand(dtype)) for dtype in dtypes]
    return dict(zip(dtypes, compiled(*operands), strict=True)), records_of(compiled)


@functools.cache
def results_of_lax(name):
    dtypes = list(filter(lax_is_reliable, accepted(name)))
    return run(Ranks(jax.devices()[:2]), name, lax, dtypes)[0]


def assert_same(result, expected, dtype):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), dtype
    assert host(result).tobytes() == host(expected).tobytes(), dtype


def test_the_list_has_all_that_jax_knows():
    assert set(NUMBERS) == set(jax._src.dtypes._jax_types)


@pytest.mark.parametrize("name", OPERATIONS)
def test_what_lax_refuses_gets_its_error(pair, name):
    assert name in MOVES or {*KEYS, FLOAT0} <= set(refused_by_lax(name))
    for dtype, error in refused_by_lax(name).items():
        with jra.options(fallback="never"), pytest.raises(type(error)) as raised:
            program(pair, functools.partial(OPERATIONS[name], jra)).lower(flat(operand(dtype)))
        # A ValueError is that of MLIR's verifier, which names the first operation that it meets.
        assert isinstance(error, ValueError) or str(raised.value) == str(error)


@pytest.mark.parametrize("name", OPERATIONS)
def test_what_lax_takes_gets_its_values_and_types(pair, name):
    dtypes = accepted(name)
    on_kernels = [dtype for dtype in dtypes if not stays_with_lax(name, dtype)]
    left = [dtype for dtype in dtypes if stays_with_lax(name, dtype)]
    results, records = run(pair, name, jra, on_kernels)
    assert [record.algorithm != "jax.lax" for record in records] == [True] * len(on_kernels)
    if left:
        more, records = run(pair, name, jra, left)
        assert records and all(record.algorithm == "jax.lax" for record in records)
        results |= more

    expected = dict(results_of_lax(name))
    rest = [dtype for dtype in dtypes if dtype not in expected]
    types = dict(zip(rest, lower(pair, name, lax, rest).out_info, strict=True))
    for dtype in rest:
        values = IN_NUMPY[name](operand(dtype).astype(np.float32))
        if not jnp.issubdtype(types[dtype].dtype, jnp.inexact):
            values = values.astype(np.int8)  # from which a conversion wraps
        expected[dtype] = flat(values).astype(types[dtype].dtype)
    for dtype in dtypes:
        assert_same(results[dtype], expected[dtype], dtype)


@pytest.mark.parametrize("name", OPERATIONS)
def test_what_only_xla_refuses_gets_the_types_of_lax(pair, name):
    dtypes = [d for d in NUMBERS if d not in refused_by_lax(name) and not compiles(name, d)]
    ours, theirs = (lower(pair, name, library, dtypes).out_info for library in (jra, lax))
    assert [(y.shape, y.dtype) for y in ours] == [(y.shape, y.dtype) for y in theirs]


@pytest.mark.parametrize(
    "name", ["psum", "pmax", "psum_scatter", "all_gather", "all_to_all", "partial ppermute"]
)
def test_accelerate_changes_no_value(pair, name):
    expected = results_of_lax(name)
    results, records = run(pair, name, lax, list(expected), jra.accelerate)
    assert_on_kernels(records)
    for dtype in expected:
        assert_same(results[dtype], expected[dtype], dtype)


def test_int1_which_no_argument_can_have_is_as_in_lax(pair):
    def body(library, x):
        names = [name for name in OPERATIONS if name != "pmean"]
        return [OPERATIONS[name](library, x.astype(jnp.int1)).astype(x.dtype) for name in names]

    pair.assert_like_lax(body, operand(np.dtype(np.int8)))


def test_symmetric_buffer_moves_the_bits_of_every_dtype_or_refuses_it(pair, pool_of):
    pool = pool_of(pair)
    dtypes = [dtype for dtype in NUMBERS if dtype == np.bool_ or bits(dtype) >= 8]
    for dtype in {*NUMBERS, *KEYS, FLOAT0} - set(dtypes):
        with pytest.raises(TypeError, match=r"8 bits or more|Cannot interpret"):
            pool.empty(8, dtype, name="refused")
    dtypes = [dtype for dtype in dtypes if not is_half_complex(dtype)]
    buffers = [pool.empty(8, dtype, name=dtype.name, signals=1) for dtype in dtypes]

    def body(*xs):
        for buffer, x in zip(buffers, xs, strict=True):
            buffer.put(x, "x", peer=1 - lax.axis_index("x"), signal=0)
        return [buffer.read(signal=0) for buffer in buffers]

    operands = [random_bits((2, 8), dtype) for dtype in dtypes]
    for result, x in zip(pair.run(body, *operands), operands, strict=True):
        assert_rows(result, x[::-1])


def test_in_order_takes_keys_and_float0(pair, pool_of):
    buffer = pool_of(pair).empty(8, "int8", name="b")
    operands = [flat(operand(dtype)) for dtype in (*KEYS, FLOAT0, np.dtype(jnp.int4))]
    for result, x in zip(program(pair, buffer.in_order)(operands), operands, strict=True):
        assert_same(result, x, x.dtype)
