"""Single operators of every family, at the sizes and along the axes that real models use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from relay_onnx.core.dtypes import Array

_LONGEST_FIXED_DIM = 4
"""Coordinates, complex parts and colours stay fixed when the other dims are open."""


@dataclass(frozen=True)
class Drawn:
    """A random operand. It is an input of the model, unless it holds weights."""

    shape: tuple[int, ...]
    draw: Callable[[np.random.Generator, tuple[int, ...]], Array]
    dtype: str = "float32"
    is_weights: bool = False


def normal(*shape: int, dtype: str = "float32") -> Drawn:
    return Drawn(shape, lambda rng, shape: rng.standard_normal(shape, np.float32), dtype)


def weights(*shape: int, dtype: str = "float32") -> Drawn:
    return Drawn(shape, normal().draw, dtype, is_weights=True)


def between(low: float, high: float, *shape: int, dtype: str = "float32") -> Drawn:
    return Drawn(shape, lambda rng, shape: rng.uniform(low, high, shape), dtype)


def below(limit: int, *shape: int, dtype: str = "int64") -> Drawn:
    return Drawn(shape, lambda rng, shape: rng.integers(0, limit, shape), dtype)


def distinct(limit: int, *shape: int) -> Drawn:
    return Drawn(shape, lambda rng, shape: rng.permutation(limit)[: np.prod(shape)].reshape(shape), "int64")


def mask(share: float, *shape: int) -> Drawn:
    return Drawn(shape, lambda rng, shape: rng.random(shape) < share, "bool")


def boxes(extent: int, *shape: int) -> Drawn:
    """Corners within a square image, with sides of up to a quarter of it."""

    def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        first = rng.uniform(0, 0.75 * extent, (*shape[:-1], 2))
        return np.concatenate([first, first + rng.uniform(extent / 32, extent / 4, first.shape)], -1)

    return Drawn((*shape, 4), draw)


def floats(*numbers: float) -> Array:
    return np.array(numbers, np.float32)


@dataclass(frozen=True)
class Case:
    operator: str
    detail: str
    operands: Sequence[Any]
    """Each is `Drawn`, omitted as None, or a constant."""
    attributes: dict[str, Any]
    outputs: int

    @property
    def name(self) -> str:
        return f"{self.operator} {self.detail}".strip()

    def model_and_feeds(self, has_open_dims: bool = False) -> tuple[onnx.ModelProto, dict[str, Array]]:
        rng = np.random.default_rng(0)
        names = ["" if operand is None else f"x{place}" for place, operand in enumerate(self.operands)]
        results = [f"y{place}" for place in range(self.outputs)]
        graph = helper.make_graph([helper.make_node(self.operator, names, results, **self.attributes)], "case", [], [])
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
        feeds = {}
        for name, operand in zip(names, self.operands, strict=True):
            is_drawn = isinstance(operand, Drawn)
            array = operand.draw(rng, operand.shape).astype(operand.dtype) if is_drawn else np.asarray(operand)
            if is_drawn and not operand.is_weights:
                feeds[name] = array
                shape = [f"n{size}" if has_open_dims and size > _LONGEST_FIXED_DIM else size for size in array.shape]
                element = helper.np_dtype_to_tensor_dtype(array.dtype)
                graph.input.append(helper.make_tensor_value_info(name, element, shape))
            elif name:
                graph.initializer.append(numpy_helper.from_array(array, name))
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), feeds


CASES: list[Case] = []


def case(operator: str, detail: str, *operands: Any, outputs: int = 1, **attributes: Any) -> None:
    CASES.append(Case(operator, detail, operands, attributes, outputs))


TOKENS = normal(1, 384, 768)
FEATURES = normal(1, 64, 80, 80)
PICTURE = normal(1, 3, 480, 640)
VOLUME = normal(1, 16, 32, 48, 48)
SQUARE = normal(1024, 1024)
CLASS_MAPS = normal(1, 21, 160, 160)
POSITIVE = between(0.01, 10, 384, 768)

# Elementwise
for _name in ("Relu", "Sigmoid", "Tanh", "Erf", "Gelu", "Exp", "Softplus", "Mish", "Elu", "HardSwish", "Round", "Sign"):
    case(_name, "", TOKENS)
for _name in ("Sin", "Cos", "Tan", "Atan", "Sinh"):
    case(_name, "", TOKENS)
for _name in ("Log", "Sqrt", "Reciprocal"):
    case(_name, "", POSITIVE)
for _name in ("Exp", "Tanh", "Log"):
    case(_name, "float64", between(0.01, 10, 128, 768, dtype="float64"))
case("Pow", "by 0.3", POSITIVE, floats(0.3))
case("Pow", "by 0.5", POSITIVE, floats(0.5))
case("Pow", "by a tensor", POSITIVE, normal(384, 768))
case("Add", "of a bias", TOKENS, weights(768))
case("Add", "float16", normal(384, 768, dtype="float16"), normal(384, 768, dtype="float16"))
case("Sub", "of all pairs of points", normal(300, 1, 2), normal(1, 300, 2))
case("Mul", "by channel", FEATURES, normal(1, 64, 1, 1))
case("Mul", "by colour, channels last", normal(1, 480, 640, 3), weights(3))
case("Mul", "of boxes by a column", normal(25200, 4), normal(25200, 1))
case("Div", "int64", below(100_000, 100_000), [80])
case("Mod", "int64", below(100_000, 100_000), [80])
case("Mod", "float32", POSITIVE, floats(0.7), fmod=1)
case("PRelu", "", FEATURES, weights(64, 1, 1))
case("Clip", "", FEATURES, np.float32(0), np.float32(6))
case("Max", "", TOKENS, TOKENS)
case("Greater", "", TOKENS, floats(0.5))
case("And", "", mask(0.5, 1024, 1024), mask(0.5, 1024, 1024))
case("Where", "by a mask", mask(0.5, 1, 1, 256, 256), normal(1, 12, 256, 256), floats(-1e4))
case("Cast", "uint8 to float32", below(256, 1, 480, 640, 3, dtype="uint8"), to=onnx.TensorProto.FLOAT)
case("Cast", "float32 to int64", TOKENS, to=onnx.TensorProto.INT64)
case("Cast", "float32 to float16", TOKENS, to=onnx.TensorProto.FLOAT16)
case("QuantizeLinear", "", FEATURES, np.float32(0.05), np.uint8(128))
case("DequantizeLinear", "", below(256, 1, 64, 80, 80, dtype="uint8"), np.float32(0.05), np.uint8(128))
case("DynamicQuantizeLinear", "", TOKENS, outputs=3)

# Reductions and scans
case("ReduceSum", "over the first axis", normal(2048, 2048), [0])
case("ReduceSum", "over the last axis", SQUARE, [1])
case("ReduceSum", "over all", SQUARE)
case("ReduceSum", "over rows of 3", normal(100_000, 3), [1])
case("ReduceSum", "over columns of 3", normal(100_000, 3), [0])
case("ReduceSum", "int64", below(9, 256, 1024), [1])
case("ReduceMean", "over tokens", normal(8, 128, 384), [1])
case("ReduceMean", "over channels", FEATURES, [1])
case("ReduceMean", "over all but channels", normal(16, 64, 28, 28), [0, 2, 3])
case("ReduceMax", "over classes, first", normal(1, 80, 8400), [1])
case("ReduceMax", "over classes, last", normal(1, 8400, 80), [2])
case("ReduceMax", "over all", SQUARE)
case("ReduceMin", "uint8", below(256, 1024, 1024, dtype="uint8"), [1])
case("ReduceL2", "", TOKENS, [2])
case("ReduceProd", "", between(0.9, 1.1, 4096, 64), [1])
case("ReduceLogSumExp", "", normal(64, 5000), [1])
case("ArgMax", "of a vocabulary", normal(1, 150_000), axis=1)
case("ArgMax", "over classes, first", CLASS_MAPS, axis=1)
case("ArgMax", "over classes, last", normal(1, 8400, 80), axis=2)
case("ArgMax", "of 2", normal(100_000, 2), axis=1)
case("ArgMin", "of a codebook", normal(500, 1024), axis=1)
case("CumSum", "over the first axis", SQUARE, 0)
case("CumSum", "backwards", SQUARE, 0, reverse=1)
case("CumSum", "over the last axis", SQUARE, 1)
case("CumSum", "of a vocabulary", between(0, 1e-5, 1, 150_000), 1)
case("CumSum", "int64", below(2, 32, 4096), 1)

# Softmaxes and normalisations
case("Softmax", "of scores", normal(12, 256, 256))
case("Softmax", "of a vocabulary", normal(1, 150_000))
case("Softmax", "of 2", normal(16800, 2))
case("Softmax", "of 10", normal(10_000, 10))
case("Softmax", "over channels", CLASS_MAPS, axis=1)
case("Softmax", "over box bins", normal(1, 16, 4, 8400), axis=1)
case("LogSoftmax", "of a vocabulary", normal(16, 32_000))
case("LogSoftmax", "of 29", normal(1, 2000, 29))
case("LogSoftmax", "over channels", CLASS_MAPS, axis=1)
case("Hardmax", "", normal(500, 1024))
case("LayerNormalization", "of 768", TOKENS, weights(768), weights(768))
case("LayerNormalization", "of 24", normal(12544, 24), weights(24), weights(24))
case("InstanceNormalization", "", FEATURES, weights(64), weights(64))
case("GroupNormalization", "", normal(1, 320, 32, 32), weights(320), weights(320), num_groups=32)
case("BatchNormalization", "", FEATURES, weights(64), weights(64), weights(64), np.ones(64, np.float32))
case("LpNormalization", "", TOKENS)
case("LRN", "", normal(1, 96, 27, 27), size=5)

# Ranking and selection
case("TopK", "50 of 150,000", normal(1, 150_000), [50], outputs=2)
case("TopK", "300 of 8,400", normal(1, 8400), [300], outputs=2)
case("TopK", "2 of 64", normal(4096, 64), [2], outputs=2)
case("TopK", "8 of 256", normal(512, 256), [8], outputs=2)
case("TopK", "1 of 1,000", normal(256, 1000), [1], outputs=2)
case("TopK", "all of 32,000", normal(1, 32_000), [32_000], outputs=2)
case("TopK", "20 nearest of 1,024", normal(256, 1024), [20], outputs=2, largest=0)
case("TopK", "5 over the first axis", normal(1000, 256), [5], outputs=2, axis=0)
case("TopK", "float64", normal(1, 8400, dtype="float64"), [300], outputs=2)
case("TopK", "int64", below(10**6, 1, 20_000), [300], outputs=2)
case("NonMaxSuppression", "of 5,000", boxes(640, 1, 5000), between(0, 1, 1, 1, 5000), [5000], floats(0.5))
case("NonMaxSuppression", "100 of 5,000", boxes(640, 1, 5000), between(0, 1, 1, 1, 5000), [100], floats(0.5))
case("NonMaxSuppression", "of 80 classes", boxes(640, 1, 8400), normal(1, 80, 8400), [100], floats(0.5), floats(3))
case("NonMaxSuppression", "of 20 full classes", boxes(300, 1, 1917), normal(1, 20, 1917), [100], floats(0.6))
case("NonZero", "of a vector", mask(0.02, 200_000))
case("NonZero", "of an image", mask(0.3, 480, 640))
case("Compress", "", normal(25200, 85), mask(0.05, 25200), axis=0)
case("Unique", "", below(1000, 20_000), outputs=4)

# Moving elements
case("Transpose", "of 2048 by 2048", normal(2048, 2048))
case("Transpose", "NCHW to NHWC", FEATURES, perm=[0, 2, 3, 1])
case("Transpose", "NHWC to NCHW", normal(1, 80, 80, 64), perm=[0, 3, 1, 2])
case("Transpose", "colours to last", PICTURE, perm=[0, 2, 3, 1])
case("Transpose", "colours to first", normal(1, 480, 640, 3), perm=[0, 3, 1, 2])
case("Transpose", "colours to first, uint8", below(256, 1, 480, 640, 3, dtype="uint8"), perm=[0, 3, 1, 2])
case("Transpose", "of detections", normal(1, 84, 8400), perm=[0, 2, 1])
case("Transpose", "of heads", normal(1, 384, 12, 64), perm=[0, 2, 1, 3])
case("Transpose", "of keys", normal(1, 384, 12, 64), perm=[0, 2, 3, 1])
case("Transpose", "of complex numbers", normal(257, 400, 2), perm=[1, 0, 2])
case("Transpose", "int64", below(9, 500, 500))
case("DepthToSpace", "", FEATURES, blocksize=2, mode="CRD")
case("SpaceToDepth", "", PICTURE, blocksize=2)
case("Concat", "of channels", FEATURES, FEATURES, axis=1)
case("Concat", "of columns", normal(25200, 2), normal(25200, 2), normal(25200, 1), axis=1)
case("Split", "", normal(384, 2304), outputs=3, axis=1, num_outputs=3)
case("Slice", "of every other pixel", PICTURE, [0, 0], [480, 640], [2, 3], [2, 2])
case("Slice", "of 4 columns", normal(25200, 85), [0], [4], [1])
case("Slice", "backwards", TOKENS, [-1], [-769], [2], [-1])
case("Expand", "", normal(1, 4, 1, 512, 64), [1, 4, 4, 512, 64])
case("Tile", "", normal(300, 1, 4), [1, 80, 2])
case("Trilu", "", SQUARE)
case("OneHot", "", below(100, 4096), 100, floats(0, 1))
case("Pad", "with zeros", FEATURES, [0, 0, 1, 1, 0, 0, 1, 1])
case("Pad", "with zeros, channels last", normal(1, 224, 224, 3), [0, 3, 3, 0, 0, 3, 3, 0])
case("Pad", "by reflection", FEATURES, [0, 0, 3, 3, 0, 0, 3, 3], mode="reflect")
case("Pad", "by the edge", PICTURE, [0, 0, 8, 8, 0, 0, 8, 8], mode="edge")
case("Pad", "of audio by reflection", normal(1, 1, 160_000), [0, 0, 200, 0, 0, 200], mode="reflect")
case("Gather", "of embeddings", weights(8000, 384), below(8000, 8, 128))
case("Gather", "of columns", normal(256, 1024), below(1024, 512), axis=1)
case("Gather", "of elements", normal(100_000), below(100_000, 100_000))
case("Gather", "of boxes", normal(25200, 4), below(25200, 20_000))
case("GatherElements", "along rows", normal(256, 1024), below(1024, 256, 512), axis=1)
case("GatherElements", "along columns", normal(1, 8400, 80), below(8400, 1, 300, 80), axis=1)
case("GatherND", "", normal(128, 128, 32), below(128, 10_000, 2))
case("ScatterND", "of rows", normal(4096, 256), distinct(4096, 1024, 1), normal(1024, 256))
case("ScatterND", "of elements", normal(512, 512), below(512, 50_000, 2), normal(50_000), reduction="add")
case("ScatterElements", "along rows", normal(4, 32_000), distinct(32_000, 4, 8000), normal(4, 8000), axis=1)
case("ScatterElements", "adding", normal(2000, 64), below(2000, 5000, 64), normal(5000, 64), reduction="add")
case("ScatterElements", "of maxima", normal(2000, 64), below(2000, 5000, 64), normal(5000, 64), reduction="max")

# Pooling and resampling
case("MaxPool", "3x3 by 2", normal(1, 64, 112, 112), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
case("MaxPool", "2x2 by 2", FEATURES, kernel_shape=[2, 2], strides=[2, 2])
case("MaxPool", "5x5", normal(1, 256, 20, 20), kernel_shape=[5, 5], pads=[2] * 4)
case("MaxPool", "9x9 of one channel", normal(1, 1, 480, 640), kernel_shape=[9, 9], pads=[4] * 4)
case("MaxPool", "of 14x14", normal(1, 512, 14, 14), kernel_shape=[2, 2], strides=[2, 2])
case("MaxPool", "1-D", normal(1, 64, 8000), kernel_shape=[3], strides=[3])
case("MaxPool", "3-D", VOLUME, kernel_shape=[2, 2, 2], strides=[2, 2, 2])
case("MaxPool", "with indices", FEATURES, outputs=2, kernel_shape=[2, 2], strides=[2, 2])
case("AveragePool", "2x2 by 2", FEATURES, kernel_shape=[2, 2], strides=[2, 2])
case("AveragePool", "3x3", normal(1, 192, 35, 35), kernel_shape=[3, 3], pads=[1] * 4)
case("AveragePool", "11x11 of colours", normal(1, 3, 256, 256), kernel_shape=[11, 11])
case("GlobalAveragePool", "of 7x7", normal(1, 2048, 7, 7))
case("GlobalAveragePool", "of 80x80", FEATURES)
case("GlobalMaxPool", "", FEATURES)
case("Resize", "nearest, doubling", normal(1, 128, 40, 40), None, floats(1, 1, 2, 2), nearest_mode="floor",
     coordinate_transformation_mode="asymmetric")  # fmt: skip
case("Resize", "linear, doubling", normal(1, 64, 64, 64), None, floats(1, 1, 2, 2), mode="linear")
case("Resize", "linear, shrinking", PICTURE, None, None, [1, 3, 224, 224], mode="linear")
case("Resize", "linear, antialiased", PICTURE, None, None, [1, 3, 224, 224], mode="linear", antialias=1)
case("Resize", "linear, channels last", normal(1, 240, 320, 3), None, None, [1, 416, 416, 3], mode="linear")
case("Resize", "cubic", normal(1, 3, 128, 128), None, floats(1, 1, 2, 2), mode="cubic")
case("Resize", "1-D", normal(1, 128, 500), None, floats(1, 1, 4))
case("GridSample", "of features", normal(1, 32, 64, 64), between(-1.1, 1.1, 1, 64, 64, 2))
case("GridSample", "of colours", normal(1, 3, 256, 256), between(-1, 1, 1, 256, 256, 2), padding_mode="border")
case("GridSample", "of deformable attention", normal(8, 32, 40, 40), between(-1, 1, 8, 300, 4, 2))
case("GridSample", "nearest", normal(1, 3, 256, 256), between(-1, 1, 1, 256, 256, 2), mode="nearest")
case("RoiAlign", "", normal(1, 256, 50, 50), boxes(50, 100), below(1, 100), output_height=7, output_width=7,
     sampling_ratio=2)  # fmt: skip
case("RoiAlign", "adaptive", normal(1, 256, 50, 50), boxes(50, 100), below(1, 100), output_height=7, output_width=7)

# Signals
case("STFT", "of 400 by 160", normal(1, 48_000, 1), 160, weights(400))
case("STFT", "of 1,024 by 256", normal(1, 48_000, 1), 256, weights(1024))
case("STFT", "of 4,096 by 1,024", normal(1, 88_200, 1), 1024, weights(4096))
case("DFT", "of one frame", normal(1, 512, 1), onesided=1)
case("DFT", "of one complex frame", normal(1, 1024, 2))
case("DFT", "inverse, of frames", normal(200, 1024, 2), inverse=1)
case("DFT", "of 65,536", normal(1, 65_536, 1))

# Products and convolutions that `make bench` does not reach
case("MatMul", "float64", normal(256, 256, dtype="float64"), normal(256, 256, dtype="float64"))
case("MatMul", "float64, one row", normal(1, 1024, dtype="float64"), weights(1024, 512, dtype="float64"))
case("MatMul", "int32", below(9, 128, 128, dtype="int32"), below(9, 128, 128, dtype="int32"))
case("MatMul", "of many 4x4", normal(10_000, 4, 4), normal(10_000, 4, 4))
case("MatMul", "of points by 3x3", normal(100_000, 3), weights(3, 3))
case("MatMul", "by a vector", SQUARE, normal(1024))
case("Det", "of many 3x3", normal(1000, 3, 3))
case("Gemm", "of a query by rows", normal(1, 384), normal(5000, 384), transB=1)
case("Einsum", "of masks", normal(1, 100, 64), FEATURES, equation="bqc,bchw->bqhw")
case("Conv", "1-D from one channel", normal(1, 1, 16_000), weights(512, 1, 10), strides=[5])
case("Conv", "1-D filter bank", normal(1, 1, 16_000), weights(258, 1, 256), strides=[128])
case("Conv", "1-D low-pass filter", normal(1, 1, 48_000), weights(1, 1, 256), strides=[2])
case("Conv", "1-D to one channel", normal(1, 32, 16_000), weights(1, 32, 7), pads=[3, 3])
case("Conv", "3-D", normal(1, 16, 16, 24, 24), weights(16, 16, 3, 3, 3), pads=[1] * 6)
case("ConvTranspose", "1-D", normal(1, 128, 400), weights(128, 64, 16), strides=[8], pads=[4, 4])
case("ConvTranspose", "2-D", normal(1, 64, 40, 40), weights(64, 32, 2, 2), strides=[2, 2])
case("ConvTranspose", "3-D", normal(1, 32, 16, 16, 16), weights(32, 16, 2, 2, 2), strides=[2, 2, 2])
case("ConvTranspose", "3-D, overlapping", normal(1, 32, 8, 16, 16), weights(32, 16, 3, 3, 3), strides=[2, 2, 2])
