"""A graph run by onnxruntime one node at a time, so that every value can be seen, made more precise, or disturbed."""

import functools

import numpy as np
import onnx
import onnxruntime

from tests.fuzz.case import declaration, model_of

HALF = np.dtype(np.float64)
"""Holds a float16 value, which is not rounded between nodes. No generated graph has float64s of its own."""

_LONG_SUMS = {
    *("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp", "CumSum"),
    *("MatMul", "Gemm", "Softmax", "LogSoftmax", "LayerNormalization"),
}
"""These run in float64, as do those of `_WITHOUT_FLOAT64`."""


class Rejected(Exception):
    """onnxruntime will not run what should be a valid graph."""


def held(array):
    return array.astype(HALF) if array.dtype == np.float16 else array


def released(array):
    """As it leaves a graph."""
    with np.errstate(over="ignore"):
        return array.astype(np.float16) if array.dtype == HALF else array


def onnxruntime_of(model):
    """A function from feeds to outputs. onnxruntime's optimiser has faults of its own, so it stays out of this."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False  # it would take two sizes of one name for equal
    options.enable_cpu_mem_arena = False
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = _rejecting(onnxruntime.InferenceSession, model, options, ["CPUExecutionProvider"])
    return functools.partial(_rejecting, session.run, None)


def _rejecting(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:  # onnxruntime's errors have no common base
        raise Rejected(str(error)) from None


class Stepper:
    """A scope maps names to arrays, and gains what is computed in it."""

    def outputs(self, graph, scope):
        scope = self.values(graph, scope)
        return [scope[output.name] for output in graph.output]

    def values(self, graph, scope):
        weights = {weight.name: onnx.numpy_helper.to_array(weight) for weight in graph.initializer}
        scope = {name: held(array) for name, array in (scope | weights).items()}
        for node in graph.node:
            self.step(node, scope)
        return scope

    def step(self, node, scope):
        operands = [scope[name] if name else None for name in node.input]
        if control := {"If": self._if, "Loop": self._loop, "Scan": self._scan}.get(node.op_type):
            results = control(scope, *operands, **_attributes(node))
        else:
            results = self.compute(node, operands)
        scope.update(zip(node.output, results, strict=True))

    def compute(self, node, operands):
        floats = {x.dtype for x in operands if is_float(x)}
        working = np.float64 if node.op_type in (*_LONG_SUMS, *_WITHOUT_FLOAT64) else np.float32
        operands = [x.astype(working, copy=False) if is_float(x) else x for x in operands]
        if own := _WITHOUT_FLOAT64.get(node.op_type):
            results = [own(*operands, **_attributes(node))]
        else:
            results = _run_alone(node, operands)
        if node.op_type == "Cast":
            return [held(result) for result in results]
        dtype = HALF if HALF in floats else np.float32
        return [result.astype(dtype, copy=False) if is_float(result) else result for result in results]

    def _call(self, body, scope, arguments):
        return self.outputs(body, scope | {port.name: x for port, x in zip(body.input, arguments, strict=True)})

    def _if(self, scope, condition, *, then_branch, else_branch):
        return self.outputs(then_branch if condition else else_branch, scope)

    def _loop(self, scope, trips, goes_on, *state, body):
        rows = []
        while goes_on and len(rows) < trips:
            goes_on, *results = self._call(body, scope, [np.array(len(rows), np.int64), goes_on, *state])
            rows.append(results[len(state) :])
            state = results[: len(state)]
        return [*state, *map(np.stack, zip(*rows, strict=True))]

    def _scan(self, scope, state, scanned, *, body, scan_input_axes, scan_input_directions, scan_output_axes, **_):
        """With one state, one scanned input and one scan output."""
        rows = []
        for row in np.moveaxis(scanned, scan_input_axes[0], 0)[:: -1 if scan_input_directions[0] else 1]:
            state, result = self._call(body, scope, [state, row])
            rows.append(result)
        return [state, np.stack(rows, scan_output_axes[0])]


def is_float(array):
    return array is not None and array.dtype.kind == "f"


def _attributes(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def _run_alone(node, operands):
    names = ["" if x is None else f"x{position}" for position, x in enumerate(operands)]
    feeds = {name: np.asarray(x, order="C") for name, x in zip(names, operands, strict=True) if name}
    alone = onnx.helper.make_node(node.op_type, names, [f"y{position}" for position in range(len(node.output))])
    alone.attribute.extend(node.attribute)
    inputs = [declaration(name, x.dtype, _dims_to_declare(x)) for name, x in feeds.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in alone.output]
    return _cached_session(model_of(onnx.helper.make_graph([alone], "g", inputs, outputs)).SerializeToString())(feeds)


def _dims_to_declare(x):
    """Runs of different sizes share a session, but onnxruntime wants to know how long a shape is."""
    return x.shape if x.ndim == 1 and x.dtype == np.int64 else [None] * x.ndim


_cached_session = functools.lru_cache(256)(onnxruntime_of)


def _global_average(x):
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


def _group_norm(x, scale, bias, *, num_groups=None, epsilon=1e-5):
    groups = x.reshape(len(x), num_groups or x.shape[1], -1)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + epsilon)
    return (normal.reshape(*x.shape[:2], -1) * scale[:, None] + bias[:, None]).reshape(x.shape)


_WITHOUT_FLOAT64 = {
    "GlobalAveragePool": _global_average,
    "InstanceNormalization": _group_norm,
    "GroupNormalization": _group_norm,
}
"""Long sums that onnxruntime has only in float32."""
