"""What a model should compute, according to onnxruntime or, for what that lacks, onnx's reference evaluator."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from relay_onnx.core import dtypes
from relay_onnx.errors import InputError, ModelError, UnsupportedError
from relay_onnx.importer import ModelSource, fed_inputs, load_model

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

# onnxruntime has one status code for much of what it lacks and much of what it rejects, so its words must tell.
_LACKS_MODEL = re.compile(
    r"NOT_IMPLEMENTED|No Op registered|is not a registered function/op|Unsupported model IR version"
    r"|only \*guarantees\* support|Exception during initialization.*not supported"
)
_LACKS_KERNEL = re.compile("NOT_IMPLEMENTED")


@dataclass(frozen=True)
class Answer:
    outputs: list[Any]
    oracle: str
    """Who says so."""


class OnnxRuntime:
    """A model in onnxruntime, on the CPU.

    An operator, opset or dtype that onnxruntime lacks is an UnsupportedError. A model that it rejects is a
    ModelError, and inputs that it rejects are an InputError.
    """

    def __init__(self, model: ModelSource, threads: int = 1) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        try:
            self.session = onnxruntime.InferenceSession(
                source if isinstance(source, bytes) else str(Path(source).expanduser()),
                options,
                providers=["CPUExecutionProvider"],
            )
        except Exception as error:  # onnxruntime's errors have no common base
            if _LACKS_MODEL.search(str(error)):
                raise UnsupportedError(f"onnxruntime cannot run the model: {error}") from None
            raise ModelError(f"onnxruntime rejects the model: {error}") from None
        for port in (*self.session.get_inputs(), *self.session.get_outputs()):
            if _is_emulated(port.type):
                raise UnsupportedError(f"onnxruntime cannot pass {port.name!r}, a {port.type}, as a NumPy array")

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        try:
            return list(self.session.run(None, _as_arrays(feeds)))
        except Exception as error:
            if _LACKS_KERNEL.search(str(error)):
                raise UnsupportedError(f"onnxruntime cannot run the model: {error}") from None
            raise InputError(f"onnxruntime rejects the inputs: {error}") from None


def consult(model: ModelSource, feeds: Mapping[str, Any]) -> Answer:
    """The outputs for the named inputs. What onnxruntime rejects is an error, and gets no second opinion."""
    try:
        return Answer(OnnxRuntime(model).run(feeds), "onnxruntime")
    except UnsupportedError as lack:
        try:
            return Answer(run_reference(model, feeds), "onnx.reference")
        except Exception as error:  # the evaluator fails with whatever NumPy raised
            raise UnsupportedError(f"{lack}\nNor can onnx.reference: {type(error).__name__}: {error}") from error


def run_reference(model: ModelSource, feeds: Mapping[str, Any]) -> list[Any]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    proto, folder = load_model(model)
    if folder is not None:
        onnx.load_external_data_for_model(proto, str(folder))
    with np.errstate(all="ignore"):
        return list(ReferenceEvaluator(proto).run(None, _as_arrays(feeds)))


def by_name(
    model: onnx.ModelProto, inputs: Sequence[Any], constants: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Name the inputs, which are in graph order and leave out those that `constants` gives."""
    constants = constants or {}
    names = [info.name for info in fed_inputs(model) if info.name not in constants]
    if len(names) != len(inputs):
        raise InputError(f"the model takes {len(names)} inputs ({', '.join(names)}), not {len(inputs)}")
    return _as_arrays(dict(zip(names, inputs, strict=True)) | dict(constants))


def _as_arrays(feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Scalars become arrays. A list is a sequence, and None an empty optional."""
    return {name: value if isinstance(value, list | None) else np.asarray(value) for name, value in feeds.items()}


def _is_emulated(type_name: str) -> bool:
    """Whether a type such as `seq(tensor(bfloat16))` has elements that NumPy itself lacks."""
    element = re.search(r"tensor\((\w+)\)", type_name)
    return element is not None and dtypes.is_emulated(
        np.dtype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(element[1].upper())))
    )
