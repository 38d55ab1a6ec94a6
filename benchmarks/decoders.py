"""Generated decoders with 4-bit weights, in the form that onnxruntime-genai's builder gives a Llama."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from relay_onnx.core.dtypes import Array

_BLOCK = 32


@dataclass(frozen=True)
class Decoder:
    layers: int
    width: int
    heads: int
    shared_heads: int
    hidden: int
    vocabulary: int
    context: int
    accuracy_level: int = 4

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def parameters(self) -> int:
        attention = 2 * (self.heads + self.shared_heads) * self.head_size
        return self.width * (self.layers * (attention + 3 * self.hidden) + self.vocabulary)

    def model(self, store: Callable[[Array, str], TensorProto] = onnx.numpy_helper.from_array) -> onnx.ModelProto:
        """`store` makes each weight's tensor, and may put its elements in a file."""
        graph = _Graph(self, store)
        ones = graph.node("ReduceSum", "attention_mask", graph.constant(np.array([1])), keepdims=0)
        last = graph.node("Cast", graph.node("Sub", ones, graph.constant(np.array([1]))), to=TensorProto.INT32)
        length = graph.node("Gather", graph.node("Shape", "attention_mask"), graph.constant(np.array(1)))
        total = graph.node("Cast", length, to=TensorProto.INT32)
        angles = np.arange(self.context)[:, None] / 1e4 ** np.linspace(0, 1, self.head_size // 2)
        turns = [graph.constant(function(angles).astype(np.float32)) for function in (np.cos, np.sin)]

        codes, scales = graph.weights(self.vocabulary, self.width)
        table = graph.node("Reshape", codes, graph.constant(np.array([self.vocabulary, -1])))
        x = graph.node("ms.GatherBlockQuantized", table, "input_ids", scales, block_size=_BLOCK)
        for layer in range(self.layers):
            packed = graph.product(graph.normed(x), (self.heads + 2 * self.shared_heads) * self.head_size, self.width)
            pasts = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
            heads = {"num_heads": self.heads, "kv_num_heads": self.shared_heads}
            mixed = graph.node(
                "ms.GroupQueryAttention", packed, "", "", *pasts, last, total, *turns, do_rotary=1, **heads
            )
            graph.nodes[-1].output.extend(name.replace("past_key_values", "present") for name in pasts)
            x = graph.node("Add", x, graph.product(mixed, self.width, self.width))
            normed = graph.normed(x)
            gate, up = (graph.product(normed, self.hidden, self.width) for _ in range(2))
            gated = graph.node("Mul", graph.node("Mul", gate, graph.node("Sigmoid", gate)), up)
            x = graph.node("Add", x, graph.product(gated, self.width, self.hidden))
        graph.product(graph.normed(x), self.vocabulary, self.width, (codes, scales))
        graph.nodes[-1].output[0] = "logits"

        caches = [f"{layer}.{part}" for layer in range(self.layers) for part in ("key", "value")]
        port = helper.make_tensor_value_info
        inputs = [port("input_ids", TensorProto.INT64, ["batch", "new"])]
        inputs += [port("attention_mask", TensorProto.INT64, ["batch", "total"])]
        outputs = [port("logits", TensorProto.FLOAT, ["batch", "new", self.vocabulary])]
        for ports, prefix, length in ((inputs, "past_key_values", "past"), (outputs, "present", "total")):
            shape = ["batch", self.shared_heads, length, "head_size"]
            ports += [port(f"{prefix}.{name}", TensorProto.FLOAT, shape) for name in caches]
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        proto = helper.make_graph(graph.nodes, "decoder", inputs, outputs, graph.tensors)
        return helper.make_model(proto, ir_version=10, opset_imports=opsets)


class _Graph:
    def __init__(self, decoder: Decoder, store: Callable[[Array, str], TensorProto]) -> None:
        self._decoder = decoder
        self._store = store
        self._rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"value{len(self.nodes)}"
        domain = "com.microsoft" if operator.startswith("ms.") else ""
        self.nodes.append(helper.make_node(operator.removeprefix("ms."), inputs, [name], domain=domain, **attributes))
        return name

    def constant(self, array: Array, store: Any = onnx.numpy_helper.from_array) -> str:
        self.tensors.append(store(array, f"constant{len(self.tensors)}"))
        return str(self.tensors[-1].name)

    def weights(self, columns: int, depth: int) -> tuple[str, str]:
        """The scales have either sign, as the builder's do, so the weights have no mean."""
        shape = (columns, depth // _BLOCK)
        codes = self._rng.integers(0, 256, (*shape, _BLOCK // 2), np.uint8)
        scales = self._rng.standard_normal(shape, np.float32) / (5 * depth**0.5)
        return self.constant(codes, self._store), self.constant(scales, self._store)

    def product(self, x: str, columns: int, depth: int, weights: tuple[str, str] | None = None) -> str:
        layout = {"K": depth, "N": columns, "block_size": _BLOCK, "accuracy_level": self._decoder.accuracy_level}
        return self.node("ms.MatMulNBits", x, *(weights or self.weights(columns, depth)), **layout)

    def normed(self, x: str) -> str:
        gain = self._rng.uniform(0.5, 1.5, self._decoder.width).astype(np.float32)
        return self.node("SimplifiedLayerNormalization", x, self.constant(gain), axis=-1, epsilon=1e-5)
