"""Sizes for a graph's open dims that pass its checks, for when inputs have to be made up."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from relay_onnx.core import dims, ops
from relay_onnx.core.dims import Dim, Symbol
from relay_onnx.core.graph import Graph, Node

_USUAL_SIZES = (
    *range(2, 9),
    10,
    12,
    16,
    24,
    32,
    48,
    64,
    80,
    96,
    128,
    160,
    224,
    256,
    384,
    512,
    1024,
    4096,
    16000,
    48000,
)
_WINDOWED = (ops.CONV, ops.INTEGER_CONV, ops.MAX_POOL, ops.AVG_POOL)
_MOST_ROUNDS = 32


class _FailedCheck(NamedTuple):
    position: tuple[int, int]
    """Of the node among all that the graph has, and of the truth among the node's."""
    truth: Dim


def example_sizes(graph: Graph) -> dict[str, int]:
    """By name, for the dims that cannot be 1. Each round takes the least size that gets past the next failure."""
    symbols = dims.symbols(*(size for value in graph.inputs for size in value.shape))
    if not symbols:
        return {}
    positions = {node: position for position, node in enumerate(graph.walk())}
    hopeless: set[tuple[int, int]] = set()

    def first_failure(sizes: Mapping[str, int]) -> _FailedCheck | None:
        failed = _failed(graph, {symbol: sizes[symbol.name] for symbol in symbols})
        failures = (_FailedCheck((positions[node], place), truth) for node, place, truth in failed)
        return next((failure for failure in failures if failure.position not in hopeless), None)

    sizes = {symbol.name: 1 for symbol in symbols}
    for _ in range(_MOST_ROUNDS):
        failure = first_failure(sizes)
        if failure is None:
            break
        for change in _changes(failure.truth, symbols):
            later = first_failure(sizes | change)
            if later is None or later.position > failure.position:
                sizes |= change
                break
        else:  # it may be in a branch that the inputs' values do not take
            hopeless.add(failure.position)
    return {name: size for name, size in sizes.items() if size != 1}


def _changes(truth: Dim, inputs: list[Symbol]) -> Iterator[dict[str, int]]:
    mentioned = dims.symbols(truth)
    names = list(dict.fromkeys(s.name for s in (mentioned if set(mentioned) <= set(inputs) else inputs)))
    groups = [[name] for name in reversed(names)] + ([names[1:], names] if names[1:] else [])
    numbers = {abs(number) + step for number in _numbers(truth) for step in (-1, 0, 1)}
    for size in sorted({*_USUAL_SIZES, *(number for number in numbers if 1 < number <= 1 << 20)}):
        yield from (dict.fromkeys(group, size) for group in groups)


def _numbers(dim: Dim) -> Iterator[int]:
    for monomial, coefficient in dims.terms(dim).items():
        yield coefficient
        for atom in monomial:
            for argument in atom.args if isinstance(atom, dims.Apply) else ():
                yield from _numbers(argument)


def _failed(graph: Graph, sizes: dict[Symbol, Dim]) -> Iterator[tuple[Node, int, Dim]]:
    """The nodes that the sizes alone make fail, with what is false. Where the data picks a branch, both count."""

    def zeros(node: Node, truths: Iterable[Dim]) -> Iterator[tuple[Node, int, Dim]]:
        return ((node, place, truth) for place, truth in enumerate(truths) if dims.substitute(truth, sizes) == 0)

    for node in graph.nodes:
        known = node.inputs[0].dims if node.inputs else None
        if node.op is ops.CHECK and known is not None:
            yield from zeros(node, known.flat)
        elif node.op is ops.BIND_DIM and known is not None:
            sizes[dims.symbols(node.params["dim"])[0]] = dims.substitute(known.item(), sizes)
        elif node.op in _WINDOWED:  # onnxruntime refuses an image that no window fits
            yield from zeros(node, node.output.shape[2:])
        elif node.op is ops.COND:
            taken = None if known is None else dims.substitute(known.item(), sizes)
            arms = [node.params["then" if taken else "otherwise"]] if isinstance(taken, int) else node.subgraphs
            for arm in arms:
                yield from _failed(arm, sizes)
            for results in zip(node.outputs, *(arm.outputs for arm in arms), strict=True):
                for joined, *given in zip(*(value.shape for value in results), strict=True):
                    found = {dims.substitute(size, sizes) for size in given}
                    if len(found) == 1 and (symbol := dims.as_symbol(joined)):
                        sizes[symbol] = found.pop()
        elif node.op is ops.WHILE:
            yield from _failed(node.params["body"], sizes)
