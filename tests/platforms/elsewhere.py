"""A bundle's model as a `Model` whose runs happen in another program: driver.c or driver.mjs."""

import contextlib
import io
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from relay_onnx import InputError, Model
from relay_onnx.codegen.bundle import Bundle
from relay_onnx.elements import dtype_named, storage
from relay_onnx.runtime.library import Library
from relay_onnx.runtime.model import executable_of
from tests.support.deployed import tool

HERE = Path(__file__).parent
STRICT = "CFLAGS=-O1 -Wall -Wextra -Werror"
WINE_SETTINGS = {"WINEDEBUG": "-all", "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml="}
_REFUSED = 3


def run(*command, **options):
    """Gives what it printed. Under Wine, Python starts only with pipes, and those stay open after it has ended."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
    printed = b""
    with subprocess.Popen(command, env=os.environ | WINE_SETTINGS, **streams, **options) as process:
        process.stdin.close()
        os.set_blocking(process.stdout.fileno(), False)
        status = None
        while status is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(0.05)
            printed += process.stdout.read() or b""
    said = printed.decode(errors="replace")
    if status == _REFUSED:
        raise InputError(said)
    assert status == 0, f"status {status}\n{said[-4000:]}"
    return said


def bundled(model, folder):
    """Gives the library's path."""
    Bundle(folder, executable_of(model).target, None).write(model)
    return min(folder.glob("model.*"))


def encode(arrays):
    return b"".join(np.int64([x.ndim, *x.shape, x.nbytes]).tobytes() + x.tobytes() for x in arrays)


def exchanging(library, exchange):
    """`exchange` goes from the bytes of the inputs to those of the outputs."""
    signature = Library(library).description.signature

    def engine(inputs):
        stream = io.BytesIO(exchange(encode(inputs)))

        def numbers(count):
            return np.frombuffer(stream.read(8 * count), np.int64).tolist()

        def read(port):
            shape = numbers(*numbers(1))
            return np.frombuffer(stream.read(*numbers(1)), storage(dtype_named(port.dtype))).reshape(shape).copy()

        return list(map(read, signature.output_tensors))

    return Model(SimpleNamespace(signature=signature, takes_gpu_tensors=False, start=lambda _: engine))


def in_program(library, *command):
    def exchange(inputs):
        (library.parent / "inputs").write_bytes(inputs)
        run(*command, "inputs", "outputs", library.name, cwd=library.parent)
        return (library.parent / "outputs").read_bytes()

    return exchanging(library, exchange)


def in_node(library):
    return in_program(library, tool("node"), shutil.copy(HERE / "driver.mjs", library.parent))


def driver_for(library):
    """It takes the place of the bundle's example. Gives its path."""
    shutil.copy(HERE / "driver.c", library.parent / "example.c")
    run("make", "-BC", library.parent, STRICT)
    return library.with_name("example.exe" if library.suffix == ".dll" else "example")
