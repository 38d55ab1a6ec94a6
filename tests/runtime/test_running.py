"""Model.run: what it takes, what it refuses, and what it gives back."""

import concurrent.futures
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx import InputError
from relay_onnx.runtime.platforms import host_platform
from tests.support.checking import parse, random
from tests.support.deployed import assert_runs_dense, dense_case


def unaligned(array):
    memory = np.zeros(array.nbytes + 65, np.uint8)
    view = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + 1)
    view[...] = array
    return view


def aligned_read_only(array):
    memory = np.zeros(array.nbytes + 64, np.uint8)
    view = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64)
    view[...] = array
    view.flags.writeable = False
    return view


class OnlyDLPack:
    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


FORMS = {
    "unaligned": unaligned,
    "read-only": aligned_read_only,
    "column-major": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "list": np.ndarray.tolist,
    "buffer": memoryview,
    "dlpack": OnlyDLPack,
}


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize("form", FORMS)
def test_arrays_in_any_form(compiled, form, rows):
    inputs, expected = dense_case(rows)
    for _ in range(2):  # a repeat takes a shorter path
        (y,) = compiled.run({name: FORMS[form](x) for name, x in inputs.items()})
        np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-5)


def test_shapes_may_change_and_be_empty(compiled):
    for rows in (2, 0, 300, 2, 1):
        assert_runs_dense(compiled, rows)


X, BIAS = random(2, 64), random(2, 1)
HUGE = {name: np.broadcast_to(np.float32(0), (2**31, size)) for name, size in (("x", 64), ("bias", 1))}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X, BIAS], "dict keyed by name, not as list; the model's inputs are 'x', 'bias'"),
        ({"x": X}, "the input 'bias' is missing"),
        ({"x": X, "Bias": BIAS}, r"no input named 'Bias' \(did you mean 'bias'\?\)"),
        ({"x": X, "bias": BIAS, "z": X}, "no input named 'z'"),
        ({"x": X[0], "bias": BIAS}, r"'x' must have the shape \[n, 64\], but has \[64\]"),
        ({"x": X[:, 1:], "bias": BIAS}, r"'x' must have the shape \[n, 64\], but has \[2, 63\]"),
        ({"x": X, "bias": BIAS[[0, 1, 0]]}, r"node 'total': cannot broadcast \[3, 1\] to \[2, 96\]"),
        ({"x": X.astype(np.float64), "bias": BIAS}, "'x' must be float32, but is float64"),
        ({"x": X.view(np.int32), "bias": BIAS}, "'x' must be float32, but is int32"),
        ({"x": X, "bias": None}, "'bias' must be an array, a list or a number, not NoneType"),
        ({"x": X, "bias": "one"}, "not str"),
        ({"x": X, "bias": [[1], [1, 2]]}, "rows of the input 'bias' differ in length"),
        ({"x": X, "bias": [["1"], ["2"]]}, "not a real number"),
        ({"x": OnlyDLPack(X, device=2), "bias": BIAS}, "not in the CPU's memory"),
        (HUGE, "the dim 'n' of the input 'x' is 2147483648; the limit is 2147483647"),
    ],
)
def test_wrong_inputs_are_refused(compiled, inputs, message):
    assert_runs_dense(compiled, 2)
    with pytest.raises(InputError, match=message):
        compiled.run(inputs)
    assert_runs_dense(compiled, 2)


def test_python_numbers_take_the_input_type_unless_that_changes_them():
    model = relay_onnx.compile(
        parse("""g (uint8 k, float s, bfloat16[2] h) => (uint8 a, float b, bfloat16[2] c)
                 { a = Add(k, k) b = Neg(s) c = Identity(h) }""")
    )
    a, b, c = model.run({"k": 7, "s": 2, "h": [1.5, -2]})
    assert (a, a.shape, a.dtype, b, b.dtype) == (14, (), np.uint8, -2, np.float32)
    assert (c.tolist(), c.dtype) == ([1.5, -2], ml_dtypes.bfloat16)
    assert model.run({"k": np.uint8(1), "s": np.float32(0.5), "h": c[::-1]})[2].tolist() == [-2, 1.5]
    for k in (256, -1, 1.5):
        with pytest.raises(InputError, match="'k' has values that uint8 cannot hold"):
            model.run({"k": k, "s": 0, "h": c})


@pytest.mark.parametrize("size", [4, 20_000])
def test_outputs_belong_to_the_caller(size):
    """They are an input, a weight, and one value twice; one input is unused, and the nodes are out of order."""
    proto = parse(f"""g (float[{size}] x, float[1] unused) => (float[{size}] x, float[{size}] w, float[{size}] y,
                      float[{size}] y) {{ y = Neg(t) t = Add(x, w) }}""")
    w = random(size, seed=1)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    model, x = relay_onnx.compile(proto), random(size)
    for form in (unaligned, aligned_read_only):
        given = form(x)
        kept = model.run({"x": given, "unused": [0]})
        for position, output in enumerate(kept):
            np.testing.assert_array_equal(output, [x, w, -(x + w), -(x + w)][position])
            output[...] = position
        np.testing.assert_array_equal(model.run({"x": form(-x), "unused": [0]})[2], x - w)
        assert [set(output) for output in kept] == [{0}, {1}, {2}, {3}]
        np.testing.assert_array_equal(given, x)


def test_threads_may_share_a_model(compiled, library):
    def work(model, rows):
        for step in range(25):
            assert_runs_dense(model, rows + step % 3)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [compiled, relay_onnx.load(library)] * 4, [1, 1, 40, 40, 200, 200, 90, 90]))


def test_a_model_says_why_it_cannot_be_pickled(compiled):
    with pytest.raises(InputError, match="export it"):
        pickle.dumps(compiled)


def test_a_model_for_another_machine_does_not_run_here():
    other = "aarch64" if host_platform().architecture == "x86_64" else "x86_64"
    model = relay_onnx.compile(
        parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), f"llvm -mtriple={other}-linux-gnu"
    )
    with pytest.raises(relay_onnx.LibraryError, match=f"compiled for {other}"):
        model.run({"x": [1, 2]})
