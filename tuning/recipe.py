"""Tune the benchmark models, keep the records that builds use, and time each model with and without them."""

import argparse
import tempfile
from pathlib import Path

import relay_onnx
from benchmarks.applications import SHIPPED
from benchmarks.building import build, case, worst_error
from benchmarks.engines import OURS
from benchmarks.models import TITLES
from benchmarks.worker import Worker, time_ratio
from relay_onnx.building import records_for
from relay_onnx.records import Record
from relay_onnx.testing.oracle import OnnxRuntime

_COMPARING_SECONDS = 30


def keep_what_is_used(everything: Path, kept: Path, target: str) -> None:
    records = records_for(target).read(everything)
    best = {kernel: evidence for kernel in sorted(records.evidence) if (evidence := records.best(kernel))}
    kept.parent.mkdir(exist_ok=True)
    kept.unlink(missing_ok=True)
    records.append(kept, [Record(k, item.choice, speedup) for k, item in best.items() for speedup in item.speedups])


def compare(name: str, records: Path, threads: int, target: str) -> list[str]:
    """In processes of their own, so that nothing of tuning's own measurement carries over."""
    model, feeds, fixed = case(name)
    with tempfile.TemporaryDirectory() as folder:
        before, _ = build(model, Path(folder, "untuned.so"), threads, fixed, target=target)
        after, _ = build(model, Path(folder, "tuned.so"), threads, fixed, records, target=target)
        with Worker(OURS, after) as tuned:
            error = worst_error(tuned.run(feeds), OnnxRuntime(model).run(feeds))
        gain = time_ratio(before, after, feeds, _COMPARING_SECONDS)
    return [f"{gain:.2f}", f"{error:.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m tuning.recipe", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*TITLES, *SHIPPED], default=list(TITLES))
    parser.add_argument("--budget", type=float, default=300, metavar="SECONDS", help="for each model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--target", default="llvm", help="one that this CPU can run")
    parser.add_argument("--work", type=Path, default=Path("build/tuning"), help="for all records; it resumes from them")
    args = parser.parse_args()
    folder = Path(__file__).with_name(records_for(args.target).scope.target.replace(" ", "-"))
    work = args.work / f"{folder.name}-{args.threads}"
    work.mkdir(parents=True, exist_ok=True)

    print("| Model | Seconds | Trials | Kernels changed | Gain | Error |")
    print("| --- |" + " ---: |" * 5)
    for name in args.models:
        model, feeds, fixed = case(name)
        everything = work / f"{name}.jsonl"
        shapes = {key: array.shape for key, array in fixed.items()}
        options = {"budget": args.budget, "shape": shapes, "inputs": feeds, "threads": args.threads}
        report = relay_onnx.tune(model, everything, args.target, **options)
        row = [
            TITLES.get(name, name),
            f"{report.seconds:.0f}",
            str(report.trials),
            f"{report.improved} of {report.kernels}",
        ]
        kept = folder / everything.name
        if report.improved:
            keep_what_is_used(everything, kept, args.target)
            row += compare(name, kept, args.threads, args.target)
        else:
            kept.unlink(missing_ok=True)
            row += ["the same code", ""]
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
