"""Writing a library. A reader of its path sees the old library or the new one, whatever goes wrong."""

import contextlib
import hashlib
import importlib.metadata
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from relay_onnx.core.dtypes import Array
from relay_onnx.errors import LibraryError
from relay_onnx.runtime import cpu, linking
from relay_onnx.runtime.artifact import ALIGNMENT, Artifact
from relay_onnx.runtime.description import FORMAT, NOTE_OWNER, Description, Weights
from relay_onnx.runtime.engine import engine_module
from relay_onnx.runtime.library import Library
from relay_onnx.scratch import scratch_folder

MAX_EMBEDDED_BYTES = 512 << 20
"""More weights than this go into a file beside the library. Linkers hold theirs in memory, and give up at 2 GB."""

_BLOCK_BYTES = 1 << 24

# No section's name may begin with .rela, or the linker takes its contents for relocations.
_ASSEMBLY = f"""
    .section .note.relay_onnx, "a", %note
    .balign 4
    .long {len(NOTE_OWNER) + 1}, 2f - 1f, {FORMAT}
    .asciz "{NOTE_OWNER.decode()}"
    .balign 4
1:  .quad relay_onnx_weights - .
    .incbin "description.json"
2:  .balign 4

    .section .weights.relay_onnx, "a", %progbits
    .balign {ALIGNMENT}
relay_onnx_weights:
    .incbin "weights.bin"
    .byte 0
"""

Blocks = Iterable[bytes | memoryview]


def export(artifact: Artifact, path: Path, cc: str | os.PathLike[str] | None) -> None:
    compiler = linking.find_compiler(artifact.target, cc)
    with _writing(path), scratch_folder() as folder:
        weights = Weights.laid_out(artifact.weights)
        checksum = _checksum(_padded(artifact.weights)) if artifact.weights else ""
        if weights.size > MAX_EMBEDDED_BYTES:
            # Named for its contents, so that new weights can be put in place while the old library needs the old.
            weights = replace(weights, file=f"{path.name}.{checksum[:16]}.weights")
        with (folder / "weights.bin").open("wb") as embedded:
            embedded.writelines(() if weights.file else _padded(artifact.weights))
        (folder / "description.json").write_bytes(_describe(artifact, weights, checksum).encode())
        (folder / "data.s").write_text(_ASSEMBLY)
        with linking.link(artifact, compiler, folder, ["data.s"]).open("rb") as linked, _writing(path):
            _publish(path, iter(lambda: linked.read(_BLOCK_BYTES), b""), weights.file, _padded(artifact.weights))


def copy(library: Library, path: Path) -> None:
    """Export a model that was itself loaded."""
    with _writing(path):
        _publish(path, [memoryview(library.image)], library.description.weights.file, [library.weights()])


def _describe(artifact: Artifact, weights: Weights, checksum: str) -> Description:
    return Description(
        producer=producer(),
        dialect=artifact.dialect,
        tvm_version=engine_module(artifact.dialect).tvm_version(),
        target=artifact.target,
        cpu=cpu.required_by(artifact.target),
        signature=artifact.signature,
        weights=weights,
        details=artifact.details,
        weights_sha256=checksum,
    )


def producer() -> str:
    try:
        return f"relay-onnx {importlib.metadata.version('relay-onnx')}"
    except importlib.metadata.PackageNotFoundError:
        return "relay-onnx (not installed)"


def _padded(arrays: Sequence[Array]) -> Iterator[bytes | memoryview]:
    for array in arrays:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        yield bytes(-array.nbytes % ALIGNMENT)


def _checksum(blocks: Blocks) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        check_destination(path)
        yield
    except OSError as error:
        raise LibraryError(f"cannot write {path}: {error.strerror or error}") from error


def check_destination(path: Path) -> None:
    if not os.path.isdir(path.parent):
        raise LibraryError(f"cannot write {path}: the folder {path.parent} does not exist")
    if os.path.exists(path) and not os.path.isfile(path):
        raise LibraryError(f"cannot write {path}: it is not a file; give the library's name, such as model.so")


def _publish(path: Path, library: Blocks, weights_name: str | None, weights: Blocks) -> None:
    """The weights go first, and renaming the library is the moment at which the new model takes over."""
    path = Path(os.path.realpath(path))
    ours_to_remove = set()
    old_name = _weights_used_by(path)
    if old_name and re.fullmatch(re.escape(path.name) + r"\.[0-9a-f]{16}\.weights", old_name):
        ours_to_remove.add(old_name)
    if weights_name and not path.with_name(weights_name).exists():
        ours_to_remove.add(weights_name)
    try:
        if weights_name:
            _replace(path.with_name(weights_name), weights, 0o666)
        _replace(path, library, 0o777)
    finally:
        for name in ours_to_remove:
            if name != _weights_used_by(path):
                path.with_name(name).unlink(missing_ok=True)


def _weights_used_by(path: Path) -> str | None:
    try:
        return Library(path).description.weights.file
    except LibraryError:
        return None


def _replace(path: Path, blocks: Blocks, mode: int) -> None:
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(blocks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
