import functools

import onnx

from tests.fuzz.case import count, walk
from tests.fuzz.generator import generate

cases = functools.cache(lambda: [generate(seed) for seed in range(100)])


def test_a_seed_always_gives_the_same_case():
    for seed, case in enumerate(cases()[:10]):
        again = generate(seed)
        assert again.model == case.model
        for ours, theirs in zip(again.datasets, case.datasets, strict=True):
            assert all((ours[name] == x).all() for name, x in theirs.items())


def test_graphs_are_valid_and_of_5_to_25_nodes():
    for case in cases():
        onnx.checker.check_model(case.model, full_check=True)
        assert 5 <= count(case.model.graph.node) <= 25


def test_a_hundred_graphs_hold_every_family():
    seen = {node.op_type for case in cases() for node in walk(case.model.graph.node)}
    windows = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "Resize"}
    sums = {"MatMul", "Gemm", "Softmax", "LayerNormalization", "InstanceNormalization", "ReduceSum", "CumSum"}
    views = {"Transpose", "Reshape", "Slice", "Pad", "Concat", "Split", "Gather"}
    quantised = {"QuantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"}
    assert seen >= windows | sums | views | quantised | {"If", "Loop", "Scan"}
