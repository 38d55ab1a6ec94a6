"""The model and the inputs that a command's arguments name."""

import argparse
import copy
import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import relay_onnx
from relay_onnx.cli import terminal
from relay_onnx.cli.arrays import read_arrays
from relay_onnx.cli.shapes import parse_shapes
from relay_onnx.cli.texts import Text
from relay_onnx.cli.values import Numbers
from relay_onnx.elements import dtype_named, is_emulated, name_of
from relay_onnx.errors import InputError
from relay_onnx.runtime import Model, platforms
from relay_onnx.runtime.model import executable_of, with_threads
from relay_onnx.signature import Kind, Port, Signature

if TYPE_CHECKING:
    import onnx


def is_library(path: Path) -> bool:
    is_named_so = any(path.suffix == system.suffix for system in platforms.SYSTEMS.values())
    if is_named_so or not os.path.isfile(path):
        return is_named_so
    with path.open("rb") as file:
        return platforms.kind_of(file.read(8)) is not None


class Source:
    """An ONNX model, with the arguments for importing it."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.path: Path = args.model
        self.building = _build_options(args)
        """Keywords for `build`."""
        if "state" in self.building:
            self.building["state"] = self._pairs(self.building["state"])
        self.shape: dict[str, Any] = {}
        self.dtype = dict(map(_dtype_entry, args.dtype))
        frozen = read_arrays(args.constant, list(self.declared), self._textual()) if args.constant else {}
        self.constants = {name: x if isinstance(x, np.ndarray) else self._typed(name, x) for name, x in frozen.items()}
        if args.shape:
            dims = [dim.dim_param for tensor in self.declared.values() for dim in tensor.shape.dim if dim.dim_param]
            self.shape = parse_shapes(args.shape, self.declared, dict.fromkeys(dims))

    @functools.cached_property
    def _types(self) -> dict[str, tuple[Kind, "onnx.TypeProto.Tensor"]]:
        """Of each input that has no default. They are copies, so that the weights can be freed."""
        from relay_onnx.importer import fed_inputs, load_model
        from relay_onnx.importer.containers import declared_type

        inputs = fed_inputs(load_model(self.path)[0])
        return {info.name: copy.deepcopy(declared_type(info.type, f"the input {info.name!r}")) for info in inputs}

    @functools.cached_property
    def declared(self) -> dict[str, "onnx.TypeProto.Tensor"]:
        return {name: tensor for name, (_, tensor) in self._types.items()}

    def _textual(self) -> list[str]:
        from onnx import TensorProto

        return [name for name, (kind, x) in self._types.items() if kind == "map" or x.elem_type == TensorProto.STRING]

    def _pairs(self, arguments: Sequence[str]) -> Any:
        if [argument.strip() for argument in arguments] == ["auto"]:
            return "auto"
        pairs = {}
        for argument in arguments:
            is_one = argument.count("=") == 1  # so a name may hold a comma
            for entry in [argument] if is_one else filter(None, re.split(r"[,\s]+", argument)):
                taken, sign, given = (part.strip() for part in entry.partition("="))
                if not (taken and sign and given):
                    raise InputError(f"cannot read --state {argument!r}; write auto, or pairs like state=stateN")
                pairs[taken] = given
        return pairs

    def _typed(self, name: str, value: Numbers | Text) -> Any:
        from relay_onnx.importer.tensors import dtype_of

        declared = self.declared[name]
        if not declared.elem_type:
            return value.numbers if isinstance(value, Numbers) else value.content
        shape = tuple(dim.dim_value or "?" for dim in declared.shape.dim)
        return _restored(value, Port(name, name_of(dtype_of(declared.elem_type)), shape))

    @property
    def options(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype, "constants": self.constants}

    def read_inputs(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The arrays in these files. They also give a shape to each input for which the model has none."""
        if not arguments:
            return {}
        given = read_arrays(arguments, [name for name in self.declared if name not in self.constants], self._textual())
        self.shape = {
            name: x.shape for name, x in given.items() if not self.declared[name].HasField("shape")
        } | self.shape
        return given

    def module(self) -> Any:
        with terminal.progress(f"Importing {self.path.name}"):
            return relay_onnx.from_onnx(self.path, **self.options)[0]

    def compile(self, target: Any, threads: int | None = None) -> Model:
        module = self.module()
        with terminal.progress(f"Compiling {self.path.name}"):
            return with_threads(relay_onnx.build(module, target or "llvm", **self.building), threads)


def _build_options(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name, None) for name in ("tuning_records", "precision", "kernels", "state")}
    return {name: setting for name, setting in given.items() if setting}


def _dtype_entry(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.+)[:=](\w+)", text, re.DOTALL)
    if match is None:
        raise InputError(f"cannot read --dtype {text!r}; write it like input_ids=int32")
    return match[1], match[2]


def load_library(path: Path, args: argparse.Namespace) -> tuple[Model, dict[str, Any]]:
    """A library, and the inputs to run it on. Its shapes are settled, so --shape sizes the generated inputs."""
    if args.dtype or args.constant or args.target or _build_options(args):
        flags = "--target, --dtype, --constant, --precision, --kernels, --state and --tuning-records"
        raise InputError(f"{path} is compiled already; {flags} belong to `compile`")
    model = relay_onnx.load(path, args.threads)
    names = [port.name for port in (*model.inputs, *executable_of(model).signature.state_ports)]
    dims = dict.fromkeys(dim for port in model.inputs for dim in port.shape if isinstance(dim, str))
    sizes = parse_shapes(args.shape, names, dims)
    textual = [port.name for port in model.inputs if port.kind == "map" or port.dtype == "string"]
    return model, inputs_for(executable_of(model).signature, read_arrays(args.input, names, textual), args.seed, sizes)


def inputs_for(
    signature: Signature, given: Mapping[str, Any], seed: int, shapes: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """What is given. Unless some of that is from files, the other inputs are generated. A state never is."""
    state = restored(given, signature.state_ports)
    signature = signature.visible()
    inputs = restored(given, signature.inputs)
    if all(_is_typed(given[name]) for name in inputs) and len(inputs) < len(signature.inputs):
        return _generated(signature, inputs, seed, shapes or {}) | state
    return inputs | state


def _is_typed(given: Any) -> bool:
    return isinstance(given, Numbers) or (isinstance(given, Text) and not given.is_from_file)


def restored(given: Mapping[str, Any], ports: Sequence[Port]) -> dict[str, Any]:
    return {port.name: _restored(given[port.name], port) for port in ports if port.name in given}


def _generated(signature: Signature, inputs: Mapping[str, Any], seed: int, shapes: Mapping[str, Any]) -> dict[str, Any]:
    from relay_onnx.seeding import seeded_inputs

    sizes = {name: size for name, size in shapes.items() if isinstance(size, int)}
    for port in signature.inputs:
        if port.name in inputs:
            pairs = zip(port.shape, getattr(inputs[port.name], "shape", ()), strict=False)
            sizes |= {dim: size for dim, size in pairs if isinstance(dim, str)}
    ports = [
        replace(port, shape=tuple("?" if size is None else size for size in shapes[port.name]))
        if isinstance(shapes.get(port.name), list)
        else port
        for port in signature.inputs
    ]
    examples = dict(signature.example_sizes)
    chosen = {d: examples.get(d, 1) for port in ports for d in port.shape if isinstance(d, str) and d not in sizes}
    if chosen:
        settings = ", ".join(f"{dim} = {size}" for dim, size in chosen.items())
        terminal.note(f"note: the inputs are generated with {settings}; --shape gives other sizes")
    return seeded_inputs(ports, sizes | chosen, seed) | dict(inputs)


def _restored(array: Any, port: Port) -> Any:
    """NumPy's files record bfloat16 and its kind only as bytes of some length. A `Numbers` has no dtype at all."""
    if isinstance(array, Numbers):
        return array.as_input(port.name, port.dtype, len(port.shape))
    if isinstance(array, Text):
        given = array.as_input(port)
        return Numbers(given).as_input(port.name, port.dtype, len(port.shape)) if port.is_plain else given
    dtype = dtype_named(port.dtype)
    is_bytes = array.dtype == np.dtype(f"V{dtype.itemsize}")
    return array.view(dtype) if is_bytes and is_emulated(dtype) else array
