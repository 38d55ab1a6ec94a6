"""What both the commands and the library show on a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator


def plain(text: object) -> str:
    """Names come from the model, and must not reach a terminal as control characters."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Callable[[str], None]]:
    """Show what is going on and for how long, on a terminal only. Gives a function that changes the text."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task(plain(activity), total=None)
        yield lambda text: display.update(task, description=plain(text))
