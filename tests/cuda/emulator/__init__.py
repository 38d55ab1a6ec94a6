"""A GPU for machines that have none: driver.cc takes the place of NVIDIA's driver, and runs the kernels on the CPU."""

import ctypes
import re
import struct
import subprocess
from pathlib import Path

from relay_onnx.backends.cuda import nvcc
from relay_onnx.runtime import gpu

_HERE = Path(__file__).parent

NO_MACHINE_CODE = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 0)
"""A fatbin without entries, to spare the time that nvcc takes."""


def build_driver(folder):
    """nvcc compiles it, since that knows where cuda.h is."""
    path = folder / gpu.DRIVER
    options = ["-std=c++17", "-O2", "--shared", "--cudart=none", "-Xcompiler=-fPIC,-U_FORTIFY_SOURCE"]
    options += [f'-DHEADERS="{_HERE}"', f"-Xlinker=-soname={gpu.DRIVER}", "-Wno-deprecated-gpu-targets"]
    subprocess.run([nvcc.find(), *options, _HERE / "driver.cc", "-o", path], check=True)
    return path


def load_driver(path):
    """From now on, this is what the name libcuda.so.1 opens in this process."""
    driver = ctypes.CDLL(str(path))
    for counter in ("bytes_in_use", "bytes_uploaded", "downloads", "launches", "graph_launches"):
        getattr(driver, f"emulated_{counter}").restype = ctypes.c_size_t
    return driver


def with_source(fatbin, source):
    """What the emulated driver loads. A real one stops reading where the fatbin ends."""
    kernels = re.findall(r"__launch_bounds__\((\d+)\) (\w+)\(", source)
    return fatbin + (source + "".join(f"ENTRY({name}, {threads})\n" for threads, name in kernels)).encode() + b"\0"
