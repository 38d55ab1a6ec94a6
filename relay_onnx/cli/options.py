"""The options that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path

MODEL = "an ONNX model"
MODEL_OR_LIBRARY = "an ONNX model, or a library from `compile`"


def path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:  # a name that starts with ~ and is no user's
        return Path(text)


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return whole_number


def add_model(parser: argparse.ArgumentParser, what: str) -> None:
    """The model, and the options with which it is imported. `sources.Source` reads them."""
    parser.add_argument("model", type=path, metavar="MODEL", help=what)
    parser.add_argument(
        "--shape",
        "--input-shapes",
        action="append",
        default=[],
        help="an input's shape or an open dim's size, such as x:1,3,224,224 or batch=1; other dims stay open",
    )
    parser.add_argument(
        "--dtype", action="append", default=[], metavar="NAME=DTYPE", help="feed an input as another type"
    )
    parser.add_argument(
        "--constant", action="append", default=[], metavar="NAME=FILE", help="freeze an input to a file's array"
    )


def add_target(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--target", help="llvm for this CPU (the default), 'llvm -mcpu=x86-64-v3', 'llvm -mtriple=aarch64-linux-gnu'..."
    )


def add_tuning_records(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tuning-records", type=path, action="append", metavar="FILE", help="from `tune`; repeat it to merge files"
    )


def add_cc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cc", help="the C compiler that links; by default the usual one for the target")


def add_running(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        "--inputs",
        action="extend",
        nargs="+",
        default=[],
        metavar="[NAME=]FILE",
        help=".npy, .npz or .pb files, or a folder of input_0.pb...; by default the inputs are generated",
    )
    parser.add_argument("--seed", type=at_least(0), default=0, metavar="N", help="for generated inputs")
    parser.add_argument("--threads", type=at_least(1), metavar="N", help="by default every core")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
