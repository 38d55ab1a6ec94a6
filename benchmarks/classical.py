"""Models of scikit-learn, LightGBM and XGBoost beside onnxruntime and lleaves, on one row and on 10,000."""

import argparse
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

import onnx

from benchmarks.building import build
from benchmarks.classical_models import FULL, LARGE, RECIPES, Recipe
from benchmarks.engines import OURS, lleaves
from benchmarks.models import CACHE
from benchmarks.report import Report
from benchmarks.speed import machine
from benchmarks.worker import Worker, interleave
from relay_onnx.testing.comparison import assert_same
from relay_onnx.testing.oracle import OnnxRuntime

MODELS = RECIPES | {"large": LARGE}
TREE_TARGETS = {1: 2, 10_000: 4}
"""By the number of rows: how many times as fast as onnxruntime trees should be."""


def model_path(name: str, recipe: Recipe) -> Path:
    path = CACHE / "classical" / f"{name}.onnx"
    if not path.exists():
        print(f"Training {name} into {path.parent}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        model, lightgbm_text = recipe.trained(FULL)
        if lightgbm_text:
            path.with_suffix(".txt").write_text(lightgbm_text)
        onnx.save(model, partial := path.with_suffix(".partial.onnx"))
        partial.replace(path)
    return path


def measure(name: str, args: argparse.Namespace, report: Report) -> dict[int, float]:
    """Gives onnxruntime's time over ours, by the number of rows."""
    recipe = MODELS[name]
    model = model_path(name, recipe)
    oracle = OnnxRuntime(model)
    speedups = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        job, seconds = build(model, Path(folder, "model.so"), args.threads)
        cells = {"Model": recipe.title, "Seconds to compile": report.judged(f"compiling {name}", seconds, most=10)}
        workers = {engine: stack.enter_context(Worker(engine, job)) for engine in (OURS, "onnxruntime")}
        for rows, target in TREE_TARGETS.items():
            if rows > 1 and model.with_suffix(".txt").exists():
                workers["lleaves"] = stack.enter_context(Worker("lleaves", job, lleaves))
            feeds = recipe.inputs(rows, 1)
            outputs = {engine: worker.run(feeds) for engine, worker in workers.items()}
            try:
                assert_same(outputs[OURS], oracle.run(feeds), rtol=1e-4, atol=1e-4)
            except AssertionError as error:
                report.misses.append(f"Wrong: {name} differs from onnxruntime on {rows:,} rows.{error}")
            times = interleave(workers, args.rounds, args.seconds)
            speedups[rows] = times["onnxruntime"] / times[OURS]
            ratio = report.judged(f"{name} on {rows:,} rows", speedups[rows], least=target * recipe.has_trees)
            cells |= {f"µs for {rows:,}": f"{1e6 * times[OURS]:,.1f}", f"onnxruntime / ours, {rows:,}": ratio}
    peer = times.get("lleaves")
    cells["lleaves / ours"] = report.judged(f"{name} beside lleaves", peer / times[OURS], least=1) if peer else ""
    report.add(**cells)
    return speedups


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.classical", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.1, help="how long each engine runs in a round")
    parser.add_argument("--output", type=Path, default=Path("build/bench/classical.md"), metavar="FILE")
    args = parser.parse_args()
    report = Report()
    speedups = [measure(name, args, report) for name in args.models]
    for rows in TREE_TARGETS:
        mean = statistics.geometric_mean(speedup[rows] for speedup in speedups)
        report.add(Rows=f"{rows:,}", Geometric_mean=report.judged(f"the mean on {rows:,} rows", mean, least=1.5))
    page = f"{machine('onnxruntime', 'lleaves')}. Threads: {args.threads}.\n\n{report}\n"
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(page, encoding="utf-8")
    print(page)
    return 1 if report.misses else 0


if __name__ == "__main__":
    sys.exit(main())
