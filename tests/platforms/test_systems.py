"""Libraries for other C libraries, architectures and operating systems."""

import functools
import re
import struct

import numpy as np
import onnx
import pytest

import relay_onnx
from benchmarks.applications import SHIPPED
from benchmarks.models import model_path, sample_inputs
from relay_onnx.codegen import artifact
from relay_onnx.codegen.toolchain import find_compiler
from relay_onnx.runtime.library import Library
from relay_onnx.runtime.model import executable_of
from relay_onnx.testing.comparison import assert_same, relative_error
from relay_onnx.testing.oracle import OnnxRuntime
from tests.platforms.browser import in_chromium
from tests.platforms.elsewhere import HERE, STRICT, bundled, driver_for, in_node, in_program, run
from tests.support.checking import parse
from tests.support.deployed import assert_runs_dense, dense, python, tool

MUSL = "portable -mtriple=x86_64-linux-musl"
OLD_GLIBC = "portable -mtriple=x86_64-linux-gnu.2.17"
WINDOWS = "portable -mtriple=x86_64-windows-gnu"


def under(*emulator):
    return lambda library: in_program(library, *map(tool, emulator[:1]), *emulator[1:], driver_for(library))


PLACES = {
    "musl": (MUSL, under("/lib/ld-musl-x86_64.so.1")),
    "glibc 2.17": (OLD_GLIBC, under()),
    "Nehalem": ("portable", under("qemu-x86_64", "-cpu", "Nehalem")),
    "Haswell": ("portable", under("qemu-x86_64", "-cpu", "Haswell")),
    "aarch64": ("portable -mtriple=aarch64-linux-gnu", under("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")),
    "Wine": (WINDOWS, under("wine")),
    "Node": ("wasm32", in_node),
    "Chromium": ("wasm32", in_chromium),
}


@functools.cache
def dense_for(target):
    return relay_onnx.compile(dense(), target)


@pytest.mark.parametrize("place", PLACES)
def test_a_small_model(tmp_path, place):
    target, start = PLACES[place]
    assert_runs_dense(start(bundled(dense_for(target), tmp_path / "a földer")), 300)


@pytest.mark.parametrize("place", ["musl", "Wine", "Node"])
def test_what_the_code_needs_of_each_c_library(tmp_path, place):
    """LLVM adds calls of its own: for a sine with a cosine, a power of two, and narrowing."""
    names = ["Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Log", "Round"]
    nodes = [f"{name}_x = {name}(x)" for name in names]
    outputs = [f"float[n] {name}_x" for name in (*names, "both", "power", "rest")]
    model = parse(f"""g (float[n] x, int32[n] k, double[n] d) => ({", ".join(outputs)}, double[n] wide, float16[n] half)
        <float two = {{2}}> {{
            {" ".join(nodes)}
            s = Sin(x) c = Cos(x) both_x = Add(s, c)
            exponent = Cast<to = 1>(k) power_x = Pow(two, exponent)
            rest_x = Mod<fmod = 1>(x, two)
            sd = Sin(d) cd = Cos(d) wide = Add(sd, cd)
            half = Cast<to = 10>(d)
        }}""")
    x = np.float32([-5000, -9, -1, -0.5, 0, 0.3, 1, 2.5, 70, np.inf, np.nan])
    feeds = {"x": x, "k": np.arange(-5, 6, dtype="i4"), "d": x.astype("f8")}
    target, start = PLACES[place]
    baseline = target.replace("portable", "llvm")
    actual = start(bundled(relay_onnx.compile(model, baseline), tmp_path)).run(feeds)
    assert_same(actual, OnnxRuntime(model).run(feeds), 1e-5, 1e-6)


@functools.cache
def compiled_for(path, target):
    return relay_onnx.compile(path, target)


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", ["mobilenetv2", "silero"])
def test_real_models(tmp_path, name, place):
    target, start = PLACES[place]
    path, cases = (
        (SHIPPED[name].path(), SHIPPED[name].inputs()) if name in SHIPPED else (model_path(name), [sample_inputs(name)])
    )
    model = start(bundled(compiled_for(path, target), tmp_path))
    for feeds in cases:
        assert max(map(relative_error, model.run(feeds), OnnxRuntime(path).run(feeds))) < 1e-4


@pytest.mark.parametrize("place", ["musl", "Wine", "Node"])
def test_the_example_with_weights_in_a_file(tmp_path, monkeypatch, place):
    monkeypatch.setattr(artifact, "MAX_EMBEDDED_BYTES", 1000)
    folder = tmp_path / "a földer"
    bundled(dense_for(PLACES[place][0]), folder)
    assert any(folder.glob("*.weights"))
    run("make", "-C", folder, STRICT)
    command = [tool("wine"), folder / "example.exe"] if place == "Wine" else [folder / "example"]
    assert "y: float32[300, 96] = 0.0203" in run(*command, "n=300", cwd=tmp_path)


@pytest.mark.parametrize(("target", "emulator"), [(MUSL, []), (WINDOWS, ["wine"])], ids=["musl", "Wine"])
def test_a_static_archive(tmp_path, target, emulator):
    model = dense_for(target)
    model.export(tmp_path / "libdense.a")
    compiler = find_compiler(executable_of(model).target).command
    sources = [HERE / "driver.c", "libdense.a", "-I.", "-DCREATE=relay_onnx_create_dense"]
    run(*compiler, "-O1", *sources, "-o", "driver.exe", cwd=tmp_path)
    assert_runs_dense(in_program(tmp_path / "libdense.a", *map(tool, emulator), "./driver.exe"), 300)


def test_a_library_for_an_old_glibc_has_no_newer_symbol(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { noise = RandomUniformLike(x) z = Pow(x, noise) y = Log(z) }")
    library = bundled(relay_onnx.compile(model, OLD_GLIBC), tmp_path)
    run("make", "-C", tmp_path)
    for binary in (library, tmp_path / "example"):
        needed = [
            line
            for line in run(tool("readelf"), "-W", "--dyn-syms", binary).splitlines()
            if "GLOBAL DEFAULT  UND" in line
        ]
        assert max(int(re.search(r"@GLIBC_2\.(\d+)", line)[1]) for line in needed) <= 17
    loaded = relay_onnx.load(library)
    first, second = (loaded.run({"x": np.float32([2, 3])})[0] for _ in range(2))
    assert (first != second).all()


@pytest.mark.parametrize(("architecture", "cpu_type"), [("aarch64", 0x100000C), ("x86_64", 0x1000007)])
def test_the_structure_of_a_library_for_macos(tmp_path, architecture, cpu_type):
    dylib, segment, needed_library, signature = 6, 0x19, 0xC, 0x1D
    library = bundled(dense_for(f"portable -mtriple={architecture}-apple-macos"), tmp_path)
    image = library.read_bytes()
    magic, found_cpu, _, kind, count = struct.unpack_from("<5I", image)
    assert (library.name, magic, found_cpu, kind) == ("model.dylib", 0xFEEDFACF, cpu_type, dylib)
    commands = []
    for _ in range(count):
        start = 32 + sum(len(contents) for _, contents in commands)
        command, size = struct.unpack_from("<2I", image, start)
        commands.append((command, image[start : start + size]))
    assert [c[24:].rstrip(b"\0") for kind, c in commands if kind == needed_library] == [b"/usr/lib/libSystem.B.dylib"]
    assert any(kind == segment and b"__weights" in c for kind, c in commands)
    assert architecture == "x86_64" or signature in dict(commands)  # Arm's macOS loads nothing unsigned
    assert b"\0_relay_onnx_entry\0" in image
    Library(library).verify()
    run("make", "-C", tmp_path, STRICT)


@pytest.mark.parametrize(("target", "message"), [(MUSL, "linux-musl"), (WINDOWS, "windows"), ("wasm32", "in Node")])
def test_python_refuses_what_is_for_another_system(tmp_path, target, message):
    with pytest.raises(relay_onnx.LibraryError, match=message):
        relay_onnx.load(bundled(dense_for(target), tmp_path))
    with pytest.raises(relay_onnx.LibraryError, match=message):
        assert_runs_dense(dense_for(target))


def test_zig_serves_where_there_is_no_c_compiler(tmp_path):
    onnx.save(dense(), tmp_path / "dense.onnx")
    code = "import os, relay_onnx; os.environ['PATH'] = ''; relay_onnx.compile('dense.onnx').export('dense.so')"
    python(code, cwd=tmp_path)
    assert_runs_dense(relay_onnx.load(tmp_path / "dense.so"), 300)
