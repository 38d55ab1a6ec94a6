"""Strings and maps as Python, C and the commands pass them."""

import itertools
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx import InputError
from relay_onnx.cli import main
from relay_onnx.signature import Port
from relay_onnx.testing.comparison import assert_same
from relay_onnx.testing.judgement import Judge
from tests.support.checking import interpreter, parse
from tests.support.graphs import texts

MENU = parse(
    """g (string[n, 1] x) => (string[n, 1] y, seq(map(int64, float)) z) <string mark = {"!"}> {
        y = StringConcat(x, mark)
        price = ai.onnx.ml.LabelEncoder<keys_strings=["café", "tea"], values_floats=[2.5, 2.0], default_float=0.0>(x)
        z = ai.onnx.ml.ZipMap<classlabels_int64s=[7]>(price)
    }""",
    ai_onnx_ml=2,
)
ANSWER = [texts(["café!"], ["1!"]), [{7: 2.5}, {7: 0.0}]]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strings")
    onnx.save(MENU, folder / "menu.onnx")
    assert main(["compile", str(folder / "menu.onnx"), "--bundle", str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def menu(bundle):
    return relay_onnx.load(bundle / "model.so")


def test_ports_say_what_they_hold(menu):
    assert menu.inputs == (Port("x", "string", ("n", 1)),)
    assert menu.outputs[1] == Port("z", "float32", ("n", 1), "map_sequence", "int64")


@pytest.mark.parametrize(
    "x",
    [
        [["café"], ["1"]],
        np.array([["café"], ["1"]]),
        np.array([["café".encode()], [b"1"]]),
        texts(["café".encode()], [1]),
        texts(["café", "tea"], ["1", "tea"])[:, :1],
    ],
)
def test_what_counts_as_strings(menu, x):
    for _ in range(2):  # the second run takes a shorter way
        y, z = menu.run({"x": x})
        assert_same([y, z], ANSWER)
        assert y.dtype == object


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (texts([b"caf\xe9"]), "not valid UTF-8"),
        (texts([b"\xc3"], [b"\xa9"]), "not valid UTF-8"),
        (texts(["\ud800"]), "not valid UTF-8"),
        (np.float32([[1]]), "must be strings, but is float32"),
        (None, "must be strings, but is NoneType"),
        ([["a"], ["b", "c"]], "differ in length"),
        (["a"], r"'x' must have the shape \[n, 1\], but has \[1\]"),
    ],
)
def test_what_does_not(menu, x, message):
    menu.run({"x": texts(["a"])})
    with pytest.raises(InputError, match=message):
        menu.run({"x": x})


def test_utf8_is_judged_as_python_does(menu):
    edges = bytes.fromhex("41 80 8f 90 9f a0 bf c1 c2 e0 e1 ed f0 f4 f5")
    tails = [b"", b"\x80", b"\xbf\xbf", b"\x80\x80\x80", b"\x80A"]
    for data in (bytes(pair) + tail for pair in itertools.product(edges, repeat=2) for tail in tails):
        try:
            text = data.decode()
        except UnicodeDecodeError:
            with pytest.raises(InputError, match="UTF-8"):
                menu.run({"x": [[data]]})
        else:
            assert menu.run({"x": [[data]]})[0].item() == f"{text}!"


def test_strings_can_be_frozen_and_cannot_be_fed_as_numbers():
    assert_same(interpreter(MENU, constants={"x": [["café".encode()], ["1"]]})([]), ANSWER)
    with pytest.raises(InputError, match="holds string, and cannot be fed as int64"):
        interpreter(MENU, dtype={"x": "int64"})


def test_from_c(bundle):
    def run(*command):
        return subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout.splitlines()

    flags = "CFLAGS=-O0 -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
    run("make", "-C", bundle, flags)
    assert 'y.bytes: string[2] = "1!" "1!"' in run(bundle / "example", "n=2")
    (bundle / "example.c").write_bytes(Path(__file__).with_name("strings.c").read_bytes())
    (bundle / "example").unlink()
    run("make", "-C", bundle, flags)
    *printed, misplaced, invalid = run(bundle / "example", bundle / "model.so")
    assert printed == ["café!", "!", "tea!", "took 0 2 of 4"]
    assert "must be strings end to end" in misplaced
    assert "'x' is not valid UTF-8" in invalid


@pytest.mark.parametrize(
    ("argument", "content"),
    [
        ('x=["café", "1"]', None),
        ("x=[['café'], ['1']]", None),
        ("x=a.txt", "café\n1\n".encode()),
        ("a.TXT", "café\r\n1".encode("utf-8-sig")),
        ("a.txt", "café\r\n1\r\n".encode("utf-16")),
        ("a.json", json.dumps(["café", "1"]).encode()),
    ],
)
def test_the_command_reads_and_writes_strings(bundle, argument, content, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if content:
        Path(argument.removeprefix("x=")).write_bytes(content)
    assert main(["run", os.fspath(bundle / "model.so"), "--input", argument, "-o", "out.npz"]) == 0
    assert "y: string[2, 1] = 'café!' '1!'" in capsys.readouterr().out
    with np.load("out.npz") as saved:
        assert {name: saved[name].tolist() for name in saved} == {
            "y": [["café!"], ["1!"]],
            "z.keys": [7],
            "z.values": [[2.5], [0]],
        }


def test_the_command_takes_a_word_as_it_is_and_names_a_bad_file(bundle, capsys, tmp_path):
    command = ["run", str(bundle / "model.so"), "--input"]
    assert main([*command, "x=[1] a=b,\x1b"]) == 0
    assert r"'[1] a=b,\x1b!'" in capsys.readouterr().out
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9")
    for name, message in (("latin.txt", "not valid UTF-8 at byte 3"), ("missing.txt", "cannot read")):
        assert main([*command, f"x={tmp_path / name}"]) == 2
        assert message in capsys.readouterr().err


def test_check_compares_strings_and_maps(bundle):
    assert main(["check", str(bundle / "menu.onnx"), "--library", str(bundle / "model.so")]) == 0
    judge = Judge(MENU, {"x": texts(["café"], ["1"])}, ANSWER)
    assert judge.compare("y", texts(["cafe!"], ["1!"])).problem == "1 of 2 strings differ"
    for wrong in ([{7: 2.5}, {7: 0.1}], [{8: 2.5}, {8: 0.0}], [{7: 2.5}]):
        assert not judge.compare("z", wrong).matches
        with pytest.raises(AssertionError):
            assert_same([wrong], ANSWER[1:])


def test_the_command_reads_a_map(tmp_path, capsys):
    text = "g (map(int64, float) x) => (float[1, 2] y) { y = ai.onnx.ml.DictVectorizer<int64_vocabulary=[3, 0]>(x) }"
    onnx.save(parse(text, ai_onnx_ml=1), tmp_path / "model.onnx")
    assert main(["run", str(tmp_path / "model.onnx"), "--input", 'x={"3": 1.5}']) == 0
    assert "y: float32[1, 2] = 1.5 0.0" in capsys.readouterr().out
