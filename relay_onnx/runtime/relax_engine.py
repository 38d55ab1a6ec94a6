"""Running a Relax executable."""

from collections.abc import Sequence

import numpy as np
import tvm

from relay_onnx.core.dtypes import Array
from relay_onnx.errors import InputError
from relay_onnx.runtime.artifact import Artifact


class Engine:
    """Takes and gives the flat tensors of the main function, in their storage dtypes."""

    def __init__(self, artifact: Artifact) -> None:
        self._vm = tvm.relax.VirtualMachine(artifact.module, tvm.cpu())
        self._weights = tvm.runtime.convert([tvm.runtime.tensor(weight) for weight in artifact.weights])

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            outputs = self._vm["main"](*map(tvm.runtime.tensor, inputs), self._weights)
        except ValueError as error:
            raise InputError(str(error)) from None
        return [np.from_dlpack(output) for output in outputs]
