"""Timings as Markdown tables and as an SVG chart."""

import math
import statistics
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape

from benchmarks.engines import OURS

_COLOURS = ("#0969da", "#8c959f", "#d4a72c", "#a475f9")


@dataclass(frozen=True)
class Timing:
    latency: float
    """In seconds."""
    error: float
    memory: float
    """In bytes."""


@dataclass(frozen=True)
class Measurement:
    title: str
    compile_time: float
    flops: int | None
    timings: dict[int, dict[str, Timing]]
    """By the number of threads, then by engine. A peer that cannot run the model is missing."""

    @property
    def error(self) -> float:
        return max(timings[OURS].error for timings in self.timings.values())

    def speedup(self, threads: int) -> float:
        """The fastest peer's time over ours."""
        timings = self.timings[threads]
        fastest = min((timing.latency for engine, timing in timings.items() if engine != OURS), default=math.nan)
        return fastest / timings[OURS].latency


@dataclass
class Report:
    """Tables by their headings, and the targets that were missed."""

    tables: dict[tuple[str, ...], list[Sequence[str]]] = field(default_factory=dict)
    misses: list[str] = field(default_factory=list)

    def add(self, **cells: str) -> None:
        self.tables.setdefault(tuple(name.replace("_", " ") for name in cells), []).append(list(cells.values()))
        print(*cells.values(), sep=" | ", file=sys.stderr)

    def judged(self, what: str, figure: float, *, least: float = 0, most: float = float("inf")) -> str:
        if not least <= figure <= most:
            self.misses.append(
                f"Missed: {what} is {figure:.2f}, and should be {f'{least} or more' if least else f'{most} or less'}"
            )
        return f"{figure:.2f}"

    def __str__(self) -> str:
        def lines(heading: Sequence[str], rows: list[Sequence[str]]) -> Iterator[str]:
            return (f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))

        return "\n\n".join([*("\n".join(lines(*table)) for table in self.tables.items()), *self.misses])


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.0f}" if seconds >= 0.1 else f"{1e3 * seconds:#.3g}"


def _threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---", *["---:"] * (len(header) - 1)], *rows])


def tables(measurements: Sequence[Measurement], engines: Sequence[str], peaks: Mapping[int, float]) -> str:
    parts = []
    for threads, peak in peaks.items():
        parts.append(f"Milliseconds on {_threads(threads)}, where the measured peak is {peak / 1e9:.0f} GFLOP/s:")
        parts.append(_latencies(measurements, engines, threads, peak))
    threads = next(iter(peaks))
    parts.append("Size, seconds to compile, relative L2 error against onnxruntime, and peak memory while running:")
    header = ["Model", "GFLOP", "Compile", "Error", *(f"{engine} MB" for engine in engines)]
    rows = []
    for item in measurements:
        timings = item.timings[threads]
        memory = [f"{timings[engine].memory / 1e6:.0f}" if engine in timings else "fails" for engine in engines]
        size = f"{item.flops / 1e9:.3g}" if item.flops else ""
        rows.append([item.title, size, f"{item.compile_time:.1f}", f"{item.error:.1e}", *memory])
    return "\n\n".join([*parts, table(header, rows)])


def _latencies(measurements: Sequence[Measurement], engines: Sequence[str], threads: int, peak: float) -> str:
    rows = []
    for item in measurements:
        timings = item.timings[threads]
        times = [milliseconds(timings[engine].latency) if engine in timings else "fails" for engine in engines]
        share = f"{item.flops / timings[OURS].latency / peak:.0%}" if item.flops else ""
        rows.append([item.title, *times, f"{item.speedup(threads):.2f}", share])
    if speedups := [item.speedup(threads) for item in measurements if len(item.timings[threads]) > 1]:
        rows.append(["Geometric mean", *[""] * len(engines), f"{statistics.geometric_mean(speedups):.2f}", ""])
    return table(["Model", *engines, "Fastest peer / ours", "Share of peak"], rows)


def chart(measurements: Sequence[Measurement], engines: Sequence[str], threads: int) -> str:
    """A group of bars for each model, scaled to its slowest engine."""
    width = 720
    left = 190
    longest = 440
    bar = 14
    shapes = [f'<text x="12" y="24" font-weight="bold">Latency on {_threads(threads)}; shorter is faster</text>']
    for position, engine in enumerate(engines):
        x = left + 120 * position
        shapes.append(f'<rect x="{x}" y="38" width="12" height="12" fill="{_COLOURS[position]}"/>')
        shapes.append(f'<text x="{x + 17}" y="48">{engine}</text>')
    y = 66
    for item in measurements:
        timings = item.timings[threads]
        slowest = max(timing.latency for timing in timings.values())
        middle = y + bar * len(timings) // 2 + 3
        shapes.append(f'<text x="{left - 10}" y="{middle}" text-anchor="end">{escape(item.title)}</text>')
        for engine, timing in timings.items():
            length = longest * timing.latency / slowest
            colour = _COLOURS[engines.index(engine)]
            shapes.append(f'<rect x="{left}" y="{y}" width="{length:.1f}" height="{bar - 2}" fill="{colour}"/>')
            shapes.append(f'<text x="{left + length + 6:.1f}" y="{y + 10}">{milliseconds(timing.latency)} ms</text>')
            y += bar
        y += 12
    frame = f'viewBox="0 0 {width} {y}" width="{width}" font-family="sans-serif" font-size="12" fill="#1f2328"'
    background = f'<rect width="{width}" height="{y}" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', background, *shapes, "</svg>\n"])
