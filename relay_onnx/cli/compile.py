"""Compile a model to a shared library, or to a folder for C programs."""

import argparse
import gc
import os
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from relay_onnx.cli import options, terminal
from relay_onnx.errors import InputError

if TYPE_CHECKING:
    from relay_onnx.cli.sources import Source


STAGES = ("core", "module", "tir", "asm", "cuda")
"""What --emit can write."""

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
"""A graph is many small objects that stay alive. At Python's rate, looking through them takes a tenth of the time."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, options.MODEL)
    options.add_target(parser)
    options.add_building(parser)
    parser.add_argument(
        "-o", "--output", type=options.path, metavar="FILE", help="by default the model's name with .so, in this folder"
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--bundle",
        type=options.path,
        metavar="DIR",
        help="write the library with a C interface and an example",
    )
    instead.add_argument("--emit", choices=STAGES, help="write a stage of the compilation as text, and no library")
    options.add_cc(parser)
    parser.add_argument(
        "--wheels", type=options.path, metavar="DIR", help="has no effect: a bundle needs nothing of TVM's"
    )


def main(args: argparse.Namespace) -> int:
    from relay_onnx.cli.sources import Source

    if args.wheels and not args.bundle:
        raise InputError("--wheels is for --bundle")
    source = Source(args)
    output = args.output or (None if args.emit or args.bundle else Path(f"{source.path.stem}.so"))
    for what, path in [("model", source.path), *(("tuning records", path) for path in args.tuning_records or ())]:
        if output and os.path.exists(output) and os.path.exists(path) and output.samefile(path):
            raise InputError(f"the output would overwrite the {what} {path}; choose another with -o")
    if args.emit:
        _emit(source, args.emit, args.target, output)
    else:
        _compile(source, args, output)
    return 0


def _emit(source: "Source", stage: str, target: Any, output: Path | None) -> None:
    from relay_onnx.building import BuildOptions, listing
    from relay_onnx.importer import import_model

    if stage == "core":
        with terminal.progress(f"Importing {source.path.name}"):
            text = str(import_model(source.path, **source.options).graph)
    elif stage == "module":
        text = str(source.module())
    else:
        module = source.module()
        with terminal.progress(f"Compiling {source.path.name}"):
            text = listing(
                module, stage, BuildOptions(target or ("cuda" if stage == "cuda" else "llvm"), **source.building)
            )
    if output is None:
        terminal.say(text.expandtabs())
    else:
        output.write_text(text + "\n", encoding="utf-8")


def _compile(source: "Source", args: argparse.Namespace, output: Path | None) -> None:
    from relay_onnx.codegen import linking
    from relay_onnx.codegen.bundle import Bundle
    from relay_onnx.runtime import publishing
    from relay_onnx.runtime.library import Library
    from relay_onnx.targets import parse_target, target_options

    started = time.monotonic()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # What can go wrong after the compilation is found out before it.
    target = target_options(parse_target(args.target or "llvm"))
    linking.find_compiler(target, args.cc)
    bundle = Bundle(args.bundle, target, args.cc) if args.bundle else None
    if output:
        publishing.check_destination(output)

    model = source.compile(target)
    with terminal.progress("Linking"):
        if bundle:
            bundle.write(model)
        if output:
            model.export(output, cc=args.cc)
    library = Library(output or args.bundle / "model.so")
    weights = library.description.weights
    written = f"{library.path} ({terminal.scaled(len(library.image), 'B')})"
    if weights.file:
        written += f" and {weights.file} ({terminal.scaled(weights.size, 'B')}), which belong together,"
    terminal.say(f"Wrote {written} in {time.monotonic() - started:.1f} s")
    if bundle:
        terminal.say(f"Build its example with: {shlex.join(['make', '-C', str(args.bundle)])}")
