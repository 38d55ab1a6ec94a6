"""Standing in for the CUDA support that the tests' TVM lacks, so that Relay's own CUDA build can be run.

The device's memory is the host's. Relay's host code finds no kernel in the module, and so asks for a global function.
"""

import contextlib
import ctypes
import math
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import tvm

from relay_onnx.backends.cuda.source import translation_unit
from tests.cuda import emulator, relay_printer

_HEADER = Path(emulator.__file__).with_name("relay.h")
_MOST_THREADS = 1024
_MOST_BLOCKS = {"blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535}


@contextlib.contextmanager
def receiving_kernels():
    """What Relay builds for CUDA within this runs on the emulator. Gives a list that collects its kernels."""
    kernels = []

    def build(module, _target):
        printed = {name.name_hint: relay_printer.print_kernel(function) for name, function in module.functions.items()}
        kernels.extend(printed.values())
        library = _compiled(printed.values())
        for name, kernel in printed.items():
            launch = partial(_launch, library, kernel.name, relay_printer.dimensions(module[name]))
            tvm.register_func(name, launch, override=True)
        return tvm.get_global_func("runtime.CSourceModuleCreate")("", "c", [], [])

    tvm.register_func("device_api.cuda", tvm.get_global_func("device_api.cpu"), override=True)
    tvm.register_func("target.build.cuda", build, override=True)
    without_vectors = tvm.transform.PassContext(config={"tir.disable_vectorize": True})  # the printer has none
    try:
        with without_vectors, mock.patch.object(tvm.runtime.Device, "compute_version", "8.0"):
            yield kernels
    finally:
        tvm._ffi.registry.remove_global_func("target.build.cuda")


def _compiled(kernels):
    source = emulator.with_source(b"", translation_unit(kernels)).removesuffix(b"\0")
    headers = ["-I", _HEADER.parent, "-include", _HEADER]
    options = ["-std=c++17", "-O0", "-ffp-contract=off", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-w"]
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *options, "-shared", "-fPIC", *headers, "-x", "c++", "-", "-o", f"{folder}/k.so"]
        result = subprocess.run(command, input=source, capture_output=True, check=False)
        assert result.returncode == 0, result.stderr.decode()[:1000]
        library = ctypes.CDLL(f"{folder}/k.so")
    library.launch.restype = ctypes.c_bool
    return library


def _launch(library, name, dimensions, *arguments):
    extents = dict(zip(dimensions, arguments[len(arguments) - len(dimensions) :], strict=True))
    blocks, threads = (
        math.prod(n for key, n in extents.items() if key.startswith(kind)) for kind in ("block", "thread")
    )
    is_possible = all(0 < extents.get(key, 1) <= most for key, most in _MOST_BLOCKS.items())
    assert is_possible and 0 < threads <= _MOST_THREADS, f"a GPU would refuse a launch of {extents}"
    words = (ctypes.c_uint64 * len(arguments))(*(getattr(argument, "value", argument) or 0 for argument in arguments))
    entry = ctypes.byref(ctypes.c_char.in_dll(library, f"entry_{name}"))
    assert library.launch(entry, words, blocks, threads), f"only some threads of {name} came to a barrier or a shuffle"
