"""How operator tests are written: a graph in ONNX's text syntax, run on every target beside an oracle."""

import functools
import os

import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx.importer import import_model
from relay_onnx.runtime.containers import pack, squeeze, unpack
from relay_onnx.seeding import random_array
from relay_onnx.testing.comparison import assert_same
from relay_onnx.testing.contexts import TARGETS, target_names
from relay_onnx.testing.oracle import Answer, by_name, consult
from tests.matrix.plugin import note, noting_errors
from tests.matrix.results import kernels_under_test
from tests.support.interpreter import interpret
from tests.support.recording import record

__all__ = ["assert_same", "cross_check", "interpreter", "oracle", "parse", "random", "runner"]


def parse(text, opset=21, **domains):
    """A model from the text of its graph and functions. `domains` adds opsets, with _ for each dot in a name."""
    imports = {"": opset} | {domain.replace("_", "."): version for domain, version in domains.items()}
    header = ", ".join(f'"{domain}": {version}' for domain, version in imports.items())
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{header}]> {text}")


def random(*shape, dtype="float32", seed=0):
    """Seeded normal floats, small integers or booleans."""
    return random_array(shape, dtype, seed)


def runner(model, target="llvm", **options):
    """A function from a list of inputs to the list of outputs. RELAY_TEST_INTERPRET=1 skips compiling."""
    if os.environ.get("RELAY_TEST_INTERPRET"):
        return interpreter(model, **options)
    compiled = relay_onnx.compile(model, target, **{"kernels": kernels_under_test()} | options)
    return lambda inputs: compiled.run({port.name: x for port, x in zip(compiled.inputs, inputs, strict=True)})


def interpreter(model, **options):
    """Like `runner`, with the core graph's NumPy evaluation: quick, and blind to emitters and kernels."""
    imported = import_model(model, **options)
    signature = imported.signature

    def run(inputs):
        tensors = [x for port, value in zip(signature.inputs, inputs, strict=True) for x in pack(port, value)]
        pairs = zip(tensors, signature.input_tensors, strict=True)
        tensors = [np.array(x, port.dtype) if isinstance(x, list) else x for x, port in pairs]
        return unpack(signature.outputs, squeeze(interpret(imported.graph, tensors), signature.squeezed))

    return run


def oracle(model, inputs):
    """The outputs of onnxruntime or, where that lacks the operator, the opset or the dtype, of onnx.reference."""
    return _answer(model, inputs).outputs


def cross_check(model, *datasets, expected=None, rtol=1e-5, atol=1e-6, **options):
    """Compile once for each target, compare with the `oracle` on each dataset, and tell the matrix.

    A dataset is a list of inputs in graph order. Where the oracle has no answer, or the specification disagrees
    with it, `expected` gives a list of outputs for each dataset.
    """
    datasets = datasets or [[]]

    @functools.cache
    def answer(position):
        if expected is not None:
            return Answer(expected[position], "specification")
        return _answer(model, datasets[position], options.get("constants"))

    def check(run):
        for position, inputs in enumerate(datasets):
            assert_same(run(inputs), answer(position).outputs, rtol, atol)
        record(model, options, datasets, map(answer, range(len(datasets))), rtol, atol)

    if os.environ.get("RELAY_TEST_INTERPRET"):
        check(interpreter(model, **options))
        return
    refusals = {}
    for name in target_names():
        try:
            with noting_errors(model, name):
                check(runner(model, TARGETS[name], **options))
            note(model, name, "pass", answer(0).oracle)
        except relay_onnx.UnsupportedError as error:
            refusals[name] = error
    for name, error in refusals.items():
        if name != "cuda":
            raise error
        pytest.skip(f"refused on CUDA: {error}")


def _answer(model, inputs, constants=None):
    try:
        return consult(model, by_name(model, inputs, constants))
    except relay_onnx.Error as error:  # it must not be taken for an error of the compiler's
        raise AssertionError(f"the oracle has no answer, so give `expected`: {error}") from None
