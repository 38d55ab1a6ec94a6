"""The helpers of TVM's classic frontend tests.

Inputs are an array, or a list in graph order. One output comes back as an array, and several as a list.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relay_onnx import api
from relay_onnx.building import Kernels, dialect
from relay_onnx.elements import name_of
from relay_onnx.importer import ModelSource, fed_inputs, load_model
from relay_onnx.runtime.installed import installed_dialect
from relay_onnx.targets import parse_target
from relay_onnx.testing.comparison import assert_same
from relay_onnx.testing.contexts import ctx_list
from relay_onnx.testing.oracle import OnnxRuntime, by_name


def get_tvm_output(
    model: ModelSource,
    inputs: Any,
    target: Any,
    ctx: Any = None,
    output_shape: Any = None,
    output_dtype: Any = "float32",
    opset: int | None = None,
) -> Any:
    """Compile for `target` and for the shapes of these inputs, and run.

    The target decides the device, and the model its outputs' types. `ctx`, `output_shape` and `output_dtype` are
    there so that classic tests run unchanged.
    """
    return _unwrapped(_run(model, _feeds(model, inputs), target, opset, open_dims=False))


def get_tvm_output_with_vm(
    model: ModelSource, inputs: Any, target: Any, ctx: Any = None, opset: int | None = None
) -> Any:
    """Like `get_tvm_output`, but the dims that the model leaves open are known only at run time."""
    return _unwrapped(_run(model, _feeds(model, inputs), target, opset, open_dims=True))


def get_onnxruntime_output(model: ModelSource, inputs: Any) -> Any:
    """Run on onnxruntime's CPU provider."""
    feeds = _feeds(model, inputs)
    return _unwrapped(OnnxRuntime(model).run(feeds))


def verify_with_ort(model: ModelSource, inputs: Any, *, rtol: float = 1e-5, atol: float = 1e-5) -> None:
    """Assert that every target in `ctx_list()` gives onnxruntime's shapes, dtypes and values."""
    feeds = _feeds(model, inputs)
    expected = OnnxRuntime(model).run(feeds)
    for target, _ in ctx_list():
        try:
            assert_same(_run(model, feeds, target, None, open_dims=False), expected, rtol, atol)
        except AssertionError as error:
            raise AssertionError(f"on the target {target!r}: {error}") from None


def _feeds(model: ModelSource, inputs: Any) -> dict[str, Any]:
    return by_name(load_model(model)[0], inputs if isinstance(inputs, list | tuple) else [inputs])


def _run(model: ModelSource, feeds: Mapping[str, Any], target: Any, opset: int | None, *, open_dims: bool) -> list[Any]:
    tensors = {
        info.name: info.type.tensor_type
        for info in fed_inputs(load_model(model)[0])
        if info.type.WhichOneof("value") in ("tensor_type", None)
    }
    arrays = {name: np.asarray(feeds[name]) for name in tensors}
    shape = {name: x.shape for name, x in arrays.items() if not (open_dims and tensors[name].HasField("shape"))}
    mod, params = api.from_onnx(model, shape, {name: name_of(x.dtype) for name, x in arrays.items()}, opset)
    is_classic = installed_dialect() == "relay" and dialect().can_build(parse_target(target))
    kernels: Kernels = "tvm" if is_classic else "auto"  # as the classic tests expect
    return api.build(mod, target, params, kernels=kernels).run({**feeds, **arrays})


def _unwrapped(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs
