"""A model's inputs and outputs as its user sees them. The signature travels with the module and the library."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from relay_onnx.core.graph import TensorType

ATTRIBUTE = "relay_onnx.signature"
"""The module attribute that holds `Signature.to_json()`."""


@dataclass(frozen=True)
class Port:
    """One input or output. Its shape holds an int for each fixed dim and a str for each open one."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    @staticmethod
    def of(name: str, tensor: TensorType) -> Port:
        return Port(name, tensor.dtype.name, tuple(dim if isinstance(dim, int) else str(dim) for dim in tensor.shape))


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    params: tuple[Port, ...] = ()
    """The weights that were left unfrozen. They follow the inputs among the main function's parameters."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> Signature:
        groups = json.loads(text)
        return Signature(
            **{
                group: tuple(Port(**port | {"shape": tuple(port["shape"])}) for port in groups[group])
                for group in groups
            }
        )
