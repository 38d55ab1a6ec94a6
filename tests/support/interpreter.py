"""Runs a core graph with the primitives' own NumPy evaluation: the meaning that every emitter must match."""

import numpy as np

from relay_onnx.core import dims, ops
from relay_onnx.core.primitive import folding_everything, known, tracing
from relay_onnx.core.rewrite import decompose
from relay_onnx.errors import InputError


def interpret(graph, arrays):
    return _run(decompose(graph, keeps=lambda node: False), arrays, {}, {})


def _bind(values, arrays, env, sizes):
    for value, array in zip(values, arrays, strict=True):
        array = np.asarray(array)
        for dim, size in zip(value.shape, array.shape, strict=True):
            if symbol := dims.as_symbol(dim):
                sizes.setdefault(symbol, size)
        expected = _concrete(value.shape, sizes)
        assert (array.shape, array.dtype) == (expected, value.dtype), f"{value} is {array.dtype}{array.shape}"
        env[value] = array


def _concrete(param, sizes):
    if isinstance(param, tuple):
        return tuple(_concrete(item, sizes) for item in param)
    return dims.substitute(param, sizes) if isinstance(param, dims.Expr) else param


def _run(graph, arrays, env, sizes):
    env, sizes = dict(env), dict(sizes)

    def read(value):
        if value.dims is not None:
            return np.array(_concrete(tuple(value.dims.flat), sizes), value.dtype).reshape(value.shape)
        return env[value] if value.const is None else value.const

    _bind(graph.inputs, arrays, env, sizes)
    for node in graph.nodes:
        inputs = [read(value) for value in node.inputs]
        params = {name: _concrete(param, sizes) for name, param in node.params.items()}
        results = []
        if node.op is ops.CHECK:
            if not inputs[0].all():
                raise InputError("".join(map(str, _concrete(ops.located_message(node), sizes))))
        elif node.op is ops.BIND_DIM:
            sizes[dims.as_symbol(node.params["dim"])] = int(inputs[0])
        elif node.op is ops.COND:
            results = _run(params["then" if inputs[0] else "otherwise"], [], env, sizes)
        elif node.op is ops.WHILE:
            results = inputs
            while results[0]:
                results = _run(params["body"], results, env, sizes)
        elif node.op is ops.ALLOCATE:
            results = [np.zeros(params["shape"], params["dtype"])]
        elif node.op is ops.WRITE_ROW:
            results = [inputs[0].copy()]
            results[0][inputs[1]] = inputs[2]
        elif node.op is ops.ENTROPY:
            results = [np.random.default_rng().integers(2**63, dtype=np.uint64)]
        elif node.op is ops.TAKE and inputs[0].size == 0:
            results = [np.zeros(_concrete(node.output.shape, sizes), node.output.dtype)]
        else:
            with tracing(), folding_everything():
                results = [node.op(*(known(array, array.dtype) for array in inputs), **params).const]
        _bind(node.outputs, results, env, sizes)
    return [read(value) for value in graph.outputs]
