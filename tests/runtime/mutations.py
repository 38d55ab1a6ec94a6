"""Damages valid models at random. Each must then give a result or a relay_onnx.Error, and nothing else.

python -m tests.runtime.mutations FIRST_SEED COUNT COMPILED
"""

import contextlib
import random
import resource
import sys
import warnings

import numpy as np
import onnx

import relay_onnx
from relay_onnx.importer import import_model
from relay_onnx.seeding import seeded_inputs
from tests.support.checking import parse

MODELS = [
    """g (float[n, 2, 5, 5] x) => (float[n, 2] y)
       <float[2, 1, 2, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}, int64[2] axes = {2, 3},
        int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
        p = Pad<mode = "reflect">(x, pads)
        c = Conv<group = 2, strides = [1, 2], dilations = [2, 1], pads = [0, 1, 0, 1]>(p, w)
        m = MaxPool<kernel_shape = [2, 2], strides = [2, 1]>(c)
        r = ReduceMean<keepdims = 0>(m, axes)
        y = Softmax<axis = 1>(r)
    }""",
    """g (int64[n] ids, float[3, 4] table) => (float[?, ?] y, int64[?, ?] where)
       <int64[2] shape = {-1, 2}, int64[1] one = {1}, int64[1] nine = {9}, int64[2] repeats = {1, 2}> {
        rows = Gather<axis = 0>(table, ids)
        pairs = Reshape(rows, shape)
        tail = Slice(pairs, one, nine)
        flipped = Transpose<perm = [1, 0]>(tail)
        square = MatMul(flipped, tail)
        best, at = TopK<axis = -1>(square, one)
        both = Concat<axis = 1>(best, square)
        y = Tile(both, repeats)
        where = NonZero(ids)
    }""",
    """g (float[2] x, bool flag) => (float[2] last, int32[3, 2] rows) <int64 trips = {3}> {
        last, rows = Loop<body = body (int64 i, bool going, float[2] state) => (bool on, float[2] next, int32[2] row) {
            on = Identity(going)
            next = If<then_branch = a () => (float[2] up) { up = local.Scale<by = 2.0>(state) },
                      else_branch = b () => (float[2] down) { down = Sub(state, x) }>(flag)
            row = Cast<to = 6>(next)
        }>(trips, flag, x)
    }
    <domain: "local", opset_import: ["" : 21]>
    Scale <by> (v) => (scaled) { k = Constant<value_float: float = @by>() scaled = Mul(v, k) }""",
]
NUMBERS = [-(2**63), -100, -2, -1, 0, 1, 2, 3, 4, 7, 9, 16, 100, 2**31 - 1, 2**40, 2**63 - 1]
OPERATORS = ["Add", "Div", "Expand", "Flatten", "Gemm", "GatherElements", "If", "Range", "Resize", "Split", "Squeeze"]
LONGEST_RUN = 1000
"""A model may rightly take for ever, so one with a larger constant than this is compiled but not run."""


def fields(message):
    """Every field that is set in a message or within it, with the message that has it."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for child in value if hasattr(value, "__len__") else [value]:
                yield from fields(child)


def mutant(seed):
    """The bytes of a damaged model."""
    rng = random.Random(seed)
    model = parse(MODELS[seed % len(MODELS)], local=1)
    if rng.random() < 0.25:
        data = bytearray(model.SerializeToString())
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        return bytes(data)
    for _ in range(rng.randint(1, 2)):
        places = list(fields(model))
        message, field = rng.choice(places)
        names = [name for node, other in places if other.name == "output" for name in node.output if type(name) is str]
        value = getattr(message, field.name)
        is_list = not isinstance(value, str | bytes) and hasattr(value, "__len__")
        position = rng.randrange(len(value)) if is_list else None
        old = value[position] if is_list else value
        choices = {int: NUMBERS, float: [0, -1, np.nan, np.inf], bytes: [b"", b"?"], str: ["", "x", *names]}
        new = rng.choice(OPERATORS if field.name == "op_type" else choices.get(type(old), [None]))
        with contextlib.suppress(ValueError):  # the number does not fit the field
            if new is None or rng.random() < 0.15:
                value.pop(position) if is_list else message.ClearField(field.name)
            elif is_list:
                value[position : position + rng.choice([1, 1, 1, 0])] = [new]
            else:
                setattr(message, field.name, new)
    return model.SerializeToString()


def may_run(data):
    found = fields(onnx.ModelProto.FromString(data))
    values = [getattr(message, field.name) for message, field in found if field.cpp_type == field.CPPTYPE_INT64]
    has_endless_loop = b"Loop" in data and data.count(b"trips") < 2
    return not has_endless_loop and all(np.max(value, initial=0) <= LONGEST_RUN for value in values)


def main(first_seed, count, compiled):
    """Import `count` mutants, and compile and run the first few of those that import."""
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_AS, (2**34, 2**34))
    for seed in range(first_seed, first_seed + count):
        print(seed, end=" ", flush=True)
        data, outcome = mutant(seed), "refused"
        with contextlib.suppress(relay_onnx.Error):
            import_model(data)
            outcome = "imported"
            if compiled > 0:
                compiled -= 1
                model = relay_onnx.compile(data)
                if may_run(data):
                    model.run(seeded_inputs(model.inputs, {"n": 2}))
                    outcome = "ran"
        print(outcome)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
