"""Run a Python program with relay_onnx in the place of onnxruntime."""

import argparse
import os
import shutil
import subprocess
import sys

from relay_onnx.errors import InputError
from relay_onnx.substitution import REDIRECTING_FOLDER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [-m] PROGRAM [ARGUMENT ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module, as for python -m")
    parser.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM",
        help="a script, or a command on the PATH; the words after it are its own",
    )


def main(args: argparse.Namespace) -> int:
    """Python's path does the redirecting, so it also holds for the processes that the program starts."""
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise InputError("name the program to run: relay-onnx exec script.py")
    command = [*_starting(words[0], args.is_module), *words[1:]]
    folders = [str(REDIRECTING_FOLDER), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    if os.name == "posix":  # so that signals reach the program itself
        os.execve(command[0], command, environment)
    return subprocess.call(command, env=environment)


def _starting(program: str, is_module: bool) -> list[str]:
    if is_module:
        return [sys.executable, "-m", program]
    script = os.path.expanduser(program)
    command = shutil.which(script)
    if command and not script.endswith(".py"):
        return [command]
    if not (command or os.path.exists(script)):
        raise InputError(f"{program} is neither a file nor a command; for a module, use -m")
    return [sys.executable, "--", script if os.path.exists(script) else str(command)]
