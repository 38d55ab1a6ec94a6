"""Single operators beside onnxruntime on one thread, to find any that is far slower."""

import argparse
import re
import statistics
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnx

import relay_onnx
from benchmarks.building import worst_error
from benchmarks.engines import ENGINES, OURS, Job, Run
from benchmarks.operator_cases import CASES, Case
from benchmarks.report import Report
from benchmarks.speed import machine
from benchmarks.worker import call_times
from relay_onnx.core.dtypes import Array

PEER = "onnxruntime"
MOST_RATIO = 1.5
TOLERANCE = 1e-4
"""Of the relative L2 error. It allows for onnxruntime's own, which is largest in its Fourier transforms."""


def prepare(case: Case, stem: Path, has_open_dims: bool) -> tuple[Job, dict[str, Array]]:
    model, feeds = case.model_and_feeds(has_open_dims)
    job = Job(stem.with_suffix(".onnx"), stem.with_suffix(".so"), threads=1)
    onnx.save(model, job.model)
    relay_onnx.compile(job.model).export(job.library)
    return job, feeds


def race(runs: Mapping[str, Run], feeds: dict[str, Array], rounds: int, seconds: float) -> dict[str, float]:
    """The median over the rounds of each engine's median call. With one thread, engines can share a process."""
    medians: dict[str, list[float]] = {engine: [] for engine in runs}
    for _ in range(rounds):
        for engine, run in runs.items():
            medians[engine].append(statistics.median(call_times(run, feeds, seconds)))
    return {engine: statistics.median(times) for engine, times in medians.items()}


def measure(case: Case, job: Job, feeds: dict[str, Array], args: argparse.Namespace, report: Report) -> float:
    """Gives our time over onnxruntime's."""
    runs = {engine: ENGINES[engine](job) for engine in (OURS, PEER)}
    error = worst_error(runs[OURS](feeds), runs[PEER](feeds))
    if not error <= TOLERANCE:
        report.misses.append(f"Wrong: {case.name} differs from onnxruntime by {error:.1e}")
    times = race(runs, feeds, args.rounds, args.seconds)
    ratio = times[OURS] / times[PEER]
    cells = {f"{engine}, µs": f"{1e6 * latency:,.0f}" for engine, latency in times.items()}
    report.add(Case=case.name, **cells, Ratio=report.judged(case.name, ratio, most=MOST_RATIO))
    return ratio


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression for the cases' names")
    parser.add_argument("--open-dims", action="store_true", help="leave the inputs' dims open, but for short ones")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.005, help="how long each engine runs in a round")
    parser.add_argument("--output", type=Path, default=Path("build/bench/operators.md"), metavar="FILE")
    args = parser.parse_args()
    cases = [case for case in CASES if re.search(args.only, case.name)]
    if not cases:
        parser.error(f"no case matches {args.only!r}")
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        stems = (Path(folder, str(number)) for number in range(len(cases)))
        pairs = zip(cases, stems, strict=True)
        ratios = [measure(case, *prepare(case, stem, args.open_dims), args, report) for case, stem in pairs]
    report.add(Cases=str(len(cases)), Geometric_mean=f"{statistics.geometric_mean(ratios):.2f}")
    page = f"{machine(PEER)}. One thread. A ratio is our time over onnxruntime's.\n\n{report}\n"
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(page, encoding="utf-8")
    print(page)
    return 1 if report.misses else 0


if __name__ == "__main__":
    sys.exit(main())
