"""Compile real models, load each library in a new process, and compare it with onnxruntime."""

import argparse
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import relay_onnx
from benchmarks.building import build, worst_error
from benchmarks.engines import OURS, Run
from benchmarks.models import TITLES, model_path, sample_inputs, sentences, tolerance
from benchmarks.report import milliseconds
from benchmarks.worker import EngineFailed, Worker, interleave
from relay_onnx.core.dtypes import Array
from relay_onnx.testing.oracle import OnnxRuntime, onnxruntime

THREADS = min(2, os.cpu_count() or 1)


class Finding(NamedTuple):
    what: str
    holds: bool = True


def _compiled(name: str, library: Path, like: dict[str, Array] | None = None) -> tuple[Worker, Finding]:
    job, seconds = build(model_path(name), library, THREADS, like)
    return Worker(OURS, job), Finding(f"compiles in {seconds:.1f} s")


def _compared(name: str, worker: Worker, oracle: OnnxRuntime, feeds: dict[str, Array]) -> Finding:
    error = worst_error(worker.run(feeds), oracle.run(feeds))
    size = "x".join(map(str, next(iter(feeds.values())).shape))
    return Finding(f"error {error:.1e} at {size} (limit {tolerance(name):.0e})", error <= tolerance(name))


def static(name: str, folder: Path) -> Iterator[Finding]:
    feeds = sample_inputs(name)
    worker, compiles = _compiled(name, folder / "model.so", feeds)
    with worker:
        yield compiles
        yield _compared(name, worker, OnnxRuntime(model_path(name)), feeds)


def open_dims(name: str, folder: Path) -> Iterator[Finding]:
    """One library for all sizes, which for the float model must be nearly as fast as a static one."""
    oracle = OnnxRuntime(model_path(name))
    worker, compiles = _compiled(name, folder / "open.so")
    with worker:
        yield compiles
        for batch, length in ((1, 1), (1, 7), (3, 33), (8, 16), (2, 200), (1, 128)):
            feeds = sentences(batch, length)
            yield _compared(name, worker, oracle, feeds)
        if name == "minilm":
            with _compiled(name, folder / "static.so", feeds)[0] as fixed:
                fixed.run(feeds)
                slow, fast = interleave({"open": worker, "static": fixed}, rounds=7, seconds=0.25).values()
            times = f"{milliseconds(slow)} ms at 1x128, against {milliseconds(fast)} ms static"
            yield Finding(f"{times}: {slow / fast:.2f} times (limit 1.2)", slow <= 1.2 * fast)


def quantisation_noise(folder: Path) -> Iterator[Finding]:
    """Whether MiniLM int8 differs from onnxruntime is a matter of chance for any one input, so this takes many."""
    path, options = model_path("minilm-int8"), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    plain = functools.partial(onnxruntime.InferenceSession(path, options).run, None)
    sizes = ((1, 8), (1, 32), (3, 33), (1, 128), (4, 64), (2, 200))
    inputs = [sentences(*size, seed) for size in sizes for seed in range(10)]
    with _compiled("minilm-int8", folder / "model.so")[0] as worker:
        runs = worker.run, OnnxRuntime(path).run, plain, OnnxRuntime(model_path("minilm")).run
        ours, theirs, unoptimised, exact = ([run(feeds) for feeds in inputs] for run in runs)
    for who, outputs in (("we differ", ours), ("its unoptimised run differs", unoptimised)):
        errors = np.array(list(map(worst_error, outputs, theirs)))
        misses = np.sum(errors > tolerance("minilm-int8"))
        spread = f"by up to {errors.max():.2f}, and by more than the limit on {misses} of {len(errors)} inputs"
        yield Finding(f"{who} from onnxruntime {spread}", outputs is unoptimised or misses == 0)
    own, peer = (np.mean(list(map(worst_error, outputs, exact))) for outputs in (ours, theirs))
    yield Finding(f"mean error against the float model: ours {own:.3f}, onnxruntime's {peer:.3f}", own <= 1.02 * peer)


def piper(folder: Path) -> Iterator[Finding]:
    """The length of the audio depends on the data. With both noise scales at zero, nothing is random."""
    oracle = OnnxRuntime(model_path("piper"))
    worker, compiles = _compiled("piper", folder / "model.so")
    with worker:
        yield compiles
        for length in (9, 40):
            feeds = {
                "input": np.random.default_rng(length).integers(3, 120, (1, length)),
                "input_lengths": np.array([length]),
                "scales": np.array([0, 1, 0], np.float32),
            }
            yield _compared("piper", worker, oracle, feeds)


def decoding(folder: Path) -> Iterator[Finding]:
    """One library serves the prompt, with an empty cache, and every step after it."""
    worker, compiles = _compiled("distilgpt2-cache", folder / "model.so")
    with worker:
        yield compiles
        ours, theirs = _greedy(worker.run), _greedy(OnnxRuntime(model_path("distilgpt2-cache")).run)
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    yield Finding(f"{same} of {len(theirs)} greedy tokens are onnxruntime's", ours == theirs)


def _greedy(run: Run) -> list[int]:
    prompt = [818, 262, 3726, 11, 262, 4831, 286]
    names = [f"past.{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    cache, tokens = [np.zeros((1, 12, 0, 64), np.float32)] * len(names), list(prompt)
    for _ in range(32):
        seen = cache[0].shape[2]
        feeds = {
            "input_ids": np.array([tokens[seen:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, len(tokens))[None],
        }
        logits, *cache = run(feeds | dict(zip(names, cache, strict=True)))
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


CHECKS: dict[str, Callable[[Path], Iterator[Finding]]] = {
    **{name: functools.partial(static, name) for name in TITLES},
    **{f"{name}-open": functools.partial(open_dims, name) for name in ("minilm", "minilm-int8")},
    "minilm-int8-noise": quantisation_noise,
    "piper": piper,
    "distilgpt2-cache": decoding,
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CHECKS, default=list(CHECKS))
    failed = False
    for name in parser.parse_args().models:
        for what, holds in _findings(name):
            print(f"{'ok  ' if holds else 'FAIL'}  {name}: {what}", flush=True)
            failed |= not holds
    return int(failed)


def _findings(name: str) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield from CHECKS[name](Path(folder))
        except (relay_onnx.Error, EngineFailed) as error:
            yield Finding(f"{type(error).__name__}: {error}", holds=False)


if __name__ == "__main__":
    sys.exit(main())
