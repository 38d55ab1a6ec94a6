"""A composite that Relax has no operator for is a function that holds its decomposition, and says what it is.

It also holds a hash of itself. `lift` restores the composite, unless a pass has changed the function.
"""

import json
from collections.abc import Sequence
from typing import Any

import tvm_ffi

from relay_onnx.core import Dim, Node, dims, dtypes
from relay_onnx.core.primitive import COMPOSITES, Primitive

_DESCRIPTION = "relay_onnx.composite"
_HASH = "relay_onnx.hash"


def travels_whole(node: Node) -> bool:
    """A module holds a narrow type as its bits, so a composite of one could not be read back."""
    is_plain = all(isinstance(part, str | int | float | dims.Expr) for part in _leaves(tuple(node.params.values())))
    return is_plain and not any(dtypes.is_emulated(value.dtype) for value in (*node.inputs, node.output))


def _leaves(param: Any) -> list[Any]:
    return [leaf for part in param for leaf in _leaves(part)] if type(param) is tuple else [param]


def describe(node: Node) -> tuple[str, list[Dim]]:
    """Its name and parameters, and the dims among those. The function takes these first, as a shape."""
    sizes: list[Dim] = []

    def place_of(size: dims.Expr) -> dict[str, int]:
        sizes.append(size)
        return {"size": len(sizes) - 1}

    return json.dumps([node.op.name, list(node.params.items())], default=place_of), sizes


def tagged(function: Any, description: str) -> Any:
    return function.with_attr(_DESCRIPTION, description)


def sealed(module: Any) -> Any:
    """Give each such function its hash."""
    for name, function in module.functions_items():
        if _DESCRIPTION in function.attrs:
            module[name] = function.with_attr(_HASH, _hash_of(function))
    return module


def _hash_of(function: Any) -> str:
    return f"{tvm_ffi.structural_hash(function.without_attr(_HASH)):016x}"


def is_intact(function: Any) -> bool:
    return _HASH in function.attrs and function.attrs[_HASH] == _hash_of(function)


def restore(function: Any, sizes: Sequence[Dim]) -> tuple[Primitive, dict[str, Any]]:
    """The composite of an intact function, and its parameters."""

    def parameter(stored: Any) -> Any:
        if isinstance(stored, list):
            return tuple(map(parameter, stored))
        return sizes[stored["size"]] if isinstance(stored, dict) else stored

    name, params = json.loads(str(function.attrs[_DESCRIPTION]))
    return COMPOSITES[name], dict(parameter(params))
