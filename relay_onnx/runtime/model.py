"""A compiled model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relay_onnx.core import dtypes
from relay_onnx.core.signature import Port
from relay_onnx.runtime import containers
from relay_onnx.runtime.artifact import Artifact
from relay_onnx.runtime.engine import Engine, engine_module
from relay_onnx.runtime.inputs import InputChecker
from relay_onnx.runtime.threads import thread_count


class Model:
    """What `compile`, `build` and `load` return. It may be shared between threads, and used after a fork."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        self.inputs: tuple[Port, ...] = artifact.signature.inputs
        self.outputs: tuple[Port, ...] = artifact.signature.outputs
        self._artifact = artifact
        self._threads = thread_count(threads)
        self._check = InputChecker(self.inputs)
        self._engine: Engine | None = None
        self._dtypes = [np.dtype(tensor.dtype) for tensor in artifact.signature.output_tensors]
        self._outputs_are_plain = all(port.kind == "tensor" for port in self.outputs) and not any(
            map(dtypes.is_emulated, self._dtypes)
        )

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs in the graph's order, as NumPy arrays that belong to the caller.

        A sequence is a list of arrays, and an absent optional is None.
        """
        arrays = self._check(inputs)
        results = (self._engine or self._start())(arrays)
        if self._outputs_are_plain:
            return results
        return containers.unpack(self.outputs, (x.view(dtype) for x, dtype in zip(results, self._dtypes, strict=True)))

    def _start(self) -> Engine:
        """Put off until the first run, so that a model that is only exported is never compiled just in time."""
        self._engine = engine_module(self._artifact.dialect).Engine(self._artifact, self._threads)
        return self._engine
