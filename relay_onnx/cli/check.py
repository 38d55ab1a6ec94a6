"""Compare a compiled model with onnxruntime: each output's error, and both latencies."""

import argparse
import re
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from relay_onnx.cli import options, terminal
from relay_onnx.errors import Error, InputError

if TYPE_CHECKING:
    from relay_onnx.cli.comparing import Reference
    from relay_onnx.cli.culprit import Culprit
    from relay_onnx.cli.sources import Source
    from relay_onnx.testing.judgement import Difference, Judge

_EXIT_STATUS = {"match": 0, "mismatch": 1, "error": 2}
_ROUNDED_TOLERANCE = 2e-2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, options.MODEL)
    what = parser.add_mutually_exclusive_group()
    options.add_target(what)
    what.add_argument("--targets", action=options.Several, nargs="+", metavar="TARGET", help="check several targets")
    what.add_argument("--library", type=options.path, metavar="FILE", help="check a library made from the model")
    options.add_building(parser)
    options.add_running(parser)
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        metavar="ERROR",
        help="a fixed limit on the relative L2 error; by default 1e-4, or 1e-2 under 32 bits, and more where "
        "onnxruntime is as far from itself; 2e-2 with a half --precision",
    )
    parser.add_argument(
        "--absolute-tolerance",
        "--atol",
        type=_tolerance,
        metavar="ERROR",
        help="floats also match if no element is farther off than this; by default 1e-6, where onnxruntime is inexact",
    )
    parser.add_argument("--per-node", action="store_true", help="find the first node whose output departs")
    parser.add_argument(
        "--save", type=options.path, metavar="DIR", help="with --per-node, save the smallest model that shows it"
    )
    options.add_json(parser)


def _tolerance(text: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 1e-4")
    return float(text)


@dataclass
class Outcome:
    """Of one target. These are the keys of --json."""

    target: str
    status: str = "error"
    error: str | None = None
    outputs: list["Difference"] = field(default_factory=list)
    milliseconds: float | None = None
    reference: str | None = None
    reference_milliseconds: float | None = None
    first_wrong_node: "Culprit | None" = None


def main(args: argparse.Namespace) -> int:
    if args.save and not args.per_node:
        raise InputError("--save is for --per-node")
    if args.per_node and (args.library or args.targets):
        raise InputError(
            "--per-node compiles parts of the model for one --target, so it takes no --library or --targets"
        )
    if args.per_node and args.state:
        raise InputError("--per-node compiles parts of the model, so it takes no --state")
    outcomes = list(_Check(args).outcomes())
    status = max((outcome.status for outcome in outcomes), key=_EXIT_STATUS.__getitem__)
    if args.json:
        terminal.say_json({"model": str(args.model), "status": status, "targets": list(map(asdict, outcomes))})
    elif args.targets:
        _print_table(outcomes)
    elif not outcomes[0].error:
        _print_details(outcomes[0], args.per_node)
    for outcome in outcomes:
        if outcome.error:
            terminal.note(f"error: {f'{outcome.target}: ' if args.targets else ''}{outcome.error}")
    return _EXIT_STATUS[status]


class _Check:
    """Every target gets the same inputs, and the reference runs once."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.inputs: dict[str, Any] | None = None
        self.reference: Reference | None = None
        self.judge: Judge | None = None

    def outcomes(self) -> Iterator[Outcome]:
        args = self.args
        several = [
            part for text in args.targets or () for part in re.split(r"[,;]\s*(?=llvm|cuda|portable|wasm32)", text)
        ]
        for target in several or [str(args.library or args.target or "llvm")]:
            try:
                yield self._outcome(target)
            except Error as error:
                yield Outcome(target, error=str(error))

    def _outcome(self, target: str) -> Outcome:
        from relay_onnx.cli import comparing, culprit, sources
        from relay_onnx.importer import load_model
        from relay_onnx.runtime.model import executable_of
        from relay_onnx.runtime.repeating import Repetition
        from relay_onnx.runtime.threads import thread_count
        from relay_onnx.testing.judgement import Judge

        args = self.args
        source = sources.Source(self.args)
        if args.library:
            model, self.inputs = sources.load_library(args.library, args)
            _warn_if_stale(args.library, source)
        else:
            given = source.read_inputs(args.input)
            model = source.compile(target, args.threads)
            self.inputs = self.inputs or sources.inputs_for(executable_of(model).signature, given, args.seed)
        with terminal.progress("Running"):
            runs = Repetition(model, self.inputs)
            outputs = runs.prepared()()
            if runs.state:
                named = dict(zip((port.name for port in model.outputs), outputs, strict=True)) | runs.fed_back()
                outputs = [named[info.name] for info in load_model(source.path)[0].graph.output if info.name in named]
            elapsed = comparing.milliseconds(runs.prepared)
            inputs = runs.all_inputs()
            reference = self.reference = self.reference or comparing.Reference(
                source, inputs, thread_count(args.threads)
            )
        if len(outputs) != len(reference.outputs):
            raise InputError(f"{target} has {len(outputs)} outputs, and {source.path} has {len(reference.outputs)}")
        is_rounded = args.precision in ("bfloat16", "float16")
        tolerance = _ROUNDED_TOLERANCE if args.tolerance is None and is_rounded else args.tolerance
        judging = partial(Judge, tolerance=tolerance, absolute_tolerance=args.absolute_tolerance)
        with terminal.progress("Comparing"):
            if self.judge is None:
                proto, folder = load_model(source.path)
                self.judge = judging(proto, comparing.original_inputs(source, inputs), reference.outputs, folder=folder)
            differences = self.judge.compare_all(outputs)
        matches = all(difference.matches for difference in differences)
        found = culprit.find(source, inputs, target, judging, matches, args.save) if args.per_node else None
        status = "match" if matches and not found else "mismatch"
        return Outcome(target, status, None, differences, elapsed, reference.name, reference.milliseconds, found)


def _warn_if_stale(library: Any, source: "Source") -> None:
    from relay_onnx.importer.loading import source_sha256
    from relay_onnx.runtime.library import Library

    if Library(library).description.signature.source_sha256 != source_sha256(source.path):
        warnings.warn(f"{library} was compiled from other bytes than those of {source.path}", stacklevel=1)


def _print_details(outcome: Outcome, per_node: bool) -> None:
    terminal.table((d.name, d.type, "ok" if d.matches else "MISMATCH", d) for d in outcome.outputs)
    terminal.say()
    terminal.table(
        [
            ("relay-onnx", terminal.duration(outcome.milliseconds)),
            (outcome.reference, terminal.duration(outcome.reference_milliseconds)),
        ]
    )
    terminal.say()
    matches = all(difference.matches for difference in outcome.outputs)
    terminal.say(f"The outputs {'match' if matches else 'DO NOT match'} those of {outcome.reference}.")
    if found := outcome.first_wrong_node:
        terminal.say(f"The first node to depart is {found.node!r} ({found.operator}).")
        terminal.say(f"Its output {found.difference.name!r}, {found.difference.type}: {found.difference}")
        if found.saved:
            terminal.say(f"To see it again: relay-onnx check {found.saved}/model.onnx --input {found.saved}/inputs.npz")
    elif per_node:
        terminal.say("So does every node." if matches else "No node is to blame: the model differs from run to run.")
    elif not matches:
        terminal.say("--per-node finds the first node that departs.")


def _print_table(outcomes: list[Outcome]) -> None:
    def row(outcome: Outcome) -> tuple[str, ...]:
        errors = [d.relative_error for d in outcome.outputs if d.relative_error is not None]
        worst = f"{max(errors):.1e}" if errors and len(errors) == len(outcome.outputs) else "-"
        return (
            outcome.target,
            outcome.status,
            worst,
            terminal.duration(outcome.milliseconds),
            terminal.duration(outcome.reference_milliseconds),
        )

    reference = next((outcome.reference for outcome in outcomes if outcome.reference), "onnxruntime")
    terminal.table([("target", "result", "relative error", "relay-onnx", reference), *map(row, outcomes)])
