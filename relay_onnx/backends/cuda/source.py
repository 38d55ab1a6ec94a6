"""TIR as CUDA C++.

TVM's own generator leaves C's rules in force, so int8 sums do not wrap and signed overflow is undefined, and it
simplifies floats as if they were reals. This prints the few nodes that `Code` writes, with the meaning that they have
on a CPU.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from relay_onnx.codegen import tir

_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float16": "unsigned short",  # only ever stored and converted, so its bits will do
    "float32": "float",
    "float64": "double",
    "handle": "char *",
}
_SUFFIXES = {"int32": "", "int64": "LL", "uint32": "U", "uint64": "ULL"}
_WRAPPING = {"Add": "+", "Sub": "-", "Mul": "*", "LShift": "<<"}
_ARITHMETIC = _WRAPPING | {"Div": "/", "Mod": "%", "RShift": ">>"}
_ARITHMETIC |= {"BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^"}
_TESTS = {"LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "EQ": "==", "NE": "!=", "And": "&&", "Or": "||"}

_INTRINSICS = Path(__file__).with_name("intrinsics.cuh")


@dataclass(frozen=True)
class KernelSource:
    name: str
    """It ends in a digest of the code, so kernels of one name are the same, in any model."""
    text: str


def print_kernel(prefix: str, statements: Sequence[Any], threads: int) -> tuple[KernelSource, list[Any]]:
    """A kernel, and the variables that it takes: all that the statements use without defining them."""
    printer = _KernelPrinter(filter(_declares_tensor, statements))
    work = [line for part in statements if not _declares_tensor(part) for line in printer.lines(part)]
    body = "".join(f"  {line}\n" for line in ("await_earlier_kernels();", *printer.declarations, *work))
    parameters = ", ".join(f"{_c_type(variable)} {printer.expression(variable)}" for variable in printer.free)
    rest = f"({parameters}) {{\n{body}}}\n"
    name = f"{prefix}_{hashlib.sha256(f'{threads}{rest}'.encode()).hexdigest()[:16]}"
    return KernelSource(name, f'extern "C" __global__ void __launch_bounds__({threads}) {name}{rest}'), printer.free


def translation_unit(kernels: Iterable[KernelSource]) -> str:
    text = "\n".join(kernel.text for kernel in dict.fromkeys(kernels))
    return "\n".join(["#include <cuda_fp16.h>" * ("half" in text), _INTRINSICS.read_text(), text])


def _declares_tensor(statement: Any) -> bool:
    return bool(tir.parts(statement)[0] == "array_at")


def _c_type(expr: Any) -> str:
    return _TYPES[tir.type_name_of(expr)]


class _KernelPrinter:
    def __init__(self, tensors: Iterable[Any]) -> None:
        """Only those tensors are declared that are used: a concat may have more than a launch can take."""
        self.free: list[Any] = []
        self.declarations: list[str] = []
        self._unused = {tir.identity(tir.parts(tensor)[1][0]): tensor for tensor in tensors}
        self._names: dict[int, str] = {}
        self._scalars: set[str] = set()

    def _declare(self, variable: Any, letter: str) -> str:
        return self._names.setdefault(tir.identity(variable), f"{letter}{len(self._names)}")

    def lines(self, statement: Any) -> Iterator[str]:
        kind, parts = tir.parts(statement)
        match kind:
            case "SeqStmt":
                for part in statement.seq:
                    yield from self.lines(part)
            case "local_array":
                yield self._allocation(*parts)
            case "array_at":
                buffer, dtype, start = parts
                address = self.expression(start)
                yield f"{_TYPES[dtype]} *{self._declare(buffer, 'a')} = ({_TYPES[dtype]} *){address};"
            case "BufferStore":
                buffer, index, value = parts
                yield f"{self._element(buffer, index)} = {self.expression(value)};"
            case "For":
                counter = self._declare(statement.loop_var, "i")
                extent = self.expression(statement.extent)
                if statement.kind == tir.ForKind.UNROLLED:
                    yield "#pragma unroll"
                yield from self._block(
                    f"for (long long {counter} = 0; {counter} < {extent}; {counter}++)", statement.body
                )
            case "While":
                yield from self._block(f"while ({self.expression(statement.condition)})", statement.body)
            case "IfThenElse" if statement.else_case is None:
                yield from self._block(f"if ({self.expression(statement.condition)})", statement.then_case)
            case "Evaluate":
                if not isinstance(statement.value, tir.IntImm):
                    yield f"{self.expression(statement.value)};"
            case _:
                raise NotImplementedError(f"the statement {kind} has no CUDA form")

    def _block(self, head: str, body: Any) -> Iterator[str]:
        yield f"{head} {{"
        yield from (f"  {line}" for line in self.lines(body))
        yield "}"

    def _allocation(self, buffer: Any, dtype: str, size: int, scope: str) -> str:
        element = _TYPES[dtype]
        name = self._declare(buffer, "t")
        if scope == "shared":
            return f"__shared__ __align__(16) {element} {name}[{size}];"
        if size == 1:
            self._scalars.add(name)
            return f"{element} {name};"
        return f"{element} {name}[{size}];"

    def _array(self, buffer: Any) -> str:
        if (declaration := self._unused.pop(tir.identity(buffer), None)) is not None:
            self.declarations += self.lines(declaration)
        return self._names[tir.identity(buffer)]

    def _element(self, buffer: Any, index: Any) -> str:
        name = self._array(buffer)
        return name if name in self._scalars else f"{name}[{self.expression(index)}]"

    def expression(self, expr: Any) -> str:
        """Its text needs no parentheses around it."""
        kind, parts = tir.parts(expr)
        if kind in _TESTS:
            return f"({self._number(expr.a)} {_TESTS[kind]} {self._number(expr.b)})"
        if kind in _ARITHMETIC:
            return self._arithmetic(kind, tir.type_name_of(expr), *map(self.expression, parts))
        match kind:
            case "BufferLoad":
                return self._element(*parts)
            case "Var":
                if tir.identity(expr) not in self._names:
                    self.free.append(expr)
                return self._declare(expr, "p")
            case "IntImm" | "FloatImm":
                return _literal(expr.value, tir.type_name_of(expr))
            case "Not":
                return f"!{self.expression(expr.a)}"
            case "Select":
                condition, a, b = map(self.expression, (expr.condition, expr.true_value, expr.false_value))
                return f"({condition} ? {a} : {b})"
            case "Cast" if tir.type_name_of(expr) == "float16":
                return f"__half_as_ushort(__float2half_rn({self._number(expr.value)}))"
            case "Cast":
                return f"({_c_type(expr)}){self._number(expr.value)}"
            case "call_extern":
                name, *arguments = parts
                is_variable = "." in name.value  # such as threadIdx.x
                return str(name.value) + ("" if is_variable else f"({', '.join(map(self.expression, arguments))})")
            case "start_of":
                array = self._array(*parts)
                return f"&{array}" if array in self._scalars else array
            case "advanced":
                return f"((char *){self.expression(parts[0])} + {self.expression(parts[1])})"
            case "reinterpret" if tir.type_name_of(expr) == "handle":
                return f"(char *){self.expression(*parts)}"
            case "reinterpret":
                return f"bit_cast<{_c_type(expr)}, {_c_type(*parts)}>({self.expression(*parts)})"
        raise NotImplementedError(f"the expression {kind} has no CUDA form")

    def _number(self, expr: Any) -> str:
        text = self.expression(expr)
        return f"__half2float(__ushort_as_half({text}))" if tir.type_name_of(expr) == "float16" else text

    def _arithmetic(self, kind: str, dtype: str, a: str, b: str) -> str:
        """int64 is left signed, as it is on a CPU: indices are of that type, and nvcc folds them better."""
        assert dtype != "float16"
        if dtype in ("int64", "uint64", "uint32", "float32", "float64"):
            return f"({a} {_ARITHMETIC[kind]} {b})"
        widen = "(unsigned)" if kind in _WRAPPING else ""
        return f"({_TYPES[dtype]})({widen}{a} {_ARITHMETIC[kind]} {b})"


def _literal(value: Any, dtype: str) -> str:
    """Floats are finite here: `Code.literal` writes the others as bits."""
    if dtype == "float16":
        return _literal(int(np.float16(value).view(np.uint16)), "uint16")
    if dtype.startswith("float"):
        text = str(np.dtype(dtype).type(value)) + "f" * (dtype == "float32")
    elif dtype not in _SUFFIXES:
        return f"({_TYPES[dtype]}){int(value)}"
    elif value < 0 and value == np.iinfo(dtype).min:  # C has no literal for it
        text = f"{value + 1}{_SUFFIXES[dtype]} - 1"
    else:
        text = f"{value}{_SUFFIXES[dtype]}"
    return f"({text})" if text.startswith("-") else text
