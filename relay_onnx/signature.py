"""A model's inputs and outputs as its user sees them. The signature travels with the module and the library."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias

ATTRIBUTE = "relay_onnx.signature"
"""The module attribute that holds `Signature.to_json()`."""

MAX_SIZE = 2**31 - 1
"""The largest value of an open dim. Exporters write this, or more, for "to the end"."""

Kind: TypeAlias = Literal["tensor", "sequence", "optional", "optional_sequence"]

ANY_RANK = ("...",)
"""The shape of a sequence or an optional whose tensors may have any rank."""

NO_DIM = -1
"""What a sequence's table holds past the last dim of an element."""


@dataclass(frozen=True)
class Port:
    """One input or output. Its shape holds an int for each fixed dim and a str for each open one.

    For a sequence or an optional, the dtype and the shape are those of the tensors within.
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    kind: Kind = "tensor"

    @staticmethod
    def of(name: str, tensor: Any) -> Port:
        """For anything with a NumPy dtype, and a shape of integers and dims."""
        return Port(name, tensor.dtype.name, tuple(dim if isinstance(dim, int) else str(dim) for dim in tensor.shape))

    @property
    def tensors(self) -> tuple[Port, ...]:
        """The tensors that carry this port into or out of compiled code.

        A sequence is its elements' `data`, end to end, and a `table` with a row for each: its size, then its dims.
        An optional puts the flag `present` before those two. An optional tensor is a sequence of at most one.
        """
        if self.kind == "tensor":
            return (self,)
        width = f"{self.name}.width" if self.shape == ANY_RANK else 1 + len(self.shape)
        data = Port(f"{self.name}.data", self.dtype, (f"{self.name}.size",))
        table = Port(f"{self.name}.table", "int64", (f"{self.name}.length", width))
        return (data, table) if self.kind == "sequence" else (Port(f"{self.name}.present", "bool", ()), data, table)


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    params: tuple[Port, ...] = ()
    """The weights that were left unfrozen. They follow the inputs among the main function's parameters."""
    source_sha256: str = ""
    """The hash of the ONNX model that was imported."""
    untied: tuple[tuple[int, int], ...] = ()
    """Inputs' dims of one name must agree, except these: a place in `input_tensors`, and an axis."""
    squeezed: tuple[tuple[int, int], ...] = ()
    """The axes that are dropped from an output whenever they are 1: a place in `output_tensors`, and an axis."""
    example_sizes: tuple[tuple[str, int], ...] = ()
    """Sizes that the model accepts, for those of the inputs' open dims that cannot be 1."""
    metadata: tuple[tuple[str, str], ...] = ()
    """The model's `metadata_props`."""

    @property
    def input_tensors(self) -> tuple[Port, ...]:
        """The main function's first parameters: the inputs, with sequences and optionals spelled out as tensors."""
        return tuple(tensor for port in self.inputs for tensor in port.tensors)

    @property
    def output_tensors(self) -> tuple[Port, ...]:
        """The main function's results."""
        return tuple(tensor for port in self.outputs for tensor in port.tensors)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def of(module: Any) -> Signature:
        """The one that an IRModule from `from_onnx` carries."""
        return Signature.from_json(str(module.attrs[ATTRIBUTE]))

    @staticmethod
    def from_json(text: str) -> Signature:
        groups = json.loads(text)

        def ports(group: str) -> tuple[Port, ...]:
            return tuple(Port(**port | {"shape": tuple(port["shape"])}) for port in groups.get(group, ()))

        def pairs(group: str) -> Any:
            return tuple(map(tuple, groups.get(group, ())))

        return Signature(
            ports("inputs"),
            ports("outputs"),
            ports("params"),
            groups.get("source_sha256", ""),
            pairs("untied"),
            pairs("squeezed"),
            pairs("example_sizes"),
            pairs("metadata"),
        )
