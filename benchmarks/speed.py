"""Time models beside other engines, and write a table and a chart."""

import argparse
import contextlib
import importlib.metadata
import json
import platform
import re
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import relay_onnx
from benchmarks import floor, report
from benchmarks.building import build, worst_error
from benchmarks.engines import ENGINES, OURS, Job
from benchmarks.models import TITLES, model_path, sample_inputs, tolerance
from benchmarks.report import Measurement, Timing
from benchmarks.worker import EngineFailed, Worker, interleave
from relay_onnx.core.dtypes import Array
from relay_onnx.testing.oracle import OnnxRuntime


def measure(name: str, args: argparse.Namespace) -> Measurement:
    model = model_path(name)
    feeds = sample_inputs(name)
    expected = OnnxRuntime(model).run(feeds)
    with tempfile.TemporaryDirectory() as folder:
        job, seconds = build(model, Path(folder, "model.so"), 1, feeds, precision=args.precision)
        timings = {threads: _race(replace(job, threads=threads), feeds, expected, args) for threads in args.threads}
    # The peak is that of float32.
    flops = None if name.endswith("int8") or args.precision != "float32" else floor.model_flops(model, feeds)
    return Measurement(TITLES[name], seconds, flops, timings)


def _race(job: Job, feeds: dict[str, Array], expected: list[Array], args: argparse.Namespace) -> dict[str, Timing]:
    with contextlib.ExitStack() as stack:
        workers = {engine: stack.enter_context(Worker(engine, job)) for engine in (OURS, *args.peers)}
        errors = {}
        for engine in list(workers):
            try:
                errors[engine] = worst_error(workers[engine].run(feeds), expected)
            except EngineFailed as error:
                if engine == OURS:
                    raise
                print(f"{job.model.stem}: {error}", file=sys.stderr)
                del workers[engine]
        latencies = interleave(workers, args.rounds, args.seconds)
        return {engine: Timing(latencies[engine], errors[engine], workers[engine].peak_memory()) for engine in workers}


def machine(*packages: str) -> str:
    """The CPU, and the versions of these packages and of TVM."""
    cpuinfo = Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    versions.append(f"TVM {importlib.import_module('tvm').__version__}")
    return f"{cpu[1] if cpu else platform.machine()}; {', '.join(versions)}"


def _setting(args: argparse.Namespace) -> str:
    packages = [peer for peer in args.peers if peer in ("onnxruntime", "openvino")]
    return f"{machine(*packages)}. Batch 1, {args.precision}; the median of {args.rounds} interleaved rounds."


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TITLES, default=list(TITLES))
    peers = [engine for engine in ENGINES if engine != OURS]
    parser.add_argument("--peers", nargs="+", choices=peers, default=["onnxruntime", "openvino"])
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 1], help="the chart shows the first")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.25, help="how long each engine runs in a round")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), metavar="FOLDER")
    args = parser.parse_args()

    setting = _setting(args)
    peaks = {threads: floor.peak_flops(threads) for threads in args.threads}
    measurements = []
    failures = []
    for name in args.models:
        try:
            measurement = measure(name, args)
        except (relay_onnx.Error, EngineFailed) as error:
            failures.append(f"{name} failed: {error}")
            continue
        measurements.append(measurement)
        if not measurement.error <= tolerance(name, args.precision):
            failures.append(f"{name} differs from onnxruntime by {measurement.error:.1e}")
        times = measurement.timings[args.threads[0]]
        print(name, *(f"{engine} {report.milliseconds(t.latency)} ms" for engine, t in times.items()), file=sys.stderr)

    if measurements:
        engines = [OURS, *args.peers]
        page = "\n\n".join([setting, report.tables(measurements, engines, peaks), *failures]) + "\n"
        figures = {"setting": setting, "peaks": peaks, "models": [asdict(measurement) for measurement in measurements]}
        args.output.mkdir(parents=True, exist_ok=True)
        (args.output / "speed.md").write_text(page)
        (args.output / "speed.svg").write_text(report.chart(measurements, engines, args.threads[0]))
        (args.output / "speed.json").write_text(json.dumps(figures, indent=1) + "\n")
        print(f"{page}\nThe table, the chart and the figures are in {args.output}")
    print(*failures, sep="\n", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
