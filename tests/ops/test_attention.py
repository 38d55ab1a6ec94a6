import numpy as np
import pytest

from relay_onnx import InputError, ModelError
from relay_onnx.importer import import_model
from relay_onnx.testing.oracle import by_name, run_reference
from tests.support.checking import assert_same, cross_check, interpreter, random
from tests.support.graphs import graph
from tests.support.releases import IS_OLD_ONNXRUNTIME

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
QKV = "float[n,4,l,8] q, float[n,2,m,8] k, float[n,2,m,6] v"


def qkv(n, queries, keys):
    return [random(n, 4, queries, 8), random(n, 2, keys, 8), random(n, 2, keys, 6)]


def check_with_reference(model, *datasets):
    """For the recent additions to the specification, which onnxruntime follows only in part."""
    cross_check(model, *datasets, expected=[run_reference(model, by_name(model, data)) for data in datasets], **CLOSE)


def test_masks_and_shared_heads():
    nodes = """
        plain = Attention(q, k, v)
        causal = Attention<is_causal=1, scale=0.2>(q, k, v)
        chosen = Attention(q, k, v, flags)
        capped = Attention<softcap=1.5, softmax_precision=1>(q, k, v, bias)"""
    model = graph(f"{QKV}, bool[l,m] flags, float[n,1,l,m] bias", nodes, opset=23)

    def data(n, queries, keys):
        flags = random(queries, keys, dtype="bool") | (np.arange(keys) == 0)
        return [*qkv(n, queries, keys), flags, random(n, 1, queries, keys)]

    datasets = [data(2, 3, 5), data(1, 4, 4)]
    expected = None
    if IS_OLD_ONNXRUNTIME:  # it disagrees with the specification on softcap with a bias
        expected = [run_reference(model, by_name(model, inputs)) for inputs in datasets]
    cross_check(model, *datasets, expected=expected, **CLOSE)


def test_packed_heads_with_a_cache():
    nodes = 'y, keys, values = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, v, "", past_k, past_v)'
    inputs = "float[2,l,16] q, float[2,l,8] k, float[2,l,6] v, float[2,2,p,4] past_k, float[2,2,p,3] past_v"

    def data(new, past):
        return [random(2, new, 16), random(2, new, 8), random(2, new, 6), random(2, 2, past, 4), random(2, 2, past, 3)]

    cross_check(graph(inputs, nodes, opset=23), data(3, 0), data(1, 3), data(2, 5), **CLOSE)


def test_each_stage_of_the_scores_and_queries_that_see_nothing():
    nodes = "\n".join(
        f'y{mode}, "", "", scores{mode} = Attention<qk_matmul_output_mode={mode}, softcap=2.0>(q, k, v, flags)'
        for mode in range(1, 4)
    )
    nodes += 'y, "", "", scores = Attention(q, k, v, flags)'
    flags = np.array([[1, 0, 1], [0, 0, 0]], bool)
    model = graph(f"{QKV}, bool[2,3] flags", nodes, opset=24)
    check_with_reference(model, [*qkv(1, 2, 3), flags], [*qkv(2, 2, 5), flags])
    assert not interpreter(model)([*qkv(1, 2, 3), flags])[0][:, :, 1].any()


def test_windows_and_padded_keys():
    nodes = """
        padded = Attention(q, k, v, "", "", "", lengths)
        causal = Attention<is_causal=1>(q, k, v, "", "", "", lengths)
        both_ways = Attention<left_window_size=1, right_window_size=2>(q, k, v)
        behind = Attention<left_window_size=1, is_causal=1>(q, k, v, "", "", "", lengths)"""
    model = graph(f"{QKV}, int64[n] lengths", nodes, opset=25)
    check_with_reference(model, [*qkv(2, 3, 6), np.array([2, 5])], [*qkv(1, 5, 2), np.array([2])])
    with pytest.raises(InputError, match="nonpad_kv_seqlen"):
        interpreter(model)([*qkv(1, 1, 2), np.array([3])])


def test_plain_attention_is_a_softmax_between_two_products():
    model = graph("float[1,2,l,4] q", "y = Attention(q, q, q)", opset=23)
    assert [node.op.name for node in import_model(model).graph.nodes] == [
        "transpose",
        "matmul",
        "mul",
        "softmax",
        "matmul",
    ]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Attention(packed, packed, packed)", "unstated number of heads"),
        ("Attention<q_num_heads=3, kv_num_heads=2>(packed, packed, packed)", "inner dims|shared among"),
        ('Attention(heads, heads, heads, "", heads)', "together"),
        ("Attention(heads, heads, heads, packed)", "attn_mask"),
        ("RotaryEmbedding(heads, packed, packed)", "last dim of a cache"),
        ("LinearAttention<q_num_heads=2, kv_num_heads=2>(packed, packed, packed)", "needs decay"),
    ],
)
def test_malformed(node, message):
    with pytest.raises(ModelError, match=message):
        import_model(graph("float[1,2,6] packed, float[1,2,3,4] heads", f"y = {node}", opset=27))


def test_flex_attention():
    nodes = """
        plain = ai.onnx.preview.FlexAttention(q, k, v)
        modified = ai.onnx.preview.FlexAttention<
            scale=0.3,
            score_mod=cap (float[a,b,c,d] s) => (float[a,b,c,d] t) { t = Tanh(s) },
            prob_mod=square (float[a,b,c,d] p) => (float[a,b,c,d] r) { r = Mul(p, p) }
        >(q, k, v)"""
    check_with_reference(graph(QKV, nodes, opset=26, ai_onnx_preview=1), qkv(2, 3, 5), qkv(1, 2, 2))


def test_rotary_embedding():
    nodes = """
        halves = RotaryEmbedding(x, cos, sin, positions)
        woven = RotaryEmbedding<interleaved=1>(x, cos, sin, positions)
        partial = RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(packed, own_cos, own_sin)"""
    inputs = """float[2,3,l,6] x, float[9,3] cos, float[9,3] sin, int64[2,l] positions,
        float[2,l,12] packed, float[2,l,2] own_cos, float[2,l,2] own_sin"""

    def data(length):
        tables = [random(9, 3), random(9, 3, seed=1), random(2, length, dtype="uint8").astype("int64")]
        return [
            random(2, 3, length, 6),
            *tables,
            random(2, length, 12),
            random(2, length, 2),
            random(2, length, 2, seed=1),
        ]

    cross_check(graph(inputs, nodes, opset=23), data(4), data(1), **CLOSE)


def test_linear_attention():
    nodes = """
        a, a_state = LinearAttention<q_num_heads=4, kv_num_heads=2, update_rule="linear", scale=0.5>(q, k, v)
        b, b_state = LinearAttention<q_num_heads=4, kv_num_heads=2, update_rule="gated">(q, k, v, past, k)
        c, c_state = LinearAttention<q_num_heads=2, kv_num_heads=2, update_rule="delta">(k, k, v, past, "", shared)
        d, d_state, each = LinearAttention<q_num_heads=1, kv_num_heads=1, v_num_heads=2>(k, k, v, "", rates, rates)"""
    inputs = (
        "float[2,t,12] q, float[2,t,6] k, float[2,t,4] v, float[2,2,3,2] past, float[2,t,1] shared, float[2,t,2] rates"
    )

    def data(t):
        return [
            random(2, t, 12),
            random(2, t, 6) / 2,
            random(2, t, 4),
            random(2, 2, 3, 2),
            random(2, t, 1),
            random(2, t, 2) / 2,
        ]

    check_with_reference(graph(inputs, nodes, opset=29), data(4), data(1), data(0))


def test_linear_attention_keeps_a_float32_state_beside_half_activations():
    nodes = 'y, state = LinearAttention<q_num_heads=1, kv_num_heads=1, update_rule="linear">(x, x, x, past)'
    model = graph("float16[1,2,1] x, float[1,1,1,1] past", nodes, opset=27)
    actual = interpreter(model)([np.float16([[[1], [2]]]), np.float32([[[[4096]]]])])
    assert_same(actual, [np.float16([[[4097], [8202]]]), np.float32([[[[4101]]]])])


def test_gated_linear_units():
    nodes = 'a = SwiGLU(x, y)  b = SwiGLU<alpha=0.5>(x, y)  c = GeGLU(x, y)  d = GeGLU<approximate="tanh">(x, y)'
    model = graph("float[n,5] x, float[n,5] y", nodes, opset=29)
    check_with_reference(model, [3 * random(4, 5), random(4, 5, seed=1)], [random(1, 5), random(1, 5, seed=1)])
