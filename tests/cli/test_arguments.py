"""Values on the command line, and a model that comes after options of several words."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from relay_onnx.cli import _parser, main
from tests.support.checking import parse

TYPED = """g (int64 sr, bool[1] flag, float16 scale, bfloat16 small, int32[n] ids, float[n] x)
           => (int64 sr, bool[1] flag, float16 scale, bfloat16 small, int32[n] ids, float[n] y) { y = Neg(x) }"""

RATE = "g (int64 sr, bool[1] flag, float[3] x) => (float[3] y) { f = Cast<to = 1>(sr) y = Where(flag, f, x) }"


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    path = tmp_path_factory.mktemp("typed") / "typed.onnx"
    onnx.save(parse(TYPED), path)
    assert main(["compile", str(path), "-o", str(path.with_suffix(".so"))]) == 0
    return path.with_suffix(".so")


def test_values_take_their_inputs_types_and_the_rest_is_generated(cli, typed):
    said = cli("run", "--input", "sr=16000", "flag=True", "scale=.5", "small=-1", "ids=[1, -2]", typed).splitlines()
    assert said[:5] == [
        "sr: int64[] = 16000",
        "flag: bool[1] = True",
        "scale: float16[] = 0.5",
        "small: bfloat16[] = -1",
        "ids: int32[2] = 1 -2",
    ]
    assert said[5].startswith("y: float32[2] = ")
    assert "y: float32[2] = -0.001 inf" in cli("run", typed, "-i", "x=1e-3,-inf", "sr=1.6e4")


def test_a_file_is_read_even_if_its_name_is_a_number(cli, typed):
    with open("8000", "wb") as file:
        np.save(file, np.int64(1))
    others = ["flag=0", "scale=1", "small=1", "ids=[]", "x=[]"]
    assert "sr: int64[] = 1\n" in cli("run", typed, "-i", "sr=8000", *others)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("sr=0.5", "'sr' has values that int64 cannot hold"),
        ("flag=2", "'flag' has values that bool cannot hold"),
        ("sr=[1,2]", "'sr' must have the shape []"),
        ("ids=[[1],[1,2]]", "differ in length"),
        ("rate=1", "no input named 'rate'"),
        ("sr=16k", "cannot read 16k"),
    ],
)
def test_wrong_values(cli, typed, value, message):
    assert message in cli("run", typed, "-i", value, status=2)


def test_values_reach_onnxruntime_as_inputs_and_as_constants(cli):
    onnx.save(parse(RATE), "rate.onnx")
    report = json.loads(cli("check", "--constant", "flag=true", "--json", "--input", "sr=16000", "rate.onnx"))
    assert report["status"] == "match"
    assert cli("run", "--constant", "sr=8000", "--input", "flag=1", "rate.onnx") == f"y: float32[3] ={' 8000.0' * 3}\n"


@pytest.mark.parametrize(
    ("command", "model", "inputs", "targets"),
    [
        ("run --input set m.so", "m.so", ["set"], None),
        ("run m.so --input set other.so", "m.so", ["set", "other.so"], None),
        ("run -i a.npy m.so -i b.npy c.npy -o out.npz", "m.so", ["a.npy", "b.npy", "c.npy"], None),
        ("run --input a.npy -- m.so", "m.so", ["a.npy"], None),
        ("bench --inputs x=a.npy sr=1 model.txt --json", "model.txt", ["x=a.npy", "sr=1"], None),
        ("tune -i a.pb b.pb model.pb", "model.pb", ["a.pb", "b.pb"], None),
        ("check --targets llvm cuda m.onnx", "m.onnx", [], ["llvm", "cuda"]),
        ("check --targets llvm model.txt -i a.pb b.pb", "model.txt", ["a.pb", "b.pb"], ["llvm"]),
        ("check -i set m.onnx --targets llvm cuda", "m.onnx", ["set"], ["llvm", "cuda"]),
    ],
)
def test_the_model_is_not_swallowed(cli, command, model, inputs, targets):
    for name in ("model.txt", "model.pb", "a.pb", "b.pb"):
        Path(name).touch()
    args = _parser().parse_args(command.split())
    assert (args.model, args.input, getattr(args, "targets", None)) == (Path(model), inputs, targets)


@pytest.mark.parametrize("command", ["compile", "inspect", "run -i a.npy b.npy", "check --targets llvm cuda"])
def test_a_missing_model_is_named(cli, command):
    assert "required: MODEL" in cli(*command.split(), status=2)
