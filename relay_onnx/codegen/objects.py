"""A compiled module's object files.

LLVM ends the process when a write fails, and TVM gives objects only as files. So on Linux these are files in memory
or, where even those can fail, a child process writes them.
"""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from relay_onnx.scratch import no_room, scratch_folder


def object_files(module: Any) -> dict[str, bytes]:
    """By name."""
    with scratch_folder() as folder, contextlib.ExitStack() as descriptors:
        if sys.platform != "linux":
            _write(module, folder)
        elif _can_write_to_memory():
            for name in ("devc.o", *(f"lib{index}.o" for index in range(_module_count(module)))):
                descriptor = os.memfd_create(name)
                descriptors.callback(os.close, descriptor)
                (folder / name).symlink_to(f"/proc/self/fd/{descriptor}")
            _write(module, folder)
        else:
            _write_in_child(module, folder)
        files = sorted(folder.iterdir(), key=lambda file: (file.name.startswith("devc"), file.name))
        return {file.name: contents for file in files if (contents := file.read_bytes())}


def _can_write_to_memory() -> bool:
    import resource

    try:
        os.close(os.memfd_create("relay_onnx"))
    except (AttributeError, OSError):  # some builds of Python lack it, and some sandboxes forbid it
        return False
    is_unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY
    return is_unlimited and os.path.isdir("/proc/self/fd")


def _module_count(module: Any) -> int:
    imports = module.imports if hasattr(type(module), "imports") else module.imported_modules
    return 1 + sum(map(_module_count, imports))


def _write(module: Any, folder: Path) -> None:
    module.export_library(str(folder / "unused.so"), fcompile=lambda *_, **__: None, workspace_dir=str(folder))


def _write_in_child(module: Any, folder: Path) -> None:
    if (child := os.fork()) == 0:
        try:
            _write(module, folder)
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        raise no_room("LLVM could not write the model's code")
