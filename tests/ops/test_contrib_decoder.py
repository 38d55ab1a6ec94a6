"""com.microsoft's attentions and rotary embedding for language models, beside onnxruntime."""

import numpy as np
import pytest

from relay_onnx import InputError, UnsupportedError
from tests.support.checking import assert_same, cross_check, interpreter, oracle, parse, random, runner
from tests.support.operands import contrib
from tests.support.releases import needs_new_onnxruntime

ANGLES = np.arange(12, dtype="float32")[:, None] / 3 ** np.arange(8, dtype="float32")
CACHES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
OPERANDS = ["q", "k", "v", "past_k", "past_v", "last", "total", "cos", "sin", "positions", "bias", "sink"]
OPERANDS += ["k_scale", "v_scale", "q_norm", "k_norm", "fresh"]

# New tokens, the room in the past cache, and each sample's tokens after the step.
STEPS = {
    "first prompt": (4, 0, [4, 4]),
    "later prompt": (3, 4, [7]),
    "next token": (1, 5, [6, 6]),
    "uneven samples": (1, 5, [3, 6]),
    "roomy cache": (1, 9, [4, 2]),
    "prompt into a roomy cache": (3, 9, [3, 3]),
}


def step(length, room, ends, features=16, dtype="float32"):
    batch = len(ends)
    inputs = {"q": random(batch, length, 4 * features, dtype=dtype)}
    inputs |= {name: random(batch, length, 2 * features, dtype=dtype, seed=seed) for seed, name in enumerate("kv")}
    inputs |= {f"past_{x}": random(batch, 2, room, features, dtype=dtype, seed=seed) for seed, x in enumerate("kv")}
    return inputs | {"last": np.array(ends, "int32") - 1, "total": np.array(max(ends), "int32")}


def grouped(inputs, attributes=""):
    operands = ", ".join(name if name in inputs else '""' for name in OPERANDS).rstrip('", ')
    node = f"y, keys, values = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2{attributes}>({operands})"
    return contrib(node, "y, keys, values", inputs)


def agrees(model, dataset):
    assert_same(interpreter(model)(dataset), oracle(model, dataset), atol=1e-5)


@pytest.mark.parametrize("sizes", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize(
    "attributes",
    [
        "",
        ", do_rotary=1, scale=0.3",
        pytest.param(", do_rotary=1, rotary_interleaved=1, local_window_size=2", marks=needs_new_onnxruntime),
        ", softcap=1.5, smooth_softmax=1",
        pytest.param(", causal=0", marks=needs_new_onnxruntime),
    ],
)
def test_grouped_attention_at_each_kind_of_step(sizes, attributes):
    agrees(*grouped(step(*sizes, features=32) | CACHES, attributes))


@pytest.mark.parametrize("sizes", STEPS.values(), ids=STEPS)
def test_grouped_attention_with_positions_a_bias_and_sinks(sizes):
    length, _, ends = sizes
    positions = np.random.default_rng(0).integers(0, 8, (len(ends), length))
    more = {"positions": positions, "bias": random(1, 4, length, max(ends)), "sink": random(4)}
    agrees(*grouped(step(*sizes) | CACHES | more, ", do_rotary=1, softcap=2.0"))


@pytest.mark.parametrize("sizes", STEPS.values(), ids=STEPS)
def test_packed_queries_keys_and_values(sizes):
    inputs = step(*sizes)
    packed = np.concatenate([inputs.pop(name) for name in "qkv"], 2)
    agrees(*grouped({"q": packed} | inputs | CACHES, ", do_rotary=1"))


@needs_new_onnxruntime
@pytest.mark.parametrize("attributes", ["", ", softcap=2.0, smooth_softmax=1"])
def test_a_padded_prompt_with_the_rows_of_its_padding(attributes):
    agrees(*grouped(step(6, 0, [2, 6]) | CACHES, f", do_rotary=1{attributes}"))


@needs_new_onnxruntime
def test_a_window_that_holds_only_padding_gives_zeros():
    """onnxruntime's kernels differ there, and its usual one does this."""
    model, dataset = grouped(step(4, 0, [2, 4]) | CACHES, ", do_rotary=1, local_window_size=1")
    expected = oracle(model, dataset)
    expected[0][0, 2:] = 0
    assert_same(interpreter(model)(dataset), expected, atol=1e-5)


@needs_new_onnxruntime
@pytest.mark.parametrize("sizes", [(1, 6, [6]), (3, 6, [6]), (4, 4, [2, 4]), (1, 8, [3, 5]), (3, 8, [5])])
def test_a_layer_that_reads_the_cache_of_another(sizes):
    inputs = step(*sizes)
    empty = {name: inputs[name][:, :0] for name in "kv"}
    agrees(*grouped(inputs | empty | CACHES, ", do_rotary=1, local_window_size=3"))


@needs_new_onnxruntime
def test_a_padded_chunk_of_a_later_prompt():
    inputs = step(3, 8, [5, 4]) | CACHES | {"total": np.array(8, "int32"), "fresh": np.array([3, 1], "int32")}
    model, dataset = grouped(inputs, ", do_rotary=1")

    def specified(y, keys, values):
        return [y[0], y[1, :1], keys[0, :, :5], keys[1, :, :4], values[0, :, :5], values[1, :, :4]]

    assert_same(specified(*interpreter(model)(dataset)), specified(*oracle(model, dataset)), atol=1e-5)


def test_grouped_attention_in_float16():
    cross_check(*grouped(step(*STEPS["uneven samples"], dtype="float16")), rtol=2e-3, atol=2e-3)


OPEN = """g (float[n, t, 64] q, float[n, t, 32] k, float[n, t, 32] v, float[n, 2, p, d] past_k,
    float[n, 2, p, d] past_v, int32[n] last, int32 total, float[12, 8] cos, float[12, 8] sin) => (y, keys, values) {
    y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>
        (q, k, v, past_k, past_v, last, total, cos, sin) }"""


def test_one_library_serves_every_step():
    datasets = [list((step(*sizes) | CACHES).values()) for sizes in STEPS.values()]
    cross_check(parse(OPEN, com_microsoft=1), *datasets, atol=1e-5)


def test_lengths_that_do_not_fit_are_errors():
    run = runner(parse(OPEN, com_microsoft=1))
    for inputs, words in [
        (step(1, 2, [6]), "more past tokens than the 2"),
        (step(1, 12, [13]), "outside the 12 of the rotary cache"),
        (step(1, 5, [6]) | {"total": np.array(4, "int32")}, "below the total_sequence_length of"),
    ]:
        with pytest.raises(InputError, match=words):
            run(list((inputs | CACHES).values()))


@pytest.mark.parametrize("attribute", ['k_quant_type="PER_TENSOR"', "qk_output=1", "sliding_window_cache=1"])
def test_options_that_are_left_out_are_refused_by_name(attribute):
    with pytest.raises(UnsupportedError, match=attribute.partition("=")[0]):
        interpreter(grouped(step(1, 5, [6]), f", {attribute}")[0])


def test_rotary_embedding():
    nodes = """
        a = ms.RotaryEmbedding(x, positions, cos, sin)
        b = ms.RotaryEmbedding<interleaved=1, scale=2.0>(x, first, cos, sin)
        c = ms.RotaryEmbedding<num_heads=2, rotary_embedding_dim=16>(x, positions, cos, sin)
        d = ms.RotaryEmbedding(heads, positions, cos, sin)
        e = ms.RotaryEmbedding(heads, first, cos, sin)"""
    inputs = {"x": random(2, 3, 48), "heads": random(2, 4, 3, 16)}
    inputs |= {"positions": np.array([[0, 5, 11], [3, 3, 1]]), "first": np.array([7])}
    cross_check(*contrib(nodes, "a, b, c, d, e", inputs, CACHES), atol=1e-5)


def test_multi_head_attention():
    nodes = """
        a = ms.MultiHeadAttention<num_heads=2>(q, k, v, bias)
        b = ms.MultiHeadAttention<num_heads=2, scale=0.5>(q, k, v, "", mask, extra)
        c = ms.MultiHeadAttention<num_heads=2, mask_filter_value=-1.0>(q, k, v, "", lengths)
        d = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(q, q, q)
        e = ms.MultiHeadAttention<num_heads=2>(q, past_k, past_v, even_bias)
        f, keys, values, scores = ms.MultiHeadAttention<num_heads=2, unidirectional=1>
            (q, q, q, even_bias, "", "", past_k, past_v)"""
    inputs = {"q": random(2, 3, 8), "k": random(2, 5, 8), "v": random(2, 5, 12), "extra": random(1, 2, 3, 5)}
    inputs |= {"mask": np.array([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]], "int32"), "lengths": np.array([2, 5], "int32")}
    inputs |= {"past_k": random(2, 2, 4, 4), "past_v": random(2, 2, 4, 4, seed=1)}
    weights = {"bias": random(28), "even_bias": random(24)}
    cross_check(*contrib(nodes, "a, b, c, d, e, f, keys, values, float[2, 2, 3, 7] scores", inputs, weights), atol=1e-5)


@pytest.mark.parametrize(("queries", "keys"), [(1, 4), (2, 4), (4, 2)])
def test_one_way_attention_to_another_number_of_keys(queries, keys):
    node = "y = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, k)"
    agrees(*contrib(node, "y", {"q": random(2, queries, 8), "k": random(2, keys, 8, seed=1)}))


def test_packed_multi_head_attention_is_refused():
    model, _ = contrib("y = ms.MultiHeadAttention<num_heads=2>(qkv)", "y", {"qkv": random(1, 3, 2, 3, 4)})
    with pytest.raises(UnsupportedError, match="packed"):
        interpreter(model)
