"""A model with the inputs to run it on, and how it is shown and kept."""

import copy
from dataclasses import dataclass

import numpy as np
import onnx

_OPSET = 22  # before it, ONNX infers the wrong size for some pools with ceil_mode
_MOST_PRINTED_ELEMENTS = 12


def model_of(graph):
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", _OPSET)])


def declaration(name, dtype, dims):
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims)


def subgraphs(node):
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def walk(nodes):
    """The nodes, and those within them."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from walk(graph.node)


def count(nodes):
    return sum(1 for _ in walk(nodes))


def names_read(nodes):
    return {name for node in walk(nodes) for name in node.input}


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    datasets: list[dict[str, np.ndarray]]
    """One compiled model runs on each in turn."""

    def __str__(self):
        """ONNX's text syntax, with large weights as inputs, and then the shapes of each run."""
        graph = copy.deepcopy(self.model.graph)
        for weight in list(graph.initializer):
            if np.prod(weight.dims) > _MOST_PRINTED_ELEMENTS:
                graph.initializer.remove(weight)
                graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
        for part in (graph, *(inner for node in walk(graph.node) for inner in subgraphs(node))):
            for weight in part.initializer:
                _spell_out(weight)
        runs = (", ".join(_described(name, x) for name, x in feeds.items()) for feeds in self.datasets)
        return "\n".join([onnx.printer.to_text(graph), *(f"# run on {run}" for run in runs)])

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(self.model, folder / "model.onnx")
        for stale in folder.glob("inputs-*.npz"):
            stale.unlink()
        for position, feeds in enumerate(self.datasets):
            np.savez(folder / f"inputs-{position}.npz", **feeds)

    @staticmethod
    def load(folder):
        return Case(onnx.load(folder / "model.onnx"), [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))])


def _spell_out(weight):
    """The printer shows numbers, but not raw bytes."""
    array = onnx.numpy_helper.to_array(weight)
    if array.size <= _MOST_PRINTED_ELEMENTS:
        weight.CopyFrom(onnx.helper.make_tensor(weight.name, weight.data_type, array.shape, array.flatten()))


def _described(name, array):
    return f"{name}{list(array.shape)}" if array.ndim else f"{name} = {array}"
