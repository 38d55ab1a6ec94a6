"""CPU tensors of the types that NumPy lacks, offered as PyTorch offers them."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

import relay_onnx
from relay_onnx.runtime import dlpack
from tests.support.checking import parse

CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13}
VALUES = [[1.5, -2, 0.25], [4, 0, -0.5]]


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


class Narrow:
    def __init__(self, array, is_versioned=True):
        self.array = array
        self.is_versioned = is_versioned

    def __dlpack__(self, **options):
        bits = self.array.view(f"u{self.array.itemsize}")
        if self.is_versioned and options.get("max_version"):
            capsule = bits.__dlpack__(**options)
            tensor = Versioned.from_address(dlpack.capsule_pointer(capsule, b"dltensor_versioned")).tensor
        else:
            capsule = bits.__dlpack__()
            tensor = Tensor.from_address(dlpack.capsule_pointer(capsule, b"dltensor"))
        tensor.code = CODES[self.array.dtype.name]
        return capsule


@pytest.mark.parametrize("is_versioned", [False, True])
@pytest.mark.parametrize("dtype", CODES)
def test_narrow_floats_are_read_in_place(dtype, is_versioned):
    given = np.array(VALUES, dtype).T
    array = dlpack.read(Narrow(given, is_versioned))
    assert array.dtype == given.dtype and array.tolist() == given.tolist()
    assert np.shares_memory(array, given)


def test_a_model_takes_a_bfloat16_tensor_and_no_other():
    model = relay_onnx.compile(parse("g (bfloat16[2, 3] x) => (float[2, 3] y) { y = Cast<to = 1>(x) }"))
    assert model.run({"x": Narrow(np.array(VALUES, ml_dtypes.bfloat16))})[0].tolist() == VALUES
    with pytest.raises(relay_onnx.InputError, match="must be bfloat16, but is float8_e5m2"):
        model.run({"x": Narrow(np.array(VALUES, ml_dtypes.float8_e5m2))})
