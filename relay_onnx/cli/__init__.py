"""The `relay-onnx` command.

Each command is a module with `add_arguments(parser)` and `main(args)`. They import onnx and TVM only within `main`,
so that --help answers at once and running a library needs neither.
"""

import argparse
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from relay_onnx.cli import bench, cache, check, compile, execute, inspect, options, run, terminal, tune
from relay_onnx.errors import Error

COMMANDS = {
    "compile": compile,
    "run": run,
    "check": check,
    "inspect": inspect,
    "bench": bench,
    "tune": tune,
    "exec": execute,
    "cache": cache,
}

_ERROR = 2
_BROKEN_PIPE = 141
"""As if SIGPIPE had ended it."""


def main(argv: Sequence[str] | None = None) -> int:
    """Gives the exit status: 0 on success, 1 when a check finds a mismatch, and 2 on an error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _parser().parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: terminal.note(f"warning: {message}")
            status: int = COMMANDS[args.command].main(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        terminal.note("interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        return _BROKEN_PIPE
    except Exception as error:
        if os.environ.get("RELAY_ONNX_TRACEBACK"):
            raise
        terminal.note(f"error: {_explained(error)}")
        return _ERROR


def _explained(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    said = "".join(str(error).strip().splitlines()[-1:])
    return f"{type(error).__name__}: {said}\nThis is a bug in relay-onnx. RELAY_ONNX_TRACEBACK=1 shows where."


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from relay_onnx.codegen.artifact import producer

        print(producer())
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "relay-onnx",
        description="Compile ONNX models ahead of time to shared libraries, with Apache TVM.",
        epilog="The exit status is 0 on success, 1 when a check finds a mismatch, and 2 on an error.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True, parser_class=options.Parser)
    for name, module in COMMANDS.items():
        summary = str(module.__doc__)
        help_text = summary[0].lower() + summary[1:].removesuffix(".")
        module.add_arguments(commands.add_parser(name, help=help_text, description=summary))
    return parser
