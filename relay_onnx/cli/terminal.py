"""What the commands print. Results go to standard output, and everything else to standard error."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from relay_onnx.display import plain as plain
from relay_onnx.display import progress as progress


def say(text: str = "", stream: TextIO | None = None) -> None:
    print("\n".join(map(plain, text.split("\n"))), file=stream)


def note(text: str) -> None:
    say(text, sys.stderr)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Columns are aligned and never cut short, so that names can be copied and lines searched."""
    from rich.cells import cell_len

    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        print(indent + "  ".join(padded).rstrip())


def tensor_type(dtype: object, shape: Iterable[object]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def duration(milliseconds: float | None) -> str:
    return "-" if milliseconds is None else f"{milliseconds:.{3 if milliseconds < 1 else 2}f} ms"


def scaled(amount: float, unit: str) -> str:
    """Such as `25.6 MB`."""
    for prefix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if amount >= size:
            return f"{amount / size:.1f} {prefix}{unit}"
    return f"{amount:.0f} {unit}".rstrip()
