"""What kernels need to know of a CPU, and how loops and functions are written for it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm

from relay_onnx.backends.cpu.elementary import COARSE_EXP2, FORMULAS
from relay_onnx.backends.cpu.microkernels import (
    CODE_PRODUCTS,
    MICROKERNELS,
    CodeProducts,
    Factors,
    MultiplyAdd,
    by_shifts,
    fused,
    fused_in_place,
)
from relay_onnx.codegen import arithmetic, calls, tir
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.reader import unflatten
from relay_onnx.codegen.terms import Memory, Term, int32, prim_type, type_name
from relay_onnx.core import Dim, dims
from relay_onnx.core.dtypes import BOOL, FLOAT32, INT16, INT32, INT64, UINT16, UINT64, DType
from relay_onnx.runtime.platforms import Platform
from relay_onnx.schedule.fusion import estimate
from relay_onnx.targets import target_options

CACHE_LINE = 64
CACHE_BYTES = 256 << 10
"""What a kernel may expect to keep in one core's L2 cache while other data streams through."""

WORTH_THREADS = 16_000
"""Below this many operations, waking the other threads costs more than they save."""

_LLVM_TYPES = {FLOAT32: "float", INT32: "i32", UINT16: "i16"}
_INTRINSICS = {"fma": "fmuladd", **{name: name for name in ("fabs", "sqrt", "floor", "ceil", "rint")}}

_TO_BFLOAT16 = {
    16: """
        %rounded = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %0)
        %result = bitcast <16 x bfloat> %rounded to <16 x i16>""",
    32: """
        %low = call <16 x float> @llvm.vector.extract.v16f32.v32f32(<32 x float> %0, i64 0)
        %high = call <16 x float> @llvm.vector.extract.v16f32.v32f32(<32 x float> %0, i64 16)
        %rounded = call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(<16 x float> %high, <16 x float> %low)
        %result = bitcast <32 x bfloat> %rounded to <32 x i16>""",
}
"""By lanes. Two vectors take no longer than one."""


def _in_parts(x: Term, lanes: int, function: Callable[[Term], Term]) -> Term:
    """An elementwise function that takes only vectors of so many lanes, of a wider one."""
    first, *others = (function(x.part(start, lanes)) for start in range(0, x.lanes, lanes))
    return first.shuffled(range(x.lanes), *others)


@dataclass(frozen=True)
class InstructionSet:
    lanes: int
    """float32 elements in a vector register."""
    registers: int
    has_fma: bool = True
    features: frozenset[str] = frozenset()
    """Those that give it a microkernel for vectors of its width."""
    widens_halves: bool = False
    """One instruction loads float16s as float32s."""
    has_amx: bool = False
    system: str = "linux"
    has_idle_adders: bool = False
    """It can add two vectors while it multiplies two, and has the registers to keep both busy."""

    def microkernel(self, factors: Factors) -> MultiplyAdd | None:
        """None where it has no instruction for the factors."""
        if factors in (Factors.FLOAT32, Factors.FLOAT64):
            return fused
        if factors is Factors.CROSSED:
            return fused_in_place if self.has_fma and self.lanes >= 8 else None
        if factors is Factors.INT16_BY_INT8:
            return self.microkernel(Factors.INT16)
        return next((step for feature, step in MICROKERNELS[factors].items() if feature in self.features), None)

    def byte_factors(self) -> Factors | None:
        """Those of its instruction for words of four bytes, if it has one."""
        return next(filter(self.microkernel, (Factors.INT8, Factors.SIGNED_INT8)), None)

    def code_products(self) -> CodeProducts | None:
        return next((products for feature, products in CODE_PRODUCTS.items() if feature in self.features), None)

    @staticmethod
    def of(target: Any) -> InstructionSet:
        def has(feature: str) -> bool:
            return bool(tvm.target.codegen.target_has_features(feature, target))

        def among(*features: str) -> frozenset[str]:
            return frozenset(filter(has, features))

        platform = Platform.of(target_options(target))
        if platform.architecture == "aarch64":
            return InstructionSet(4, 32, True, among("bf16", "dotprod", "i8mm"), widens_halves=True)
        if platform.architecture == "wasm32":  # V8 keeps one of x86's registers for itself
            return InstructionSet(4, 15, False, frozenset({"simd128"}), system="wasm")
        if platform.architecture != "x86_64":
            return InstructionSet(4, 16)
        if has("avx512bw"):
            has_amx = has("amx-bf16") and has("avx512bf16")
            is_zen = str(target.attrs.get("mcpu", "")).startswith("znver")
            # Intel's vector instruction for bfloat16 is slower than two of those for float32. AMD's is not.
            gains = has_amx or is_zen
            features = among("avx512bw", "avx512vnni", *["avx512bf16"] * gains)
            return InstructionSet(16, 32, True, features, has("f16c"), has_amx, platform.system, is_zen)
        if has("avx2"):
            return InstructionSet(8, 16, has("fma"), among("avx2", "avxvnni"), has("f16c"))
        return InstructionSet(8, 16, has("fma")) if has("avx") else InstructionSet(4, 16, False, frozenset({"sse2"}))


class CpuCode(Code):
    def __init__(self, isa: InstructionSet) -> None:
        super().__init__()
        self.isa = isa
        self.vector_lanes = isa.lanes
        self._imports: dict[str, str] = {}

    def kernel_scope(self, name: str) -> contextlib.AbstractContextManager[None]:
        def wrap(body: Any) -> Any:
            for source in self._imports.values():
                body = calls.importing(source, body)
            return calls.outlined(name, body)

        return self.block(wrap)

    def parallel(self, extents: Sequence[Dim], work: Dim) -> contextlib.AbstractContextManager[tuple[Dim, ...]]:
        operations = dims.product(extents) * work
        if isinstance(operations, int) or estimate(operations) < WORTH_THREADS:
            return self.tasks(extents, estimate(operations) >= WORTH_THREADS)
        return self.tasks(extents, self.may_gain_by_threads(operations))

    def may_gain_by_threads(self, operations: Dim) -> Term | bool:
        """Work of an open size is judged when it runs. Other work has been judged by then."""
        return isinstance(operations, int) or self.index(operations) >= WORTH_THREADS

    @contextlib.contextmanager
    def tasks(
        self,
        extents: Sequence[Dim],
        threads: Term | bool,
        around: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> Iterator[tuple[Dim, ...]]:
        """A loop nest. With `threads`, each takes one range of its iterations. What is `around` surrounds a range."""
        if threads and dims.product(extents) != 1 and self.isa.system != "wasm":
            count = dims.product(extents)
            self.index(count)  # whatever this computes stays outside the tasks
            context = self.context
            if isinstance(threads, Term):  # without a context, the caller does it all
                nowhere = tir.as_address(self.literal(0, UINT64).expr)
                context = tir.start_of(self.memory(self.choose_address(threads, context, nowhere), UINT64).buffer)
            with (
                self.block(partial(calls.on_pool, context)),
                around(),
                self.loop(count, kind=tir.ForKind.PARALLEL) as task,
            ):
                yield tuple(map(self.opaque, unflatten(task, extents), extents))
        else:
            with around(), self.loops(extents) as index:
                yield index

    def scratch(self, size: int, dtype: DType) -> Memory:
        """TVM aligns an array to 16 bytes, unless its elements are larger. LLVM then aligns what it spills, too."""
        lines = -(-size * dtype.itemsize // CACHE_LINE)
        buffer, allocation = tir.local_array(type_name(INT32, CACHE_LINE // 4), max(lines, 1), "local")
        self.emit(allocation)
        return self.memory(tir.start_of(buffer), dtype)

    def function(self, name: str, *operands: Term) -> Term:
        dtype = operands[0].dtype
        if name in _INTRINSICS:
            return self.intrinsic(f"llvm.{_INTRINSICS[name]}", operands[0], *operands)
        if name == "coarse_exp2" and "avx512bf16" in self.isa.features and operands[0].lanes % 16 == 0:
            return _in_parts(operands[0], 16, self._exp2_by_scaling)
        formula = FORMULAS.get((name, dtype))
        if formula is None:
            return self._from_library(name, *operands)
        if formula.holds is None:
            return formula.compute(*operands)
        result = self.variable(formula.compute(*operands))
        fails = ~formula.holds(*operands)
        with self.when(self.any_lane(fails)):
            result.set(fails.select(self._from_library(name, *operands), result.get()))
        return result.get()

    def truncated(self, x: Term, dtype: DType) -> Term:
        if (x.dtype, dtype, x.lanes) != (FLOAT32, INT32, self.isa.lanes) or x.lanes < 8:
            return super().truncated(x, dtype)
        zeros = self.literal(0, INT32).widened(x.lanes)
        if x.lanes == 8:
            return self.intrinsic("llvm.x86.avx.cvtt.ps2dq.256", zeros, x)
        every_lane = self.literal(-1, INT16)
        usual_rounding = self.literal(4, INT32)
        return self.intrinsic("llvm.x86.avx512.mask.cvttps2dq.512", zeros, x, zeros, every_lane, usual_rounding)

    def any_lane(self, condition: Term) -> Term:
        if condition.lanes == 1:
            return condition
        return self.intrinsic("llvm.vector.reduce.or", self.literal(False, BOOL), condition)

    def _from_library(self, name: str, *operands: Term) -> Term:
        dtype = operands[0].dtype
        if operands[0].lanes > 1:
            spilled = [self.spill(operand) for operand in operands]
            return self.per_lane(lambda: self._from_library(name, *(array[self.lane] for array in spilled)))
        symbol = name + "f" * (dtype == FLOAT32)
        return self.let(tir.call_pure_extern(prim_type(dtype), symbol, *(term.expr for term in operands)), dtype)

    def intrinsic(self, name: str, like: Term, *operands: Term) -> Term:
        call = tir.intrinsic(type_name(like.dtype, like.lanes), name, *(term.expr for term in operands))
        return self.pure(call, like.dtype, like.lanes, *operands)

    def effect(self, intrinsic: str, *arguments: Any) -> None:
        self.emit(tir.Evaluate(tir.intrinsic("void", intrinsic, *arguments)))

    def llvm_function(self, name: str, body: str, dtype: DType, *operands: Term) -> Term:
        """A call of LLVM code, for the types that TVM cannot write. It takes vectors, from %0 on, and sets %result."""
        lanes = operands[0].lanes
        result = f"<{lanes} x {_LLVM_TYPES[dtype]}>"
        parameters = ", ".join(f"<{lanes} x {_LLVM_TYPES[operand.dtype]}>" for operand in operands)
        name = f"{name}_x{lanes}"
        self._imports[name] = (
            f"define linkonce_odr hidden {result} @{name}({parameters}) {{{body}\nret {result} %result\n}}"
        )
        call = tir.call_pure_extern(prim_type(dtype, lanes), name, *(operand.expr for operand in operands))
        return self.let(call, dtype, lanes)

    def as_scalar(self, x: Term) -> Term:
        """The same int64, which LLVM cannot see through. So it makes no vector of it and others, and no slow gather."""
        self._imports["as_scalar"] = """define linkonce_odr hidden i64 @as_scalar(i64) {
            %result = call i64 asm "", "=r,0"(i64 %0) nounwind readnone
            ret i64 %result
        }"""
        return self.let(tir.call_pure_extern(prim_type(INT64), "as_scalar", x.expr), INT64)

    def keep_rolled(self) -> None:
        """LLVM does not unroll the loop that holds this."""
        self._empty_assembly("keep_rolled", "")

    def free_vector_registers(self) -> None:
        """On x86 with AVX, nothing stays in one across this."""
        if self.isa.lanes >= 8:
            clobbers = ",".join(f"~{{xmm{number}}}" for number in range(self.isa.registers))
            self._empty_assembly("free_vector_registers", clobbers)

    def _empty_assembly(self, name: str, clobbers: str) -> None:
        self._imports[name] = f"""define linkonce_odr hidden i32 @{name}() {{
            call void asm sideeffect "", "{clobbers}"() nounwind inaccessiblememonly
            ret i32 0
        }}"""
        self.emit(tir.Evaluate(tir.call_extern("int32", name)))

    def to_bfloat16(self, x: Term) -> Term:
        if "avx512bf16" not in self.isa.features or x.lanes % 16 != 0:
            return super().to_bfloat16(x)
        lanes = math.gcd(x.lanes, 32)
        return _in_parts(x, lanes, partial(self.llvm_function, "to_bfloat16", _TO_BFLOAT16[lanes], UINT16))

    def _exp2_by_scaling(self, x: Term) -> Term:
        """AVX-512 has one instruction to find the fraction, and one to scale by the rest."""
        every_lane = self.literal(-1, INT16)
        usual_rounding = self.literal(4, INT32)
        downwards = self.literal(9, INT32)
        fraction = self.intrinsic("llvm.x86.avx512.mask.reduce.ps.512", x, x, downwards, x, every_lane, usual_rounding)
        mantissa = arithmetic.polynomial(fraction, COARSE_EXP2)
        return self.intrinsic("llvm.x86.avx512.mask.scalef.ps.512", x, mantissa, x, x, every_lane, usual_rounding)

    def multiply_add(self, left: Term, right: Term, total: Term, factors: Factors) -> Term:
        """total + left * right, where those are words of `factors`."""
        step = self.isa.microkernel(factors) or by_shifts(factors)
        return step(self, left.widened(total.lanes), right, total)

    def prefetch(self, memory: Memory, offset: Dim, level: int = 2) -> None:
        """Start fetching an element into a level of the cache. It need not exist."""
        read = 0
        locality = 4 - level
        data = 1
        self.effect("llvm.prefetch", memory.address(offset), int32(read), int32(locality), int32(data))
