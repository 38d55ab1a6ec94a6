"""Compile each model on Relax and on Relay, check both libraries, and time them beside each other."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.applications import SHIPPED, Feeds
from benchmarks.building import worst_error
from benchmarks.engines import OURS, Job
from benchmarks.models import TITLES, model_path, sample_inputs
from benchmarks.report import milliseconds, table
from benchmarks.worker import Worker, interleave


def _case(name: str) -> tuple[Path, Feeds, list[str]]:
    """The model, its inputs and its options. An application's model keeps its open dims."""
    if name in SHIPPED:
        return SHIPPED[name].path(), SHIPPED[name].inputs()[0], []
    feeds = sample_inputs(name)
    return model_path(name), feeds, [f"--shape={key}:{list(x.shape)}" for key, x in feeds.items()]


def measure(name: str, args: argparse.Namespace) -> tuple[float, float, float]:
    """The latencies on Relax and on Relay, and how far apart the outputs are."""
    model, feeds, options = _case(name)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pythons = {"relax": sys.executable, "relay": args.relay}
        jobs = {dialect: Job(model, Path(folder, f"{dialect}.so"), args.threads) for dialect in pythons}
        for dialect, job in jobs.items():
            command = [pythons[dialect], "-m", "relay_onnx", "compile", model, "--kernels=own", *options]
            subprocess.run([*command, "-o", job.library], check=True, stdout=subprocess.DEVNULL)
        workers = {dialect: stack.enter_context(Worker(OURS, job)) for dialect, job in jobs.items()}
        distance = worst_error(workers["relay"].run(feeds), workers["relax"].run(feeds))
        latencies = interleave(workers, args.rounds, args.seconds)
    return latencies["relax"], latencies["relay"], distance


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.dialects", description=__doc__)
    parser.add_argument("relay", help="the Python that has Relay; this one has Relax")
    parser.add_argument("--models", nargs="+", choices=[*TITLES, *SHIPPED], default=[*TITLES, *SHIPPED])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.1, help="how long each library runs in a round")
    args = parser.parse_args()
    rows = []
    ratios = []
    for name in args.models:
        relax, relay, distance = measure(name, args)
        ratios.append(relay / relax)
        rows.append([name, milliseconds(relax), milliseconds(relay), f"{ratios[-1]:.2f}", f"{distance:.1e}"])
        print(*rows[-1], file=sys.stderr)
    rows.append(["Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}", ""])
    print(table(["Model", "Relax, ms", "Relay, ms", "Relay / Relax", "Distance"], rows))


if __name__ == "__main__":
    main()
