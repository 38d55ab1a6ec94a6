"""A compiled model."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from relay_onnx.core import dtypes
from relay_onnx.core.dtypes import Array
from relay_onnx.runtime.artifact import Artifact


class Model:
    def __init__(self, artifact: Artifact) -> None:
        self.inputs, self.outputs = artifact.signature.inputs, artifact.signature.outputs
        self._engine = importlib.import_module(f"relay_onnx.runtime.{artifact.dialect}_engine").Engine(artifact)

    def run(self, inputs: Mapping[str, Any]) -> list[Array]:
        arrays = [np.asarray(inputs[port.name]).view(dtypes.storage(np.dtype(port.dtype))) for port in self.inputs]
        return [array.view(port.dtype) for array, port in zip(self._engine(arrays), self.outputs, strict=True)]
