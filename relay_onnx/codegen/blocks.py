"""The program's side of runtime/native/library/heap.c and journal.c."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from relay_onnx.codegen import calls, tir
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.terms import Memory, Term, int32
from relay_onnx.core import Dim, Shape, dims, ops
from relay_onnx.core.dtypes import FLOAT64, UINT64

MAX_BYTES = 2**46
"""No tensor may be larger. Checking it keeps sizes from overflowing."""


class HeapBlock(NamedTuple):
    """A counted reference to some of the device's memory."""

    handle: Term
    address: Any

    @staticmethod
    def at(handle: Term) -> "HeapBlock":
        data = handle.code.memory(tir.as_address(handle.expr), UINT64)[0]
        return HeapBlock(handle, tir.as_address(data.expr))

    @property
    def head(self) -> Any:
        """The address of the runtime's `Block`."""
        return tir.as_address(self.handle.expr)

    def retain(self) -> None:
        calls.perform(self.handle.code, "retain", self.head)

    def release(self) -> None:
        calls.perform(self.handle.code, "release", self.head)

    def save_rows(self, rows: Any, count: Dim, row_bytes: Dim) -> None:
        """Before they are overwritten, in case the block is a state's. `rows` is the address of their numbers."""
        code = self.handle.code
        arguments = self.head, rows, code.index(count).expr, code.index(row_bytes).expr
        calls.succeed(code, calls.runtime_call(code.context, "save_rows", "int32", *arguments))


def allocate(code: Code, size: Dim, shapes: Iterable[Shape]) -> HeapBlock:
    """A block of `size` bytes, for tensors of these shapes."""
    for shape in dict.fromkeys(shapes):
        _require_room(code, shape)
    is_fixed = isinstance(size, int)
    bytes_wanted = code.index(min(size, 8 * MAX_BYTES) if isinstance(size, int) else size)  # it may not fit an int64
    handle = _room_for_handle(code)
    arguments = bytes_wanted.expr, int32(is_fixed), handle.address()
    calls.succeed(code, calls.runtime_call(code.context, "allocate", "int32", *arguments))
    return HeapBlock.at(handle[0])


def extend(code: Code, old: HeapBlock | None, head: tuple[Any, Dim], tail: tuple[Any, Dim], shape: Shape) -> HeapBlock:
    """A block with two runs of bytes, each given by its address and size. It may be `old`, which holds the first."""
    _require_room(code, shape)
    handle = _room_for_handle(code)
    arguments = [old.head if old else tir.as_address(code.literal(0, UINT64).expr)]
    for address, size in (head, tail):
        arguments += [address, code.index(size).expr]
    arguments += [int32(dims.is_static(shape)), handle.address()]
    calls.succeed(code, calls.runtime_call(code.context, "extend", "int32", *arguments))
    return HeapBlock.at(handle[0])


def _room_for_handle(code: Code) -> Memory:
    """An address of 32 bits fills only half of it."""
    return code.variable(code.literal(0, UINT64)).memory


def _require_room(code: Code, shape: Shape) -> None:
    most = MAX_BYTES // 8
    if (_require_room, shape) in code.computed or dims.le(dims.product(shape), most - 1):
        return
    elements = code.literal(1, FLOAT64)
    for dim in shape:
        elements *= code.index(dim).astype(FLOAT64)
    fits = code.computed[_require_room, shape] = elements < float(most)
    calls.require(code, fits, ops.message_of("a tensor of shape ", shape, " would be too large"))
