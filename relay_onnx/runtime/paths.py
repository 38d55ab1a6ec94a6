"""Paths as callers give them."""

import os
from pathlib import Path
from typing import Any

from relay_onnx.errors import InputError


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InputError(f"the path of a library must be a str or a Path, not {path!r:.40}")
    return Path(os.path.expanduser(os.fsdecode(path)))
