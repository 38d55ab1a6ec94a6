"""Models whose inputs take their types from example arrays, for operators with long lists of operands."""

import numpy as np
import onnx

from tests.support.checking import parse


def around(nodes, outputs, inputs, constants=None, opset=21, **domains):
    """A model of the given nodes. `inputs` and `constants` map names to arrays; `outputs` is as in ONNX's text."""
    model = parse(f"g () => ({outputs}) {{ {nodes} }}", opset, **domains)
    for name, array in inputs.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, array.shape))
    for name, array in (constants or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def contrib(nodes, outputs, inputs, constants=None):
    """A model and its dataset. `ms.` stands for the domain com.microsoft."""
    model = around(nodes.replace("ms.", "com.microsoft."), outputs, inputs, constants, com_microsoft=1)
    return model, list(inputs.values())


def whole_range(*shape, dtype="uint8", seed=0):
    """Seeded integers from anywhere in the range of their type."""
    info = np.iinfo(dtype)
    return np.asarray(np.random.default_rng([seed, *shape]).integers(info.min, info.max, shape, dtype, endpoint=True))
