"""Tensors in files: NumPy's .npy and .npz, ONNX's .pb, and text."""

import os
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from relay_onnx.cli import texts
from relay_onnx.cli.options import path as as_path
from relay_onnx.cli.values import Numbers
from relay_onnx.elements import STRING, Array
from relay_onnx.errors import Error, InputError
from relay_onnx.runtime.containers import as_tables

Given: TypeAlias = Array | Numbers | texts.Text

_SUFFIXES = (".npy", ".npz", ".pb", *texts.SUFFIXES)


def read_arrays(arguments: Iterable[str], names: Sequence[str], textual: Collection[str] = ()) -> dict[str, Given]:
    """What `[NAME=]FILE` and `NAME=VALUE` arguments give. Those without a name go to the other inputs, in order.

    The inputs that are `textual` take strings or a map.
    """
    named: dict[str, Given] = {}
    unnamed = []
    for argument in arguments:
        given, text = _split(argument, names)
        value: Numbers | texts.Text | None
        if given in textual:  # any word could be the name of a file
            value = None if text.lower().endswith(_SUFFIXES) else texts.Text.parse(text)
        else:
            value = None if given is None or os.path.exists(as_path(text)) else Numbers.parse(text)
        contents: list[tuple[str | None, Given]] = [(given, value)] if value else list(_read(as_path(text), names))
        if given is not None and len(contents) != 1:
            raise InputError(f"{as_path(text)} holds {len(contents)} arrays, so it cannot be the input {given!r}")
        for own_name, array in contents:
            name = own_name if given is None else given
            if name is None:
                unnamed.append(array)
            elif named.setdefault(name, array) is not array:
                raise InputError(f"the input {name!r} is given twice")
    listing = ", ".join(map(repr, names)) or "none"
    if unknown := [name for name in named if name not in names]:
        raise InputError(f"there is no input named {unknown[0]!r}; the model's inputs are {listing}")
    remaining = [name for name in names if name not in named]
    if len(unnamed) > len(remaining):
        raise InputError(f"{len(named) + len(unnamed)} arrays are given, but the model's inputs are {listing}")
    return named | dict(zip(remaining, unnamed, strict=False))


def _split(argument: str, names: Sequence[str]) -> tuple[str | None, str]:
    """Both a name and a path may hold `=`."""
    if "=" not in argument or os.path.exists(as_path(argument)):
        return None, argument
    name = max((name for name in names if argument.startswith(f"{name}=")), key=len, default=argument.split("=")[0])
    return name, argument[len(name) + 1 :]


def _read(path: Path, names: Sequence[str]) -> Iterator[tuple[str | None, Given]]:
    if path.is_dir():
        files = sorted(path.glob("input_*.pb"), key=lambda file: (len(file.name), file.name))
        if not files:
            raise InputError(f"{path} is a folder, and holds no input_0.pb")
        for file in files:
            yield from _read(file, names)
        return
    try:
        if path.suffix == ".pb":
            name, array = _read_tensor_proto(path)
            yield name if name in names else None, array
        elif path.suffix.lower() in texts.SUFFIXES:
            yield path.stem if path.stem in names else None, texts.Text.read(path)
        elif zipfile.is_zipfile(path):
            with np.load(path) as archive:
                for key in archive.files:
                    is_positional = key not in names and re.fullmatch(r"arr_\d+", key)
                    yield None if is_positional else key, np.asarray(archive[key])
        else:
            with path.open("rb") as stream:
                yield path.stem if path.stem in names else None, np.lib.format.read_array(stream)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Error as error:
        raise InputError(f"{path} holds no valid tensor: {error}") from None
    except Exception as error:  # NumPy, zipfile and protobuf each fail in ways of their own
        raise InputError(f"{path} is not a .npy, .npz or .pb file of numbers ({error})") from None


def _read_tensor_proto(path: Path) -> tuple[str, Array]:
    import onnx

    from relay_onnx.importer.folder import Folder
    from relay_onnx.importer.tensors import read_tensor

    tensor = onnx.TensorProto.FromString(path.read_bytes())
    return tensor.name, read_tensor(tensor, Folder(path))


def flattened(named: Iterable[tuple[str, Any]]) -> dict[str, Array]:
    """A sequence becomes `name[0]`, `name[1]`..., maps `name.keys` and `name.values`, and None nothing."""
    arrays: dict[str, Array] = {}
    for name, value in named:
        if tables := as_tables(value):
            arrays |= {f"{name}.keys": tables[0], f"{name}.values": tables[1]}
        elif isinstance(value, list):
            arrays |= {f"{name}[{position}]": item for position, item in enumerate(value)}
        elif value is not None:
            arrays[name] = value
    return arrays


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    arrays = {name: x.astype(str) if x.dtype == STRING else x for name, x in arrays.items()}  # objects would be pickled
    if path.suffix == ".npy":
        if len(arrays) != 1:
            raise InputError(f"there are {len(arrays)} outputs, and a .npy file holds one; use .npz")
        np.save(path, next(iter(arrays.values())))
        return
    # np.savez takes names as keywords, where `file` means something else.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, array)
