"""What fusion has to know of a kernel."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from relay_onnx.core import Node
from relay_onnx.core.primitive import Primitive


class Need(enum.Enum):
    """How a template reads an operand."""

    DENSE = "from memory, in row-major order"
    STRIDED = "from memory, through views"
    ONCE = "each element once, so it may be computed on the way"


@dataclass(frozen=True)
class Template:
    """How to write the kernel of a primitive that is more than a function of one element's index."""

    write: Callable[[Any, Node], None]
    """It is given a `Reader`."""
    needs: tuple[Need, ...]
    """One for each operand; the last also serves any that follow."""
    has_epilogue: bool = False
    """It hands each result to `Reader.finish`, so that elementwise work after it can join its kernel."""
    suits_epilogue: Callable[[Node], bool] = lambda _: True
    """For which nodes it can, if not for all."""
    is_in_place: bool = False
    """Its output is the memory of its first operand, which nothing else uses. The second says which rows it writes."""


@dataclass(frozen=True, eq=False)
class KernelPrimitive(Primitive):
    """One that a backend lowers to, and that only its own kernel gives a meaning."""

    template: Template = field(kw_only=True)


TemplateOf: TypeAlias = Callable[[Primitive], Template | None]
