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
import onnx

import relay_onnx
from benchmarks.applications import SHIPPED
from benchmarks.building import build, worst_error
from benchmarks.engines import OURS, Run
from benchmarks.models import TITLES, model_path, sample_inputs, sentences, tolerance
from benchmarks.report import milliseconds
from benchmarks.worker import EngineFailed, Worker, interleave
from relay_onnx.core.dtypes import Array
from relay_onnx.testing.judgement import Judge
from relay_onnx.testing.oracle import OnnxRuntime

THREADS = min(2, os.cpu_count() or 1)
SENTENCE_SIZES = ((1, 1), (1, 7), (3, 33), (8, 16), (2, 200), (1, 128))

_MOST_NOISE = 1.15
"""How many times as far from the float model as onnxruntime a quantised one may be."""


class Finding(NamedTuple):
    what: str
    holds: bool = True


def _compiled(name: str, library: Path, like: dict[str, Array] | None = None) -> tuple[Worker, Finding]:
    job, seconds = build(model_path(name), library, THREADS, like)
    return Worker(OURS, job), Finding(f"compiles in {seconds:.1f} s")


def _compared(name: str, worker: Worker, oracle: OnnxRuntime, feeds: dict[str, Array]) -> Finding:
    error = worst_error(worker.run(feeds), oracle.run(feeds))
    return Finding(f"error {error:.1e} at {_size(feeds)} (limit {tolerance(name):.0e})", error <= tolerance(name))


def _size(feeds: dict[str, Array]) -> str:
    return "x".join(map(str, next(iter(feeds.values())).shape))


def static(name: str, folder: Path) -> Iterator[Finding]:
    feeds = sample_inputs(name)
    worker, compiles = _compiled(name, folder / "model.so", feeds)
    with worker:
        yield compiles
        yield _compared(name, worker, OnnxRuntime(model_path(name)), feeds)


def open_dims(name: str, folder: Path) -> Iterator[Finding]:
    """One library for all sizes, which must be nearly as fast as a static one."""
    oracle = OnnxRuntime(model_path(name))
    worker, compiles = _compiled(name, folder / "open.so")
    with worker:
        yield compiles
        for batch, length in SENTENCE_SIZES:
            feeds = sentences(batch, length)
            yield _compared(name, worker, oracle, feeds)
        with _compiled(name, folder / "static.so", feeds)[0] as fixed:
            fixed.run(feeds)
            slow, fast = interleave({"open": worker, "static": fixed}, rounds=7, seconds=0.25).values()
        times = f"{milliseconds(slow)} ms at 1x128, against {milliseconds(fast)} ms static"
        yield Finding(f"{times}: {slow / fast:.2f} times (limit 1.2)", slow <= 1.2 * fast)


def quantised(folder: Path) -> Iterator[Finding]:
    """One flipped rounding cascades, so no two engines agree. What counts is the distance from the float model."""
    theirs, exact = (OnnxRuntime(model_path(name)) for name in ("minilm-int8", "minilm"))
    for like, sizes in ((sample_inputs("minilm-int8"), [(1, 128)]), (None, SENTENCE_SIZES)):
        worker, compiles = _compiled("minilm-int8", folder / "model.so", like)
        with worker:
            yield compiles
            for size in sizes:
                inputs = [sentences(*size, seed) for seed in range(10)]
                answers = list(map(exact.run, inputs))
                own, peer = (
                    np.mean(list(map(worst_error, map(engine.run, inputs), answers))) for engine in (worker, theirs)
                )
                where = f"at {size[0]}x{size[1]}, {'fixed' if like else 'open'}"
                distances = f"{own:.3f} from the float model {where}, and onnxruntime {peer:.3f}"
                yield Finding(f"{distances}: {own / peer:.2f} times (limit {_MOST_NOISE})", own <= _MOST_NOISE * peer)


def shipped(name: str, folder: Path) -> Iterator[Finding]:
    """One library for every size. A quantised model that ships without its float one is judged as `check` does."""
    application = SHIPPED[name]
    path = application.path()
    oracle = OnnxRuntime(path)
    job, seconds = build(path, folder / "model.so", THREADS)
    yield Finding(f"compiles in {seconds:.1f} s")
    with Worker(OURS, job) as worker:
        for feeds in application.inputs():
            if application.is_quantised:
                judge = Judge(onnx.load(path), feeds, oracle.run(feeds))
                for difference in judge.compare_all(worker.run(feeds)):
                    yield Finding(f"{difference} at {_size(feeds)}", difference.matches)
            else:
                yield _compared(name, worker, oracle, feeds)


def whisper_decoder(folder: Path) -> Iterator[Finding]:
    """Optimum's first call has empty caches and takes one branch. Its later ones take the other."""
    oracle = OnnxRuntime(model_path("whisper-decoder"))
    worker, compiles = _compiled("whisper-decoder", folder / "model.so")
    with worker:
        yield compiles
        for batch in (1, 2):
            caches = [info.name for info in oracle.session.get_inputs() if info.name.startswith("past")]
            feeds = {
                "input_ids": np.tile([50258, 50259, 50359, 50363], (batch, 1)),
                "encoder_hidden_states": np.random.default_rng(0).standard_normal((batch, 1500, 384), np.float32),
                "use_cache_branch": np.array([False]),
            } | dict.fromkeys(caches, np.zeros((batch, 6, 0, 64), np.float32))
            for step in range(3):
                yield _compared("whisper-decoder", worker, oracle, feeds)
                logits, *present = worker.run(feeds)
                feeds |= {name: x for name, x in zip(caches, present, strict=False) if step == 0 or ".decoder." in name}
                feeds |= {"input_ids": logits[:, -1:].argmax(-1), "use_cache_branch": np.array([True])}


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
        ours = _greedy(worker.run)
        theirs = _greedy(OnnxRuntime(model_path("distilgpt2-cache")).run)
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    yield Finding(f"{same} of {len(theirs)} greedy tokens are onnxruntime's", ours == theirs)


def _greedy(run: Run) -> list[int]:
    prompt = [818, 262, 3726, 11, 262, 4831, 286]
    names = [f"past.{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    cache = [np.zeros((1, 12, 0, 64), np.float32)] * len(names)
    tokens = list(prompt)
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
    "minilm-int8": quantised,
    "minilm-open": functools.partial(open_dims, "minilm"),
    "piper": piper,
    "distilgpt2-cache": decoding,
    "whisper-decoder": whisper_decoder,
    **{name: functools.partial(shipped, name) for name in SHIPPED},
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
