"""The kernel that walks trees, in each of its layouts. Leaves are eighths, so every sum is exact."""

import numpy as np
import pytest

import relay_onnx
from relay_onnx.backends.cpu import trees as kernel
from relay_onnx.testing.contexts import TARGETS
from tests.support.trees import COMPARISONS, Trees, ml_model, ml_node, rows

CASES = {
    "deep": ("float32", 5, Trees(10, 25, 5, bushy=0.05), 1, {"stops_early": True, "column_bits": 8}),
    "many features": ("float32", 150, Trees(30, 3, 150), 1, {"stored_keys": 301, "column_bits": 16}),
    "few steps": ("float32", 70, Trees(2, 4, 70, votes=lambda _: range(19)), 19, {"stored_keys": 0, "width": 19}),
    "text": ("float32", 20_000, Trees(3, 4, 20_000), 1, {"stored_keys": 0, "column_bits": 17}),
    "no room": ("float32", 2**20, Trees(80, 3, 2**20, bushy=1), 1, {"is_wide": True}),
    "groups": ("float64", 3, Trees(29, 3, 3, list(COMPARISONS), votes=lambda tree: [tree % 3]), 3, {"groups": 3}),
    "double": ("float64", 99, Trees(1, 20, 99, bushy=0.1, votes=lambda _: [0, 1]), 2, {"stored_keys": 0, "width": 2}),
}


@pytest.mark.parametrize(("name", "target"), [*((name, "llvm") for name in CASES), ("groups", "baseline")])
def test_layouts(name, target, monkeypatch):
    dtype, features, trees, targets, wanted = CASES[name]
    layouts = []
    pack = kernel.pack
    monkeypatch.setattr(kernel, "pack", lambda *arguments: layouts.append(packed := pack(*arguments)) or packed)
    node = ml_node("TreeEnsembleRegressor", "x", "y", n_targets=targets, **trees.numbered())
    model = relay_onnx.compile(ml_model({"x": (dtype, ["n", features])}, [node]), TARGETS[target])
    ((layout, _),) = layouts
    assert {field: getattr(layout, field) for field in wanted} == wanted
    x = rows(min(2500, max(500_000 // features, 9)), features, dtype)
    expected = trees.scores(x, targets).astype("float32")
    for count in (0, 1, 7, 8, 9, 63, 130, len(x)):
        np.testing.assert_array_equal(model.run({"x": x[:count]})[0], expected[:count])


def test_a_row_has_one_result_in_any_batch():
    attributes = Trees(50, 4, 5).numbered()
    attributes["target_weights"] = np.random.default_rng(0).normal(size=len(attributes["target_ids"])).tolist()
    node = ml_node("TreeEnsembleRegressor", "x", "y", n_targets=1, **attributes)
    model = relay_onnx.compile(ml_model({"x": ("float32", ["n", 5])}, [node]))
    x = rows(500, 5)
    np.testing.assert_array_equal(model.run({"x": x})[0], np.vstack([model.run({"x": row[None]})[0] for row in x]))
