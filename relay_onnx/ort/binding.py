"""IOBinding, for the CPU's memory. Outputs are copied into their buffers when the run has ended."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from relay_onnx.elements import Array
from relay_onnx.errors import Error
from relay_onnx.ort.element_types import as_dtype
from relay_onnx.ort.values import OrtValue, content_of, described, require_cpu
from relay_onnx.runtime.memory import array_at

if TYPE_CHECKING:
    from relay_onnx.ort.options import RunOptions
    from relay_onnx.ort.session import InferenceSession


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._names = {port.name for port in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._buffered: set[str] = set()
        """The outputs for which the caller has given memory."""

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._names:
            raise RuntimeError(f"there is no input named {name!r}; there are {sorted(self._names)}")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, content_of(ortvalue))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, _buffer(name, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue
        self._buffered.add(name)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = OrtValue(None)
            self._buffered.discard(name)
        elif element_type is None or shape is None:
            raise ValueError(f"the buffer for {name!r} needs an element_type and a shape")
        else:
            self.bind_ortvalue_output(name, OrtValue(_buffer(name, element_type, shape, buffer_ptr)))

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy().copy() if value.is_tensor() else content_of(value) for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._buffered.clear()

    def synchronize_inputs(self) -> None:
        """The CPU's memory needs no waiting for."""

    synchronize_outputs = synchronize_inputs


def run_bound(session: InferenceSession, binding: IOBinding, options: RunOptions | None) -> None:
    """As in onnxruntime, whatever fails here is a RuntimeError."""
    if binding._session is not session:
        raise ValueError("the IOBinding is that of another session")
    if not binding._outputs:
        raise RuntimeError("no output is bound; call bind_output first")
    try:
        results = dict(zip(binding._outputs, session.run(binding._outputs, binding._inputs, options), strict=True))
    except (Error, ValueError) as error:
        raise RuntimeError(str(error)) from error
    buffers = {name: binding._outputs[name].numpy() for name in binding._buffered}
    for name, buffer in buffers.items():
        result = np.asarray(results[name])
        if (result.dtype, result.shape) != (buffer.dtype, buffer.shape):
            raise RuntimeError(f"the output {name!r} is {described(result)}, but its buffer is {described(buffer)}")
    for name, result in results.items():
        if name in buffers:
            buffers[name][...] = result
        else:
            binding._outputs[name] = OrtValue(result)


def _buffer(name: str, element_type: Any, shape: Sequence[int], address: int) -> Array:
    dtype = as_dtype(element_type)
    if math.prod(shape) == 0:
        return np.empty(tuple(shape), dtype)
    if not address or dtype.kind in "OSTU":
        raise RuntimeError(f"the buffer for {name!r} must have an address, and hold numbers")
    return array_at(address, tuple(map(int, shape)), np.dtype(f"u{dtype.itemsize}")).view(dtype)
