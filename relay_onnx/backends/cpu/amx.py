"""Products of bfloat16s on Intel's matrix unit.

It has eight registers of 16 rows of 16 words. Four hold a tile's sums, two the upper and lower rows of the left
operand, and two the halves of a panel. A register is loaded from rows that are a constant distance apart.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from relay_onnx.backends.cpu.isa import CpuCode
from relay_onnx.backends.cpu.plans import Plan
from relay_onnx.backends.cpu.tiles import Matrix, TiledProduct
from relay_onnx.codegen import calls, tir
from relay_onnx.codegen.terms import Memory, int64
from relay_onnx.core import Dim, dims
from relay_onnx.core.dtypes import FLOAT32, INT64, UINT8

EDGE = 16

_SUMS = ((0, 1), (2, 3))
_LEFT = (4, 5)
_RIGHT = (6, 7)

# Where the unit's configuration has the bytes in a row of each register, as uint16s, and the rows of each.
_CONFIGURATION_BYTES = 64
_WIDTHS_AT = 16
_HEIGHTS_AT = 48

# Linux lets a process use the registers once it has asked.
_ARCH_PRCTL = 158
_REQUEST_PERMISSION = 0x1023
_TILE_DATA = 18

Taps: TypeAlias = Iterator[tuple[Dim, Memory]]
"""Writes the loops over the runs of the depth, and yields within them a run's position and the first row's words."""


def words_per_step(run: Dim) -> int:
    assert isinstance(run, int)
    return max(count for count in range(1, EDGE + 1) if run % count == 0)


def ask_permission(code: CpuCode) -> None:
    if code.isa.system != "linux":
        return
    request = map(int64, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    is_granted = code.let(tir.call_extern("int64", "syscall", *request), INT64).equals(0)
    calls.require(code, is_granted, ("the system does not let this process use AMX; compile with -mattr=-amx-bf16",))


@contextlib.contextmanager
def configured(code: CpuCode, rows: Dim, step: int) -> Iterator[None]:
    """For products of so many rows, that take `step` words of the depth at a time."""
    height = code.index(dims.maximum(dims.minimum(rows, EDGE), 1)).astype(UINT8)
    settings = code.local(_CONFIGURATION_BYTES, UINT8)
    with code.vector(_CONFIGURATION_BYTES) as byte:
        settings[byte] = 0
    settings[0] = 1  # the only palette
    for register in (*_SUMS[0], *_SUMS[1], *_LEFT, *_RIGHT):
        settings[_WIDTHS_AT + 2 * register] = 4 * (step if register in _LEFT else EDGE)
        settings[_HEIGHTS_AT + register] = step if register in _RIGHT else height
    code.effect("llvm.x86.ldtilecfg", settings.address())
    yield
    code.effect("llvm.x86.tilerelease")


def _register(number: int) -> Any:
    return tir.IntImm("int8", number)


@dataclass(frozen=True)
class AmxProduct(TiledProduct):
    taps: Callable[[Sequence[Dim]], Taps]
    """From a batch index."""
    stride: Dim
    """Words from one row of the left operand to the next."""
    run: Dim
    """How many of a row's words are contiguous. If it is open, it is a multiple of `EDGE`."""

    @property
    def _step(self) -> int:
        return words_per_step(self.run) if isinstance(self.run, int) else EDGE

    def write(self, batch: Sequence[Dim], plan: Plan) -> None:
        ask_permission(self.code)
        super().write(batch, plan)

    def prepared(self) -> contextlib.AbstractContextManager[None]:
        return configured(self.code, self.rows, self._step)

    def _write_rows(self, index: Sequence[Dim], row_tile: Dim, panel: Dim, turn: tuple[Dim, Dim] | None) -> None:
        code = self.code
        width = self.tile.columns
        first = row_tile * self.tile.rows
        base = (self.first_panel(index) + panel) * self.depth * width
        # A half that would reach past the last row moves up to fit.
        highest = dims.maximum(self.rows - EDGE, 0)
        starts = [code.opaque(dims.minimum(first + half * EDGE, highest)) for half in (0, 1)]
        are_needed = [True, self.rows % self.tile.rows == 0 or code.within([first + EDGE], [self.rows])]

        for register in (*_SUMS[0], *_SUMS[1]):
            code.effect("llvm.x86.tilezero", _register(register))
        for position, words in self.taps(index):
            with code.loop(self.run // self._step) as number:
                offset = number * self._step
                for side, register in enumerate(_RIGHT):
                    place = base + (position + offset) * width + side * EDGE
                    self._transfer("tileloadd64", register, self.panels.shifted(place), width)
                for half, start in enumerate(starts):
                    with code.when(are_needed[half]):
                        rows = words.shifted(start * self.stride + offset)
                        self._transfer("tileloadd64", _LEFT[half], rows, self.stride)
                        for sums, right in zip(_SUMS[half], _RIGHT, strict=True):
                            code.effect("llvm.x86.tdpbf16ps", *map(_register, (sums, _LEFT[half], right)))
                if turn:
                    self._prefetch_next_panel(base, position + offset, *turn, words=self._step)

        if isinstance(self.finish, Matrix):
            matrix, stride = self.finish
            results = matrix.shifted(panel * width)
        else:
            stride = width
            results = code.scratch(self.tile.rows * width, FLOAT32).shifted(-starts[0] * width)
        for half, start in enumerate(starts):
            with code.when(are_needed[half]):
                for side, register in enumerate(_SUMS[half]):
                    self._transfer("tilestored64", register, results.shifted(start * stride + side * EDGE), stride)
        if not isinstance(self.finish, Matrix):
            count = code.opaque(dims.minimum(self.rows - first, self.tile.rows))
            self.finish_rows(index, first, count, panel, results.shifted(first * width))

    def _transfer(self, instruction: str, register: int, rows: Memory, stride: Dim) -> None:
        distance = self.code.index(4 * stride).expr
        self.code.effect(f"llvm.x86.{instruction}", _register(register), rows.address(), distance)
