"""Compile each model for the target portable and for this CPU, and compare the two libraries."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.applications import SHIPPED
from benchmarks.building import command_line_case, worst_error
from benchmarks.engines import OURS, Job
from benchmarks.models import TITLES, tolerance
from benchmarks.report import table
from benchmarks.speed import machine
from benchmarks.worker import Worker, time_ratio

MODELS = [*TITLES, "magika", "rapidocr-recogniser"]


def _compiled(job: Job, target: str, options: list[str]) -> tuple[float, int]:
    """The seconds that it took, and the bytes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "relay_onnx", "compile", job.model, "--target", target, *options]
    subprocess.run([*command, "-o", job.library], check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    return seconds, sum(file.stat().st_size for file in job.library.parent.glob(f"{job.library.name}*"))


def measure(name: str, args: argparse.Namespace) -> tuple[list[str], bool]:
    """A row of the table, and whether it is within the targets."""
    model, feeds, options = command_line_case(name)
    with tempfile.TemporaryDirectory() as folder:
        native = Job(model, Path(folder, "native.so"), args.threads)
        portable = Job(model, Path(folder, "portable.so"), args.threads)
        native_seconds, native_size = _compiled(native, args.native, options)
        seconds, size = _compiled(portable, "portable", options)
        with Worker(OURS, portable) as first, Worker(OURS, native) as second:
            distance = worst_error(first.run(feeds), second.run(feeds))
        ratio = time_ratio(portable, native, feeds, args.seconds)
    is_small = size <= 1.1 * native_size + 1e6
    is_good = ratio <= 1.05 and is_small and seconds <= 3 * native_seconds and distance <= tolerance(name)
    sizes = f"{size / 1e6:.2f} / {native_size / 1e6:.2f}"
    return [name, f"{ratio:.2f}", sizes, f"{seconds:.1f} / {native_seconds:.1f}", f"{distance:.1e}"], is_good


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.portable", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*TITLES, *SHIPPED], default=MODELS)
    parser.add_argument("--native", default="llvm", help="an older CPU's target, to go with RELAY_ONNX_CPU_LEVEL")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=20, help="how long each model is timed")
    args = parser.parse_args()
    rows = []
    misses = []
    for name in args.models:
        row, is_good = measure(name, args)
        rows.append(row)
        misses += [] if is_good else [name]
        print(*row, sep=" | ", file=sys.stderr)
    print(f"{machine()}. Each figure is portable's / the native one's, on {args.threads} threads.\n")
    print(table(["Model", "Time", "MB", "Seconds to compile", "Distance"], rows))
    if misses:
        print(f"\nMissed a target: {', '.join(misses)}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
