"""Compile a model to a shared library, load that in another process, and compare it with onnxruntime."""

import argparse
import sys
from pathlib import Path
from typing import Any

import onnx

import relay_onnx
from benchmarks.building import build, worst_error
from benchmarks.engines import OURS
from benchmarks.models import model_path, sample_inputs, tolerance
from benchmarks.report import milliseconds
from benchmarks.worker import EngineFailed, Worker, interleave
from relay_onnx.importer import import_model
from relay_onnx.runtime.threads import thread_count
from relay_onnx.seeding import seeded_inputs

OFFLINE_MODEL = Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx"


def choose(model: Path | None) -> tuple[Path, dict[str, Any]]:
    """The model to show, and its inputs."""
    if model is None:
        try:
            model = model_path("minilm")
        except Exception as error:  # what a failed download raises depends on the hub's HTTP client
            print(f"MiniLM cannot be downloaded ({type(error).__name__}).")
            print("Using the ResNet-50 graph that ships in the onnx package instead. Its weights are placeholders.")
            model = OFFLINE_MODEL
        else:
            return model, sample_inputs("minilm")
    signature = import_model(model).signature
    return model.expanduser().absolute(), seeded_inputs(signature.inputs, dict(signature.example_sizes))


def demonstrate(model: Path, feeds: dict[str, Any], folder: Path) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / f"{model.stem}.so"
    threads = thread_count(None)
    tensors = {name: x for name, x in feeds.items() if not isinstance(x, list)}
    print(f"Compiling {model} for {', '.join(f'{name} {list(x.shape)}' for name, x in tensors.items())}", flush=True)
    job, seconds = build(model, library.absolute(), threads, tensors)
    print(f"Wrote {library} ({library.stat().st_size / 1e6:.1f} MB) in {seconds:.1f} s", flush=True)

    with Worker(OURS, job) as ours, Worker("onnxruntime", job) as theirs:
        error = worst_error(ours.run(feeds), theirs.run(feeds))
        limit = tolerance(model.stem)
        verdict = "matches" if error <= limit else "DOES NOT MATCH"
        print(f"Loaded in a new process, it {verdict} onnxruntime: relative error {error:.1e}, limit {limit:.0e}")
        latencies = interleave({OURS: ours, "onnxruntime": theirs}, rounds=5, seconds=0.25)
    for engine, latency in latencies.items():
        print(f"{engine:<12}{milliseconds(latency):>8} ms on {threads} thread{'s' * (threads > 1)}")
    return error <= limit


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.demo", description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="by default MiniLM. Open dims are given small sizes")
    parser.add_argument("--output", type=Path, default=Path("build/demo"), metavar="FOLDER")
    args = parser.parse_args()
    try:
        return 0 if demonstrate(*choose(args.model), args.output) else 1
    except (relay_onnx.Error, EngineFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
