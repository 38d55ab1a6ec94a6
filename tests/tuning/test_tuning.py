"""What holds on both dialects."""

import json
from unittest import mock

import onnx
import pytest

import relay_onnx
from relay_onnx.building import BuildOptions, listing, records_for
from relay_onnx.cli import main
from relay_onnx.records import Record
from relay_onnx.tuning.run import Run
from tests.support.checking import assert_same, oracle, parse, random
from tests.support.tuning import interrupting_after, lines


def test_an_interrupted_run_keeps_its_records_and_the_next_goes_on(dense, tmp_path):
    path = tmp_path / "records"
    with pytest.raises(KeyboardInterrupt):
        relay_onnx.tune(dense, path, budget=1000, progress=interrupting_after(2))
    before = lines(path)
    with pytest.raises(KeyboardInterrupt):
        relay_onnx.tune(dense, path, budget=1000, progress=interrupting_after(1))
    assert len(before) >= 2 and lines(path)[: len(before)] == before != lines(path)
    losers = [line["choice"] for line in before if line.get("speedup", 0) < 1]
    assert lines(path)[-1]["choice"] not in losers

    # Whichever was faster, a record that wins changes the code, and not the answer.
    module, x, listings = relay_onnx.from_onnx(dense)[0], random(13, 40), set()
    for place, line in enumerate(line for line in (before[0], before[-1]) if "speedup" in line):
        winner = tmp_path / f"winner{place}"
        records_for("llvm").append(winner, [Record(line["kernel"], line["choice"], 2)] * 3)
        listings.add(listing(module, "tir", BuildOptions("llvm", winner)))
        assert_same(relay_onnx.compile(dense, tuning_records=winner).run({"x": x}), oracle(dense, [x]), atol=1e-5)
    assert listings - {listing(module, "tir", BuildOptions())}


def test_the_command_says_how_to_go_on_and_what_it_found(dense, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense, "dense.onnx")
    with monkeypatch.context() as patch:
        patch.setattr(Run, "report", mock.Mock(side_effect=KeyboardInterrupt))
        assert main(["tune", "dense.onnx", "--budget", "20m"]) == 130
    assert "dense.tuning.jsonl holds what has been measured" in capsys.readouterr().err
    assert lines(tmp_path / "dense.tuning.jsonl")

    assert main(["tune", "dense.onnx", "--budget", ".001s", "-o", "short", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out) | {"seconds": 0} == {
        "records": "short",
        "seconds": 0,
        "trials": 0,
        "kernels": 1,
        "improved": 0,
        "speedup": None,
    }
    assert "left no time for a trial" in err


@pytest.mark.parametrize("command", ["compile", "check", "bench"])
def test_commands_take_records_and_warn_of_those_for_another_cpu(dense, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense, "dense.onnx")
    records_for("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53").append(tmp_path / "r", [Record("k", {}, 2)])
    assert main([command, "dense.onnx", "--tuning-records", "r"]) == 0
    assert "warning: r: ignoring 1 tuning record that is for aarch64 cortex-a53 asimd" in capsys.readouterr().err


OPEN = parse("g(float[n,4] x) => (float[n,4] y) { y = Relu(x) }")
PICKING = parse("g(float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (OPEN, {}, "depends on the size of 'n'"),
        (OPEN, {"inputs": {"x": random(2, 5)}}, "must have the shape"),
        (OPEN, {"budget": 0}, "positive number of seconds"),
        (OPEN, {"target": "cuda"}, "only for CPUs"),
        (OPEN, {"rpc_key": "board"}, "both the RPC tracker and the key"),
        (OPEN, {"rpc_tracker": "127.0.0.1:1", "rpc_key": "board"}, "means this CPU"),
        (OPEN, {"rpc_tracker": "a:b:c", "rpc_key": "board", "target": "llvm -mcpu=native"}, "like host:9190"),
        (PICKING, {"inputs": {"x": random(3), "i": [7]}}, "fails on these inputs"),
    ],
)
def test_what_cannot_be_tuned_is_refused(tmp_path, model, options, reason):
    with pytest.raises(relay_onnx.Error, match=reason):
        relay_onnx.tune(model, tmp_path / "records", **options)


def test_it_never_writes_into_another_file(dense, tmp_path):
    onnx.save(dense, path := tmp_path / "dense.onnx")
    with pytest.raises(relay_onnx.InputError, match="does not hold tuning records"):
        relay_onnx.tune(path, path)
    assert onnx.load(path) == dense
    with pytest.raises(relay_onnx.InputError, match="cannot write"):
        relay_onnx.tune(path, tmp_path / "no folder/records")
