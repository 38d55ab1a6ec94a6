"""Each primitive as a standard Relax operator, beside the way back that `build` reads a module by.

A writer takes the node, a `SizeWriter` and the operands. A reader takes the call, a `SizeReader` and the operands as
values, and gives None for a form that it does not know, which TVM then compiles.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm.relax import op

from relay_onnx.core import Node, Value, dims, dtypes, ops
from relay_onnx.core.primitive import Primitive, known
from relay_onnx.dialects.relax.sizes import SizeReader, SizeWriter

WRITERS: dict[str, Callable[..., Any]] = {}
READERS: dict[str, Callable[..., Value | None]] = {}


def writes(*names: str) -> Callable[[Any], None]:
    return lambda function: WRITERS.update(dict.fromkeys(names, function))


def reads(*names: str) -> Callable[[Any], None]:
    return lambda function: READERS.update({f"relax.{name}": function for name in names})


def _ints(items: Any) -> tuple[int, ...]:
    return tuple(map(int, items))


def _function(name: str) -> Any:
    return getattr(op.nn, name[3:]) if name.startswith("nn.") else getattr(op, name)


def is_standard(node: Node) -> bool:
    """Whether a composite has a Relax operator with its meaning."""
    params = node.params
    if "pads" in params:
        w = node.inputs[-1]
        is_static = dims.is_static(size for pair in params["pads"] for size in pair) and dims.is_static(
            params.get("kernel", w.shape)
        )
        if node.op is ops.CONV_TRANSPOSE and is_static and _transposed_padding(node) is None:
            return False
        has_dtype = node.output.dtype.kind == "f" or (node.op is ops.CONV and node.output.dtype == dtypes.INT32)
        return node.op.name in WRITERS and is_static and node.output.rank <= 5 and has_dtype
    if node.op is ops.PAD:
        fill = node.inputs[1].const
        is_plain = fill is not None and fill.dtype.kind in "iuf" and abs(float(fill)) < 2**24
        return is_plain and dims.is_static(size for pair in params["widths"] for size in pair)
    if node.op is ops.dequantize:
        return node.output.rank > 0 and dims.is_static(node.inputs[1].shape)
    if node.op is ops.clip:
        return bool(np.isfinite([params["low"], params["high"]]).all())
    return node.op.name in WRITERS


# Elementwise operators. Logic has one name for booleans and another for integers.

_SAME = "add abs equal less less_equal isnan floor ceil round sqrt exp log erf sin cos tan sinh cosh tanh"
_SAME_TOO = "asin acos atan asinh acosh atanh"
_ELEMENTWISE = {name: name for name in f"{_SAME} {_SAME_TOO}".split()} | {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "rem": "mod",
    "pow": "power",
    "neg": "negative",
    "max": "maximum",
    "min": "minimum",
    "not": "logical_not",
    "shift_left": "left_shift",
    "shift_right": "right_shift",
}
_WHOLE = {
    ops.WHERE: "where",
    ops.sigmoid: "sigmoid",
    ops.relu: "nn.relu",
    ops.gelu: "nn.gelu",
    ops.gelu_tanh: "nn.gelu_tanh",
}


def _pair(primitive: Primitive, name: str) -> None:
    def read(call: Any, size: SizeReader, *operands: Value) -> Value | None:
        is_computable = primitive is ops.WHERE or operands[0].dtype != dtypes.FLOAT16
        return primitive(*operands) if is_computable else None

    WRITERS[primitive.name] = lambda node, size, *operands: _function(name)(*operands)
    reads(name)(read)


for _name, _operator in _ELEMENTWISE.items():
    _pair(ops.ELEMENTWISE[_name], _operator)
for _primitive, _operator in _WHOLE.items():
    _pair(_primitive, _operator)
for _name in ("and", "or", "xor"):
    _pair(ops.ELEMENTWISE[_name], f"logical_{_name}")
    _pair(ops.ELEMENTWISE[_name], f"bitwise_{_name}")


@writes("and", "or", "xor")
def _write_logic(node: Node, size: SizeWriter, a: Any, b: Any) -> Any:
    return _function(f"{'logical' if node.output.dtype == dtypes.BOOL else 'bitwise'}_{node.op.name}")(a, b)


WRITERS["cast"] = lambda node, size, x: op.astype(x, node.output.dtype.name)
# A second cast to the same type changes nothing for TVM, and tells `build` that the first is not the model's own.
WRITERS["narrow"] = lambda node, size, x: op.astype(op.astype(x, "float16"), "float16")
WRITERS["clip"] = lambda node, size, x: op.clip(x, float(node.params["low"]), float(node.params["high"]))


@reads("astype")
def _read_astype(call: Any, size: SizeReader, x: Value) -> Value | None:
    dtype = np.dtype(str(call.attrs.dtype))
    first = x.made_by("cast")
    return ops.NARROW(*first.inputs) if first and dtype == x.dtype == dtypes.FLOAT16 else x.astype(dtype)


@reads("clip")
def _read_clip(call: Any, size: SizeReader, x: Value) -> Value | None:
    return ops.clip(x, low=call.args[1].value, high=call.args[2].value) if x.dtype.kind == "f" else None


WRITERS["dequantize"] = lambda node, size, *operands: op.dequantize(*operands, node.params["axis"], "float32")


@reads("dequantize")
def _read_dequantize(call: Any, size: SizeReader, x: Value, scale: Value, zero: Value) -> Value | None:
    has_dtypes = ops.is_byte(x.dtype) and zero.dtype == x.dtype and scale.dtype.name == str(call.ty.dtype) == "float32"
    axis = int(call.attrs.axis) % x.rank if scale.rank else 0
    is_plain = has_dtypes and scale.shape == zero.shape and scale.shape in ((), x.shape[axis:][:1])
    return ops.dequantize(x, scale, zero, axis=axis) if is_plain else None


# Moving elements.

WRITERS["iota"] = lambda node, size: op.arange(0, size(node.params["size"]), 1, "int64")
WRITERS["reshape"] = lambda node, size, x: op.reshape(x, size.shape(node.output.shape))
WRITERS["broadcast"] = lambda node, size, x: op.broadcast_to(x, size.shape(node.output.shape))
WRITERS["transpose"] = lambda node, size, x: op.permute_dims(x, node.params["axes"])
WRITERS["concat"] = lambda node, size, *parts: op.concat(parts, node.params["axis"])
WRITERS["take"] = lambda node, size, x, indices: op.take(x, indices, node.params["axis"], mode="clip")


@reads("arange")
def _read_arange(call: Any, size: SizeReader) -> Value | None:
    is_plain = str(call.attrs.dtype) == "int64" and (size(call.args[0]), size(call.args[2])) == (0, 1)
    return ops.iota(size(call.args[1])) if is_plain else None


@reads("shape_to_tensor")
def _read_shape_to_tensor(call: Any, size: SizeReader) -> Value | None:
    return known(np.array([size(item) for item in call.args[0].ty.values], object), dtypes.INT64)


@reads("reshape", "broadcast_to")
def _read_reshape(call: Any, size: SizeReader, x: Value) -> Value | None:
    shape = tuple(map(size, call.args[1].ty.values))
    return (
        x if shape == x.shape else (ops.RESHAPE if call.op.name == "relax.reshape" else ops.BROADCAST)(x, shape=shape)
    )


@reads("permute_dims")
def _read_permute_dims(call: Any, size: SizeReader, x: Value) -> Value | None:
    return ops.transpose(x, reversed(range(x.rank)) if call.attrs.axes is None else _ints(call.attrs.axes))


@reads("concat")
def _read_concat(call: Any, size: SizeReader, *parts: Value) -> Value | None:
    return None if call.attrs.axis is None else ops.CONCAT(*parts, axis=int(call.attrs.axis) % parts[0].rank)


@reads("take")
def _read_take(call: Any, size: SizeReader, x: Value, indices: Value | None = None) -> Value | None:
    is_plain = call.attrs.axis is not None and call.attrs.mode in ("clip", "fast")
    return ops.take(x, indices, int(call.attrs.axis)) if is_plain and indices is not None else None


@writes("slice")
def _write_slice(node: Node, size: SizeWriter, x: Any) -> Any:
    axes = []
    begins = []
    ends = []
    strides = []
    window = zip(node.params["starts"], node.params["steps"], node.output.shape, node.inputs[0].shape, strict=True)
    for axis, (start, step, count, length) in enumerate(window):
        if step < 0:  # a backward slice would end at -1, which Relax takes for the last element
            x = op.flip(x, axis)
            start = length - 1 - start
            step = -step
        if (start, step, count) != (0, 1, length):
            axes.append(axis)
            begins.append(size(start))
            ends.append(size(start + count * step))
            strides.append(step)
    return op.strided_slice(x, axes, begins, ends, strides, assume_inbound=True) if axes else x


@reads("flip")
def _read_flip(call: Any, size: SizeReader, x: Value) -> Value | None:
    return ops.flip(x, int(call.attrs.axis))


@reads("strided_slice")
def _read_strided_slice(call: Any, size: SizeReader, x: Value) -> Value | None:
    axes, begins, ends, *steps = ([size(item) for item in argument.fields] for argument in call.args[1:])
    for axis, begin, end, step in zip(axes, begins, ends, steps[0] if steps else [1] * len(axes), strict=True):
        if not (call.attrs.assume_inbound and isinstance(axis, int) and isinstance(step, int) and step > 0):
            return None
        x = ops.window(x, axis, begin, dims.ceildiv(end - begin, step), step)
    return x


@writes("pad")
def _write_pad(node: Node, size: SizeWriter, x: Any, _fill: Any) -> Any:
    fill: Any = node.inputs[1].const
    return op.nn.pad(x, [width for pair in node.params["widths"] for width in pair], pad_value=float(fill))


@reads("nn.pad")
def _read_pad(call: Any, size: SizeReader, x: Value) -> Value | None:
    widths = _ints(call.attrs.pad_width)
    is_plain = call.attrs.pad_mode == "constant" and len(widths) == 2 * x.rank and min(widths) >= 0
    return ops.pad(x, list(zip(widths[::2], widths[1::2], strict=True)), call.attrs.pad_value) if is_plain else None


@writes("scatter")
def _write_scatter(node: Node, size: SizeWriter, x: Any, rows: Any, updates: Any) -> Any:
    rows = op.reshape(rows, size.shape((node.inputs[1].size, 1)))
    return op.scatter_nd(x, rows, updates, "update" if node.params["op"] == "set" else node.params["op"])


@reads("scatter_nd")
def _read_scatter_nd(call: Any, size: SizeReader, x: Value, rows: Value, updates: Value) -> Value | None:
    if (x.rank, rows.shape[1:], rows.dtype) != (2, (1,), dtypes.INT64):
        return None
    reduction = str(call.attrs.reduction)
    return ops.SCATTER(x, rows.reshape(rows.size), updates, op="set" if reduction == "update" else reduction)


# Along axes.

WRITERS["reduce"] = lambda node, size, x: _function(node.params["op"])(x, node.params["axes"], keepdims=True)
WRITERS["mean"] = lambda node, size, x: op.mean(x, node.params["axes"], keepdims=True)
WRITERS["cumulative"] = lambda node, size, x: _function(f"cum{node.params['op']}")(x, node.params["axis"])
WRITERS["argsort"] = lambda node, size, x: op.argsort(x, -1, dtype="int64")
WRITERS["softmax"] = lambda node, size, x: op.nn.softmax(x, node.params["axis"])
WRITERS["log_softmax"] = lambda node, size, x: op.nn.log_softmax(x, node.params["axis"])
WRITERS["layer_norm"] = lambda node, size, *operands: op.nn.layer_norm(*operands, [-1], node.params["epsilon"])


@reads("sum", "prod", "max", "min", "mean")
def _read_reduction(call: Any, size: SizeReader, x: Value) -> Value | None:
    name = call.op.name.removeprefix("relax.")
    axes = None if call.attrs.axis is None else _ints(call.attrs.axis)
    return ops.mean(x, axes, call.attrs.keepdims) if name == "mean" else ops.reduce(name, x, axes, call.attrs.keepdims)


@reads("cumsum", "cumprod")
def _read_cumulative(call: Any, size: SizeReader, x: Value) -> Value | None:
    is_plain = call.attrs.axis is not None and not call.attrs.exclusive and str(call.ty.dtype) == x.dtype.name
    return ops.cumulative(call.op.name.removeprefix("relax.cum"), x, int(call.attrs.axis)) if is_plain else None


@reads("argsort")
def _read_argsort(call: Any, size: SizeReader, x: Value) -> Value | None:
    return None if call.attrs.descending else ops.argsort(x, call.attrs.axis).astype(np.dtype(str(call.attrs.dtype)))


@reads("nn.softmax", "nn.log_softmax")
def _read_softmax(call: Any, size: SizeReader, x: Value) -> Value | None:
    primitive = ops.softmax if call.op.name == "relax.nn.softmax" else ops.log_softmax
    return None if x.dtype == dtypes.FLOAT16 else primitive(x, axis=call.attrs.axis % x.rank)


@reads("nn.layer_norm")
def _read_layer_norm(call: Any, size: SizeReader, x: Value, scale: Value, bias: Value) -> Value | None:
    is_plain = _ints(call.attrs.axes) in ((-1,), (x.rank - 1,)) and call.attrs.center and call.attrs.scale
    return (
        ops.layer_norm(x, scale, bias, epsilon=call.attrs.epsilon) if is_plain and x.dtype != dtypes.FLOAT16 else None
    )


# Products and windows.

WRITERS["matmul"] = lambda node, size, a, b: op.matmul(a, b)


@reads("matmul")
def _read_matmul(call: Any, size: SizeReader, a: Value, b: Value) -> Value | None:
    is_plain = min(a.rank, b.rank) >= 2 and a.dtype == b.dtype != dtypes.FLOAT16 and str(call.ty.dtype) == a.dtype.name
    return ops.MATMUL(a, b) if is_plain else None


def _window_attributes(node: Node, pads: Sequence[Sequence[int]]) -> dict[str, Any]:
    padding = [*(before for before, _ in pads), *(after for _, after in pads)]
    return {"strides": node.params["strides"], "padding": padding, "dilation": node.params["dilations"]}


def _geometry(call: Any, x: Value) -> dict[str, Any] | None:
    """The parameters of a window over [N, C, ...], if that is the call's layout."""
    attrs = call.attrs
    spatial = x.rank - 2
    layout = attrs.layout if "pool" in call.op.name else attrs.data_layout
    if not (layout == attrs.out_layout == "NC" + "DHW"[-spatial:] and str(call.ty.dtype) == x.dtype.name != "float16"):
        return None
    padding = _ints(attrs.padding)
    pads = tuple(zip(padding[:spatial], padding[spatial:], strict=True))
    return {"strides": _ints(attrs.strides), "pads": pads, "dilations": _ints(attrs.dilation)}


@writes("conv")
def _write_conv(node: Node, size: SizeWriter, x: Any, w: Any) -> Any:
    convolve = _function(f"nn.conv{node.output.rank - 2}d")
    return convolve(x, w, groups=node.params["groups"], **_window_attributes(node, node.params["pads"]))


def _transposed_padding(node: Node) -> tuple[list[tuple[int, int]], list[int]] | None:
    """The pads and the output padding, which is how Relax spells a small negative pad at the end."""
    pads = node.params["pads"]
    strides = node.params["strides"]
    if any(before < 0 or -after >= stride for (before, after), stride in zip(pads, strides, strict=True)):
        return None
    if set(node.params["dilations"]) != {1} or node.output.rank > 4:  # TVM cannot compile these
        return None
    return [(before, max(after, 0)) for before, after in pads], [max(-after, 0) for _, after in pads]


@writes("conv_transpose")
def _write_conv_transpose(node: Node, size: SizeWriter, x: Any, w: Any) -> Any:
    pads, extra = _transposed_padding(node) or ([], [])
    convolve = _function(f"nn.conv{node.output.rank - 2}d_transpose")
    return convolve(x, w, groups=node.params["groups"], output_padding=extra, **_window_attributes(node, pads))


@reads(*(f"nn.conv{rank}d{suffix}" for rank in (1, 2, 3) for suffix in ("", "_transpose")))
def _read_conv(call: Any, size: SizeReader, x: Value, w: Value) -> Value | None:
    geometry = _geometry(call, x)
    is_transposed = call.op.name.endswith("transpose")
    if not geometry or call.attrs.kernel_layout != ("IO" if is_transposed else "OI") + "DHW"[2 - x.rank :]:
        return None
    if is_transposed:
        extras = zip(geometry["pads"], _ints(call.attrs.output_padding), strict=True)
        geometry["pads"] = tuple((before, after - extra) for (before, after), extra in extras)
    return (ops.CONV_TRANSPOSE if is_transposed else ops.CONV)(x, w, groups=int(call.attrs.groups), **geometry)


@writes("max_pool", "avg_pool")
def _write_pool(node: Node, size: SizeWriter, x: Any) -> Any:
    pool = _function(f"nn.{node.op.name}{node.output.rank - 2}d")
    counts = node.params.get("count_pads", False)
    return pool(x, node.params["kernel"], count_include_pad=counts, **_window_attributes(node, node.params["pads"]))


@reads(*(f"nn.{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)))
def _read_pool(call: Any, size: SizeReader, x: Value) -> Value | None:
    geometry = _geometry(call, x)
    kernel = _ints(call.attrs.pool_size)
    if not geometry or call.attrs.ceil_mode:
        return None
    if "max" in call.op.name:
        return ops.MAX_POOL(x, kernel=kernel, **geometry)
    return ops.AVG_POOL(x, kernel=kernel, count_pads=bool(call.attrs.count_include_pad), **geometry)
