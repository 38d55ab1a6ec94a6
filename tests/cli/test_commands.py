"""compile, run and inspect."""

import hashlib
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx.cli import terminal
from relay_onnx.runtime.installed import installed_dialect
from tests.support.checking import parse
from tests.support.deployed import assert_runs_dense, dense_case, python


def test_help_imports_nothing_heavy():
    said = python("""
        import sys
        from relay_onnx.cli import COMMANDS, main

        for command in [[], *([name] for name in COMMANDS)]:
            try:
                main([*command, "--help"])
            except SystemExit as stop:
                assert stop.code == 0
        assert not {"tvm", "tvm_ffi", "onnx", "numpy", "rich"} & set(sys.modules)
        """)
    assert "--bundle DIR" in said and "--per-node" in said


def test_compile_fixes_shapes_and_freezes_inputs(cli, model):
    inputs, expected = dense_case(3)
    np.save("bias.npy", inputs.pop("bias"))
    assert cli("compile", model, "--shape", "x:3x64", "--constant", "bias=bias.npy").startswith("Wrote dense.so (")
    loaded = relay_onnx.load("dense.so")
    assert [(port.name, port.shape) for port in loaded.inputs] == [("x", (3, 64))]
    np.testing.assert_allclose(loaded.run(inputs)[0], expected, 1e-5, 1e-5)


def test_compile_leaves_other_dims_open(library):
    assert_runs_dense(relay_onnx.load(library))


def test_compile_emits_text(cli, model):
    assert "float32[7, 96] = matmul(%x" in cli("compile", model, "--emit", "core", "--shape", "n=7")
    cli("compile", model, "--emit", "module", "-o", "module.txt")
    assert {"relax": "R.matmul", "relay": "nn.dense"}[installed_dialect()] in Path("module.txt").read_text()
    assert "@T.prim_func" in cli("compile", model, "--emit", "tir", "--shape", "n=7")
    assert "fmla" in cli(
        "compile", model, "--emit", "asm", "--shape", "n=7", "--target", "llvm -mtriple=aarch64-linux-gnu"
    )
    assert "only for the target cuda" in cli("compile", model, "--emit", "cuda", "--target", "llvm", status=2)
    assert not list(Path().glob("*.so"))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="it needs nvcc")
def test_compile_emits_cuda_source(cli, model):
    assert "__global__" in cli("compile", model, "--emit", "cuda")


@pytest.mark.parametrize(
    "files",
    [["all.npz"], ["ordered.npz"], ["a.npy", "b.npy"], ["bias=b.npy", "a.npy"], ["bias.npy", "x.npy"], ["set"],
     ["set/input_0.pb", "bias=k=1.npy"], ["set/input_1.pb", "set/input_0.pb"]],
)  # fmt: skip
def test_run_reads_inputs_from_files(cli, library, files):
    inputs, expected = dense_case(3)
    np.savez("all.npz", **dict(reversed(inputs.items())))
    np.savez("ordered.npz", *inputs.values())
    for name, array in zip(["a", "b", "x", "bias", "k=1"], [*inputs.values()] * 2 + [inputs["bias"]], strict=True):
        np.save(f"{name}.npy", array)
    Path("set").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(inputs["x"]), "set/input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(inputs["bias"], "bias"), "set/input_1.pb")
    said = cli("run", library, "--input", *files, "-o", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"], expected, 1e-5, 1e-5)
    shown, values = said.removesuffix(" ...\n").split(" = ")
    assert shown == "y: float32[3, 96]"
    np.testing.assert_allclose(np.array(values.split(), float), expected[0, :8], 1e-5, 1e-5)


def test_run_generates_seeded_inputs(cli, library):
    first = cli("run", library, "--shape", "n=4", "-o", "y.npy")
    assert np.load("y.npy").shape == (4, 96)
    assert cli("run", library, "--shape", "x:4,64 bias:4,1") == first != cli("run", library, "--shape=n=4", "--seed=1")


def test_run_compiles_a_model_and_keeps_its_names_as_text(cli):
    proto = parse("g (float[] x) => (float[] y, seq(float[]) s) { y = Neg(x) s = SequenceConstruct(x, y) }")
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    proto.graph.output[0].name = proto.graph.node[0].output[0] = proto.graph.node[1].input[1] = "[red]\x1b[2J\n"
    onnx.save(proto, "odd.onnx")
    np.save("in.npy", np.float32([1, 2]))
    assert cli("run", "odd.onnx", "-i", "in.npy").splitlines() == [
        "[red]\\x1b[2J\\n: float32[2] = -1.0 -2.0",
        "s[0]: float32[2] = 1.0 2.0",
        "s[1]: float32[2] = -1.0 -2.0",
    ]
    assert "[red]\\x1b[2J\\n  float32[2]" in cli("inspect", "odd.onnx", "--shape", "2")
    cli("compile", "odd.onnx", "--shape", "2", "--emit", "core")


def test_inspect_a_library(cli, model, library):
    said, digest = cli("inspect", library), hashlib.sha256(model.read_bytes()).hexdigest()
    for part in ("version 2", installed_dialect().title(), "-mcpu=", digest, "bias  float32[n, 1]"):
        assert part in said
    facts = json.loads(cli("inspect", library, "--json"))
    assert (facts["format"], facts["source_sha256"], facts["outputs"][0]["shape"]) == (2, digest, ["n", 96])


def test_inspect_a_model(cli, model):
    facts = json.loads(cli("inspect", model, "--shape", "n=10", "--json"))
    assert facts["operators"] == {"MatMul": 1, "Add": 1, "Relu": 1} and facts["opsets"] == {"ai.onnx": 21}
    assert (facts["parameters"], facts["parameter_bytes"], facts["flops"]) == (64 * 96, 4 * 64 * 96, 20 * 64 * 96)
    assert "depend on open dims" in cli("inspect", model)

    onnx.save(parse("g (float[n] x) => (float[n] y) { t = my.First(x) y = my.Second(t) }", my=1), "custom.onnx")
    said = cli("inspect", "custom.onnx")
    assert "x  float32[n]" in said and "my.First (opset 1): node 't'" in said and "my.Second (opset 1)" in said
    assert len(json.loads(cli("inspect", "custom.onnx", "--json"))["unsupported"]) == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: COMMAND"),
        ("compile absent.onnx", "cannot read absent.onnx: No such file"),
        ("compile notes.txt", "notes.txt is not an ONNX model"),
        ("compile LIBRARY -o other.so", "is a compiled library"),
        ("compile MODEL -o MODEL", "would overwrite the model"),
        ("compile MODEL -o absent/model.so", "does not exist"),
        ("compile MODEL --emit core -o absent/core.txt", "absent/core.txt: No such file"),
        ("compile MODEL --shape y:1", "The inputs are 'x', 'bias', and the open dims are 'n'"),
        ("compile MODEL --dtype x", "write it like"),
        ("compile MODEL --dtype x=real", "is not a dtype"),
        ("compile MODEL --target metal", "not supported"),
        ("compile MODEL --cc no-such-compiler", "'no-such-compiler' was not found"),
        ("run absent.so", "No such file"),
        ("run LIBRARY --threads 0", "at least 1"),
        ("run LIBRARY --target llvm", "compiled already"),
        ("run LIBRARY -i absent.npy", "cannot read absent.npy"),
        ("run LIBRARY -i notes.txt", "takes numbers, not text"),
        ("run LIBRARY -i objects.npy", "not a .npy, .npz or .pb file"),
        ("run LIBRARY -i z=wide.npy", "no input named 'z'"),
        ("run LIBRARY -i x=wide.npy x=wide.npy", "given twice"),
        ("run LIBRARY -i wide.npy", "'bias' is missing"),
        ("run LIBRARY -i wide.npy wide.npy", "must be float32, but is float64"),
        ("run LIBRARY -i wide.npy wide.npy wide.npy", "3 arrays are given"),
        ("run LIBRARY -o out.txt", "must end in"),
        ("check MODEL --save out", "is for --per-node"),
        ("check MODEL --tolerance nan", "not a number"),
        ("inspect .", "Is a directory"),
    ],
)
def test_errors_are_one_message_and_status_2(cli, model, library, command, message):
    Path("notes.txt").write_text("Remember the milk.")
    np.save("wide.npy", np.zeros((1, 64)))
    np.save("objects.npy", np.array([{}]))
    words = [{"MODEL": model, "LIBRARY": library}.get(word, word) for word in command.split()]
    assert message in cli(*words, status=2)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_only(monkeypatch, is_terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Stream())
    with terminal.progress("Compiling [bold]"):
        pass
    assert "Compiling [bold]" in sys.stderr.getvalue() if is_terminal else not sys.stderr.getvalue()
