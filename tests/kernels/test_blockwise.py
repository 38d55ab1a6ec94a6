"""Products with weights in quantised blocks, which stay packed."""

import platform
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx.backends.cpu.isa import InstructionSet
from relay_onnx.backends.cpu.microkernels import CodeProducts, Factors, by_shifts
from relay_onnx.building import compile_module
from relay_onnx.targets import parse_target
from tests.support.blocks import ROWS, Blocks, assert_near
from tests.support.checking import assert_same, oracle, parse, random
from tests.support.decoding import BUILT

LAYOUTS = [
    Blocks(bits=4, block=32, depth=96, columns=70),
    Blocks(bits=4, block=128, depth=1700, columns=19, zeros="packed"),
    Blocks(bits=2, block=16, depth=50, columns=130, zeros="packed"),
    Blocks(bits=8, block=64, depth=128, columns=1, zeros="float"),
]


def compiled(model, target="llvm", **options):
    return compile_module(relay_onnx.from_onnx(model, **options)[0], target, {})


@pytest.mark.parametrize("blocks", LAYOUTS, ids=str)
@pytest.mark.parametrize("level", [0, 4])
def test_any_number_of_rows(blocks, level):
    model = relay_onnx.compile(blocks.model(level))
    in_int8 = level == 4 and InstructionSet.of(parse_target("llvm")).code_products() is not None
    for rows in ROWS:
        x = random(rows, blocks.depth)
        assert_near(model.run({"x": x})[0], blocks.product(x, in_int8))


@pytest.mark.parametrize(("target", "rows"), [("llvm", 1), ("llvm", 7), ("llvm -mcpu=x86-64", 9)])
def test_fixed_rows(target, rows):
    if "x86" in target and platform.machine() != "x86_64":
        pytest.skip("the target is x86's")
    blocks = LAYOUTS[0]
    compilation = compiled(blocks.model(4), target, shape={"rows": rows})
    in_int8 = InstructionSet.of(parse_target(target)).code_products() is not None
    x = random(rows, blocks.depth)
    assert_near(relay_onnx.Model(compilation.artifact).run({"x": x})[0], blocks.product(x, in_int8))
    assert compilation.artifact.weights.nbytes < blocks.depth * blocks.columns


@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.parametrize("level", [0, 4])
def test_the_tiles_of_other_cpus(monkeypatch, lanes, level):
    """Their instruction is spelled out, to run anywhere."""
    monkeypatch.setattr(InstructionSet, "of", lambda _: InstructionSet(lanes, 32))
    monkeypatch.setattr(InstructionSet, "code_products", lambda _: CodeProducts(by_shifts(Factors.INT8)))
    blocks = Blocks(bits=4, block=16, depth=48, columns=150, zeros="packed")
    model = relay_onnx.compile(blocks.model(level))
    for rows in (1, 17):
        assert_near(model.run({"x": random(rows, 48)})[0], blocks.product(random(rows, 48), in_int8=level == 4))


def test_rows_that_int8_cannot_hold():
    """The largest codes and numbers would overflow a longer run of int16s."""
    blocks = Blocks(bits=4, block=32, depth=64, columns=16, code=0xFF)
    x = np.ones((5, 64), np.float32) * np.float32([[-1], [0], [1e-42], [1], [1]])
    x[3:, 40] = np.nan, np.inf
    (y,) = relay_onnx.compile(blocks.model(4)).run({"x": x})
    assert_near(y[:3], blocks.product(x[:3]))
    assert not np.isfinite(y[3:]).any()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86's")
@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [("cascadelake", "vpdpbusd"), ("alderlake", "vpdpbusd"), ("x86-64-v4", "vpmaddubsw"), ("haswell", "vpmaddubsw")],
)
def test_each_cpu_gets_its_instruction(cpu, instruction):
    assert instruction in compiled(LAYOUTS[0].model(4), f"llvm -mcpu={cpu}").listing("asm")


@pytest.mark.parametrize(
    ("dtype", "nodes", "axis", "scales"),
    [
        (ml_dtypes.int4, "y = MatMul(x, real)", 0, np.float32),
        (ml_dtypes.uint4, "y = Gemm<transB = 1>(x, real)", 1, np.float16),
        (np.int8, "flipped = Transpose(real) y = MatMul(x, flipped)", 1, np.float32),
    ],
)
def test_blocks_that_are_dequantised_for_a_product_or_a_lookup(dtype, nodes, axis, scales):
    lookup = "z = Gather(real, ids)" if axis else "z = Neg(ids)"
    model = parse(f"""g ({"float" if scales == np.float32 else "float16"}[n, 200] x, int64[3] ids) => (y, z)
        {{ real = DequantizeLinear<axis = {axis}, block_size = 32>(w, scales, zeros) {nodes} {lookup} }}""")
    info = ml_dtypes.iinfo(dtype)
    rng = np.random.default_rng(0)
    weights = {
        name: rng.integers(info.min, info.max + 1, (size, 2048)).astype(dtype)
        for name, size in [("w", 200), ("zeros", 7)]
    }
    weights["scales"] = (random(7, 2048) / info.max).astype(scales)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x.T if axis else x, n) for n, x in weights.items())
    compilation = compiled(model)
    assert compilation.artifact.weights.nbytes < 1.15 * 224 * 2048 * (info.bits + 1.5) / 8

    real = weights["w"].astype(float) - weights["zeros"].astype(float).repeat(32, 0)[:200]
    real *= weights["scales"].repeat(32, 0)[:200]
    x, ids = random(5, 200).astype(scales), np.array([2047, 0, -5])
    y, z = relay_onnx.Model(compilation.artifact).run({"x": x, "ids": ids})
    tolerance = 1e-5 if scales == np.float32 else 1e-3
    assert_same(
        [y, z], [(x @ real).astype(scales), real.T[ids].astype(scales) if axis else -ids], tolerance, 10 * tolerance
    )


def test_an_embedding_shares_its_codes_with_the_output_layer():
    model = replace(BUILT, layers=1, vocabulary=40_000).model()
    compilation = compiled(model)
    assert compilation.artifact.weights.nbytes < 1.1 * model.ByteSize()
    empty = np.zeros((1, 2, 0, 16), np.float32)
    inputs = [np.array([[39_999, 0, 17]]), np.ones((1, 3), np.int64), empty, empty]
    names = [info.name for info in model.graph.input]
    outputs = relay_onnx.Model(compilation.artifact).run(dict(zip(names, inputs, strict=True)))
    assert_same(outputs, oracle(model, inputs), 1e-4, 1e-4)
