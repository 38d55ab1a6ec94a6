"""What a model says of itself. It is cached, so that a warm start reads no ONNX."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from relay_onnx.ort.element_types import tensor_type
from relay_onnx.signature import Port
from relay_onnx.specializing import DeclaredInput


class DeclaredPort(NamedTuple):
    name: str
    type: str
    """As onnxruntime spells it. Empty if the model does not say."""
    dtype: str | None
    """Of a plain tensor."""
    dims: list[int | str | None] | None


@dataclass
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


@dataclass(frozen=True)
class Declarations:
    inputs: list[DeclaredPort]
    overridable: list[DeclaredPort]
    """The inputs that have an initializer for their default."""
    outputs: list[DeclaredPort]
    feedable: dict[str, DeclaredInput]
    """Both kinds of input, as compiling sees them."""
    metadata: ModelMetadata
    data_files: list[str]
    """Those of the external data, from the model's folder."""

    @staticmethod
    def from_fields(fields: Any) -> Declarations:
        inputs, overridable, outputs = (
            [DeclaredPort(*port) for port in fields[group]] for group in ("inputs", "overridable", "outputs")
        )
        feedable = {name: DeclaredInput(*declared) for name, declared in fields["feedable"].items()}
        metadata = ModelMetadata(**fields["metadata"])
        return Declarations(inputs, overridable, outputs, feedable, metadata, fields["data_files"])


class NodeArg:
    """An input or an output. An open dim is its name, or None if it has none."""

    def __init__(self, port: DeclaredPort) -> None:
        self.name = port.name
        self.type = port.type
        self._dims = port.dims or []

    @property
    def shape(self) -> list[int | str | None]:
        return list(self._dims)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


def completed(declared: DeclaredPort, computed: Port, dim_names: Collection[Any]) -> DeclaredPort:
    """An output, with what compiling has found out. `dim_names` are those of the inputs."""
    if computed.kind != "tensor":
        return declared
    known = [dim if isinstance(dim, int) or dim in dim_names else None for dim in computed.shape]
    if declared.dims is not None and len(declared.dims) == len(known):
        pairs = zip(declared.dims, known, strict=True)
        known = [found if isinstance(found, int) or said is None else said for said, found in pairs]
    return declared._replace(type=declared.type or tensor_type(computed.dtype), dims=known)
