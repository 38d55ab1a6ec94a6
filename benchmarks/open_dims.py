"""Time the applications' models and MiniLM beside onnxruntime, each compiled once with its dims open."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.applications import SHIPPED, Feeds
from benchmarks.building import build
from benchmarks.engines import OURS
from benchmarks.models import model_path, sentences
from benchmarks.report import milliseconds, table
from benchmarks.speed import machine
from benchmarks.worker import Worker, interleave

_ENCODERS = ("minilm", "minilm-int8")
_SENTENCE_SIZES = ((1, 12), (8, 128), (1, 512))


class Race(NamedTuple):
    model: str
    size: str
    ours: float
    theirs: float

    @property
    def speed_up(self) -> float:
        return self.theirs / self.ours

    def row(self) -> list[str]:
        return [self.model, self.size, milliseconds(self.ours), milliseconds(self.theirs), f"{self.speed_up:.2f}"]


def _case(name: str) -> tuple[Path, list[Feeds]]:
    if name in SHIPPED:
        return SHIPPED[name].path(), SHIPPED[name].inputs()
    return model_path(name), [sentences(*size) for size in _SENTENCE_SIZES]


def races(name: str, args: argparse.Namespace) -> Iterator[Race]:
    model, inputs = _case(name)
    with tempfile.TemporaryDirectory() as folder:
        job, _ = build(model, Path(folder, "model.so"), args.threads)
        with Worker(OURS, job) as ours, Worker("onnxruntime", job) as theirs:
            for feeds in inputs:
                ours.run(feeds)
                theirs.run(feeds)
                latencies = interleave({"ours": ours, "theirs": theirs}, args.rounds, args.seconds)
                size = "x".join(map(str, next(iter(feeds.values())).shape))
                yield Race(name, size, **latencies)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.open_dims", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*SHIPPED, *_ENCODERS], default=[*SHIPPED, *_ENCODERS])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.1, help="how long each engine runs in a round")
    args = parser.parse_args()
    rows = []
    means = []
    for name in args.models:
        results = list(races(name, args))
        for race in results:
            rows.append(race.row())
            print(*rows[-1], file=sys.stderr)
        if name in SHIPPED:
            means.append(statistics.geometric_mean(race.speed_up for race in results))
    if means:
        rows.append(["The applications' geometric mean", "", "", "", f"{statistics.geometric_mean(means):.2f}"])
    print(f"{machine('onnxruntime')}. Milliseconds on {args.threads} threads.\n")
    print(table(["Model", "Input", OURS, "onnxruntime", "onnxruntime / ours"], rows))


if __name__ == "__main__":
    main()
