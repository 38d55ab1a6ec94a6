"""What the commands print. Results go to standard output, and everything else to standard error."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO


def plain(text: object) -> str:
    """Names come from the model, and must not reach a terminal as control characters."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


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


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Callable[[str], None]]:
    """Show what is going on and for how long, on a terminal only. Gives a function that changes the text."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task(plain(activity), total=None)
        yield lambda text: display.update(task, description=plain(text))
