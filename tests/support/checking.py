"""How operator tests are written: a graph in ONNX's text syntax, run on every target beside an oracle."""

import os

import numpy as np
import onnx
import onnxruntime

import relay_onnx
from relay_onnx.importer import import_model
from tests.support.interpreter import interpret


def parse(text, opset=21, **domains):
    """A model from the text of its graph and functions. `domains` adds opsets, with _ for each dot in a name."""
    imports = {"": opset} | {domain.replace("_", "."): version for domain, version in domains.items()}
    header = ", ".join(f'"{domain}": {version}' for domain, version in imports.items())
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{header}]> {text}")


def runner(model, target="llvm", **options):
    """A function from a list of inputs to the list of outputs. RELAY_TEST_INTERPRET=1 skips compiling."""
    if os.environ.get("RELAY_TEST_INTERPRET"):
        return interpreter(model, **options)
    compiled = relay_onnx.compile(model, target, **options)
    return lambda inputs: compiled.run({port.name: x for port, x in zip(compiled.inputs, inputs, strict=True)})


def interpreter(model, **options):
    """Like `runner`, with the core graph's NumPy evaluation: quick, and blind to emitters and kernels."""
    imported = import_model(model, **options)
    return lambda inputs: interpret(imported.graph, inputs)


def cross_check(model, *datasets, expected=None, rtol=1e-5, atol=1e-6, **options):
    """Compile once for each target, and compare on each dataset, which is a list of inputs in graph order.

    The oracle is onnxruntime, or onnx.reference where onnxruntime cannot run the model. Where the specification
    disagrees with both, `expected` gives a list of outputs for each dataset.
    """
    run = runner(model, **options)
    for position, inputs in enumerate(datasets or [[]]):
        assert_same(run(inputs), expected[position] if expected else oracle(model, inputs), rtol, atol)


def oracle(model, inputs):
    weights = {tensor.name for tensor in model.graph.initializer}
    feeds = dict(zip([info.name for info in model.graph.input if info.name not in weights], inputs, strict=True))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    except Exception:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(model).run(None, feeds)


def assert_same(actual, expected, rtol=1e-5, atol=1e-6):
    for got, want in zip(actual, expected, strict=True):
        if isinstance(want, list):
            assert_same(got, want, rtol, atol)
        elif want is None:
            assert got is None
        else:
            want = np.asarray(want)
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if "float" in want.dtype.name:
                np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)
            else:
                np.testing.assert_array_equal(got, want)


def random(*shape, dtype="float32", seed=0):
    """Seeded normal floats, small integers or booleans."""
    rng = np.random.default_rng([seed, *shape])
    if "float" in np.dtype(dtype).name:
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    low, high = (0, 2) if dtype == "bool" else (0 if "uint" in np.dtype(dtype).name else -7, 8)
    return np.asarray(rng.integers(low, high, shape)).astype(dtype)
