"""ONNX's standard backend interface. The module itself serves as the backend, as ONNX's test runner expects.

That interface has no place for `shape` or `constants`, so a model that needs them is compiled at its first run, for
the inputs of that run, and again when what it took from them changes.
"""

import contextlib
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx
from onnx.backend import base

from relay_onnx import api
from relay_onnx.building import Kernels
from relay_onnx.errors import InputError, UnsupportedError
from relay_onnx.importer import ModelSource, fed_inputs, load_model
from relay_onnx.importer.containers import declared_type
from relay_onnx.importer.forks import keeping_every_case
from relay_onnx.importer.operands import ConstantRequired
from relay_onnx.importer.ports import is_fixed
from relay_onnx.importer.tensors import code_of
from relay_onnx.runtime import Model

__all__ = ["Backend", "PreparedModel", "prepare", "run_model", "run_node", "supports_device"]

_Aspect: TypeAlias = Literal["rank", "shape", "value"]
_TARGETS = {"CPU": "llvm", "CUDA": "cuda"}


class PreparedModel(base.BackendRep):
    """What `prepare` returns."""

    def __init__(self, model: ModelSource, target: Any, kernels: Kernels = "auto") -> None:
        proto, folder = load_model(model)
        self._source = model if folder else proto  # only a path leads to external data
        self._build = functools.partial(api.compile, self._source, target, kernels=kernels)
        graph = proto.graph
        self._types = {info.name: declared_type(info.type, f"the input {info.name!r}") for info in fed_inputs(proto)}
        self._outputs = base.namedtupledict("Outputs", [info.name for info in graph.output])
        self._compiled: tuple[Model, dict[str, _Aspect], Hashable] | None = None
        if all(tensor.HasField("shape") for _, tensor in self._types.values()):
            with contextlib.suppress(ConstantRequired), keeping_every_case():
                self._compiled = self._build(), {}, ()

    @property
    def specialized(self) -> dict[str, _Aspect]:
        """The inputs whose "rank", "shape" or "value" the code was last compiled for. Empty if it serves any."""
        return dict(self._compiled[1]) if self._compiled else {}

    def run(self, inputs: Any, **_options: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the graph's order or a dict by name. Outputs are indexed by position or by name."""
        feeds = _by_name(list(self._types), inputs)
        compiled = self._compiled
        if compiled is None or compiled[2] != self._key(compiled[1], feeds):
            compiled = self._compiled = self._compile(feeds)
        model, aspects, _ = compiled
        return self._outputs(*model.run({name: x for name, x in feeds.items() if aspects.get(name) != "value"}))

    def _compile(self, feeds: Mapping[str, Any]) -> tuple[Model, dict[str, _Aspect], Hashable]:
        """Take from the inputs no more than the importer asks for."""
        aspects: dict[str, _Aspect] = {name: "rank" for name, (_, t) in self._types.items() if not t.HasField("shape")}
        while True:
            shapes = {name: self._shape(name, aspect, feeds) for name, aspect in aspects.items() if aspect != "value"}
            try:
                with keeping_every_case():
                    model = self._build(
                        shape={name: shape for name, shape in shapes.items() if shape is not None},
                        constants={name: feeds[name] for name, aspect in aspects.items() if aspect == "value"},
                    )
                return model, aspects, self._key(aspects, feeds)
            except ConstantRequired as error:
                more: dict[str, _Aspect] = dict.fromkeys(error.inputs, "value")
                more = more or {name: "shape" for name in self._with_open_dims() if aspects.get(name) != "value"}
                if more.items() <= aspects.items():
                    raise
                aspects |= more

    def _with_open_dims(self) -> list[str]:
        return [name for name, (kind, tensor) in self._types.items() if kind == "tensor" and not is_fixed(tensor)]

    def _tensors(self, name: str, feeds: Mapping[str, Any]) -> list[Any]:
        given = feeds[name]
        is_list = self._types[name][0].endswith("sequence") and isinstance(given, list | tuple)
        return [] if given is None else [np.asarray(x) for x in (given if is_list else [given])]

    def _shape(self, name: str, aspect: _Aspect, feeds: Mapping[str, Any]) -> tuple[int | None, ...] | None:
        """None for a sequence that is empty, or whose elements differ in rank."""
        shapes = {x.shape if aspect == "shape" else (None,) * x.ndim for x in self._tensors(name, feeds)}
        return shapes.pop() if len(shapes) == 1 else None

    def _key(self, aspects: Mapping[str, _Aspect], feeds: Mapping[str, Any]) -> Hashable:
        return tuple(
            (feeds[name] is None, *((x.dtype, x.shape, x.tobytes()) for x in self._tensors(name, feeds)))
            if aspect == "value"
            else self._shape(name, aspect, feeds)
            for name, aspect in aspects.items()
        )


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind = device.removesuffix(":0")
        if kind != "CUDA":
            return kind in _TARGETS
        from relay_onnx.targets import can_run_cuda

        return can_run_cuda()

    @classmethod
    def prepare(
        cls, model: ModelSource, device: str = "CPU", target: Any = None, kernels: Kernels = "auto", **_options: Any
    ) -> PreparedModel:
        """`target` replaces the device's default, which is `llvm` or `cuda`."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"the device {device!r} is not available; use CPU, or CUDA where there is a GPU")
        return PreparedModel(model, _TARGETS[device.removesuffix(":0")] if target is None else target, kernels)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """Compile and run one node, at the opset `opset_version` or else the newest. Output types are computed."""
        feeds = _by_name([name for name in node.input if name], inputs)
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [onnx.helper.make_value_info(name, _type_of(name, given)) for name, given in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        version = options.pop("opset_version", None)
        opsets = {"": onnx.defs.onnx_opset_version()} | ({node.domain: version} if version else {})
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(*o) for o in opsets.items()])
        return cls.run_model(model, feeds, device, **options)


def _by_name(names: Sequence[str], inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        if set(inputs) != set(names):
            raise InputError(f"the inputs must be {list(names)}, but are {list(inputs)}")
        return dict(inputs)
    inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(inputs) != len(names):
        raise InputError(f"the inputs must be {list(names)}, but {len(inputs)} are given")
    return dict(zip(names, inputs, strict=True))


def _type_of(name: str, given: Any) -> onnx.TypeProto:
    """A list is a sequence, and None an empty optional."""
    if given is None:
        return onnx.helper.make_optional_type_proto(onnx.TypeProto())
    arrays = [np.asarray(x) for x in (given if isinstance(given, list) else [given])]
    try:
        code = code_of(arrays[0].dtype) if arrays else onnx.TensorProto.UNDEFINED
    except (KeyError, ValueError):
        raise InputError(f"the input {name!r} has the dtype {arrays[0].dtype}, which ONNX lacks") from None
    if isinstance(given, list):
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(code, None))
    return onnx.helper.make_tensor_type_proto(code, arrays[0].shape)


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
