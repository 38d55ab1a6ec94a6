"""What a library says about itself. docs/format.md specifies it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias

from relay_onnx.elements import dtype_named, storage
from relay_onnx.runtime.cpu import CpuNeeds
from relay_onnx.signature import Feedback, Port, Signature

Dialect: TypeAlias = Literal["relax", "relay"]


@dataclass(frozen=True)
class StoredTensor:
    """A part of the weights that a library of format 1 takes as one argument."""

    dtype: str
    shape: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class StoredWeights:
    size: int
    tensors: tuple[StoredTensor, ...] = ()
    file: str | None = None
    """The name of the file beside the library that holds them, or None if the library does."""


@dataclass(frozen=True)
class CpuLevel:
    """One of several programs in a library."""

    name: str
    features: tuple[str, ...]


def _declared(port: Port) -> dict[str, Any]:
    return {field: value for field, value in asdict(port).items() if value is not None}


def _flat(port: Port) -> dict[str, Any]:
    """One parameter or result of the main function, for readers that know nothing of NumPy or of sequences."""
    stored = storage(dtype_named(port.dtype))
    declared = {"name": port.name, "dtype": port.dtype, "shape": port.shape}
    return declared | {"storage": stored.name, "element_size": stored.itemsize}


def _described(tensors: Sequence[Port], mark: str, axes: Sequence[tuple[int, int]]) -> list[dict[str, Any]]:
    described = list(map(_flat, tensors))
    for position, axis in axes:
        described[position].setdefault(mark, []).append(axis)
    return described


def _marked_axes(described: Sequence[dict[str, Any]], mark: str) -> tuple[tuple[int, int], ...]:
    return tuple((position, axis) for position, tensor in enumerate(described) for axis in tensor.get(mark, ()))


@dataclass(frozen=True)
class Description:
    producer: str
    dialect: Dialect
    tvm_version: str
    target: dict[str, Any]
    cpu: CpuNeeds
    signature: Signature
    weights: StoredWeights
    details: dict[str, Any]
    weights_sha256: str = ""
    levels: tuple[CpuLevel, ...] = ()
    """The lowest first, if there are several. `cpu` is then what they all need."""

    def to_dict(self) -> dict[str, Any]:
        signature = self.signature
        optional = {
            "example_sizes": dict(signature.example_sizes),
            "metadata": dict(signature.metadata),
            "state": [asdict(feedback) for feedback in signature.state],
            "weights_sha256": self.weights_sha256,
            "levels": list(map(asdict, self.levels)),
        }
        return {
            "producer": self.producer,
            "source_sha256": signature.source_sha256,
            "dialect": self.dialect,
            "tvm_version": self.tvm_version,
            "target": self.target,
            "cpu": asdict(self.cpu),
            "inputs": list(map(_declared, signature.inputs)),
            "outputs": list(map(_declared, signature.outputs)),
            "input_tensors": _described(signature.input_tensors, "untied", signature.untied),
            "output_tensors": _described(signature.output_tensors, "squeezed", signature.squeezed),
            "weights": asdict(self.weights),
            "details": self.details,
        } | {key: value for key, value in optional.items() if value}

    def encode(self) -> bytes:
        return json.dumps(self.to_dict(), ensure_ascii=False).encode(errors="replace")

    @staticmethod
    def decode(text: bytes) -> Description:
        fields = json.loads(text)
        inputs, outputs = (
            tuple(Port(x["name"], x["dtype"], tuple(x["shape"]), x["kind"], x.get("key_dtype")) for x in fields[group])
            for group in ("inputs", "outputs")
        )
        signature = Signature(
            inputs,
            outputs,
            source_sha256=fields["source_sha256"],
            untied=_marked_axes(fields["input_tensors"], "untied"),
            squeezed=_marked_axes(fields["output_tensors"], "squeezed"),
            example_sizes=tuple(fields.get("example_sizes", {}).items()),
            metadata=tuple(fields.get("metadata", {}).items()),
            state=tuple(map(Feedback.from_fields, fields.get("state", ()))),
        )
        weights = fields["weights"]
        tensors = tuple(StoredTensor(x["dtype"], tuple(x["shape"]), x["offset"]) for x in weights["tensors"])
        return Description(
            fields["producer"],
            fields["dialect"],
            fields["tvm_version"],
            fields["target"],
            CpuNeeds(fields["cpu"]["architecture"], tuple(fields["cpu"]["features"])),
            signature,
            StoredWeights(weights["size"], tensors, weights["file"]),
            fields["details"],
            fields.get("weights_sha256", ""),
            tuple(CpuLevel(level["name"], tuple(level["features"])) for level in fields.get("levels", ())),
        )
