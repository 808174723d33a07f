"""Programs that share a name and a helper have different signatures, however they are written."""

import functools
import re

import jax
import numpy as np
import pytest
from jax import lax

import jax_rocm_ar as jra
from jax_rocm_ar._src.compiler import marker


def total(x):
    return jra.psum(x, "x")


jitted_total = jax.jit(total)


def in_a_loop(x):
    return lax.fori_loop(0, 2, lambda _, t: t + total(t), x)


def step(x, *, square):
    if square:
        return total(x * x)
    return total(x + 1)


class Loss:
    def __call__(self, x):
        return total(x + 1)


class Norm:
    def __call__(self, x):
        return total(x * x)


PAIRS = {
    "lambdas on one line": (lambda x: total(x + 1), lambda x: total(x * x)),
    "partials": (functools.partial(step, square=True), functools.partial(step, square=False)),
    "methods": (Loss().__call__, Norm().__call__),
    "a jitted helper": (lambda x: jitted_total(x + 1), lambda x: jitted_total(x * x)),
    "a helper's loop": (lambda x: in_a_loop(x + 1), lambda x: in_a_loop(x * x)),
}


@pytest.fixture
def x(some_ranks):
    return some_ranks.put(np.ones((some_ranks.count, 8), np.float32))


def signatures(program, x):
    found = re.findall(r"plan = array<i64: \d+, (\d+),", jax.jit(program).lower(x).as_text())
    assert found
    return set(found)


@pytest.mark.parametrize("pair", PAIRS)
def test_bodies_of_shard_map(some_ranks, x, pair):
    first, second = (signatures(some_ranks.map(body), x) for body in PAIRS[pair])
    assert first.isdisjoint(second)


def test_callers_of_one_shard_map(some_ranks, x):
    shared = some_ranks.map(total)
    programs = (lambda x: shared(x + 1), lambda x: shared(x * x))
    first, second = (signatures(program, x) for program in programs)
    assert first.isdisjoint(second)


def test_one_program_keeps_its_signatures_whoever_lowers_it(some_ranks, x):
    def program():
        return some_ranks.map(lambda x: jitted_total(x) + in_a_loop(x))

    first = signatures(program(), x)
    jax.clear_caches()
    signatures(some_ranks.map(lambda x: jitted_total(x * x)), x)
    assert signatures(program(), x) == first


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial, jax.jit])
def test_accelerated_functions(x, wrap):
    def site(f):
        return marker.marker_on(jax.jit(jra.accelerate(wrap(f))).lower(x).compiler_ir()).site

    functions = (lambda x: (x + 1).sum(0), lambda x: (x * x).sum(0))
    assert len({site(f) for f in 2 * functions}) == 2
