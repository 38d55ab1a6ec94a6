"""What kernels need to know of a CPU, and how loops and functions are written for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm
from tvm import tirx

from relay_onnx.codegen import calls
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.reader import unflatten
from relay_onnx.codegen.terms import Memory, Term, int32, prim_type
from relay_onnx.core import Dim, dims
from relay_onnx.core.dtypes import FLOAT32, INT8, INT16, INT32, INT64, UINT32, UINT64, DType
from relay_onnx.schedule.fusion import estimate

CACHE_LINE = 64
CACHE_BYTES = 256 << 10
"""What a kernel may expect to keep in one core's L2 cache while other data streams through."""

WORTH_THREADS = 16_000
"""Below this many operations, waking the other threads costs more than they save."""

_INTRINSICS = {"fma": "fmuladd", **{name: name for name in ("fabs", "sqrt", "floor", "ceil", "rint")}}


@dataclass(frozen=True)
class InstructionSet:
    lanes: int
    """float32 elements in a vector register."""
    registers: int
    has_fma: bool = True
    pair_product: str = ""
    """The intrinsic that multiplies int16s and adds neighbouring products, if there is one."""
    quad_product: str = ""
    """The intrinsic that multiplies uint8s by int8s and adds each four products to a total, if there is one."""
    widens_halves: bool = False
    """One instruction loads float16s as float32s."""

    @staticmethod
    def of(target: Any) -> InstructionSet:
        def has(feature: str) -> bool:
            return bool(tvm.target.codegen.target_has_features(feature, target))

        triple = str(target.attrs.get("mtriple", None) or tvm.target.codegen.llvm_get_system_triple())
        if not triple.startswith("x86"):
            is_arm64 = triple.startswith(("aarch64", "arm64"))
            return InstructionSet(4, 32 if is_arm64 else 16, widens_halves=is_arm64)
        if has("avx512bw"):
            quads = "llvm.x86.avx512.vpdpbusd.512" if has("avx512vnni") else ""
            return InstructionSet(16, 32, True, "llvm.x86.avx512.pmaddw.d.512", quads, has("f16c"))
        if has("avx2"):
            quads = "llvm.x86.avx512.vpdpbusd.256" if has("avxvnni") else ""
            return InstructionSet(8, 16, has("fma"), "llvm.x86.avx2.pmadd.wd", quads, has("f16c"))
        return (
            InstructionSet(8, 16, has("fma")) if has("avx") else InstructionSet(4, 16, False, "llvm.x86.sse2.pmadd.wd")
        )


class CpuCode(Code):
    def __init__(self, isa: InstructionSet) -> None:
        super().__init__()
        self.isa = isa
        self.vector_lanes = isa.lanes

    def kernel_scope(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self.block(partial(calls.outlined, name))

    def parallel(self, extents: Sequence[Dim], work: Dim) -> contextlib.AbstractContextManager[tuple[Dim, ...]]:
        return self.tasks(extents, estimate(dims.product(extents) * work) >= WORTH_THREADS)

    @contextlib.contextmanager
    def tasks(self, extents: Sequence[Dim], threads: bool) -> Iterator[tuple[Dim, ...]]:
        """A loop nest. With `threads`, each takes one range of its iterations."""
        if threads and dims.product(extents) != 1:
            count = dims.product(extents)
            self.index(count)  # whatever this computes stays outside the tasks
            with self.block(partial(calls.on_pool, self.context)), self.loop(count, kind=tirx.ForKind.PARALLEL) as task:
                yield tuple(map(self.opaque, unflatten(task, extents), extents))
        else:
            with self.loops(extents) as index:
                yield index

    def scratch(self, size: int, dtype: DType) -> Memory:
        """A `local` array that cannot live in registers. TVM aligns to 16 bytes, so vectors would straddle lines."""
        roomy = self.local(size + CACHE_LINE // dtype.itemsize, dtype)
        address = self.let(tirx.reinterpret("uint64", roomy.address()), UINT64)
        return roomy.shifted(self.opaque(((CACHE_LINE - address % CACHE_LINE) / dtype.itemsize).astype(INT64)))

    def function(self, name: str, *operands: Term) -> Term:
        dtype = operands[0].dtype
        lanes = operands[0].lanes
        if name in _INTRINSICS:
            return self.intrinsic(f"llvm.{_INTRINSICS[name]}", operands[0], *operands)
        if lanes > 1:
            spilled = [self.spill(operand) for operand in operands]
            return self.per_lane(lambda: self.function(name, *(array[self.lane] for array in spilled)))
        symbol = name + "f" * (dtype == FLOAT32)
        return self.let(tirx.call_pure_extern(prim_type(dtype), symbol, *(term.expr for term in operands)), dtype)

    def intrinsic(self, name: str, like: Term, *operands: Term) -> Term:
        call = tirx.call_llvm_pure_intrin(prim_type(like.dtype, like.lanes), name, *(term.expr for term in operands))
        return self.pure(call, like.dtype, like.lanes, *operands)

    def multiply_add(self, left: Term, right: Term, total: Term, group: int) -> Term:
        """total + left * right, where an int32 stands for a `group` of narrow integers whose products are added up."""
        if group == 1:
            return self.function("fma", *self.alike(left, right, total))
        narrow = INT16 if group == 2 else INT8
        if name := self.isa.pair_product if group == 2 else self.isa.quad_product:
            parts = [
                Term(
                    self,
                    tirx.reinterpret(prim_type(narrow, group * total.lanes), word.expr),
                    narrow,
                    group * total.lanes,
                )
                for word in self.alike(left, right)
            ]
            return (
                total + self.intrinsic(name, total, *parts)
                if group == 2
                else self.intrinsic(name, total, total, *parts)
            )
        bits = 32 // group
        for shift in range(0, 32, bits):
            a, b = (word.astype(UINT32) << shift for word in (left, right))
            a = (a >> 32 - bits).astype(INT32) if group == 4 else a.astype(INT32) >> 32 - bits
            total += a * (b.astype(INT32) >> 32 - bits)
        return total

    def prefetch(self, memory: Memory, offset: Dim) -> None:
        """Start fetching an element into the L2 cache. It need not exist."""
        read = 0
        second_level = 2
        data = 1
        arguments = memory.address(offset), int32(read), int32(second_level), int32(data)
        self.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", *arguments)))
