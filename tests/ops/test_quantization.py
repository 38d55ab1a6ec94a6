import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relay_onnx import InputError, ModelError
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, oracle, parse, random, runner
from tests.support.operands import around, whole_range
from tests.support.releases import IS_OLD_ONNXRUNTIME

BYTES = st.sampled_from(["uint8", "int8"])
AWKWARD = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 0.25, 0.75, -0.25, -0.75, 1.25, -0.0, 63.75], "float32")


def scales(*shape, seed=0):
    return np.asarray(np.abs(random(*shape, seed=seed)) / 50 + 0.01, "float32")


def check_both_ways(nodes, outputs, inputs, parameters, **options):
    """With the parameters as constants, and as inputs."""
    cross_check(around(nodes, outputs, inputs, parameters, **options), list(inputs.values()))
    cross_check(around(nodes, outputs, inputs | parameters, **options), list((inputs | parameters).values()))


def test_quantize_rounds_ties_to_even_and_saturates():
    nodes = """
        a = QuantizeLinear(x, s)  b = QuantizeLinear(x, s, z)  c = QuantizeLinear<axis=-1>(x, vs, vz)
        d = QuantizeLinear<output_dtype=5>(x, s)  e = QuantizeLinear<axis=0>(x, rs, rz)"""
    parameters = {"s": np.array(0.5, "float32"), "z": np.array(3, "int8"), "vs": scales(4), "vz": whole_range(4)}
    parameters |= {"rs": scales(3), "rz": whole_range(3, dtype="uint16")}
    check_both_ways(nodes, "a, b, c, d, e", {"x": AWKWARD.reshape(3, 4)}, parameters)


def test_dequantize():
    nodes = """
        a = DequantizeLinear(x, s)  b = DequantizeLinear(x, vs, vz)  c = DequantizeLinear<axis=0>(bias, vs)
        d = DequantizeLinear(short, s, sz)"""
    inputs = {"x": whole_range(2, 3, 2), "bias": whole_range(3, dtype="int32"), "short": whole_range(5, dtype="int16")}
    parameters = {"s": scales(1), "vs": scales(3), "vz": whole_range(3), "sz": np.array([-30000], "int16")}
    check_both_ways(nodes, "a, b, c, d", inputs, parameters)


def test_opset_10_with_open_dims():
    model = parse(
        """g (float[n, m] x) => (q, y) <float s = {0.02}, uint8 z = {101}> {
            q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)
        }""",
        opset=10,
    )
    cross_check(model, [random(3, 5)], [random(0, 2)])


def test_blocks_may_be_partial_and_of_open_number():
    model = parse("""g (float[n, m] x, float[n, k] s, int8[n, k] z) => (q, y, narrow) {
        q = QuantizeLinear<block_size=3>(x, s, z)  y = DequantizeLinear<block_size=3, axis=-1>(q, s, z)
        nibbles = QuantizeLinear<block_size=3, output_dtype=22>(x, s)
        narrow = DequantizeLinear<block_size=3>(nibbles, s)
    }""")
    datasets = [[random(2, m) / 8, scales(2, k), whole_range(2, k, dtype="int8")] for m, k in [(7, 3), (6, 2)]]
    cross_check(model, *datasets)
    with pytest.raises(InputError, match="the scales and the blocks"):
        interpreter(model)([random(2, 10), *datasets[0][1:]])


def test_narrow_targets():
    nodes = """
        a = QuantizeLinear<output_dtype=17>(x, s)  b = QuantizeLinear<output_dtype=19, saturate=0>(x, s)
        c = QuantizeLinear<output_dtype=23>(x, s)  d = QuantizeLinear<output_dtype=26>(x, s)
        e = DequantizeLinear<output_dtype=16>(a, s)"""
    x = np.array([0.3, -1.3, 1e6, -2.5], "float32")
    expected = [
        np.array([0.625, -2.5, 448, -5], "float8_e4m3fn"),
        np.array([0.625, -2.5, np.inf, -5], "float8_e5m2"),
        np.array([0.5, -3, 6, -4], "float4_e2m1fn"),
        np.array([1, -2, 1, -2], "int2"),
        np.array([0.3125, -1.25, 224, -2.5], "bfloat16"),
    ]
    cross_check(around(nodes, "a, b, c, d, e", {"x": x}, {"s": np.float32(0.5)}, opset=25), [x], expected=[expected])


@pytest.mark.parametrize(
    ("opset", "attributes", "expected"), [(21, "", 3003), (23, "", 3002), (23, "<precision=1>", 3003)]
)
def test_division_is_in_the_scales_type_from_opset_23(opset, attributes, expected):
    x, constants = np.array([901.0], "float16"), {"s": np.float16(0.3), "z": np.int16(0)}
    model = around(f"y = QuantizeLinear{attributes}(x, s, z)", "y", {"x": x}, constants, opset)
    (y,) = interpreter(model)([x])
    assert y.tolist() == [expected]


def test_dynamic_quantize():
    model = parse("g (float[n] x) => (y, s, z) { y, s, z = DynamicQuantizeLinear(x) }")
    cross_check(model, [random(40)], [np.abs(random(9))], [-np.abs(random(9))], [np.zeros(3, "float32")], [random(0)])


def test_matmul_integer():
    nodes = "p = MatMulInteger(a, b)  q = MatMulInteger(a, b, az, bz)  r = MatMulInteger(a, c, az, cz)"
    parameters = {"b": whole_range(40, 5), "c": whole_range(2, 40, 3), "az": whole_range()}
    parameters |= {"bz": whole_range(5), "cz": whole_range(2, 1, 3)}
    check_both_ways(nodes, "p, q, r", {"a": whole_range(2, 3, 40)}, parameters)


def test_matmul_integer_with_a_zero_point_for_each_row():
    """onnxruntime refuses these."""
    a, b, az = whole_range(3, 3), whole_range(3, 2, dtype="int8"), whole_range(3)
    model = around("y = MatMulInteger(a, b, az)  v = MatMulInteger(az, b)", "y, v", {"a": a, "b": b, "az": az})
    cross_check(model, [a, b, az], expected=[[(a.astype("int32") - az[:, None]) @ b, az.astype("int32") @ b]])


def test_qlinear_matmul():
    parameters = {"as": scales(), "az": whole_range(), "b": whole_range(9, 4), "bs": scales(4), "bz": whole_range(4)}
    parameters |= {"ys": np.array(0.2, "float32"), "yz": np.array(120, "uint8")}
    check_both_ways("y = QLinearMatMul(a, as, az, b, bs, bz, ys, yz)", "y", {"a": whole_range(2, 3, 9)}, parameters)


def test_qlinear_matmul_of_float8():
    a, b = np.array([[1, -2.5]], "float8_e4m3fn"), np.array([[4, 400], [0.5, -400]], "float8_e4m3fn")
    constants = {"s": np.float16(2), "z": np.zeros((), a.dtype)}
    model = around("y = QLinearMatMul(a, s, z, b, s, z, s, z)", "y", {"a": a, "b": b}, constants)
    cross_check(model, [a, b], expected=[[np.array([[5.5, 448]], a.dtype)]])


def test_conv_integer_pads_with_the_zero_point():
    nodes = """a = ConvInteger<pads=[1, 0, 2, 1], group=2>(x, w, xz, wz)
        b = ConvInteger<auto_pad="SAME_LOWER", strides=[2, 2], group=2>(x, w)"""
    parameters = {"w": whole_range(4, 2, 3, 2), "xz": np.array(77, "uint8"), "wz": np.array(130, "uint8")}
    check_both_ways(nodes, "a, b", {"x": whole_range(2, 4, 5, 6)}, parameters)


def test_conv_integer_with_a_zero_point_for_each_filter():
    x, w, wz = whole_range(1, 2, 4, dtype="int8"), whole_range(3, 2, 1, dtype="int8"), whole_range(3, dtype="int8")
    model = around('y = ConvInteger(x, w, "", wz)', "y", {"x": x}, {"w": w, "wz": wz})
    cross_check(model, [x], expected=[[(w[..., 0].astype("int32") - wz[:, None]) @ x]])


def test_qlinear_conv_with_a_scale_for_each_filter_and_uneven_pads():
    parameters = {"xs": scales(), "xz": np.array(40, "uint8"), "w": random(3, 2, 2, 2, dtype="int8"), "ws": scales(3)}
    parameters |= {"wz": np.zeros(3, "int8"), "ys": scales(seed=1), "yz": np.array(90, "uint8")}
    parameters |= {"b": np.array([170, -600, 0], "int32")}
    node = "y = QLinearConv<pads=[1, 0, 0, 1]>(x, xs, xz, w, ws, wz, ys, yz, b)"
    check_both_ways(node, "y", {"x": whole_range(1, 2, 4, 4)}, parameters)


def test_eight_bit_weights_stay_quantised():
    constants = {"w": whole_range(4, 3, dtype="int8"), "s": scales(3)}
    model = around("real = DequantizeLinear(w, s)  y = MatMul(x, real)", "y", {"x": random(2, 4)}, constants)
    assert [node.op.name for node in import_model(model).graph.nodes] == ["dequantize", "matmul"]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("QuantizeLinear(x, three)", "cannot broadcast"),
        ("QuantizeLinear(x, x)", "without a block_size"),
        ("QuantizeLinear<block_size=2>(x, x)", "the scales and the blocks"),
        ("QuantizeLinear<output_dtype=3>(x, one, zero)", "a zero point must be int8"),
        ("QuantizeLinear<output_dtype=6>(x, one)", "cannot quantise to int32"),
    ],
)
def test_malformed_nodes(node, message):
    constants = {"one": scales(), "three": scales(3), "zero": np.uint8(0)}
    with pytest.raises(ModelError, match=message):
        runner(around(f"y = {node}", "y", {"x": random(2, 4)}, constants))


def check_interpreted(data, nodes, outputs, operands, opset=21):
    """Each operand but the first is a constant or an input, as drawn."""
    frozen = {name: array for name, array in list(operands.items())[1:] if data.draw(st.booleans())}
    inputs = {name: array for name, array in operands.items() if name not in frozen}
    model, arrays = around(nodes, outputs, inputs, frozen, opset), list(inputs.values())
    assert_same(interpreter(model)(arrays), oracle(model, arrays), rtol=0, atol=0)


@settings(derandomize=True, max_examples=120, deadline=None)
@given(st.data(), st.lists(st.integers(0, 5), max_size=4), st.sampled_from(["uint8", "int8", "uint16", "int16"]))
def test_round_trips_match_onnxruntime(data, shape, dtype):
    seed = data.draw(st.integers(0, 999))
    kind = data.draw(st.sampled_from(["tensor", "axis", "block"] if len(shape) > 1 and all(shape) else ["tensor"]))
    attributes, granularity = "", []
    if kind != "tensor":
        axis, block = data.draw(st.integers(-len(shape), len(shape) - 1)), data.draw(st.integers(2, 4))
        attributes, granularity = f"<axis={axis}>", [shape[axis]]
        if kind == "block" and np.prod(shape) > block:
            attributes, granularity = f"<axis={axis}, block_size={block}>", list(shape)
            granularity[axis] = -(-shape[axis] // block)
    x = random(*shape, seed=seed)
    if not (IS_OLD_ONNXRUNTIME and "block_size" in attributes):  # its blocks overflow instead of saturating
        x = np.where(random(*shape, seed=seed + 1) > 1, np.resize(np.roll(AWKWARD, seed), shape), x)
    operands = {"x": x, "s": scales(*granularity, seed=seed), "z": whole_range(*granularity, dtype=dtype, seed=seed)}
    check_interpreted(
        data, f"q = QuantizeLinear{attributes}(x, s, z) y = DequantizeLinear{attributes}(q, s, z)", "q, y", operands
    )


def product_operands(data, x_shape, w_shape, channels):
    """The weights stay within 7 bits, beyond which onnxruntime's sums saturate on some processors."""
    seed, dtype = data.draw(st.integers(0, 999)), data.draw(BYTES)
    granularity = data.draw(st.sampled_from([[], [channels]]))
    return {
        "x": whole_range(*x_shape, dtype=dtype, seed=seed),
        "xs": scales(seed=seed),
        "xz": whole_range(dtype=dtype, seed=seed + 1),
        "w": whole_range(*w_shape, dtype="int8", seed=seed) // 2,
        "ws": scales(*granularity, seed=seed + 1),
        "wz": np.full(granularity, seed % 5, "int8"),
        "ys": np.asarray(scales(seed=seed + 2) * np.float32(4)),
        "yz": whole_range(dtype=dtype, seed=seed + 2),
    }


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.data(), st.lists(st.integers(1, 3), max_size=2), *[st.integers(1, 9)] * 3)
def test_matrix_products_match_onnxruntime(data, batch, rows, depth, columns):
    operands = product_operands(data, [*batch, rows, depth], [depth, columns], columns)
    nodes = "y = QLinearMatMul(x, xs, xz, w, ws, wz, ys, yz)  total = MatMulInteger(x, w, xz, wz)"
    check_interpreted(data, nodes, "y, total", operands)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.data(), *[st.integers(1, 3)] * 4)
def test_convolutions_match_onnxruntime(data, rank, groups, depth, filters):
    def ints(low, high, count=rank):
        return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    operands = product_operands(
        data, [2, groups * depth, *ints(5, 7)], [groups * filters, depth, *ints(1, 3)], groups * filters
    )
    operands["b"] = whole_range(groups * filters, dtype="int16").astype("int32") // 8
    attributes = f"group={groups}, strides={ints(1, 3)}, dilations={ints(1, 2)}, pads={ints(0, 2, 2 * rank)}"
    check_interpreted(data, f"y = QLinearConv<{attributes}>(x, xs, xz, w, ws, wz, ys, yz, b)", "y", operands)
