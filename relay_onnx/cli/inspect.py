"""Describe a model or a library, without running any of it."""

import argparse
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

from relay_onnx.cli import options, terminal
from relay_onnx.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, options.MODEL_OR_LIBRARY)
    parser.add_argument("--verify", action="store_true", help="compare a library's weights with their checksum")
    options.add_json(parser)


def main(args: argparse.Namespace) -> int:
    from relay_onnx.cli.sources import Source, is_library

    if is_library(args.model):
        facts = _library_facts(args.model, args.verify)
        show = _print_library
    elif args.verify:
        raise InputError(f"--verify is for libraries, and {args.model} is not one")
    else:
        from relay_onnx.cli.survey import survey

        with terminal.progress(f"Importing {args.model.name}"):
            facts = survey(Source(args))
            show = _print_model
    (terminal.say_json if args.json else show)(facts)
    return 0


def _library_facts(path: Any, verify: bool) -> dict[str, Any]:
    from relay_onnx.runtime.library import Library

    library = Library(path)
    if verify:
        library.verify()
    signature = library.description.signature
    facts = {"format": library.format} | replace(library.description, signature=signature.visible()).to_dict()
    if signature.state:
        facts["state"] = list(map(asdict, signature.state_ports))
    return facts | ({"verified": True} if verify else {})


def _print_library(facts: Mapping[str, Any]) -> None:
    target = facts["target"]
    weights = facts["weights"]
    levels = facts.get("levels", ())
    flags = [
        f"-{name}={','.join(value) if isinstance(value, list) else value}"
        for name, value in target.items()
        if name not in ("kind", "keys", "tag", "host", *["mcpu", "mattr"] * bool(levels))
    ]
    terminal.table(
        [
            ("Format", f"version {facts['format']}, by {facts['producer']}"),
            ("TVM", f"{facts['tvm_version']} ({facts['dialect'].title()})"),
            ("Target", " ".join([target["kind"], *flags])),
            ("CPU", " ".join([facts["cpu"]["architecture"], *facts["cpu"]["features"]])),
            *[("Levels", ", ".join(level["name"] for level in levels))] * bool(levels),
            ("Source", f"sha256 {facts['source_sha256']}" if facts["source_sha256"] else "unknown"),
            ("Weights", (weights["file"] or "in the library") + ", verified" * ("verified" in facts)),
        ]
    )
    _print_ports(facts)


def _print_model(facts: Mapping[str, Any]) -> None:
    flops = facts["flops"]
    if isinstance(flops, int):
        flops = f"{terminal.scaled(flops, '')} in matrix products and convolutions"
    terminal.table(
        [
            ("Producer", facts["producer"] or "unknown"),
            ("Opsets", ", ".join(f"{domain} {version}" for domain, version in facts["opsets"].items())),
            ("Parameters", f"{facts['parameters']:,} ({terminal.scaled(facts['parameter_bytes'], 'B')})"),
            ("FLOPs", flops or ("unknown" if facts["problem"] else "depend on open dims, which --shape can fix")),
        ]
    )
    _print_ports(facts)
    _section(f"Operators ({sum(facts['operators'].values())} nodes)", facts["operators"].items())
    terminal.say(
        f"\nIt cannot be compiled as it is: {facts['problem']}" if facts["problem"] else "\nAll of it is supported."
    )


def _print_ports(facts: Mapping[str, Any]) -> None:
    def kind(port: Mapping[str, Any]) -> str:
        tensor = terminal.tensor_type(port["dtype"], port["shape"])
        if port.get("key_dtype"):
            maps = f"sequence of {port['shape'][0]} maps" if port["kind"] == "map_sequence" else "map"
            return f"{maps} from {port['key_dtype']} to {port['dtype']}"
        return tensor if port["kind"] == "tensor" else f"{port['kind'].replace('_', ' ')} of {tensor}"

    for group in ("inputs", "outputs", *["state"] * ("state" in facts)):
        _section(group.title(), [(port["name"], kind(port)) for port in facts[group]])


def _section(title: str, rows: Iterable[tuple[object, object]]) -> None:
    terminal.say(f"\n{title}")
    terminal.table(rows, indent="  ")
