"""Compile a model to a library, or to a folder for programs in C or JavaScript."""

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
        "-o",
        "--output",
        type=options.path,
        metavar="FILE",
        help="a shared library, or with .a a static one; by default the model's name with .so, .dll, .dylib or .wasm",
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--bundle",
        type=options.path,
        metavar="DIR",
        help="write the library with its interface and an example",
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
    output = args.output or (None if args.emit or args.bundle else _usual_output(source.path, args.target))
    for what, path in [("model", source.path), *(("tuning records", path) for path in args.tuning_records or ())]:
        if output and os.path.exists(output) and os.path.exists(path) and output.samefile(path):
            raise InputError(f"the output would overwrite the {what} {path}; choose another with -o")
    if args.emit:
        _emit(source, args.emit, args.target, output)
    else:
        _compile(source, args, output)
    return 0


def _usual_output(model: Path, target: str | None) -> Path:
    from relay_onnx.runtime.platforms import Platform
    from relay_onnx.targets import lowest_level, target_options

    return Path(model.stem + Platform.of(target_options(lowest_level(target or "llvm"))).suffix)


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
    from relay_onnx.codegen.archive import Archive
    from relay_onnx.codegen.bundle import Bundle
    from relay_onnx.codegen.toolchain import find_compiler
    from relay_onnx.runtime import publishing
    from relay_onnx.runtime.library import Library
    from relay_onnx.runtime.platforms import ARCHIVE
    from relay_onnx.targets import lowest_level, target_options

    started = time.monotonic()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # What can go wrong after the compilation is found out before it.
    target = target_options(lowest_level(args.target or "llvm"))
    platform = find_compiler(target, args.cc).platform
    archive = Archive(output) if output and output.suffix.lower() == ARCHIVE.suffix else None
    bundle = Bundle(args.bundle, target, args.cc) if args.bundle else None
    if output:
        publishing.check_destination(output)
        publishing.check_suffix(output, platform, may_be_archive=True)
    if archive:
        archive.check()

    model = source.compile(args.target)
    with terminal.progress("Linking"):
        if bundle:
            bundle.write(model)
        if output:
            model.export(output, cc=args.cc)
    library = Library(output or args.bundle / f"model{platform.suffix}")
    weights = library.description.weights
    written = f"{library.path} ({terminal.scaled(len(library.image), 'B')})"
    if weights.file:
        written += f" and {weights.file} ({terminal.scaled(weights.size, 'B')}), which belong together,"
    if archive:
        written += f", {archive.header.name} and relay_onnx.h"
    terminal.say(f"Wrote {written} in {time.monotonic() - started:.1f} s")
    if bundle:
        terminal.say(f"Build its example with: {shlex.join(['make', '-C', str(args.bundle)])}")
