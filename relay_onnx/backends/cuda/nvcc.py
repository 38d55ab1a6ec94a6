"""From CUDA source to a fatbin."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from relay_onnx.errors import InputError, ToolchainError
from relay_onnx.scratch import check_room, scratch_folder

# No fast math. Nor are multiplies and adds fused unless a kernel says so, so every architecture rounds alike.
_OPTIONS = ("--fatbin", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--fmad=false", "--disable-warnings")


def find() -> str:
    if named := os.environ.get("NVCC"):
        if found := shutil.which(named):
            return found
        raise ToolchainError(f"the variable NVCC names {named!r}, which was not found")
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    for candidate in ["nvcc", *(f"{home}/bin/nvcc" for home in homes if home)]:
        if found := shutil.which(candidate):
            return found
    raise ToolchainError(
        "compiling for CUDA needs nvcc, which was not found; install the CUDA toolkit, and put nvcc on the PATH or "
        "name it with the variable NVCC"
    )


def architectures(option: str) -> list[str]:
    """Those of a target's `arch`, such as sm_80,sm_90, the oldest first."""
    names = set(option.split(","))
    for name in names:
        if not re.fullmatch(r"sm_\d{2,3}", name):
            raise InputError(f"-arch takes names such as sm_90, with commas between them, not {name!r}")
    return sorted(names, key=generation)


def generation(architecture: str) -> int:
    return int(architecture.removeprefix("sm_"))


def fatbin(source: str, targets: Sequence[str]) -> bytes:
    """Machine code for each architecture, and the PTX of the oldest, which the driver compiles for any other."""
    compiler = find()
    numbers = [generation(target) for target in targets]
    codes = [f"--generate-code=arch=compute_{number},code=sm_{number}" for number in numbers]
    codes.append(f"--generate-code=arch=compute_{numbers[0]},code=compute_{numbers[0]}")
    with scratch_folder() as folder:
        Path(folder, "kernels.cu").write_text(source)
        command = [compiler, *_OPTIONS, "--threads=0", *codes, "kernels.cu", "-o", "kernels.fatbin"]
        try:
            result = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False)
            if result.returncode == 0:
                return Path(folder, "kernels.fatbin").read_bytes()
        except OSError as error:
            raise ToolchainError(f"cannot compile with {compiler}: {error.strerror}") from None
    said = (result.stdout + result.stderr).decode(errors="replace").strip().splitlines()[-10:]
    check_room("\n".join(said))
    if any("Unsupported gpu architecture" in line or "is not defined for option" in line for line in said):
        raise ToolchainError(
            f"{compiler} cannot compile for {','.join(targets)}; `nvcc --list-gpu-code` shows what -arch may name"
        )
    raise ToolchainError("\n  ".join([f"{compiler} failed with status {result.returncode}", *said]))
