"""Time a model, beside onnxruntime or kernel by kernel."""

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from relay_onnx.cli import options, terminal
from relay_onnx.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from relay_onnx.backends.profile import KernelTime
    from relay_onnx.cli.sources import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, options.MODEL_OR_LIBRARY)
    options.add_target(parser)
    options.add_building(parser)
    options.add_running(parser)
    parser.add_argument("--compare", choices=["onnxruntime"], help="time it too, on the same inputs and threads")
    parser.add_argument("--profile", action="store_true", help="show each kernel's time, GFLOP/s and GB/s")
    options.add_json(parser)


def main(args: argparse.Namespace) -> int:
    from relay_onnx.cli import comparing, sources
    from relay_onnx.runtime.model import executable_of
    from relay_onnx.runtime.repeating import Repetition
    from relay_onnx.runtime.threads import thread_count

    source = None
    if not sources.is_library(args.model):
        source = sources.Source(args)
        given = source.read_inputs(args.input)
        model = source.compile(args.target, args.threads)
        inputs = sources.inputs_for(executable_of(model).signature, given, args.seed)
    elif args.compare or args.profile:
        raise InputError("--compare and --profile need the ONNX model, not a library")
    else:
        model, inputs = sources.load_library(args.model, args)

    threads = thread_count(args.threads)
    with terminal.progress("Timing"):
        runs = Repetition(model, inputs)
        runs.prepared()()
        times: dict[str, float | None] = {"relay-onnx": comparing.milliseconds(runs.prepared)}
        kernels = _profile(source, args, inputs) if source and args.profile else []
        if source and args.compare:
            times[args.compare] = comparing.Reference(source, runs.all_inputs(), threads).milliseconds
    if args.json:
        terminal.say_json({"threads": threads, "milliseconds": times, "kernels": list(map(asdict, kernels))})
        return 0
    if kernels:
        _print_profile(kernels)
    terminal.table((name, terminal.duration(elapsed)) for name, elapsed in times.items())
    return 0


def _profile(source: "Source", args: argparse.Namespace, inputs: dict[str, Any]) -> list["KernelTime"]:
    from relay_onnx.backends.profile import profile
    from relay_onnx.building import BuildOptions, compile_as_built

    module = source.module()
    building = BuildOptions(args.target or "llvm", **source.building)
    if building.are_for_tvm(module):
        raise UnsupportedError("--profile is for our own kernels; TVM's debug executor profiles TVM's")
    return profile(compile_as_built(module, building, profile=True), inputs, args.threads)


def _print_profile(kernels: list["KernelTime"]) -> None:
    """Kernels with the same code, as those of a model's layers have, make one row."""
    total = sum(kernel.milliseconds for kernel in kernels) or 1
    by_code: dict[object, list[KernelTime]] = {}
    for kernel in kernels:
        by_code.setdefault((kernel.kernel, kernel.code), []).append(kernel)
    times = {code: sum(kernel.milliseconds for kernel in alike) for code, alike in by_code.items()}

    def row(code: object) -> tuple[str, ...]:
        elapsed = times[code]
        first = by_code[code][0]
        count = len(by_code[code])
        amounts = first.flops, first.bytes
        rates = (f"{count * amount / elapsed / 1e6:.1f}" if amount and elapsed else "-" for amount in amounts)
        nodes = ", ".join(first.nodes) + f" and {count - 1} more like it" * (count > 1)
        return f"{elapsed:.3f}", f"{elapsed / total:.1%}", str(count), *rates, first.kernel, nodes

    slowest_first = sorted(times, key=lambda code: -times[code])
    terminal.table([("ms", "share", "times", "GFLOP/s", "GB/s", "kernel", "nodes"), *map(row, slowest_first)])
    terminal.say()
