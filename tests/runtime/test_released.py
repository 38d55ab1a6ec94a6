"""What the last release has written still opens."""

import shutil
import subprocess
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx.cli import main
from relay_onnx.runtime.installed import installed_dialect
from relay_onnx.runtime.library import Library
from tests.support.deployed import LOOKUP, assert_runs_dense, dense, python, relax_only
from tests.support.released import released_source

WRITE = """
    import os
    import relay_onnx
    from relay_onnx import api
    from relay_onnx.cli import main
    from relay_onnx.records import Record
    from relay_onnx.runtime import exporting
    from pathlib import Path

    assert relay_onnx.__file__.startswith(os.getcwd())
    model = relay_onnx.compile("dense.onnx")
    model.export("within.so")
    if api.installed_dialect() == "relax":
        from relay_onnx.kernels.choices import Choices
        from relay_onnx.relax.build import compile_module

        assert main(["compile", "lookup.onnx", "--bundle", "bundle"]) == 0
        exporting.MAX_EMBEDDED_BYTES = 1000
        model.export("beside.so")
        compile_module(relay_onnx.from_onnx("dense.onnx")[0], "llvm", {}, choices := Choices())
        ((kernel, knobs),) = choices.made.items()
        record = Record(kernel, {"tile": knobs.options["tile"][1]}, 1.5)
        api.records_for("llvm").append(Path("records.jsonl"), [record] * 5)
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = released_source(tmp_path_factory.mktemp("released"))
    onnx.save(dense(), folder / "dense.onnx")
    onnx.save(LOOKUP, folder / "lookup.onnx")
    python(WRITE, cwd=folder)
    return folder


def test_its_libraries_run_from_python_and_the_command_line(written, tmp_path, capsys):
    for name in ["within.so", *["beside.so"] * (installed_dialect() == "relax")]:
        assert Library(written / name).format == 1
        model = relay_onnx.load(written / name)
        assert_runs_dense(model, 300)
        model.export(tmp_path / name)
        assert_runs_dense(relay_onnx.load(tmp_path / name))
        assert main(["run", str(written / name), "--shape", "n=2"]) == main(["inspect", str(written / name)]) == 0
        printed = capsys.readouterr().out
        assert "float32[2, 96]" in printed and "version 1" in printed


@relax_only
def test_its_libraries_run_from_c_given_the_runtime_that_came_with_them(written, tmp_path):
    assert main(["compile", str(written / "lookup.onnx"), "--bundle", str(tmp_path)]) == 0
    shutil.copy(Path(__file__).with_name("interface.c"), tmp_path / "example.c")
    subprocess.run(["make", "-C", tmp_path], check=True, capture_output=True)
    old, new = (
        subprocess.check_output([tmp_path / "example", folder / "model.so"], env={}, text=True)
        for folder in (written / "bundle", tmp_path)
    )
    assert len(old.splitlines()) == 5 and old.splitlines()[1:] == new.splitlines()[1:]


@relax_only
def test_its_tuning_records_are_applied(written, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tuned = relay_onnx.compile(dense(), tuning_records=written / "records.jsonl")
    assert_runs_dense(tuned)
    tuned.export(tmp_path / "tuned.so")
    relay_onnx.compile(dense()).export(tmp_path / "plain.so")
    assert not np.array_equal(*(np.fromfile(tmp_path / name, np.uint8) for name in ("tuned.so", "plain.so")))
