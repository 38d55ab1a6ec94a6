"""What a dialect's build hands to the runtime."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from relay_onnx.core.dtypes import Array
from relay_onnx.core.signature import Signature
from relay_onnx.runtime.objects import object_files

Dialect: TypeAlias = Literal["relax", "relay"]

ALIGNMENT = 64
"""Kernels assume that every tensor starts at a multiple of this many bytes."""


@dataclass(frozen=True)
class Artifact:
    dialect: Dialect
    module: Any
    """The TVM runtime module, fresh from the compiler or loaded from a library."""
    signature: Signature
    target: dict[str, Any]
    weights: list[Array] = field(default_factory=list)
    """Constants kept outside the module, so that a library can map them. Each is aligned to 64 bytes."""
    details: dict[str, Any] = field(default_factory=dict)
    """Whatever else the dialect's engine needs. It is stored as JSON."""
    fatbin: bytes = b""
    """The CUDA kernels of a freshly compiled Relax module, which linking puts into the library."""

    @functools.cached_property
    def objects(self) -> dict[str, bytes]:
        """The object files of a freshly compiled module, by name. Making them is the slow part of linking."""
        return object_files(self.module)
