"""Compile each model on Relax and on Relay, check both libraries, and time them beside each other."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.applications import SHIPPED
from benchmarks.building import command_line_case, worst_error
from benchmarks.engines import OURS, Job
from benchmarks.models import TITLES
from benchmarks.report import table
from benchmarks.worker import Worker, time_ratio


def measure(name: str, args: argparse.Namespace) -> tuple[float, float]:
    """The time on Relay over that on Relax, and how far apart the outputs are."""
    model, feeds, options = command_line_case(name)
    with tempfile.TemporaryDirectory() as folder:
        relax = Job(model, Path(folder, "relax.so"), args.threads)
        relay = Job(model, Path(folder, "relay.so"), args.threads)
        for python, job in ((sys.executable, relax), (args.relay, relay)):
            command = [python, "-m", "relay_onnx", "compile", model, "--kernels=own", *options]
            subprocess.run([*command, "-o", job.library], check=True, stdout=subprocess.DEVNULL)
        with Worker(OURS, relay) as on_relay, Worker(OURS, relax) as on_relax:
            distance = worst_error(on_relay.run(feeds), on_relax.run(feeds))
        return time_ratio(relay, relax, feeds, args.seconds), distance


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.dialects", description=__doc__)
    parser.add_argument("relay", help="the Python that has Relay; this one has Relax")
    parser.add_argument("--models", nargs="+", choices=[*TITLES, *SHIPPED], default=[*TITLES, *SHIPPED])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=20, help="how long each model is timed")
    args = parser.parse_args()
    rows = []
    ratios = []
    for name in args.models:
        ratio, distance = measure(name, args)
        ratios.append(ratio)
        rows.append([name, f"{ratio:.2f}", f"{distance:.1e}"])
        print(*rows[-1], file=sys.stderr)
    rows.append(["Geometric mean", f"{statistics.geometric_mean(ratios):.2f}", ""])
    print(table(["Model", "Relay's time / Relax's", "Distance"], rows))


if __name__ == "__main__":
    main()
