"""A composite that a dialect has no operator for is a function that holds its decomposition, and says what it is.

It also holds a hash of itself. `lift` restores the composite, unless a pass has changed the function.
"""

import importlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from relay_onnx.core import Dim, Graph, Node, Value, dims, dtypes, ops
from relay_onnx.core.primitive import tracing
from relay_onnx.core.rewrite import decompose, prune
from relay_onnx.runtime.installed import installed_dialect

_DESCRIPTION = "relay_onnx.composite"
_HASH = "relay_onnx.hash"


def travels_whole(node: Node) -> bool:
    """A module holds a narrow type as its bits, so a composite of one could not be read back."""
    is_plain = all(isinstance(part, str | int | float | dims.Expr) for part in _leaves(tuple(node.params.values())))
    return is_plain and not any(dtypes.is_emulated(value.dtype) for value in (*node.inputs, node.output))


def _leaves(param: Any) -> list[Any]:
    return [leaf for part in param for leaf in _leaves(part)] if type(param) is tuple else [param]


def describe(node: Node) -> tuple[str, list[Dim]]:
    """Its name and parameters, and the sizes that the function takes first: the dims among those, then its symbols."""
    sizes: list[Dim] = []

    def place_of(size: dims.Expr) -> dict[str, int]:
        sizes.append(size)
        return {"size": len(sizes) - 1}

    description = json.dumps([node.op.name, list(node.params.items())], default=place_of)
    symbols = dims.symbols(*sizes, *(size for value in node.inputs for size in value.shape))
    return description, [*sizes, *(symbol.dim for symbol in symbols)]


def decomposition(node: Node, keeps: Callable[[Node], bool]) -> Graph:
    """Without checks, which are its caller's business."""
    assert node.op.decompose
    with tracing([Value(value.type, name="operand") for value in node.inputs]) as graph:
        graph.outputs = [node.op.decompose(*graph.inputs, **node.params).reshape(*node.output.shape)]
    graph = decompose(graph, keeps)
    return prune(Graph(graph.inputs, [inner for inner in graph.nodes if inner.op is not ops.CHECK], graph.outputs))


def tagged(function: Any, description: str) -> Any:
    return function.with_attr(_DESCRIPTION, description)


def is_tagged(function: Any) -> bool:
    return _DESCRIPTION in (function.attrs or ())


def sealed(module: Any) -> Any:
    """Give each such function its hash."""
    for name in module.get_global_vars():
        if is_tagged(function := module[name]):
            module.update_func(name, function.with_attr(_HASH, _hash_of(function)))
    return module


def _hash_of(function: Any) -> str:
    owner = importlib.import_module("tvm.ir" if installed_dialect() == "relay" else "tvm_ffi")
    return f"{owner.structural_hash(function.without_attr(_HASH)) % 2**64:016x}"


def is_intact(function: Any) -> bool:
    return _HASH in (function.attrs or ()) and str(function.attrs[_HASH]) == _hash_of(function)


def name_of(function: Any) -> str:
    return str(json.loads(str(function.attrs[_DESCRIPTION]))[0])


def parameters_of(function: Any, sizes: Sequence[Dim]) -> dict[str, Any]:
    def parameter(stored: Any) -> Any:
        if isinstance(stored, list):
            return tuple(map(parameter, stored))
        return sizes[stored["size"]] if isinstance(stored, dict) else stored

    return dict(parameter(json.loads(str(function.attrs[_DESCRIPTION]))[1]))
