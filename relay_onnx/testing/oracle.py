"""What a model should compute, according to onnxruntime or, for what that lacks, onnx's reference evaluator."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from relay_onnx import strings
from relay_onnx.core import dtypes
from relay_onnx.errors import InputError, ModelError, UnsupportedError
from relay_onnx.importer import ModelSource, fed_inputs, load_model
from relay_onnx.importer.folder import Folder
from relay_onnx.importer.stored import stored_tensors
from relay_onnx.importer.tensors import byte_size, dtype_of, embed, is_external, read_tensor

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

# onnxruntime has one status code for much of what it lacks and much of what it rejects, so its words must tell.
_LACKS_MODEL = re.compile(
    r"NOT_IMPLEMENTED|No Op registered|is not a registered function/op|Unsupported model IR version"
    r"|only \*guarantees\* support|Exception during initialization.*not supported"
)
_LACKS_KERNEL = re.compile("NOT_IMPLEMENTED")

_LEND_FROM_BYTES = 1 << 20
"""Smaller weights go into the model, where onnxruntime's shape inference can read them."""

_MOST_EMBEDDED_BYTES = 3 << 29
"""Safely less than the 2 GB that protobuf can write."""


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

    def __init__(
        self,
        model: ModelSource,
        threads: int = 1,
        *,
        folder: Folder | None = None,
        optimise: bool = True,
        saturate: bool = True,
    ) -> None:
        """`folder` has a ModelProto's external data. Without `saturate`, 8-bit products are exact on any CPU."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if not saturate:
            options.add_session_config_entry("session.x64quantprecision", "1")
        self._lent: dict[str, Any] = {}
        source = self._serialised(model, folder, options)
        try:
            self.session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors have no common base
            if _LACKS_MODEL.search(str(error)):
                raise UnsupportedError(f"onnxruntime cannot run the model: {error}") from None
            raise ModelError(f"onnxruntime rejects the model: {error}") from None
        for port in (*self.session.get_inputs(), *self.session.get_outputs()):
            if _is_emulated(port.type):
                raise UnsupportedError(f"onnxruntime cannot pass {port.name!r}, a {port.type}, as a NumPy array")

    def _serialised(self, model: ModelSource, folder: Folder | None, options: Any) -> bytes:
        """onnxruntime refuses external data behind links, as download caches have it, so it is given the data."""
        proto, own_folder = load_model(model)
        folder = own_folder or folder
        if folder is None or not any(map(is_external, stored_tensors(proto))):
            return bytes(proto.SerializeToString())
        proto = copy.deepcopy(proto)
        lent = {tensor.name: tensor for tensor in proto.graph.initializer if _can_lend(tensor)}
        rest = [tensor for tensor in stored_tensors(proto) if is_external(tensor) and lent.get(tensor.name) != tensor]
        if sum(map(byte_size, rest)) > _MOST_EMBEDDED_BYTES:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
            return bytes(proto.SerializeToString())
        embed(rest, folder)
        for name, tensor in lent.items():
            self._lent[name] = onnxruntime.OrtValue.ortvalue_from_numpy(read_tensor(tensor, folder))
        options.add_external_initializers(list(self._lent), list(self._lent.values()))
        return bytes(proto.SerializeToString())

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        try:
            return list(self.session.run(None, _as_arrays(feeds)))
        except Exception as error:
            if _LACKS_KERNEL.search(str(error)):
                raise UnsupportedError(f"onnxruntime cannot run the model: {error}") from None
            raise InputError(f"onnxruntime rejects the inputs: {error}") from None


def _can_lend(tensor: onnx.TensorProto) -> bool:
    is_large = is_external(tensor) and byte_size(tensor) >= _LEND_FROM_BYTES
    return is_large and not dtypes.is_emulated(dtype_of(tensor.data_type))


def consult(model: ModelSource, feeds: Mapping[str, Any], folder: Folder | None = None) -> Answer:
    """The outputs for the named inputs. What onnxruntime rejects is an error, and gets no second opinion."""
    try:
        return Answer(OnnxRuntime(model, folder=folder).run(feeds), "onnxruntime")
    except UnsupportedError as lack:
        try:
            return Answer(run_reference(model, feeds, folder), "onnx.reference")
        except Exception as error:  # the evaluator fails with whatever NumPy raised
            raise UnsupportedError(f"{lack}\nNor can onnx.reference: {type(error).__name__}: {error}") from error


def run_reference(model: ModelSource, feeds: Mapping[str, Any], folder: Folder | None = None) -> list[Any]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    proto, own_folder = load_model(model)
    if folder := own_folder or folder:
        proto = copy.deepcopy(proto)
        embed(stored_tensors(proto), folder)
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
    """Scalars become arrays. A list is a sequence, a dict is a map, and None an empty optional."""
    return {name: value if isinstance(value, list | dict | None) else _as_array(value) for name, value in feeds.items()}


def _as_array(value: Any) -> Any:
    """onnxruntime misreads bytes."""
    array = np.asarray(value)
    try:
        return strings.as_text(array) if dtypes.name_of(array.dtype) == "string" else array
    except UnicodeError as error:
        raise InputError(f"an input is not valid UTF-8: {error}") from None


def _is_emulated(type_name: str) -> bool:
    """Whether a type such as `seq(tensor(bfloat16))` has elements that NumPy itself lacks."""
    element = re.search(r"tensor\((\w+)\)", type_name)
    return element is not None and dtypes.is_emulated(
        np.dtype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(element[1].upper())))
    )
