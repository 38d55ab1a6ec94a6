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

from relay_onnx.codegen import linking, sections
from relay_onnx.codegen.archive import Archive
from relay_onnx.codegen.objects import object_files
from relay_onnx.codegen.toolchain import Compiler, find_compiler
from relay_onnx.elements import Array
from relay_onnx.errors import Error, UnsupportedError
from relay_onnx.runtime import cpu, header, platforms, publishing
from relay_onnx.runtime.description import CpuLevel, Description, Dialect, StoredWeights
from relay_onnx.runtime.engine import LoadedCode, NativeEngine
from relay_onnx.runtime.format1.loading import start_module
from relay_onnx.runtime.model import Engine
from relay_onnx.runtime.platforms import ARCHIVE, Platform
from relay_onnx.scratch import scratch_folder
from relay_onnx.signature import Signature

MAX_EMBEDDED_BYTES = 512 << 20
"""More weights than this go into a file beside the library. Linkers hold theirs in memory, and give up at 2 GB."""

_SLOW_TO_ASSEMBLE_BYTES = 1 << 24


def producer() -> str:
    try:
        return f"relay-onnx {importlib.metadata.version('relay-onnx')}"
    except importlib.metadata.PackageNotFoundError:
        return "relay-onnx (not installed)"


@dataclass(frozen=True)
class _Built:
    dialect: Dialect
    module: Any
    """A runtime module of TVM's."""
    signature: Signature
    target: dict[str, Any]
    """Of the lowest CPU level, if there are several."""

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
    levels: tuple[CpuLevel, ...] = ()
    """If there are several, the module only chooses among their programs, which are in these objects."""
    level_objects: dict[str, bytes] = field(default_factory=dict)

    @property
    def takes_gpu_tensors(self) -> bool:
        return bool(self.target["kind"] == "cuda")

    def start(self, threads: int) -> Engine:
        platforms.require(Platform.of(self.target), "the model")
        cpu.require(self._description(StoredWeights(0)).cpu, "the model")
        try:
            library = self.linked(find_compiler({"kind": "llvm"}))
        except (Error, OSError):
            if self.in_memory is None:
                raise
            return self.in_memory(self.weights, threads)
        code = LoadedCode([(0, library)], "the compiled model")
        return NativeEngine(code, self.weights.data, self.signature, self.target, threads)

    def linked(self, compiler: Compiler) -> bytes:
        """A library without the weights, to be loaded and not kept."""
        with scratch_folder() as folder:
            description = self._description(StoredWeights(self.weights.nbytes))
            return self._link(compiler, folder, description, holds_weights=False).read_bytes()

    def export(self, path: Path, cc: str | os.PathLike[str] | None) -> None:
        publishing.check_suffix(path, Platform.of(self.target), may_be_archive=True)
        compiler = find_compiler(self.target, cc)
        is_archive = path.suffix.lower() == ARCHIVE.suffix
        checksum = hashlib.sha256(self.weights.data).hexdigest()
        # A file is named for its contents, so that new weights can be put in place while the old library needs the old.
        is_apart = self.weights.nbytes > MAX_EMBEDDED_BYTES and not is_archive
        name = f"{path.name}.{checksum[:16]}.weights" if is_apart else None
        description = self._description(StoredWeights(self.weights.nbytes, file=name), producer())
        description = replace(description, weights_sha256=checksum)
        with publishing.writing(path), scratch_folder() as folder:
            if is_archive:
                self._archive(Archive(path), compiler, folder, description)
            else:
                library = self._link(compiler, folder, description, holds_weights=not is_apart)
                publishing.publish(path, publishing.blocks_of(library), name, [self.weights.data])

    def _description(self, weights: StoredWeights, made_by: str = "") -> Description:
        description = self._describe(weights, {}, made_by)
        common = [name for name in description.cpu.features if all(name in level.features for level in self.levels)]
        return replace(description, cpu=replace(description.cpu, features=tuple(common)), levels=self.levels)

    def _data(
        self, folder: Path, description: Description, holds_weights: bool, rename: Callable[[str], str] = str
    ) -> str:
        """Assembly for all that is not code."""
        system = Platform.of(self.target).system
        (folder / "header.bin").write_bytes(header.encode(description, self.gpu_kernels, holds_weights))
        (folder / "weights.bin").write_bytes(self.weights.data if holds_weights else b"")
        text = sections.data(system, ".weights.relay_onnx", rename("relay_onnx_header"), "header.bin", "weights.bin")
        if self.fatbin:
            (folder / "kernels.fatbin").write_bytes(self.fatbin)
            text += sections.data(system, ".nv_fatbin", rename("relay_onnx_fatbin"), "kernels.fatbin")
        return text

    def _link(self, compiler: Compiler, folder: Path, description: Description, holds_weights: bool) -> Path:
        platform = compiler.platform
        # So that a release that reads only format 1 asks for an upgrade.
        note = sections.elf_note(header.FORMAT, "") if platform.system == "linux" else ""
        ours = {"runtime.o": linking.compiled(compiler, linking.runtime_parts(platform, self.target["kind"]))}
        if platform.system == "wasm":
            ours["interface.o"] = linking.compiled(compiler, linking.INTERFACE_PARTS)
        if not holds_weights or self.weights.nbytes < _SLOW_TO_ASSEMBLE_BYTES:
            assembly = self._data(folder, description, holds_weights) + note
            return linking.link(compiler, folder, ours | self._programs() | {"data.s": assembly.encode()})

        def assembled() -> str:
            name = linking.assemble(compiler, folder, self._data(folder, description, holds_weights) + note)
            (folder / "weights.bin").unlink()  # each copy goes early, so that the next reuses its room and its pages
            return name

        with ThreadPoolExecutor(1) as background:  # the assembler takes about as long as LLVM does
            data = background.submit(assembled)
            library = linking.link(compiler, folder, ours | self._programs(), data.result())
        (folder / data.result()).unlink()
        return library

    def _archive(self, archive: Archive, compiler: Compiler, folder: Path, description: Description) -> None:
        archive.check(self.weights.nbytes)
        data = linking.assemble(compiler, folder, self._data(folder, description, True, archive.private))
        archive.write(compiler, folder, self._programs(), data, self.target["kind"])

    def _programs(self) -> dict[str, bytes]:
        """The lowest level comes first, since the linker keeps the first copy of a helper that they all define."""
        return self.objects | self.level_objects


@dataclass(frozen=True)
class TvmArtifact(_Built):
    """What TVM's own pipeline has built. It needs TVM's runtime, so its library has format 1."""

    details: dict[str, Any] = field(default_factory=dict)
    """Whatever else the dialect's engine needs. It is stored as JSON."""

    takes_gpu_tensors = False

    def start(self, threads: int) -> Engine:
        description = self._describe(StoredWeights(0), self.details)
        platforms.require(Platform.of(self.target), "the model")
        cpu.require(description.cpu, "the model")
        return start_module(self.module, description, threads)

    def linked(self, compiler: Compiler) -> bytes:
        with scratch_folder() as folder:
            return linking.link(compiler, folder, self.objects).read_bytes()

    def export(self, path: Path, cc: str | os.PathLike[str] | None) -> None:
        platform = Platform.of(self.target)
        if platform.system != "linux" or path.suffix.lower() == ARCHIVE.suffix:
            raise UnsupportedError('what TVM builds can only be a shared library for Linux; use kernels="own"')
        publishing.check_suffix(path, platform)
        compiler = find_compiler(self.target, cc)
        with publishing.writing(path), scratch_folder() as folder:
            (folder / "description.json").write_bytes(
                self._describe(StoredWeights(0), self.details, producer()).encode()
            )
            assembly = sections.elf_note(1, '.quad 0\n    .incbin "description.json"')
            library = linking.link(compiler, folder, self.objects | {"data.s": assembly.encode()})
            publishing.publish(path, publishing.blocks_of(library))
