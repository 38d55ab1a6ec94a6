"""Run a model or a library, and print or save its outputs."""

import argparse
from typing import Any

from relay_onnx.cli import options, terminal
from relay_onnx.errors import InputError

_VALUES_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, options.MODEL_OR_LIBRARY)
    options.add_target(parser)
    options.add_state(parser)
    options.add_running(parser)
    parser.add_argument(
        "--state-file",
        type=options.path,
        metavar="FILE",
        help="an .npz file that the state starts from if it exists, and is saved to afterwards",
    )
    parser.add_argument(
        "-o", "--output", type=options.path, metavar="FILE", help="save the outputs as .npz, or the only one as .npy"
    )


def main(args: argparse.Namespace) -> int:
    from relay_onnx.cli import arrays, sources
    from relay_onnx.runtime.model import executable_of
    from relay_onnx.runtime.repeating import Repetition

    if args.output and args.output.suffix not in (".npy", ".npz"):
        raise InputError(f"the output {args.output} must end in .npz or .npy")
    if args.state_file and args.state_file.suffix != ".npz":
        raise InputError(f"the state's file {args.state_file} must end in .npz")
    if sources.is_library(args.model):
        model, inputs = sources.load_library(args.model, args)
    else:
        source = sources.Source(args)
        given = source.read_inputs(args.input)
        model = source.compile(args.target, args.threads)
        inputs = sources.inputs_for(executable_of(model).signature, given, args.seed)
    ports = executable_of(model).signature.state_ports
    if args.state_file and not ports:
        raise InputError("--state-file is for a model that is compiled with --state")
    if args.state_file and args.state_file.exists():
        saved = arrays.read_arrays([str(args.state_file)], [port.name for port in ports])
        inputs = sources.restored(saved, ports) | inputs
    with terminal.progress("Running"):
        runs = Repetition(model, inputs)
        results = list(zip((port.name for port in model.outputs), runs.prepared()(), strict=True))
    if args.output:
        arrays.write_arrays(args.output, arrays.flattened(results))
    if args.state_file and runs.state:
        unfinished = args.state_file.with_suffix(".partial.npz")
        arrays.write_arrays(unfinished, runs.state.to_dict())
        unfinished.replace(args.state_file)
    for name, value in results:
        for label, array in arrays.flattened([(name, value)]).items():
            print(f"{terminal.plain(label)}: {_summary(array)}")
        if value is None or (isinstance(value, list) and not value):
            print(f"{terminal.plain(name)}: {'absent' if value is None else 'an empty sequence'}")
    return 0


def _summary(array: Any) -> str:
    from relay_onnx.elements import name_of

    shown = (repr(str(x)) if isinstance(x, str) else str(x) for x in array.flat[:_VALUES_SHOWN])
    values = [*shown, *(["..."] if array.size > _VALUES_SHOWN else [])]
    return " ".join([terminal.tensor_type(name_of(array.dtype), array.shape), "=", *values])
