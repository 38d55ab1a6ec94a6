"""The inner step of a matrix product, by the type of its factors and by what the CPU has.

Narrow factors that are neighbours along the depth share a word of 32 bits, so that one kernel serves every type.
"""

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from relay_onnx.codegen.terms import Term
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT8, INT16, INT32, UINT32, DType

if TYPE_CHECKING:
    from relay_onnx.backends.cpu.isa import CpuCode


class Factors(enum.Enum):
    FLOAT32 = "float32 by float32"
    CROSSED = "float32 by float32, in pairs that take one multiplication"
    FLOAT64 = "float64 by float64"
    INT16 = "int16 by int16"
    INT16_BY_INT8 = "int16 by int16, of which the right ones are stored as for INT8"
    INT8 = "uint8 by int8"
    SIGNED_INT8 = "int8 by int8, stored as for INT8"
    BFLOAT16 = "bfloat16 by bfloat16"

    @property
    def per_word(self) -> int:
        if self in (Factors.FLOAT32, Factors.CROSSED, Factors.FLOAT64):
            return 1
        return 4 if self in (Factors.INT8, Factors.SIGNED_INT8) else 2

    @property
    def sum_dtype(self) -> DType:
        if self in (Factors.FLOAT32, Factors.CROSSED, Factors.BFLOAT16):
            return FLOAT32
        return FLOAT64 if self is Factors.FLOAT64 else INT32

    @property
    def left_words(self) -> int:
        """How many words of the left operand go with one of the right, as that is stored."""
        return 2 if self is Factors.INT16_BY_INT8 else 1


MultiplyAdd: TypeAlias = Callable[["CpuCode", Term, Term, Term], Term]
"""From two vectors of words and a total: the total, with the products of each pair of words added to its lane."""


def fused(code: "CpuCode", left: Term, right: Term, total: Term) -> Term:
    return code.function("fma", left, right, total)


def fused_in_place(code: "CpuCode", left: Term, right: Term, total: Term) -> Term:
    """For x86. Where a factor is used only once, LLVM would put the total in its register, and then run out of them."""
    floats = f"<{total.lanes} x float>"
    operands = ", ".join(f"{floats} %{place}" for place in range(3))
    body = f'%result = call {floats} asm "vfmadd231ps $1, $2, $0", "=v,v,v,0"({operands}) nounwind readnone'
    return code.llvm_function("add_product_in_place", body, FLOAT32, left, right, total)


def int16_pairs(intrinsic: str) -> MultiplyAdd:
    def step(code: "CpuCode", left: Term, right: Term, total: Term) -> Term:
        return total + code.intrinsic(intrinsic, total, left.view(INT16), right.view(INT16))

    return step


def int8_quads(intrinsic: str) -> MultiplyAdd:
    def step(code: "CpuCode", left: Term, right: Term, total: Term) -> Term:
        return code.intrinsic(intrinsic, total, total, left.view(INT8), right.view(INT8))

    return step


def widened_pair(quads: Term, half: Term) -> Term:
    """The first two int8s of each word, or with a `half` of 1 the last two, as int16s."""
    pairs = (quads >> 16 * half.astype(INT32)).view(INT8)
    doubled = pairs.shuffled([4 * lane + byte for lane in range(quads.lanes) for byte in (0, 0, 1, 1)])
    return (doubled.view(INT16) >> 8).view(INT32)


def bfloat16_pairs(intrinsic: str) -> MultiplyAdd:
    def step(code: "CpuCode", left: Term, right: Term, total: Term) -> Term:
        floats = f"<{total.lanes} x float>"
        words = f"<{total.lanes} x i32>"
        halves = f"<{2 * total.lanes} x bfloat>"
        body = f"""
            %left = bitcast {words} %1 to {halves}
            %right = bitcast {words} %2 to {halves}
            %result = call {floats} @{intrinsic}({floats} %0, {halves} %left, {halves} %right)"""
        return code.llvm_function("add_bfloat16_products", body, FLOAT32, total, left, right)

    return step


def by_shifts(factors: Factors) -> MultiplyAdd:
    """For a CPU that has no instruction for these integers."""

    def step(_: "CpuCode", left: Term, right: Term, total: Term) -> Term:
        unused = 32 - 32 // factors.per_word
        for shift in range(0, 32, 32 - unused):
            a, b = (word.astype(UINT32) << shift for word in (left, right))
            a = (a >> unused).astype(INT32) if factors is Factors.INT8 else a.astype(INT32) >> unused
            total += a * (b.astype(INT32) >> unused)
        return total

    return step


MICROKERNELS: dict[Factors, dict[str, MultiplyAdd]] = {
    Factors.INT16: {
        "avx512bw": int16_pairs("llvm.x86.avx512.pmaddw.d.512"),
        "avx2": int16_pairs("llvm.x86.avx2.pmadd.wd"),
        "sse2": int16_pairs("llvm.x86.sse2.pmadd.wd"),
        "simd128": int16_pairs("llvm.wasm.dot"),
    },
    Factors.INT8: {
        "avx512vnni": int8_quads("llvm.x86.avx512.vpdpbusd.512"),
        "avxvnni": int8_quads("llvm.x86.avx512.vpdpbusd.256"),
        "i8mm": int8_quads("llvm.aarch64.neon.usdot"),
    },
    Factors.SIGNED_INT8: {"dotprod": int8_quads("llvm.aarch64.neon.sdot")},
    Factors.BFLOAT16: {
        "avx512bf16": bfloat16_pairs("llvm.x86.avx512bf16.dpbf16ps.512"),
        "bf16": bfloat16_pairs("llvm.aarch64.neon.bfdot.v4f32.v8bf16"),
    },
}
"""By LLVM's name for the feature that each needs."""


class CodeProducts(NamedTuple):
    """For words of codes below 16 on the left, and of int8s on the right. A total takes up to eight steps."""

    step: MultiplyAdd
    finish: Callable[["CpuCode", Term], Term] = lambda _code, total: total
    """The total as int32s."""


def codes_in_int16(multiply_bytes: str, add_pairs: str) -> CodeProducts:
    """Each lane of the total is two int16s until the end."""

    def step(code: "CpuCode", left: Term, right: Term, total: Term) -> Term:
        halves = total.view(INT16)
        return (halves + code.intrinsic(multiply_bytes, halves, left.view(INT8), right.view(INT8))).view(INT32)

    def finish(code: "CpuCode", total: Term) -> Term:
        return code.intrinsic(add_pairs, total, *code.alike(total.view(INT16), 1))

    return CodeProducts(step, finish)


CODE_PRODUCTS: dict[str, CodeProducts] = {
    **{feature: CodeProducts(step) for feature, step in MICROKERNELS[Factors.INT8].items()},
    "avx512bw": codes_in_int16("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    "avx2": codes_in_int16("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    "dotprod": CodeProducts(MICROKERNELS[Factors.SIGNED_INT8]["dotprod"]),
}
"""By feature too, the fastest first."""
