"""The C interface, on this machine and on aarch64 under qemu."""

import re
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from relay_onnx.cli import main
from relay_onnx.codegen import artifact
from relay_onnx.runtime import header
from relay_onnx.runtime.library import Library
from relay_onnx.runtime.platforms import host_platform
from tests.support.blocks import Blocks
from tests.support.checking import interpreter, oracle, parse, random
from tests.support.deployed import LOG, LOOKUP, WEIGHTS, dense, lacking

SANITIZED = "CFLAGS=-O0 -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
AARCH64 = "llvm -mtriple=aarch64-linux-gnu"


def make_bundle(model, folder, *options):
    onnx.save(model, folder / "model.onnx")
    assert main(["compile", str(folder / "model.onnx"), "--bundle", str(folder / "made"), *map(str, options)]) == 0
    return (folder / "made").rename(folder / "moved here")


def run(*command):
    result = subprocess.run(command, env={}, capture_output=True, text=True, timeout=240, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def generated(*shape):
    """The floats that example.c feeds."""
    return (np.arange(np.prod(shape)) * 7 % 17 / 8 - 1).astype(np.float32).reshape(shape)


def assert_prints(printed, labels, expected):
    for line, label, array in zip(printed.splitlines(), labels, expected, strict=True):
        shown, values = line.split(" = ")
        assert shown == f"{label}: {array.dtype.name}{list(array.shape)}"
        np.testing.assert_allclose(np.array(values.removesuffix(" ...").split(), float), array.flat[:8], 1e-5, 1e-5)


def convolution():
    model = parse("""g (float[1, 3, 9, 9] x) => (float[1, 20, 7, 7] y, int64[1, 1, 7, 7] best)
                     { y = Conv(x, w) best = ArgMax<axis = 1>(y) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(random(20, 3, 3, 3), "w"))
    model.graph.output[1].name = model.graph.node[1].output[0] = 'é"*/%n\x1b'
    return model


def test_the_example_of_a_static_model_runs_with_an_empty_environment(tmp_path):
    folder = make_bundle(convolution(), tmp_path)
    run(shutil.which("make"), "-C", folder)
    assert_prints(run(folder / "example"), ["y", 'é"*/%n\\x1b'], oracle(convolution(), [generated(1, 3, 9, 9)]))
    for binary in ("example", "model.so"):
        needed = re.findall(r"NEEDED.*\[(\w+)", run(shutil.which("readelf"), "-d", folder / binary))
        assert set(needed) <= {"libc", "libm", "libdl", "libpthread", "ld"}


def test_the_example_picks_valid_sizes_and_ports_may_be_untied_and_squeezed(tmp_path):
    model = parse("""g (float[n, 1, t] x, float[n] other) => (float[] y, float[n] z)
        <float[2, 1, 5] w = {1,2,3,4,5,5,4,3,2,1}> {
        features = Conv<strides = [5]>(x, w)
        y = Squeeze(features)
        z = Neg(other)
    }""")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = 't"\\??/é'
    folder = make_bundle(model, tmp_path)
    run(shutil.which("make"), "-C", folder, SANITIZED)
    assert_prints(run(folder / "example"), "yz", oracle(model, [generated(1, 1, 5), generated(1)]))
    assert_prints(run(folder / "example", "n=3"), "yz", oracle(model, [generated(3, 1, 5), generated(3)]))


def test_a_dynamic_model_and_the_whole_interface_under_sanitizers(tmp_path, monkeypatch):
    monkeypatch.setattr(artifact, "MAX_EMBEDDED_BYTES", 1000)
    folder = make_bundle(dense(), tmp_path)
    run(shutil.which("make"), "-C", folder, SANITIZED)
    for rows in (1, 300):
        expected = oracle(dense(), [generated(rows, 64), generated(rows, 1)])
        assert_prints(run(folder / "example", f"n={rows}"), ["y"], expected)
    for setting in ("m=2", "n=two", "n=-1"):
        refusal = subprocess.run([folder / "example", setting], capture_output=True, text=True, check=False)
        assert refusal.returncode == 2 and f"'{setting}' is not DIM=SIZE" in refusal.stderr

    onnx.save(LOOKUP, tmp_path / "lookup.onnx")
    assert main(["compile", str(tmp_path / "lookup.onnx"), "-o", str(tmp_path / "lookup.so")]) == 0
    image = (tmp_path / "lookup.so").read_bytes()
    features = " ".join(Library(tmp_path / "lookup.so").description.cpu.features).encode()
    refused = {
        "truncated or damaged": image[:-100],
        "not a compiled model": LOOKUP.SerializeToString(),
        "did not make": Path(np.random.mtrand.__file__).read_bytes(),
        "format version 3": image.replace(header.MAGIC + b"\2", header.MAGIC + b"\3"),
        "this machine lacks: Z": image.replace(features, b"Z" + features[1:]),
    }
    for position, contents in enumerate(refused.values()):
        (tmp_path / f"{position}.so").write_bytes(contents)
    shutil.copy(Path(__file__).with_name("interface.c"), folder / "example.c")
    run(shutil.which("make"), "-BC", folder, SANITIZED)
    said = run(folder / "example", tmp_path / "lookup.so", *(tmp_path / f"{k}.so" for k in range(len(refused))))
    faults = ["out of range", "the dim 'n' is 3 in the input 'x', but 2", "must have rank 1", "has 8 bytes", "NULL"]
    for line, message in zip(said.splitlines(), [*faults, *refused], strict=True):
        assert message in line


def test_states_under_sanitizers(tmp_path):
    """The library's own runtime is compiled with them too."""
    compiler = "cc -fsanitize=address,undefined -fno-sanitize-recover=all -Wall -Wextra -Werror"
    folder = make_bundle(LOG, tmp_path, "--state", "auto", "--cc", compiler)
    run(shutil.which("make"), "-C", folder, SANITIZED)
    assert run(folder / "example", "new=2").startswith("y: float32[2] =")
    shutil.copy(Path(__file__).with_name("state.c"), folder / "example.c")
    run(shutil.which("make"), "-BC", folder, SANITIZED)
    faults = ["out of range", "another model", "relay_onnx_run_with_state", "must have size 2", "no such position"]
    for line, message in zip(run(folder / "example", folder / "model.so").splitlines(), faults, strict=True):
        assert message in line


def test_a_bundle_overwrites_no_files_but_its_own(tmp_path, capsys):
    (tmp_path / "Makefile").write_text("mine")
    assert main(["compile", "model.onnx", "--bundle", str(tmp_path)]) == 2
    assert "would overwrite" in capsys.readouterr().err and (tmp_path / "Makefile").read_text() == "mine"


def test_bundling_again_replaces_the_model_and_keeps_an_edited_example(tmp_path):
    folder = make_bundle(dense(), tmp_path).rename(tmp_path / "made")
    (folder / "example.c").write_text("mine")
    folder = make_bundle(parse("g (float[2] new) => (float[2] y) { y = Neg(new) }"), tmp_path)
    assert (folder / "example.c").read_text() == "mine"
    assert Library(folder / "model.so").description.signature.inputs[0].name == "new"


@pytest.fixture
def qemu():
    if host_platform().architecture == "aarch64":
        pytest.skip("this machine is aarch64 itself")
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        lacking("needs gcc-aarch64-linux-gnu and qemu-user")
    return shutil.which("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"


def test_bfloat16_products_on_aarch64(tmp_path, qemu):
    model = dense(weights=rounded_to_bfloat16(WEIGHTS))
    folder = make_bundle(model, tmp_path, "--target", f"{AARCH64} -mattr=+neon,+bf16", "--precision", "bfloat16")
    run(shutil.which("make"), "-C", folder, "CFLAGS=-O0")
    expected = oracle(model, [rounded_to_bfloat16(generated(70, 64)), generated(70, 1)])
    assert_prints(run(*qemu, folder / "example", "n=70"), ["y"], expected)
    assert "bfdot" in run(shutil.which("aarch64-linux-gnu-objdump"), "-d", folder / "model.so")


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_blocks_with_dotprod(tmp_path, qemu, bits):
    blocks = Blocks(bits, block=32, depth=96, columns=4, zeros="packed")
    folder = make_bundle(blocks.model(level=4), tmp_path, "--target", f"{AARCH64} -mattr=+neon,+dotprod")
    run(shutil.which("make"), "-C", folder, "CFLAGS=-O0")
    for rows in (1, 9):
        expected = blocks.product(generated(rows, 96), in_int8=True).astype(np.float32)
        assert_prints(run(*qemu, folder / "example", f"rows={rows}"), ["y"], [expected])
    assert "sdot" in run(shutil.which("aarch64-linux-gnu-objdump"), "-d", folder / "model.so")


def integer_products():
    """Each output is a checksum in which every element counts by its place, since the example prints only a few."""
    products = {
        "unsigned": "MatMulInteger(u, signed_rows, u_zero)",
        "signed": "MatMulInteger(s, unsigned_rows, s_zero, u_zero)",
        "unsigned_image": "ConvInteger<pads = [1, 1, 1, 1]>(u, filters, u_zero)",
        "signed_image": "ConvInteger<pads = [1, 0, 1, 2]>(s, filters, s_zero)",
    }
    nodes = "".join(
        f"""{y}_all = {node} {y}_flat = Reshape({y}_all, all) {y}_wide = Cast<to = 7>({y}_flat)
        {y}_sums = CumSum({y}_wide, at) {y} = ReduceSum({y}_sums) """
        for y, node in products.items()
    )
    model = parse(f"""g (float[1, 6, 3, 21] x) => ({", ".join(f"int64[1] {y}" for y in products)})
        <float step = {{0.006}}, uint8 u_zero = {{140}}, int8 s_zero = {{-9}}, int64[1] all = {{-1}}, int64 at = {{0}}>
        {{ u = QuantizeLinear(x, step, u_zero) s = QuantizeLinear(x, step, s_zero) {nodes} }}""")
    codes = np.random.default_rng(0).integers(0, 256, (21, 54), np.uint8)
    weights = {"unsigned_rows": codes, "signed_rows": codes.view(np.int8)}
    weights["filters"] = codes.view(np.int8).reshape(21, 6, 3, 3)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


@pytest.mark.parametrize(
    ("target", "cpus", "instruction"),
    [
        ("portable -mtriple=aarch64-linux-gnu", ["cortex-a72", "neoverse-n1"], "\tsdot"),
        (f"{AARCH64} -mattr=+neon,+dotprod,+i8mm", ["max"], "\tusdot"),
    ],
)
def test_8_bit_products_on_aarch64_are_exact(tmp_path, qemu, target, cpus, instruction):
    model = integer_products()
    folder = make_bundle(model, tmp_path, "--target", target)
    run(shutil.which("make"), "-C", folder, "CFLAGS=-O0")
    expected = [int(x[0]) for x in interpreter(model)([generated(1, 6, 3, 21)])]
    for cpu in cpus:
        printed = run(*qemu, "-cpu", cpu, folder / "example")
        assert [int(line.split(" = ")[1]) for line in printed.splitlines()] == expected
    assert instruction in run(shutil.which("aarch64-linux-gnu-objdump"), "-d", folder / "model.so")


def rounded_to_bfloat16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def test_a_bundle_for_aarch64(tmp_path, qemu):
    model = convolution()
    rest = dense()
    for group in ("input", "output", "node", "initializer"):
        getattr(model.graph, group).extend(getattr(onnx.compose.add_prefix(rest, "dense_").graph, group))
    folder = make_bundle(model, tmp_path, "--target", AARCH64, "--wheels", tmp_path)
    run(shutil.which("make"), "-C", folder, "CFLAGS=-O0")
    printed = run(*qemu, folder / "example", "n=70")
    expected = oracle(model, [generated(1, 3, 9, 9), generated(70, 64), generated(70, 1)])
    assert_prints(printed, ["y", 'é"*/%n\\x1b', "dense_y"], expected)
    listing = run(shutil.which("aarch64-linux-gnu-objdump"), "-d", folder / "model.so")
    assert any("fmla" in line and ".4s" in line for line in listing.splitlines())
