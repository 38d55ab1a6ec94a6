"""Shorthand for models that hold many variants of an operator."""

import re

import numpy as np

from tests.support.checking import parse
from tests.support.releases import require_opset

EDGES = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -2.5, 1e-30, 100, -100, 1e30, -1e30])
"""The floats that operators most often get wrong."""


def graph(inputs, nodes, constants="", opset=21, **domains):
    """A model whose outputs are all the values that its nodes define, except those named with a leading _."""
    require_opset(opset)
    model = parse(f"g ({inputs}) => () <{constants}> {{\n{nodes}\n}}", opset, **domains)
    for name in (name for node in model.graph.node for name in node.output if name and not name.startswith("_")):
        model.graph.output.add(name=name)
    return model


def declared(name, shape, dtype="float", is_open=False):
    """An input's declaration, with its sizes or with a symbol for each."""
    dims = ", ".join(f"{name}{axis}" if is_open else str(size) for axis, size in enumerate(shape))
    return f"{dtype}[{dims}] {name}" if dims else f"{dtype} {name}"


def each(operators, operands):
    """The text of one node for each of the operators, which are separated by spaces, on the same operands."""
    suffix = "_".join(re.findall(r"\w+", operands))
    return "".join(f"\n{name}_{suffix} = {name} {operands}\n" for name in operators.split())


def ints(*elements):
    return np.array(elements, np.int64)


def texts(*elements):
    return np.array(elements, object)
