"""ONNX's standard backend interface. The module itself serves as the backend, as ONNX's test runner expects.

That interface has no place for `shape` or `constants`, so a model that needs them is compiled at its first run, for
the inputs of that run, and again when what it took from them changes.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from relay_onnx.building import Kernels
from relay_onnx.errors import InputError, UnsupportedError
from relay_onnx.importer import ModelSource, fed_inputs, load_model
from relay_onnx.importer.tensors import code_of
from relay_onnx.specializing import Aspect, Specializer, declared_input, try_compiling

__all__ = ["Backend", "PreparedModel", "prepare", "run_model", "run_node", "supports_device"]

_TARGETS = {"CPU": "llvm", "CUDA": "cuda"}


class PreparedModel(base.BackendRep):
    """What `prepare` returns."""

    def __init__(self, model: ModelSource, target: Any, kernels: Kernels = "auto") -> None:
        loaded = load_model(model)
        inputs = {info.name: declared_input(info) for info in fed_inputs(loaded.proto)}
        self._names = list(inputs)
        self._outputs = base.namedtupledict("Outputs", [info.name for info in loaded.proto.graph.output])
        self._specializer = Specializer(inputs, functools.partial(try_compiling, loaded, target, kernels=kernels))

    @property
    def specialized(self) -> dict[str, Aspect]:
        """The inputs whose "rank", "shape" or "value" the code was last compiled for. Empty if it serves any."""
        return self._specializer.latest_aspects

    def run(self, inputs: Any, **_options: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the graph's order or a dict by name. Outputs are indexed by position or by name."""
        return self._outputs(*self._specializer.run(_by_name(self._names, inputs)))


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
