"""The table of how each primitive is written in Relay."""

from collections.abc import Callable, Container
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from relay_onnx.core import Node, Shape, Value, dims
from relay_onnx.core.dtypes import DType
from relay_onnx.dialects.relay.expressions import Expr, Finisher
from relay_onnx.dialects.relay.sizes import Sizes
from relay_onnx.errors import InputError


@dataclass(frozen=True)
class Config:
    """`convert_config`."""

    use_nt_batch_matmul: bool = True
    """Whether nn.batch_matmul takes its second operand transposed, which TVM's own schedules prefer."""

    @staticmethod
    def parse(options: dict[str, Any]) -> "Config":
        known = [field.name for field in fields(Config)]
        for key in options:
            if key not in known:
                raise InputError(f"`convert_config` has no option {key!r}; the options are {', '.join(known)}")
        return Config(**options)


@dataclass(frozen=True)
class Site:
    """A node that is being emitted, and what is in sight of it."""

    node: Node
    read: Callable[[Value], Expr]
    defined: Container[Value]
    sizes: Sizes
    finish: Finisher
    config: Config

    @property
    def shape(self) -> Shape:
        return self.node.output.shape

    @property
    def dtype(self) -> DType:
        return self.node.output.dtype

    def maker(self, value: Value, name: str) -> Node | None:
        """Like `made_by`, but only if the node's operands can be read: a loop's body sees only what it captures."""
        node = value.made_by(name)
        return node if node and all(operand in self.defined for operand in node.inputs) else None


Rule: TypeAlias = Callable[..., Expr]
"""From the site, the operand Values and the node's parameters, the expression of the result."""

RULES: dict[str, Rule] = {}
_CONDITIONS: dict[str, Callable[..., bool]] = {}


def emits(*names: str, when: Callable[..., bool] | None = None) -> Callable[[Rule], Rule]:
    """Register a rule. A composite is decomposed unless `when`, given its operands and parameters, accepts it."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        _CONDITIONS.update(dict.fromkeys(names, when) if when else {})
        return rule

    return register


def has_rule(node: Node) -> bool:
    """Whether a composite can stay whole. Relay's operators do not expect empty operands."""
    if node.op.name not in RULES or any(value.size == 0 for value in node.inputs):
        return False
    return node.op.name not in _CONDITIONS or _CONDITIONS[node.op.name](*node.inputs, **node.params)


def is_static(*values: Value) -> bool:
    return all(dims.is_static(value.shape) for value in values)
