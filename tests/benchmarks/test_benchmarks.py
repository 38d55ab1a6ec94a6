import math
import sys
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from benchmarks import demo, floor, models, report
from benchmarks.building import worst_error
from benchmarks.engines import OURS, Job
from benchmarks.report import Measurement, Timing
from benchmarks.worker import EngineFailed, Worker
from tests.support.checking import parse, random


@pytest.fixture
def dense(tmp_path):
    model = parse("g (float[n, 4] x) => (float[n, 3] y) { product = MatMul(x, w) y = Relu(product) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.abs(random(4, 3)), "w"))
    onnx.save(model, tmp_path / "dense.onnx")
    return tmp_path / "dense.onnx"


def test_the_demo_takes_a_model(dense, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo", str(dense), f"--output={tmp_path}"])
    assert demo.main() == 0
    printed = capsys.readouterr().out
    assert "it matches onnxruntime" in printed
    assert printed.count(" ms on ") == 2
    assert (tmp_path / "dense.so").exists()


def test_the_demo_explains_a_bad_path(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo", str(tmp_path / "absent.onnx")])
    assert demo.main() == 2
    assert "cannot read" in capsys.readouterr().err


def test_the_demo_falls_back_when_offline(tmp_path, monkeypatch, capsys):
    def download(*_):
        raise ConnectionError

    monkeypatch.setattr(models, "CACHE", tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    model, feeds = demo.choose(None)
    assert (model.name, [x.shape for x in feeds.values()]) == ("light_resnet50.onnx", [(1, 3, 224, 224)])
    assert "MiniLM cannot be downloaded" in capsys.readouterr().out


def test_an_engine_that_dies_is_reported(tmp_path):
    job = Job(tmp_path / "absent.onnx", tmp_path / "absent.so", threads=1)
    with Worker("onnxruntime", job) as worker, pytest.raises(EngineFailed, match="onnxruntime ended with the status 1"):
        worker.run({})


def test_flops(dense):
    assert floor.model_flops(dense, {"x": random(5, 4)}) == 2 * 5 * 4 * 3


def test_the_worst_error_is_that_of_any_tensor():
    x = np.array([3, 4], np.float32)
    assert worst_error([x, [x, 1.5 * x], None], [x, [x, x], None]) == pytest.approx(0.5)
    assert worst_error([x], [x.astype(np.float64)]) == worst_error([x], [x, x]) == worst_error([None], [x]) == math.inf


def test_the_report_compares_with_the_fastest_peer():
    def timings(**latencies):
        return {2: {OURS if name == "ours" else name: Timing(t, 1e-6, 5e7) for name, t in latencies.items()}}

    measurements = [
        Measurement("A & B", 3.0, 10**9, timings(ours=0.010, a=0.050, b=0.040)),
        Measurement("C", 1.0, None, timings(ours=0.2, a=0.2)),
    ]
    lines = report.tables(measurements, [OURS, "a", "b"], {2: 200e9}).splitlines()
    assert "| A & B | 10.0 | 50.0 | 40.0 | 4.00 | 50% |" in lines
    assert "| C | 200 | 200 | fails | 1.00 |  |" in lines
    assert "| Geometric mean |  |  |  | 2.00 |  |" in lines
    chart = ElementTree.fromstring(report.chart(measurements, [OURS, "a", "b"], 2))
    assert [float(bar.get("width")) for bar in chart.findall("{*}rect")[4:]] == [88, 440, 352, 440, 440]
