"""Pack, Unpack and DequantizePacked."""

import itertools

import numpy as np
import pytest

from relay_onnx import InputError, ModelError, UnsupportedError
from tests.support.checking import assert_same, cross_check, interpreter, oracle, parse
from tests.support.operands import around, whole_range
from tests.support.releases import require_opset

require_opset(29)

# The elements and the bytes in a block.
FORMATS = {
    "q1_0": (128, 18), "q2_0": (64, 18), "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24),
    "q8_0": (32, 34), "q8_1": (32, 36), "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176),
    "q6_k": (256, 210), "q8_k": (256, 292), "iq4_nl": (32, 18), "iq4_xs": (256, 136), "tq1_0": (256, 54),
    "tq2_0": (256, 66), "mxfp4": (32, 17), "nvfp4": (64, 36),
}  # fmt: skip


def round_trip(attributes, word, axis=-1):
    text = f"""g (uint8[n, m] x, int64 count) => (packed, y) {{
        packed = Pack<{attributes}, axis={axis}, output_type={word}>(x)
        y = Unpack<{attributes}, axis={axis}>(packed, count)
    }}"""
    return parse(text, opset=29)


@pytest.mark.parametrize(("attributes", "word", "axis"), [("bits=3", 2, -1), ("radix=5, group_size=3", 12, 0)])
def test_packing_with_open_dims(attributes, word, axis):
    datasets = [[whole_range(*shape) % 5, np.array(shape[axis])] for shape in [(17, 11), (1, 8), (0, 0)]]
    cross_check(round_trip(attributes, word, axis), *datasets)


def test_every_width_and_the_largest_groups():
    spellings = {f"bits={bits}": 2**bits for bits in range(1, 9)}
    spellings |= {f"radix={radix}, group_size={size}": radix for radix, size in [(3, 5), (3, 39), (2, 62), (256, 7)]}
    for (attributes, radix), word in itertools.product(spellings.items(), [2, 12]):
        model, inputs = (
            round_trip(attributes, word),
            [(whole_range(2, 83) % np.int64(radix)).astype("uint8"), np.array(83)],
        )
        assert_same(interpreter(model)(inputs), [oracle(model, inputs)[0], inputs[0]])


@pytest.mark.parametrize("attributes", ["bits=9", "radix=3", "bits=2, radix=3, group_size=5", "radix=2, group_size=63"])
def test_bad_groupings(attributes):
    with pytest.raises(ModelError, match="give either bits"):
        interpreter(round_trip(attributes, 2))


def test_a_count_that_the_words_do_not_hold():
    with pytest.raises(InputError, match="the words given and needed"):
        interpreter(round_trip("bits=4", 2))([np.zeros((1, 4), "uint8"), np.array(9)])


def dequantizing(names, blocks, attributes=""):
    payloads = {name: whole_range(blocks * FORMATS[name][1]) for name in names}
    nodes = [
        f'y{name} = DequantizePacked<format="gguf:{name}", shape=[{blocks}, {FORMATS[name][0]}]{attributes}>({name})'
        for name in names
    ]
    return around(" ".join(nodes), ", ".join(f"y{name}" for name in names), payloads, opset=29), list(payloads.values())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_decodes_arbitrary_bytes_exactly(name):
    model, payloads = dequantizing([name], 1500 if name.endswith("fp4") else 20)
    assert_same(interpreter(model)(payloads), oracle(model, payloads), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_formats_compile():
    cross_check(*dequantizing(["q4_0", "q5_1", "q4_k", "q8_k", "tq1_0", "mxfp4"], 2, ", output_dtype=11"))


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ('format="gguf:iq2_xxs", shape=[256]', UnsupportedError, "'gguf:iq2_xxs' is not supported"),
        ('format="gguf:q4_0", shape=[2, 16]', ModelError, "whole blocks of 32"),
        ('format="gguf:q4_0", shape=[64]', ModelError, "are 18 and 36"),
    ],
)
def test_payloads_that_cannot_be_decoded(attributes, error, message):
    with pytest.raises(error, match=message):
        interpreter(parse(f"g (uint8[18] x) => (y) {{ y = DequantizePacked<{attributes}>(x) }}", opset=29))
