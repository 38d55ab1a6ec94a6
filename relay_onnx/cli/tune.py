"""Measure the choices that a model's kernels have, and record the fastest for `compile` to use."""

import argparse
import math
import re
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import relay_onnx
from relay_onnx.cli import options, terminal

if TYPE_CHECKING:
    from relay_onnx.tuning import TuningReport

_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, options.MODEL)
    options.add_target(parser)
    options.add_kernels(parser)
    options.add_running(parser)
    parser.add_argument(
        "--budget", type=_seconds, default=300.0, metavar="SECONDS", help="such as 90, 5m or 1h; by default 5m"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=options.path,
        metavar="RECORDS",
        help="the file to add to and go on from; by default the model's name with .tuning.jsonl, in this folder",
    )
    options.add_cc(parser)
    parser.add_argument("--rpc-tracker", metavar="HOST:PORT", help="measure on the servers of TVM's RPC tracker")
    parser.add_argument("--rpc-key", metavar="KEY", help="which of the tracker's servers to use")
    options.add_json(parser)


def _seconds(text: str) -> float:
    match = re.fullmatch(rf"\s*(\d+\.?\d*|\.\d+)\s*({'|'.join(_UNITS)})\s*", text.lower())
    if match is None or not 0 < float(match[1]) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 300, 90s, 5m or 1h")
    return float(match[1]) * _UNITS[match[2]]


def main(args: argparse.Namespace) -> int:
    from relay_onnx.cli import sources
    from relay_onnx.signature import Signature

    source = sources.Source(args)
    records = args.output or Path(f"{source.path.stem}.tuning.jsonl")
    given = source.read_inputs(args.input)
    module = source.module()
    signature = Signature.of(module)
    ports = signature.inputs
    is_open = any(isinstance(dim, str) for port in ports for dim in port.shape)
    inputs = None if is_open and not given else sources.inputs_for(signature, given, args.seed)
    activity = f"Tuning {source.path.name} for {args.budget:.0f} s"
    try:
        with terminal.progress(activity) as show:
            report = relay_onnx.tune(
                module,
                records,
                args.target or "llvm",
                budget=args.budget,
                inputs=inputs,
                threads=args.threads,
                cc=args.cc,
                rpc_tracker=args.rpc_tracker,
                rpc_key=args.rpc_key,
                **source.building,
                progress=lambda report: show(f"{activity}: {_so_far(report)}"),
            )
    except KeyboardInterrupt:
        if records.exists():
            terminal.note(f"{records} holds what has been measured; the same command goes on from there")
        raise
    if args.json:
        terminal.say_json({"records": str(records), **asdict(report)})
    elif report.speedup is None:
        terminal.say(f"{_so_far(report)}. The model stays as it is.")
    else:
        terminal.say(f"{_so_far(report)}, and the model is {report.speedup:.2f} times as fast.")
        terminal.say(f"To use that, compile it with the same options and --tuning-records {shlex.quote(str(records))}")
    return 0


def _so_far(report: "TuningReport") -> str:
    return f"{report.trials} trials in {report.seconds:.0f} s made {report.improved} of {report.kernels} kernels faster"
