"""Time models on Relay beside TVM's own ONNX frontend. Exits with 1 if ours is slower, or differs from onnxruntime."""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.building import build, worst_error
from benchmarks.engines import OURS
from benchmarks.models import TITLES, model_path, sample_inputs, tolerance
from benchmarks.worker import EngineFailed, Worker, interleave
from relay_onnx.runtime.engine import installed_dialect
from relay_onnx.testing.oracle import OnnxRuntime

STOCK = "relay-frontend"


def compare(name: str, threads: int, rounds: int) -> bool:
    """Print a row of the table, and say whether it is as it should be."""
    model, feeds = model_path(name), sample_inputs(name)
    expected = OnnxRuntime(model).run(feeds)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        job, _ = build(model, Path(folder, "model.so"), threads, feeds)
        workers = {engine: stack.enter_context(Worker(engine, job)) for engine in (OURS, STOCK)}
        error = worst_error(workers[OURS].run(feeds), expected)
        try:
            workers[STOCK].run(feeds)
        except EngineFailed:
            del workers[STOCK]
        seconds = interleave(workers, rounds, 0.5)
    stock = f"{1e3 * seconds[STOCK]:.1f}" if STOCK in seconds else "fails"
    print(f"| {TITLES[name]} | {1e3 * seconds[OURS]:.1f} | {stock} | {error:.1e} |", flush=True)
    return error <= tolerance(name) and seconds[OURS] <= seconds.get(STOCK, seconds[OURS])


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.relay_stock", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TITLES, default=["resnet50", "mobilenetv2", "minilm", "vit"])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if installed_dialect() != "relay":
        parser.error("the installed TVM has no Relay; `make test-relay` sets one up in .venv-relay")
    print("| Model | relay_onnx, ms | TVM's frontend, ms | Our error |\n| --- | ---: | ---: | ---: |")
    verdicts = [compare(name, args.threads, args.rounds) for name in args.models]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
