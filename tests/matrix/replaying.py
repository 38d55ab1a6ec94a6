"""Recorded cross-checks on another target: every operator, in the models that cost least to compile."""

import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

import relay_onnx
from relay_onnx.core import dims
from relay_onnx.importer import import_model
from relay_onnx.testing.comparison import assert_same
from tests.matrix.official import outcome_of
from tests.matrix.results import column_of, kernels_under_test
from tests.platforms.elsewhere import bundled, in_node
from tests.support.recording import cover

_LAST_RESORT = 10**6
"""The cost of a check that computes nothing, and so shows nothing of a target."""

_BEYOND_RELAX_KERNELS = (
    "test_attention_of_fixed_sizes",  # the greatest score of a wholly masked row is -inf
    "test_log_softmax_keeps_the_logarithm_of_a_probability_near_one",  # TVM rounds it to 0
)


def cheapest(checks):
    if column_of("llvm") != "relax-tvm/llvm":
        return cover(checks, _cost)
    checks = [check for check in checks if not any(name in check.name for name in _BEYOND_RELAX_KERNELS)]
    ordinary = (replace(check, datasets=list(filter(_is_ordinary, check.datasets))) for check in checks)
    preferred = cover([check for check in ordinary if check.datasets], _cost)
    return cover(checks, _cost, chosen=preferred)  # some operators are checked only with NaNs among their inputs


def _is_ordinary(dataset):
    """Relax's own kernels lose NaNs and infinities, and leave a reduction over no elements unwritten."""
    inputs, outputs = ([x for x in side if isinstance(x, np.ndarray)] for side in dataset)
    floats = [x for x in inputs + outputs if x.dtype.kind == "f"]
    return all(x.size for x in inputs) and all(np.isfinite(x).all() for x in floats)


def _cost(check):
    """In nodes with static shapes. It is an estimate and not a timing, so that each run picks the same checks."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nodes = list(import_model(onnx.load_from_string(check.model), **check.options).graph.walk())
    outputs = [output for _, expected in check.datasets for output in expected]
    if not nodes or all(getattr(output, "size", None) == 0 for output in outputs):
        return _LAST_RESORT
    is_static = all(dims.is_static(value.shape) for node in nodes for value in node.outputs)
    return 10 + len(nodes) * (1 if is_static and not any(node.subgraphs for node in nodes) else 5)


@outcome_of
def replay(check, target):
    model = relay_onnx.compile(
        onnx.load_from_string(check.model), target, kernels=kernels_under_test(), **check.options
    )
    with tempfile.TemporaryDirectory() as folder:
        if target == "cuda" and kernels_under_test() == "own":  # the library must hold all that the GPU needs
            model.export(f"{folder}/model.so")
            model = relay_onnx.load(f"{folder}/model.so")
        if target == "wasm32":
            model = in_node(bundled(model, Path(folder)))
        for inputs, expected in check.datasets:
            feeds = {port.name: x for port, x in zip(model.inputs, inputs, strict=True)}
            assert_same(model.run(feeds), expected, check.rtol, check.atol)
    return "pass", ""
