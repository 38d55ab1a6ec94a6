import platform
from unittest import mock

import numpy as np
import onnx
import pytest

pytest.importorskip("tvm.tirx")

import relay_onnx
from relay_onnx.kernels.cpu.machine import CpuCode, Machine
from relay_onnx.relax.build import compile_module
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


@pytest.mark.parametrize("operands", OPERANDS)
@pytest.mark.parametrize("machine", [None, Machine(4, 32)], ids=["this-cpu", "portable"])
def test_products_are_exact(operands, machine):
    model, inputs = product(*operands)
    with mock.patch.object(Machine, "of", (lambda _: machine) if machine else Machine.of):
        assert_same(runner(model)(inputs), interpreter(model)(inputs))


@pytest.mark.parametrize("operands", OPERANDS)
def test_the_layout_for_vnni_is_exact_with_its_instruction_spelled_out(operands):
    model, inputs = product(*operands)
    multiply_add, groups = CpuCode.multiply_add, set()

    def spelled_out(code, *terms):
        groups.add(terms[-1])
        with mock.patch.object(code, "machine", Machine(16, 32)):
            return multiply_add(code, *terms)

    with (
        mock.patch.object(Machine, "of", lambda _: Machine(16, 32, quad_product="any")),
        mock.patch.object(CpuCode, "multiply_add", spelled_out),
    ):
        assert_same(runner(model)(inputs), interpreter(model)(inputs))
    assert groups == {4}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86's")
@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [("cascadelake", "vpdpbusd"), ("alderlake", "vpdpbusd"), ("x86-64-v4", "vpmaddwd"), ("x86-64", "pmaddwd")],
)
def test_each_cpu_gets_its_instruction(cpu, instruction):
    artifact, _ = compile_module(relay_onnx.from_onnx(product(*OPERANDS[0])[0])[0], f"llvm -mcpu={cpu}", {})
    assert instruction in artifact.module.imports[0].inspect_source("s")


def test_a_grouped_convolution_with_odd_channels():
    model = parse("""g(uint8[1,6,7,9] x) => (int32[?,?,?,?] y) <uint8 z = {200}>
        { y = ConvInteger<group=2, pads=[1,0,1,2]>(x, w, z) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(extremes((22, 3, 3, 2), "int8"), "w"))
    inputs = [extremes((1, 6, 7, 9), "uint8")]
    assert_same(runner(model)(inputs), interpreter(model)(inputs))
