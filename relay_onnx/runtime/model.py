"""A compiled model."""

import os
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from relay_onnx.core import dtypes
from relay_onnx.core.signature import Port, Signature
from relay_onnx.errors import InputError
from relay_onnx.runtime import containers, cpu, exporting
from relay_onnx.runtime.artifact import Artifact
from relay_onnx.runtime.engine import Engine, engine_module
from relay_onnx.runtime.inputs import InputChecker
from relay_onnx.runtime.library import Library, as_path
from relay_onnx.runtime.threads import thread_count


class Model:
    """What `compile`, `build` and `load` return. It may be shared between threads, and used after a fork."""

    def __init__(self, artifact: Artifact, threads: int | None = None, library: Library | None = None) -> None:
        self.inputs: tuple[Port, ...] = artifact.signature.inputs
        self.outputs: tuple[Port, ...] = artifact.signature.outputs
        self.metadata: dict[str, str] = dict(artifact.signature.metadata)
        self._artifact, self._library = artifact, library
        self._threads = thread_count(threads)
        self._on_gpu = artifact.dialect == "relax" and artifact.target["kind"] == "cuda"
        self._check = InputChecker(artifact.signature, on_gpu=self._on_gpu)
        self._engine: Engine | None = None if library is None else self._start()
        self._dtypes = [np.dtype(tensor.dtype) for tensor in artifact.signature.output_tensors]
        self._squeezed = artifact.signature.squeezed
        self._outputs_are_plain = (
            all(port.kind == "tensor" for port in self.outputs)
            and not any(map(dtypes.is_emulated, self._dtypes))
            and not self._squeezed
        )

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs in the graph's order, as NumPy arrays that belong to the caller.

        A sequence is a list of arrays, and an absent optional is None. A model for CUDA also takes tensors that are
        on the GPU, through DLPack, and then leaves its outputs there.
        """
        arrays = self._check(inputs)
        results = (self._engine or self._start())(arrays)
        if self._outputs_are_plain:
            return results
        tensors = (x.view(dtype) for x, dtype in zip(results, self._dtypes, strict=True))
        return containers.unpack(self.outputs, containers.squeeze(tensors, self._squeezed))

    def export(self, path: str | os.PathLike[str], *, cc: str | os.PathLike[str] | None = None) -> None:
        """Write a shared library for `load` or the C interface. `cc` names the C compiler that links it."""
        if self._library is None:
            exporting.export(self._artifact, as_path(path), cc)
        else:
            exporting.copy(self._library, as_path(path))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(repr(port.name) for port in ports) for ports in (self.inputs, self.outputs))
        return f"<relay_onnx.Model ({inputs}) -> ({outputs})>"

    def __reduce__(self) -> NoReturn:
        raise InputError("a Model cannot be pickled or copied; export it, and load the library where it is needed")

    def _start(self) -> Engine:
        """A compiled model starts at its first run: it may be meant only for export, or for another machine."""
        if self._library is None:
            cpu.require(cpu.required_by(self._artifact.target), "the model")
        if self._on_gpu:
            from relay_onnx.runtime import cuda_engine

            self._engine = cuda_engine.Engine(self._artifact)
        else:
            self._engine = engine_module(self._artifact.dialect).Engine(self._artifact, self._threads)
        return self._engine


def signature_of(model: Model) -> Signature:
    return model._artifact.signature


def with_threads(model: Model, threads: int | None) -> Model:
    """A freshly compiled model, on a number of threads."""
    return Model(model._artifact, threads)


def load(path: str | os.PathLike[str], threads: int | None = None, *, verify: bool = False) -> Model:
    """Load an exported library, which runs its code. `threads` is by default every core that this process may use.

    `verify` first reads all the weights, and compares them with their checksum.
    """
    library = Library(path)
    if verify:
        library.verify()
    return Model(library.load(), threads, library)
