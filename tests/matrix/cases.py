"""The official suite's node cases and simple models."""

import pickle
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx

from relay_onnx.importer import fed_inputs

_EXEMPT = re.compile(
    r"test_bernoulli.*"
    r"|test_training_dropout(_default)?(_mask)?"
    # These expand to log(exp(x)) of values that underflow. onnxruntime and onnx.reference miss them too.
    r"|test_logsoftmax_small_log_probability_.*_expanded(_ver18)?"
)

DIFFERENCES = {
    "test_dft_inverse": ("it expects rounding noise of 2e-7 where the exact answer is 0", {"atol": 1e-6}),
    "test_dft_inverse_opset19": ("the same", {"atol": 1e-6}),
    "test_attention_4d_causal_fp16_expanded": (
        "it expects a softmax that rounds each step to float16; rounding once puts 2 of 192 values off by 1.2e-3",
        {"rtol": 2e-3},
    ),
}
"""Cases that we miss, and why. They never count as passes. Each must still be within the tolerance given here."""


@dataclass(frozen=True)
class Case:
    suite: str
    name: str
    model: bytes
    datasets: list[tuple[list, list]]
    """Inputs and expected outputs, in graph order."""
    rtol: float
    atol: float

    @property
    def is_exempt(self):
        return bool(_EXEMPT.fullmatch(self.name))


def load_cases(cache):
    """onnx takes long to generate its node cases, so they are kept in the folder `cache`."""
    makers = "-".join(f"{package.__name__}{package.__version__}" for package in (onnx, np, ml_dtypes))
    path = cache / f"official-{makers}.pickle"  # the expected values are computed, and depend on all three
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(pickle.dumps([*node_cases(), *simple_cases()]))
        partial.replace(path)
    return pickle.loads(path.read_bytes())


def node_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow and divide by zero on purpose
        tests = load_model_tests(kind="node")
    for test in tests:
        datasets = [(_plain(list(inputs)), _plain(list(outputs))) for inputs, outputs in test.data_sets]
        yield Case("node", test.name, test.model.SerializeToString(), datasets, test.rtol, test.atol)


def simple_cases():
    from onnx.backend.test.loader import load_model_tests

    for test in sorted(load_model_tests(kind="simple"), key=lambda test: test.name):
        folder = Path(test.model_dir)
        model = onnx.load(folder / "model.onnx")
        datasets = [
            (_read(dataset, "input", fed_inputs(model)), _read(dataset, "output", model.graph.output))
            for dataset in sorted(folder.glob("test_data_set_*"))
        ]
        yield Case("simple", test.name, model.SerializeToString(), datasets, test.rtol, test.atol)


def _plain(value):
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _read(folder, prefix, infos):
    values = []
    for position, info in enumerate(infos):
        data = (folder / f"{prefix}_{position}.pb").read_bytes()
        is_sequence = info.type.HasField("sequence_type")
        values.append(
            list(onnx.SequenceProto.FromString(data).tensor_values)
            if is_sequence
            else onnx.TensorProto.FromString(data)
        )
    return _plain(values)
