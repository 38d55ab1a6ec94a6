"""What a build has just made. It can be run here, or written as a library."""

import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from relay_onnx.codegen import linking
from relay_onnx.codegen.objects import object_files
from relay_onnx.elements import Array
from relay_onnx.errors import Error
from relay_onnx.runtime import cpu, header, publishing
from relay_onnx.runtime.description import Description, Dialect, StoredWeights
from relay_onnx.runtime.engine import LoadedCode, NativeEngine
from relay_onnx.runtime.format1 import note
from relay_onnx.runtime.format1.loading import start_module
from relay_onnx.runtime.model import Engine
from relay_onnx.scratch import scratch_folder
from relay_onnx.signature import Signature

MAX_EMBEDDED_BYTES = 512 << 20
"""More weights than this go into a file beside the library. Linkers hold theirs in memory, and give up at 2 GB."""

_BLOCK_BYTES = 1 << 24


def _note(version: int, contents: str) -> str:
    return f"""
    .section .note.relay_onnx, "a", %note
    .balign 4
    .long {len(note.OWNER) + 1}, 2f - 1f, {version}
    .asciz "{note.OWNER.decode()}"
    .balign 4
1:  {contents}
2:  .balign 4
"""


def _data(section: str, symbol: str, *files: str) -> str:
    """No section's name may begin with .rela, or the linker takes its contents for relocations."""
    lines = [f'.section {section}, "a", %progbits', f".balign {header.ALIGNMENT}"]
    lines += [f".globl {symbol}", f".hidden {symbol}", f"{symbol}:", *(f'.incbin "{file}"' for file in files)]
    return "\n".join([*lines, ".byte 0", ""])


def producer() -> str:
    try:
        return f"relay-onnx {importlib.metadata.version('relay-onnx')}"
    except importlib.metadata.PackageNotFoundError:
        return "relay-onnx (not installed)"


def _blocks_of(path: Path) -> publishing.Blocks:
    with path.open("rb") as file:
        yield from iter(functools.partial(file.read, _BLOCK_BYTES), b"")


@dataclass(frozen=True)
class _Built:
    dialect: Dialect
    module: Any
    """A runtime module of TVM's."""
    signature: Signature
    target: dict[str, Any]

    @functools.cached_property
    def objects(self) -> dict[str, bytes]:
        """By name. Making them is the slow part of linking."""
        return object_files(self.module)

    def _describe(self, weights: StoredWeights, details: dict[str, Any], made_by: str = "") -> Description:
        import tvm

        needs = cpu.required_by(self.target)
        return Description(
            made_by, self.dialect, str(tvm.__version__), self.target, needs, self.signature, weights, details
        )


@dataclass(frozen=True)
class Artifact(_Built):
    """Our program and kernels. See `model.Executable`."""

    weights: Array
    in_memory: Callable[[Array, int], Engine] | None = None
    """From the weights and the threads, an engine that needs no C compiler."""
    fatbin: bytes = b""
    gpu_kernels: Sequence[str] = ()

    @property
    def takes_gpu_tensors(self) -> bool:
        return bool(self.target["kind"] == "cuda")

    def start(self, threads: int) -> Engine:
        cpu.require(cpu.required_by(self.target), "the model")
        try:
            library = self.linked(linking.find_compiler(self.target))
        except (Error, OSError):
            if self.in_memory is None:
                raise
            return self.in_memory(self.weights, threads)
        code = LoadedCode([(0, library)], "the compiled model")
        return NativeEngine(code, self.weights.data, self.signature, self.target, threads)

    def linked(self, compiler: linking.Compiler) -> bytes:
        """A library without the weights, to be loaded and not kept."""
        with scratch_folder() as folder:
            description = self._describe(StoredWeights(self.weights.nbytes), {})
            return self._link(compiler, folder, description, holds_weights=False).read_bytes()

    def export(self, path: Path, cc: str | os.PathLike[str] | None) -> None:
        compiler = linking.find_compiler(self.target, cc)
        checksum = hashlib.sha256(self.weights.data).hexdigest()
        # A file is named for its contents, so that new weights can be put in place while the old library needs the old.
        name = f"{path.name}.{checksum[:16]}.weights" if self.weights.nbytes > MAX_EMBEDDED_BYTES else None
        description = self._describe(StoredWeights(self.weights.nbytes, file=name), {}, producer())
        with publishing.writing(path), scratch_folder() as folder:
            library = self._link(compiler, folder, replace(description, weights_sha256=checksum), name is None)
            publishing.publish(path, _blocks_of(library), name, [self.weights.data])

    def _link(self, compiler: linking.Compiler, folder: Path, description: Description, holds_weights: bool) -> Path:
        (folder / "header.bin").write_bytes(header.encode(description, self.gpu_kernels, holds_weights))
        (folder / "weights.bin").write_bytes(self.weights.data if holds_weights else b"")
        assembly = _note(header.FORMAT, "")  # so that a release that reads only format 1 asks for an upgrade
        assembly += _data(".weights.relay_onnx", "relay_onnx_header", "header.bin", "weights.bin")
        if self.fatbin:
            (folder / "kernels.fatbin").write_bytes(self.fatbin)
            assembly += _data(".nv_fatbin", "relay_onnx_fatbin", "kernels.fatbin")
        ours = {"runtime.o": linking.runtime_object(compiler, self.target["kind"])}
        if not holds_weights or self.weights.nbytes < _BLOCK_BYTES:
            return linking.link(compiler, folder, self.objects | ours | {"data.s": assembly.encode()})
        with ThreadPoolExecutor(1) as background:  # the assembler takes about as long as LLVM does
            data = background.submit(linking.assemble, compiler, folder, assembly)
            return linking.link(compiler, folder, self.objects | ours, data.result())


@dataclass(frozen=True)
class TvmArtifact(_Built):
    """What TVM's own pipeline has built. It needs TVM's runtime, so its library has format 1."""

    details: dict[str, Any] = field(default_factory=dict)
    """Whatever else the dialect's engine needs. It is stored as JSON."""

    takes_gpu_tensors = False

    def start(self, threads: int) -> Engine:
        description = self._describe(StoredWeights(0), self.details)
        cpu.require(description.cpu, "the model")
        return start_module(self.module, description, threads)

    def linked(self, compiler: linking.Compiler) -> bytes:
        with scratch_folder() as folder:
            return linking.link(compiler, folder, self.objects).read_bytes()

    def export(self, path: Path, cc: str | os.PathLike[str] | None) -> None:
        compiler = linking.find_compiler(self.target, cc)
        with publishing.writing(path), scratch_folder() as folder:
            (folder / "description.json").write_bytes(
                self._describe(StoredWeights(0), self.details, producer()).encode()
            )
            assembly = _note(1, '.quad 0\n    .incbin "description.json"')
            library = linking.link(compiler, folder, self.objects | {"data.s": assembly.encode()})
            publishing.publish(path, _blocks_of(library))
