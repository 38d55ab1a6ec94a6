"""Comparing a model on the emulated GPU with an oracle."""

from relay_onnx.testing.oracle import Answer
from tests.support.checking import assert_same, oracle, runner
from tests.support.recording import record


def agrees(model, *datasets, expected=None, tolerance=1e-4):
    """Gives the `runner`. The tiers replay these too, since the operators' own tests are too small for some kernels."""
    run, source = runner(model, "cuda"), "specification" if expected else "onnxruntime"
    expected = expected or [oracle(model, inputs) for inputs in datasets]
    for inputs, outputs in zip(datasets, expected, strict=True):
        assert_same(run(inputs), outputs, tolerance, tolerance)
    record(model, {}, datasets, [Answer(outputs, source) for outputs in expected], tolerance, tolerance)
    return run
