"""Finding the first node whose output departs from onnxruntime's, and a small model that shows it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import relay_onnx
from relay_onnx.cli import terminal
from relay_onnx.cli.arrays import flattened, write_arrays
from relay_onnx.cli.comparing import original_inputs
from relay_onnx.cli.sources import Source
from relay_onnx.importer import load_model, ordering
from relay_onnx.importer.stored import stored_tensors
from relay_onnx.importer.tensors import code_of, embed
from relay_onnx.runtime import Model
from relay_onnx.testing.judgement import Difference, Judge
from relay_onnx.testing.oracle import consult

_TAKE_ONLY_SHAPES = {"Shape", "Size"}


@dataclass(frozen=True)
class Culprit:
    node: str
    operator: str
    difference: Difference
    saved: str | None


def find(
    source: Source,
    inputs: Mapping[str, Any],
    target: str,
    judging: Callable[..., Judge],
    matches: bool,
    save: Path | None,
) -> Culprit | None:
    """`matches` says whether the model's own outputs do. A subgraph or a function counts as the node that holds it."""
    with terminal.progress("Comparing every node"):
        search = _Bisection(source, inputs, target, judging)
        found = search.first_to_depart() or (None if matches else search.bisect())
    if found is None:
        return None
    node = search.nodes[search.producers[found.name]]
    if save:
        with terminal.progress("Looking for the smallest model that shows it"):
            model, feeds = search.smallest(found.name)
        save.mkdir(parents=True, exist_ok=True)
        onnx.save(model, save / "model.onnx")
        write_arrays(save / "inputs.npz", flattened(feeds.items()))
    return Culprit(ordering.label(node), node.op_type, found, str(save) if save else None)


class _Bisection:
    def __init__(self, source: Source, inputs: Mapping[str, Any], target: str, judging: Callable[..., Judge]) -> None:
        self.source = source
        self.inputs = inputs
        self.compile: Callable[..., Model] = partial(relay_onnx.compile, target=target, **source.building)
        self.model, folder = load_model(source.path)
        graph = self.model.graph
        embed(stored_tensors(self.model), folder)
        outputs = [info.name for info in graph.output]
        self.nodes = ordering.needed_in_order(graph.node, outputs)
        self.last_use = {name: k for k, node in enumerate(self.nodes) for name in ordering.reads(node)}
        self.last_use |= dict.fromkeys(outputs, len(self.nodes))
        self.producers = {name: k for k, node in enumerate(self.nodes) for name in node.output if name in self.last_use}
        feeds = original_inputs(source, inputs)
        exposed = self._with_outputs(self.producers)
        values = consult(exposed, feeds).outputs if self.producers else []
        self.expected = feeds | dict(zip(self.producers, values, strict=True))
        self.judge = judging(exposed, feeds, values)

    def first_to_depart(self) -> Difference | None:
        """Compile once, with every value as an output."""
        return self._departure(list(self.producers))

    def bisect(self) -> Difference | None:
        """An output is never fused, which can hide a fault. So this cuts the model short instead."""
        good = 0
        bad = len(self.nodes) + 1
        found = None
        while bad - good > 1:
            cut = (good + bad) // 2
            difference = self._departure([name for name, k in self.producers.items() if k < cut <= self.last_use[name]])
            good, bad, found = (good, cut, difference) if difference else (cut, bad, found)
        return found

    def smallest(self, output: str) -> tuple[onnx.ModelProto, dict[str, Any]]:
        """The node alone, on the right inputs; then with more and more of those before it, until the fault shows."""
        ancestors = ordering.needed_in_order(self.nodes, [output])
        for doublings in range((len(ancestors) - 1).bit_length() + 1):
            excerpt = self._excerpt(ordering.needed_in_order(ancestors[-(1 << doublings) :], [output]), output)
            if excerpt and self._shows(*excerpt, output):
                return excerpt
        return self._with_outputs([output]), original_inputs(self.source, self.inputs)

    def _with_outputs(self, names: Iterable[str]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        model.graph.ClearField("output")
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        return model

    def _departure(self, names: Sequence[str]) -> Difference | None:
        if not names:
            return None
        outputs = self.compile(self._with_outputs(names), **self.source.options).run(self.inputs)
        pairs = zip(names, outputs, strict=True)
        differences = (self.judge.compare(name, got) for name, got in pairs)
        return next((difference for difference in differences if not difference.matches), None)

    def _excerpt(self, nodes: Sequence[onnx.NodeProto], output: str) -> tuple[onnx.ModelProto, dict[str, Any]] | None:
        """These nodes as a model. What the whole model can work out before it runs is a constant here too."""
        varying = set(self.inputs)
        for node in self.nodes:
            if node.op_type not in _TAKE_ONLY_SHAPES and varying & ordering.reads(node):
                varying.update(node.output)
        needed = set().union(*map(ordering.reads, nodes)) - {name for node in nodes for name in node.output}
        known = {name: self.expected[name] for name in sorted(needed) if name in self.expected}
        if not all(isinstance(value, np.ndarray) for value in known.values()):
            return None
        feeds = {name: value for name, value in known.items() if name in varying}
        whole = self.model.graph
        graph = onnx.helper.make_graph(
            nodes,
            "excerpt",
            [_declared(name, value) for name, value in feeds.items()],
            [_declared(output, self.expected[output])],
            [onnx.numpy_helper.from_array(value, name) for name, value in known.items() if name not in feeds]
            + [tensor for tensor in whole.initializer if tensor.name in needed - set(known)],
            sparse_initializer=[sparse for sparse in whole.sparse_initializer if sparse.values.name in needed],
        )
        versions = {"opset_imports": self.model.opset_import, "ir_version": max(self.model.ir_version, 4)}
        return onnx.helper.make_model(graph, functions=self.model.functions, **versions), feeds

    def _shows(self, model: onnx.ModelProto, feeds: Mapping[str, Any], output: str) -> bool:
        try:
            (got,) = self.compile(model).run(feeds)
        except relay_onnx.Error:  # such as an operand that was constant only thanks to the nodes before
            return False
        return not self.judge.compare(output, got).matches


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if not isinstance(value, np.ndarray):
        return onnx.ValueInfoProto(name=name)
    return onnx.helper.make_tensor_value_info(name, code_of(value.dtype), value.shape)
