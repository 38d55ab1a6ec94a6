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
    from relay_onnx.runtime.model import signature_of
    from relay_onnx.runtime.threads import thread_count

    source = None
    if not sources.is_library(args.model):
        source = sources.Source(args)
        given = source.read_inputs(args.input)
        model = source.compile(args.target, args.threads)
        inputs = sources.inputs_for(signature_of(model), given, args.seed)
    elif args.compare or args.profile:
        raise InputError("--compare and --profile need the ONNX model, not a library")
    else:
        model, inputs = sources.load_library(args.model, args)

    threads = thread_count(args.threads)
    with terminal.progress("Timing"):
        model.run(inputs)
        times: dict[str, float | None] = {"relay-onnx": comparing.milliseconds(lambda: model.run(inputs))}
        kernels = _profile(source, args, inputs) if source and args.profile else []
        if source and args.compare:
            times[args.compare] = comparing.Reference(source, inputs, threads).milliseconds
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
    total = sum(kernel.milliseconds for kernel in kernels) or 1

    def row(kernel: "KernelTime") -> tuple[str, ...]:
        elapsed = kernel.milliseconds
        rates = (
            f"{amount / elapsed / 1e6:.1f}" if amount and elapsed else "-" for amount in (kernel.flops, kernel.bytes)
        )
        return f"{elapsed:.3f}", f"{elapsed / total:.1%}", *rates, kernel.kernel, ", ".join(kernel.nodes)

    slowest_first = sorted(kernels, key=lambda kernel: -kernel.milliseconds)
    terminal.table([("ms", "share", "GFLOP/s", "GB/s", "kernel", "nodes"), *map(row, slowest_first)])
    terminal.say()
