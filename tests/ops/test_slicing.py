import pytest

from relay_onnx import InputError
from tests.support.checking import cross_check, interpreter, random
from tests.support.graphs import graph, ints
from tests.support.releases import IS_OLD_ONNXRUNTIME

LAST, FIRST = 2**63 - 1, -(2**63)
BOUNDS = [(1, 3, 1), (-2, LAST, 1), (0, 99, 2), (-1, FIRST, -1), (99, 0, -2), (3, 1, 1), (-99, -99, -1), (1, 9, 2**62)]


def test_constant_bounds_on_an_open_dim():
    constants = [
        f"int64[1] {name}{position} = {{{bound}}}"
        for position, bounds in enumerate(BOUNDS)
        for name, bound in zip(("start", "end", "step"), bounds, strict=True)
    ]
    nodes = "\n".join(f"y{i} = Slice (x, start{i}, end{i}, axis, step{i})" for i in range(len(BOUNDS)))
    model = graph("float[2, n] x", nodes, ", ".join([*constants, "int64[1] axis = {-1}"]))
    cross_check(model, [random(2, 5)], [random(2, 1)], [random(2, 0)])


def test_run_time_bounds():
    nodes = "stepped = Slice (x, start, end, axis, step)\n tail = Slice (x, start, last, axis)"
    constants = f"int64[1] axis = {{1}}, int64[1] last = {{{LAST}}}"
    model = graph("float[2, n] x, int64[1] start, int64[1] end, int64[1] step", nodes, constants)
    cross_check(model, *([random(2, n), *map(ints, bounds)] for bounds in BOUNDS for n in (5, 0)))
    with pytest.raises(InputError, match="step must not be zero"):
        interpreter(model)([random(2, 5), ints(0), ints(1), ints(0)])


def test_the_largest_end_is_clamped_even_for_a_negative_step():
    """So the specification says. onnxruntime takes it for the beginning."""
    constants = f"int64[1] back = {{-1}}, int64[1] last = {{{LAST}}}"
    run = interpreter(graph("float[3] x", "y = Slice (x, back, last, back, back)", constants))
    assert run([random(3)])[0].shape == (0,)


def test_run_time_axes():
    nodes = "y = Slice (x, starts, ends, axes, steps)"
    constants = "int32[2] starts = {1, -1}, int32[2] ends = {3, 0}, int32[2] steps = {1, -2}"
    model = graph("float[3, 4, 5] x, int32[2] axes", nodes, constants)
    cross_check(model, *([random(3, 4, 5), ints(*axes).astype("int32")] for axes in [(0, 1), (-1, 0)]))


def test_bounds_as_attributes():
    nodes = (
        "a = Slice <starts = [1], ends = [99]> (x)\n b = Slice <starts = [-3, 0], ends = [-1, 1], axes = [1, 0]> (x)"
    )
    cross_check(graph("float[3, 4] x", nodes, opset=9), [random(3, 4)])


def test_reverse_sequence():
    nodes = "time_first = ReverseSequence (x, n)\n batch_first = ReverseSequence <batch_axis = 0, time_axis = 1> (x, n)"
    model = graph("float[4, 4, 2] x, int64[4] n", nodes)
    shortest = 1 if IS_OLD_ONNXRUNTIME else 0  # it leaves an empty sequence unwritten
    cross_check(model, [random(4, 4, 2), ints(4, shortest, 1, 3)])
    with pytest.raises(InputError, match="length must be between 0 and 4"):
        interpreter(model)([random(4, 4, 2), ints(5, 0, 1, 3)])
