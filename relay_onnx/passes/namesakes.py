"""Open dims that the model calls by one name. Each has a symbol of its own until the graph needs them to be equal.

Where it does, one symbol takes the place of the others: in the whole graph, or in the branch or loop that needs it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from relay_onnx.core import dims, ops
from relay_onnx.core.dims import Dim, Symbol
from relay_onnx.core.graph import Graph, Node, Value, substituted
from relay_onnx.core.primitive import known, originating, tracing
from relay_onnx.signature import FIXED, Axis

Ties: TypeAlias = Mapping[Symbol, Dim]
Sizes: TypeAlias = tuple[Dim, ...]

_LONGEST_ATTENTION = 24
_BETWEEN_PRODUCTS = {*ops.ELEMENTWISE, "softmax", "where", "cast", "narrow", "reshape", "broadcast", "take"}


def tie_namesakes(graph: Graph, namesakes: Mapping[Symbol, Symbol]) -> Graph:
    """`namesakes` gives the first symbol of each later one's name. Inputs that are tied to that one come to have it."""
    if not namesakes:
        return graph
    ties = _needed_ties(graph, namesakes, {})
    at_ports = {symbol: size for symbol, size in ties.items() if size == namesakes.get(symbol, symbol).dim}
    inputs = [Value(substituted(value.type, at_ports), name=value.name) for value in graph.inputs]
    copier = _Copier(namesakes, dict(zip(graph.inputs, inputs, strict=True)), at_ports)
    with tracing(inputs) as result:
        result.outputs = copier.copy(graph)
    return result


def equal_axes(graph: Graph) -> tuple[tuple[Axis, ...], ...]:
    """See `Signature.equal_axes`. Dims that are broadcast together count as equal."""
    axes: dict[Dim, list[Axis]] = {}
    for place, value in enumerate(graph.inputs):
        for axis, size in enumerate(value.shape):
            if not isinstance(size, int):
                axes.setdefault(size, []).append((place, axis))
    meetings: list[Sizes] = [(size,) for size in axes]
    for node in graph.walk() if axes else ():
        sizes = node.params.get("equates", ())
        if ops.is_open_broadcast(node):
            sizes = node.inputs[0].shape[node.params["axis"]], node.inputs[1].size
        parts = [part for size in sizes for part in _broadcast_parts(size)]
        meetings.append(tuple(part for part in parts if not isinstance(part, int)))
        for size, number in itertools.product(meetings[-1], parts):
            if isinstance(number, int) and size in axes:
                axes[size].append((FIXED, number))
    groups = (dict.fromkeys(axis for size in group for axis in axes.get(size, ())) for group in _connected(meetings))
    return tuple(tuple(group) for group in groups if len(group) > 1)


def _needed_ties(graph: Graph, namesakes: Mapping[Symbol, Symbol], ties: Ties) -> dict[Symbol, Dim]:
    """Those beyond `ties` that follow from the graph's own nodes, whatever its branches do."""
    equal_sizes, masks = _sizes_in_attention(graph, ties)
    equal_sizes += [substituted(node.params["equates"], ties) for node in graph.nodes if "equates" in node.params]
    equal = _equal_namesakes(equal_sizes, namesakes)
    narrowed: dict[Symbol, Dim] = {}
    for pair in masks.items():
        of_mask, of_scores = (dims.as_symbol(substituted(size, equal)) for size in pair)
        if of_mask is None or of_scores is None or of_mask is of_scores:
            continue
        if namesakes.get(of_mask, of_mask) is namesakes.get(of_scores, of_scores):
            # It may still be 1, but `dims.broadcast` now sees that it cannot widen the scores.
            narrowed[of_mask] = dims.clamp(of_mask.dim, 1, of_scores.dim)
    return {symbol: dims.substitute(size, narrowed) for symbol, size in equal.items()} | narrowed


def _equal_namesakes(equalities: Iterable[Sizes], namesakes: Mapping[Symbol, Symbol]) -> dict[Symbol, Dim]:
    """The ties among sizes that must be equal, and that differ only by namesakes."""
    tied: list[Sequence[Symbol]] = []
    for equal_sizes in _connected(equalities):
        by_form: dict[tuple[Symbol, Dim], list[Symbol]] = {}
        for size in equal_sizes:
            for symbol in dims.symbols(size):
                rest = size - dims.terms(size).get((symbol,), 0) * symbol.dim
                first = namesakes.get(symbol, symbol)
                if all(namesakes.get(other, other) is not first for other in dims.symbols(rest)):
                    by_form.setdefault((first, dims.substitute(size, {symbol: first.dim})), []).append(symbol)
        tied += by_form.values()
    groups = (sorted(group, key=lambda symbol: symbol.serial) for group in _connected(tied))
    return {symbol: first.dim for first, *others in groups for symbol in others}


def _broadcast_parts(size: Dim) -> Sizes:
    atom = dims.as_atom(size)
    return atom.args if isinstance(atom, dims.Apply) and atom.op == "broadcast" else (size,)


def _sizes_in_attention(graph: Graph, ties: Ties) -> tuple[list[Sizes], dict[Dim, Dim]]:
    """Attention runs as one kernel only if nothing but its masks is broadcast, so there a name is taken at its word.

    Gives the sizes that must then be equal, and for each size of a mask, that of the scores which it meets.
    """
    in_products: list[Dim] = []
    widenings: list[tuple[Dim, Dim]] = []
    lengths: list[Sizes] = []
    for last, *between, first in _attention_paths(graph):
        in_products += [target for x in (*first.inputs, *last.inputs) for _, target in _broadcast_dims(x)]
        steps = (node for node in between if not ops.is_open_broadcast(node))
        lengths += _namesakes_within(first.output.shape[-1], last.inputs[1].shape[-2])
        widenings += [pair for node in steps for x in node.inputs if x.node in between for pair in _broadcast_dims(x)]

    def parts(size: Dim) -> Sizes:
        return _broadcast_parts(substituted(size, ties))

    of_masks = {part for source, target in widenings for part in parts(target) if part not in parts(source)}
    equal_sizes = [tuple(part for part in parts(size) if part not in of_masks) for size in in_products]
    met: dict[Dim, list[Dim]] = {}
    for _, target in widenings:
        sizes = parts(target)
        if of_masks.issuperset(sizes) or not all(map(dims.as_symbol, sizes)):
            equal_sizes.append((substituted(target, ties), *sizes))
            continue
        of_scores = [size for size in sizes if size not in of_masks]
        equal_sizes.append((substituted(target, ties), *of_scores))
        for of_mask in filter(of_masks.__contains__, sizes):
            met.setdefault(of_mask, []).extend(of_scores)
    equal_sizes += [substituted(sizes, ties) for sizes in lengths]
    return [*equal_sizes, *map(tuple, met.values())], {of_mask: sizes[0] for of_mask, sizes in met.items()}


def _namesakes_within(keys: Dim, values: Dim) -> list[Sizes]:
    """Of the two lengths of a cache, each of which is a sum of what was there and what is new."""
    are_sums = keys != values and all(len(dims.terms(size)) > 1 for size in (keys, values))
    return [tuple(symbol.dim for symbol in dims.symbols(keys, values))] * are_sums


def _attention_paths(graph: Graph) -> Iterator[list[Node]]:
    """The nodes from an attention's second product back to its first."""

    @functools.cache
    def path_to_product(x: Value, depth: int) -> list[Node]:
        """Back from x to a product of two run-time tensors. Empty if there is none."""
        if product := x.made_by("matmul"):
            return [] if any(operand.is_known for operand in product.inputs) else [product]
        node = x.made_by(*_BETWEEN_PRODUCTS)
        if node is None or depth == 0:
            return []
        earlier = next(filter(None, (path_to_product(operand, depth - 1) for operand in node.inputs)), [])
        return earlier and [node, *earlier]

    for product in graph.nodes:
        path = path_to_product(product.inputs[0], _LONGEST_ATTENTION) if product.op is ops.MATMUL else []
        if any(node.op is ops.softmax for node in path):
            yield [product, *path]


def _broadcast_dims(x: Value) -> Iterator[tuple[Dim, Dim]]:
    while x.node and ops.is_open_broadcast(x.node):
        axis = x.node.params["axis"]
        source = x.node.inputs[0]
        yield source.shape[axis], x.shape[axis]
        x = source


def _connected(groups: Iterable[Sequence[Hashable]]) -> list[list[Any]]:
    """The groups, with those joined that overlap."""
    owners: dict[Hashable, dict[Hashable, None]] = {}
    for group in groups:
        joined = {member: None for item in group for member in owners.get(item, [item])}
        owners |= dict.fromkeys(joined, joined)
    return [list(group) for group in {id(group): group for group in owners.values()}.values()]


class _Copier:
    """Builds one graph again, with its ties."""

    def __init__(self, namesakes: Mapping[Symbol, Symbol], new: dict[Value, Value], outer: Ties) -> None:
        self._namesakes = namesakes
        self._new = new
        self._outer = outer
        self._ties = dict(outer)

    def copy(self, graph: Graph) -> list[Value]:
        own = _needed_ties(graph, self._namesakes, self._outer)
        for symbol, size in own.items():
            ops.require_equal(size, symbol.dim, f"two dims called {symbol.name!r}")
        self._ties = {symbol: dims.substitute(size, own) for symbol, size in self._outer.items()} | own
        for node in graph.nodes:
            with originating(node.origin):
                results = self._apply(node, [self._use(value, self._ties) for value in node.inputs])
            self._new.update(zip(node.outputs, results, strict=True))
        return [self._use(value, self._outer) for value in graph.outputs]

    def _use(self, old: Value, ties: Ties) -> Value:
        if old.dims is not None:
            elements = np.array(substituted(tuple(old.dims.flat), ties), object)
            return known(elements.reshape(old.dims.shape), old.dtype)
        return ops.retyped(self._new.get(old, old), substituted(old.shape, ties))

    def _apply(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        params = {name: self._parameter(parameter) for name, parameter in node.params.items()}
        if node.op is ops.CHECK and inputs[0].const is not None and inputs[0].const.all():
            return []
        if node.op is ops.RESHAPE:
            return [ops.retyped(inputs[0], params["shape"])]
        is_whole_slice = node.op is ops.SLICE and set(params["starts"]) == {0} and set(params["steps"]) == {1}
        is_view = is_whole_slice or node.op is ops.BROADCAST or ops.is_open_broadcast(node)
        if is_view and inputs[0].shape == substituted(node.output.shape, self._ties):
            return inputs[:1]
        return node.op.apply(inputs, params)

    def _parameter(self, parameter: Any) -> Any:
        if not isinstance(parameter, Graph):
            return substituted(parameter, self._ties)
        inputs = [Value(substituted(value.type, self._ties), name=value.name) for value in parameter.inputs]
        self._new.update(zip(parameter.inputs, inputs, strict=True))
        with tracing(inputs, nested=True) as subgraph:
            subgraph.outputs = _Copier(self._namesakes, self._new, self._ties).copy(parameter)
        return subgraph
