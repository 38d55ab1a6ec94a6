"""The dim algebra against plain integer arithmetic, at many values of the symbols."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relay_onnx.core import dims

N, M = dims.Symbol("n"), dims.Symbol("m")
INDEX = dims.Symbol("i", below=N.dim)
LANE = dims.Symbol("j", below=4)
n, m, i, j = N.dim, M.dim, INDEX.dim, LANE.dim

POINTS = [
    {N: size, M: other, INDEX: index, LANE: lane}
    for size, other in itertools.product([0, 1, 2, 3, 7, dims.MAX_SIZE], [0, 1, 2, 5, dims.MAX_SIZE])
    for index, lane in [(0, 3), (size - 1, 0), (size // 2, 2)]
]

OPERATIONS = {  # on dims, and on integers
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "ceildiv": (dims.ceildiv, lambda a, b: -(-a // b)),
    "min": (dims.minimum, min),
    "max": (dims.maximum, max),
    "less": (dims.less, lambda a, b: int(a < b)),
    "equal": (dims.equal, lambda a, b: int(a == b)),
    "neg": (operator.neg, operator.neg),
    "clamp": (dims.clamp, lambda x, low, high: min(max(x, low), high)),
}

SYMBOLS = st.sampled_from([N, M, INDEX, LANE])
DIVISORS = st.one_of(st.integers(1, 6), SYMBOLS, st.tuples(st.sampled_from("+*"), SYMBOLS, SYMBOLS | st.integers(1, 3)))
TREES = st.recursive(
    SYMBOLS | st.integers(-4, 8),
    lambda trees: st.one_of(
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max", "less", "equal"]), trees, trees),
        st.tuples(st.sampled_from(["//", "%", "ceildiv"]), trees, DIVISORS),
        st.tuples(st.sampled_from(["//", "%"]), trees, st.integers(-4, -1)),
        st.tuples(st.just("neg"), trees),
        st.tuples(st.just("clamp"), trees, trees, trees),
    ),
    max_leaves=6,
)
seeded = settings(derandomize=True, deadline=None, max_examples=120)


def build(tree):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][0](*map(build, tree[1:]))
    return tree.dim if isinstance(tree, dims.Symbol) else tree


def compute(tree, point):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][1](*(compute(operand, point) for operand in tree[1:]))
    if tree is INDEX and point[N] == 0:
        raise ArithmeticError("no index is below 0")
    return point.get(tree, tree)


def samples(*trees):
    """Each point at which the trees have values, with those values."""
    for point in POINTS:
        try:
            yield point, [compute(tree, point) for tree in trees]
        except ArithmeticError:
            continue


@seeded
@given(TREES)
def test_simplifying_keeps_the_value_within_the_bounds(tree):
    dim = build(tree)
    low, high = dims.bounds(dim)
    for point, (value,) in samples(tree):
        assert dims.substitute(dim, point) == value
        assert low <= value <= high


@seeded
@given(TREES, TREES, st.integers(-1, 1))
def test_what_is_proven_is_true(a, b, offset):
    b = ("+", b, offset)
    is_le, is_ge, is_different = (
        dims.le(build(a), build(b)),
        dims.le(build(b), build(a)),
        dims.differ(build(a), build(b)),
    )
    for _, (x, y) in samples(a, b):
        assert (x <= y or not is_le) and (x >= y or not is_ge) and (x != y or not is_different)


@seeded
@given(TREES)
def test_no_bound_that_a_sample_breaks_is_proven(tree):
    dim, values = build(tree), [value for _, (value,) in samples(tree)]
    assert not values or not (dims.le(dim, max(values) - 1) or dims.le(min(values) + 1, dim))


@seeded
@given(st.lists(st.tuples(st.just("max"), TREES, st.integers(0, 1)) | SYMBOLS, min_size=2, max_size=3))
def test_broadcasting_sizes_that_are_compatible(trees):
    dim = dims.broadcast(*map(build, trees))
    for point, sizes in samples(*trees):
        if len(others := set(sizes) - {1}) <= 1:
            assert dims.substitute(dim, point) == (others.pop() if others else 1)


@seeded
@given(TREES, TREES, TREES)
def test_polynomials_have_one_form(a, b, c):
    a, b, c = build(a), build(b), build(c)
    assert (a + b) * c == c * b + a * c
    assert hash(a + b - a) == hash(b)


@pytest.mark.parametrize(
    ("dim", "simplified"),
    [
        ((n * m + m) // (n + 1), m),
        ((6 * n + 4) // 2, 3 * n + 2),
        ((n // 2) // 3, n // 6),
        ((4 * n + j) // 4, n),
        ((m * n + i) % n, i),
        (dims.minimum(n, 2**63 - 1), n),
        (dims.minimum(i + 1, n) - i, 1),
        (dims.maximum(n - 1, n // 2 - 1), n - 1),
        (dims.broadcast(n, 1, n), n),
        (dims.broadcast(n, 5), 5),
        (dims.equal(n + 1, 0), 0),
    ],
)
def test_what_exporters_write_simplifies(dim, simplified):
    assert dim == simplified


def test_zero_is_a_size_and_a_name_is_only_text():
    assert not dims.le(1, n)
    assert dims.Symbol("n").dim != n
    assert dims.symbols(dims.Symbol("batch-size").dim + n // m)[:2] == [N, M]


def test_a_divisor_that_turns_out_to_be_zero_counts_as_one():
    a, b = dims.Symbol("a"), dims.Symbol("b")
    assert dims.substitute(a.dim // b.dim, {b: 0}) == a.dim
