import platform
from unittest import mock

import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx.backends.cpu.isa import CpuCode, InstructionSet
from relay_onnx.building import compile_module
from relay_onnx.targets import parse_target
from tests.support.checking import assert_same, interpreter, parse, runner


def extremes(shape, dtype):
    """Mostly the ends of the range, where the byte instructions of AVX2 would saturate."""
    info = np.iinfo(dtype)
    return np.random.default_rng(shape).choice([info.min, info.max, info.max, 3], shape).astype(dtype)


def product(left, right, zero):
    model = parse(f"""g({left}[13,70] x, {left} z) => (int32[13,45] y) <{right} wz = {{{zero}}}>
        {{ y = MatMulInteger(x, w, z, wz) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(extremes((70, 45), right), "w"))
    return model, [extremes((13, 70), left), np.array(5, left)]


OPERANDS = [("uint8", "int8", 0), ("int8", "int8", -9), ("uint8", "uint8", 7)]


@pytest.fixture(params=["this-cpu", "portable", "vnni"])
def groups(request, monkeypatch):
    """How many integers each multiply-add of a build takes. VNNI's instruction is spelled out, to run anywhere."""
    machines = {"portable": InstructionSet(4, 32), "vnni": InstructionSet(16, 32, features=frozenset({"avx512vnni"}))}
    multiply_add, seen = CpuCode.multiply_add, set()

    def watched(code, *terms):
        seen.add(terms[-1].per_word)
        with mock.patch.object(code, "isa", InstructionSet(16, 32) if request.param == "vnni" else code.isa):
            return multiply_add(code, *terms)

    monkeypatch.setattr(CpuCode, "multiply_add", watched)
    if request.param in machines:
        monkeypatch.setattr(InstructionSet, "of", lambda _: machines[request.param])
    has_vnni = bool(InstructionSet.of(parse_target("llvm")).byte_factors())
    return lambda vnni, otherwise: seen == (vnni if has_vnni else otherwise)


def with_weights(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


@pytest.mark.parametrize("operands", OPERANDS)
def test_products_are_exact(operands, groups):
    model, inputs = product(*operands)
    assert_same(runner(model)(inputs), interpreter(model)(inputs))
    assert groups(vnni={4}, otherwise={2})


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_convolutions_are_exact_and_pad_with_the_zero_point(dtype, groups):
    text = f"""g({dtype}[1,6,7,9] x, {dtype} z) => (int32[?,?,?,?] a, int32[?,?,?,?] b, int32[?,?,?,?] c)
        <{dtype} fixed = {{100}}> {{
        a = ConvInteger<group=2, pads=[1,0,1,2]>(x, grouped, z)
        b = ConvInteger<strides=[2,1], pads=[1,1,1,1]>(x, full, fixed)
        c = ConvInteger<group=6, pads=[1,1,1,1]>(x, depthwise, z) }}"""
    shapes = {"grouped": (22, 3, 3, 2), "full": (5, 6, 3, 3), "depthwise": (6, 1, 3, 3)}
    model = with_weights(text, **{name: extremes(shape, "int8") for name, shape in shapes.items()})
    inputs = [extremes((1, 6, 7, 9), dtype), np.array(-56).astype(dtype)]
    assert_same(runner(model)(inputs), interpreter(model)(inputs))
    assert groups(vnni={4}, otherwise={2})


def test_products_of_dequantised_operands_are_done_in_integers_with_vnni(groups):
    text = """g(uint8[2,6,5,5] x) => (float[?,?,?,?] a, float[?,?] b) <float s = {0.02}, uint8 z = {77}> {
        real = DequantizeLinear(x, s, z)
        filters = DequantizeLinear<axis=0>(w, scales) a = Conv<pads=[1,1,1,1]>(real, filters)
        flat = Flatten(real) rows = DequantizeLinear<axis=0>(v, scales) b = Gemm<transB=1>(flat, rows) }"""
    scales = np.linspace(0.01, 0.02, 9, dtype=np.float32)
    model = with_weights(text, w=extremes((9, 6, 3, 3), "int8"), v=extremes((9, 150), "int8"), scales=scales)
    inputs = [extremes((2, 6, 5, 5), "uint8")]
    assert_same(runner(model)(inputs), interpreter(model)(inputs), atol=1e-4)
    assert groups(vnni={4}, otherwise={1})


def test_scales_along_the_depth_keep_a_product_in_floats(groups):
    text = """g(uint8[13,70] x) => (float[?,?] y) <float s = {0.02}> {
        a = DequantizeLinear(x, s) b = DequantizeLinear<axis=0>(w, scales) y = MatMul(a, b) }"""
    model = with_weights(text, w=extremes((70, 9), "int8"), scales=np.linspace(0.01, 0.02, 70, dtype=np.float32))
    inputs = [extremes((13, 70), "uint8")]
    assert_same(runner(model)(inputs), interpreter(model)(inputs), atol=1e-4)
    assert groups(vnni={1}, otherwise={1})


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86's")
@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [("cascadelake", "vpdpbusd"), ("alderlake", "vpdpbusd"), ("x86-64-v4", "vpmaddwd"), ("x86-64", "pmaddwd")],
)
def test_each_cpu_gets_its_instruction(cpu, instruction):
    compilation = compile_module(relay_onnx.from_onnx(product(*OPERANDS[0])[0])[0], f"llvm -mcpu={cpu}", {})
    assert instruction in compilation.listing("asm")
