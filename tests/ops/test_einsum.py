import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relay_onnx import ModelError
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, random
from tests.support.graphs import declared, graph

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def test_einsum():
    nodes = """
        product = Einsum<equation="bij, bjk -> bik">(x, y)
        implicit = Einsum<equation="...ij,...jk">(x, y)
        transposed = Einsum<equation="cba">(x)
        diagonal = Einsum<equation="ii->i">(square)
        trace = Einsum<equation="ii">(square)
        outer = Einsum<equation="bij,kl->kb">(x, square)
        chain = Einsum<equation="bij,kl,bjk->il">(x, square, y)"""
    model = graph("float[n,2,m] x, float[n,m,3] y, float[3,3] square", nodes)
    cross_check(model, *([random(n, 2, m), random(n, m, 3), random(3, 3)] for n, m in ((2, 4), (1, 1))), **CLOSE)


def test_integers_are_exact():
    a, b = np.array([[2**40 + 1, 3]]), np.array([[3], [5]])
    model = graph("int64[1,2] a, int64[2,1] b", 'y = Einsum<equation="ij,jk">(a, b)')
    cross_check(model, [a, b], expected=[[a @ b]])


@st.composite
def equations(draw):
    sizes = {letter: draw(st.integers(0, 3)) or draw(st.integers(0, 4)) for letter in "abcA"}
    terms, arrays = [], []
    for seed in range(draw(st.integers(1, 3))):
        letters = draw(st.text("abcA", max_size=3))
        own = {letter: size if draw(st.integers(0, 5)) else 1 for letter, size in sizes.items()}
        leading = draw(st.sampled_from([None, None, (), (2,), (3, 1), (1, 2)]))
        terms.append(letters if leading is None else f"...{letters}")
        arrays.append(random(*(leading or ()), *(own[letter] for letter in letters), seed=seed))
    equation = ",".join(terms)
    if draw(st.booleans()):
        letters = draw(st.permutations(sorted(set(equation) & set(sizes))))
        equation += f"->{''.join(letters[: draw(st.integers(0, 4))])}{'...' if '.' in equation else ''}"
    return equation, arrays, draw(st.booleans())


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(equations())
def test_random_equations_match_numpy(case):
    equation, arrays, is_open = case
    names = "xyz"[: len(arrays)]
    inputs = ", ".join(declared(name, x.shape, is_open=is_open) for name, x in zip(names, arrays, strict=True))
    model = graph(inputs, f'result = Einsum<equation="{equation}">({", ".join(names)})')
    assert_same(interpreter(model)(arrays), [np.asarray(np.einsum(equation, *arrays))], **CLOSE)


@pytest.mark.parametrize("equation", ["ij,jk", "i", "ijk", "ij->k", "ij->ii", "ii", "i.j", "...i...j"])
def test_malformed_equations(equation):
    with pytest.raises(ModelError, match=r"equation|output|labelled"):
        import_model(graph("float[2,3] x", f'y = Einsum<equation="{equation}">(x)'))
