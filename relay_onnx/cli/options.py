"""The options that several commands share."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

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


class Several(argparse.Action):
    """An option that takes every word up to the next option. One of those may be the model, which `Parser` mends."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, words: Any, *_: Any) -> None:
        earlier = getattr(args, self.dest) or []
        setattr(args, self.dest, [*earlier, *words])
        places = [(self.dest, len(earlier) + position) for position in range(1, len(words))]
        args.perhaps_model = [*getattr(args, "perhaps_model", []), *places]


class Parser(argparse.ArgumentParser):
    """For a command with `add_model`, whose model may come after an option that takes `Several` words."""

    def parse_known_args(self, *arguments: Any, **options: Any) -> Any:
        args, unknown = super().parse_known_args(*arguments, **options)
        if "model" in args and args.model is None:
            places = reversed(getattr(args, "perhaps_model", []))
            ranked = {(dest, position): _likeness(getattr(args, dest)[position]) for dest, position in places}
            if not any(ranked.values()):
                self.error("the following arguments are required: MODEL")
            dest, position = max(ranked, key=ranked.__getitem__)
            args.model = path(getattr(args, dest).pop(position))
        return args, unknown


def _likeness(word: str) -> int:
    """How much a word looks like a model's file, and not like an input or a target."""
    file = path(word)
    if file.suffix in (".npy", ".npz") or os.path.isdir(file):
        return 0
    if file.suffix in (".onnx", ".so", ".dll", ".dylib"):
        return 3
    return 0 if not os.path.exists(file) else 1 if file.suffix == ".pb" else 2


def add_model(parser: argparse.ArgumentParser, what: str) -> None:
    """The model, and the options with which it is imported. `sources.Source` reads them."""
    model = parser.add_argument("model", type=path, metavar="MODEL", help=what)
    model.required = False  # `Parser` looks for it, and then insists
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
        "--constant",
        action="append",
        default=[],
        metavar="NAME=FILE|VALUE",
        help="freeze an input to a file's array, or to a value",
    )


def add_target(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--target",
        help="llvm for this CPU (the default), portable for any, 'portable -mtriple=...', wasm32 or cuda",
    )


def add_building(parser: argparse.ArgumentParser) -> None:
    """`sources.Source` reads these too."""
    parser.add_argument(
        "--tuning-records", type=path, action="append", metavar="FILE", help="from `tune`; repeat it to merge files"
    )
    parser.add_argument(
        "--precision",
        choices=("float32", "bfloat16", "float16"),
        help="allow the factors of products to be rounded to this, where the hardware gains by it",
    )
    add_kernels(parser)
    add_state(parser)


def add_state(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--state",
        action="append",
        metavar="auto|INPUT=OUTPUT",
        help="keep an output inside the library, as the next run's input; auto pairs past* with present*",
    )


def add_kernels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kernels", choices=("auto", "own", "tvm"), help="whose kernels to use; auto takes ours where it can"
    )


def add_cc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cc", help="the C compiler that links; by default the usual one for the target")


def add_running(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        "--inputs",
        action=Several,
        nargs="+",
        default=[],
        metavar="INPUT",
        help="[NAME=]FILE for .npy, .npz, .pb, .txt or .json, a folder of input_0.pb..., or a value such as "
        "sr=16000; without files, the other inputs are generated",
    )
    parser.add_argument("--seed", type=at_least(0), default=0, metavar="N", help="for generated inputs")
    parser.add_argument("--threads", type=at_least(1), metavar="N", help="by default every core")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
