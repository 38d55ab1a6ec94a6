"""The first start compiles, and later ones load, whatever has happened to the cache in between."""

import collections
import json
import os
import shutil
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx import ort
from relay_onnx.cli import main
from relay_onnx.importer import registry
from relay_onnx.ort import digests, libraries
from relay_onnx.ort.cache import Cache, Label
from relay_onnx.runtime import cpu
from tests.support.checking import parse
from tests.support.deployed import python

LABEL = Label("model.onnx", "llvm")


def scaling(factor):
    model = parse("g (float[4] x) => (float[4] y) { y = Mul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(4, factor, "float32"), "w"))
    return model


def factor_of(model, options=None):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options).run(None, {"x": [1, 1, 1, 1]})[0][0]


def opened():
    cache = Cache()
    cache.open()
    return cache


def test_a_warm_start_imports_no_compiler(tmp_path, cache, builds):
    onnx.save(scaling(2), tmp_path / "model.onnx")
    assert factor_of(tmp_path / "model.onnx") == factor_of(scaling(2)) == 2
    assert len(builds) == 1
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in (cache, cache.parent)} == {0o700}
    said = python(
        """
        import sys
        import relay_onnx.ort as ort
        ort.get_available_providers()
        session = ort.InferenceSession(sys.argv[1])
        print(session.get_inputs(), session.run(None, {"x": [1, 2, 3, 4]})[0])
        print({"tvm", "tvm_ffi", "onnx", "onnxruntime", "rich", "filelock"} & set(sys.modules))
        """,
        shutil.move(tmp_path / "model.onnx", tmp_path / "moved.onnx"),
    )
    assert said == "[NodeArg(name='x', type='tensor(float)', shape=[4])] [2. 4. 6. 8.]\nset()\n"


def test_the_key_covers_the_data_the_machine_and_the_version(tmp_path, builds, monkeypatch):
    path = tmp_path / "model.onnx"
    onnx.save(scaling(2), path, save_as_external_data=True, location="w.data", size_threshold=0)
    assert factor_of(path) == 2
    np.full(4, 3, "float32").tofile(tmp_path / "w.data")
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert factor_of(path) == factor_of(path.read_bytes(), options) == 3
    assert len(builds) == 2

    monkeypatch.setattr(libraries, "_VERSION", "another")
    assert (factor_of(path), len(builds)) == (3, 3)
    features = cpu.host_features() | {"another"}
    monkeypatch.setattr(cpu, "host_features", lambda: features)
    assert (factor_of(path), len(builds)) == (3, 4)

    with pytest.raises(relay_onnx.ModelError, match="pass the model's path"):
        factor_of(path.read_bytes())
    (tmp_path / "w.data").unlink()
    with pytest.raises(relay_onnx.ModelError, match=r"'w\.data', which is missing"):
        factor_of(path)


def test_data_that_changes_before_a_late_compilation_is_refused(tmp_path):
    model = scaling(2)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    session = ort.InferenceSession(tmp_path / "model.onnx")
    np.full(4, 3, "float32").tofile(tmp_path / "w.data")
    with pytest.raises(relay_onnx.ModelError, match=r"w\.data has changed"):
        session.run(None, {"x": [1]})
    assert not any(entry.library for entry in Cache().entries())


def test_a_users_converter_is_neither_missed_nor_kept(monkeypatch):
    assert factor_of(scaling(2)) == 2
    with monkeypatch.context() as patch:
        copied = {key: list(converters) for key, converters in registry._converters.items()}
        patch.setattr(registry, "_converters", collections.defaultdict(list, copied))
        relay_onnx.register_op("Mul")(lambda op, a, b: op.Add(a, b))
        assert factor_of(scaling(2)) == 3
    assert factor_of(scaling(2)) == 2


def test_a_large_file_is_hashed_again_only_if_it_may_have_changed(tmp_path, monkeypatch):
    path = tmp_path / "large"
    path.write_bytes(bytes(digests.LARGE_BYTES))
    memos = digests.FileDigests(tmp_path / "memos")
    assert memos.of(path) == digests.digest(path.read_bytes())
    assert not (tmp_path / "memos").exists()

    monkeypatch.setattr(digests, "_SETTLED_SECONDS", -1)
    before = memos.of(path)
    (memo,) = (tmp_path / "memos").iterdir()
    digests.write_record(memo, "remembered")
    assert memos.of(path) == "remembered"
    memo.write_bytes(memo.read_bytes().replace(b"remembered", b"damaged"))
    assert memos.of(path) == before

    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(b"x" * digests.LARGE_BYTES)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert memos.of(path) == digests.digest(path.read_bytes()) != before


@pytest.mark.filterwarnings("error")
def test_damaged_entries_are_compiled_again(cache, builds):
    weights = np.full(4, 7, "float32").tobytes()
    factor_of(scaling(7))
    (library,) = cache.glob("*/model.so")
    for count, (files, damage) in enumerate(
        [
            ([library], lambda file: file.write_bytes(file.read_bytes()[:5000])),
            ([library], lambda file: file.write_bytes(file.read_bytes().replace(weights, bytes(16)))),
            ([library], lambda file: file.unlink()),
            (list(cache.glob("*/record")), lambda file: file.write_bytes(file.read_bytes().replace(b'"l', b'"L'))),
        ],
        start=2,
    ):
        for file in files:
            damage(file)
        assert factor_of(scaling(7)) == factor_of(scaling(7)) == 7
        assert len(builds) == count


def test_a_folder_that_cannot_be_used_gives_a_warning(tmp_path, cache, builds, monkeypatch):
    factor_of(scaling(2))
    for folder, cause in ((cache, "may write to it"), (cache.parent, "may replace it")):
        folder.chmod(0o777)
        with pytest.warns(UserWarning, match=cause):
            assert opened().fetch(next(cache.glob("*/model.so")).parent.name, LABEL, dict) == {}
        folder.chmod(0o700)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="another user"):
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        opened()

    (tmp_path / "file").touch()
    monkeypatch.setenv("RELAY_ONNX_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="cannot use the cache.*Not a directory") as warned:
        assert factor_of(scaling(2)) == 2
    assert (len(warned), len(builds)) == (1, 2)


def test_a_library_over_the_limit_runs_and_is_not_kept(cache, monkeypatch):
    monkeypatch.setenv("RELAY_ONNX_CACHE_SIZE", "2 kB")
    with pytest.warns(UserWarning, match="RELAY_ONNX_CACHE_SIZE allows 2,000"):
        assert factor_of(scaling(2)) == 2
    assert not list(cache.glob("*/model.so"))


def test_the_least_recently_used_entries_go(cache, monkeypatch):
    monkeypatch.setenv("RELAY_ONNX_CACHE_SIZE", "3.5k")
    for age, letter in ((30, "a"), (20, "b"), (10, "c")):
        opened().fetch(letter * 40, LABEL, lambda: {"filling": " " * 1000})
        os.utime(cache / (letter * 40), (time.time() - age,) * 2)
    opened().fetch("a" * 40, LABEL, pytest.fail)
    opened().fetch("d" * 40, LABEL, lambda: {"filling": " " * 1000})
    assert {entry.key[0] for entry in Cache().entries()} == {"a", "c", "d"}


@pytest.mark.parametrize(("text", "size"), [("123", 123), (" 1.5 gb ", 1_500_000_000), ("2MiB", 2 << 20), ("", 2e10)])
def test_sizes_as_people_type_them(monkeypatch, text, size):
    monkeypatch.setenv("RELAY_ONNX_CACHE_SIZE", text)
    assert Cache().limit == size
    monkeypatch.setenv("RELAY_ONNX_CACHE_SIZE", f"-{text}")
    with pytest.raises(relay_onnx.InputError, match="RELAY_ONNX_CACHE_SIZE must be a size"):
        Cache()


def writer(key):
    """A process that holds an entry's lock, with half a library written, until it reads a line."""
    code = f"""
from relay_onnx.ort.cache import Cache, Label
cache = Cache()
cache.open()
def make():
    (cache.folder / {key!r}).mkdir()
    (cache.folder / {key!r} / "model.so").write_text("half")
    print("making", flush=True)
    return {{"by": input()}}
cache.fetch({key!r}, Label("model.onnx", "llvm"), make)
"""
    process = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "making\n"
    return process


@pytest.mark.parametrize("maker", ["the other", "this"])
def test_a_process_waits_for_another_unless_that_is_killed(maker):
    with writer("a" * 40) as process, ThreadPoolExecutor(1) as background:
        assert Cache().clear() == []
        waiting = background.submit(opened().fetch, "a" * 40, LABEL, lambda: {"by": "this"})
        if maker == "this":
            process.kill()
        else:
            process.communicate("the other\n")
        assert waiting.result(60) == {"by": maker}


def test_what_a_killed_process_leaves_is_removed():
    with writer("a" * 40) as process:
        process.kill()
    assert [entry.label for entry in Cache().entries()] == [None]
    opened().fetch("b" * 40, LABEL, dict)
    assert [entry.key for entry in Cache().entries()] == ["b" * 40]


def test_progress_is_shown_only_on_a_terminal_and_only_when_compiling(capsys, monkeypatch):
    opened().fetch("a" * 40, LABEL, dict)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    for is_shown in (True, False):
        opened().fetch("b" * 40, LABEL, dict)
        assert ("Compiling model.onnx" in capsys.readouterr().err) == is_shown


def test_an_entry_that_cannot_be_removed_spares_no_other(monkeypatch, capsys):
    """Windows keeps the files of a library that is loaded."""
    cache = opened()
    for letter in "abc":
        cache.fetch(letter * 40, LABEL, dict)
    remove = shutil.rmtree

    def remove_unless_loaded(folder):
        if folder.name == "b" * 40:
            raise PermissionError("it is in use")
        remove(folder)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", remove_unless_loaded)
        assert main(["cache", "clear"]) == 0
    assert "are in use, or cannot be removed" in capsys.readouterr().out
    assert [entry.key for entry in cache.entries()] == ["b" * 40]


def test_the_command_lists_and_clears(tmp_path, cache, capsys):
    def cli(*words):
        assert main(["cache", *words]) == 0
        return capsys.readouterr().out

    assert cli().startswith("0 libraries, 0 B of at most 20.0 GB")
    assert cli("clear").startswith("Removed 0 libraries")
    path = tmp_path / "mod\x1bèle.onnx"
    onnx.save(scaling(2), path)
    factor_of(path)
    (cache.parent / "notes.txt").write_text("the user's own")
    assert "mod\\x1bèle.onnx" in cli("list")
    (listed,) = json.loads(cli("--json"))["libraries"]
    assert (listed["model"], listed["target"]) == (str(path), "llvm")
    assert relay_onnx.load(listed["path"]).inputs[0].name == "x"
    assert cli("clear").startswith("Removed 1 library")
    assert Cache().entries() == []
    assert (cache.parent / "notes.txt").exists()
