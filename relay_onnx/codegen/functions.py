"""The TIR functions of one model."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import tvm

from relay_onnx.codegen import tir
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.device import Device
from relay_onnx.codegen.elementwise import write_elementwise
from relay_onnx.codegen.reader import Reader
from relay_onnx.codegen.terms import Term
from relay_onnx.core.dtypes import INT64
from relay_onnx.schedule.fusion import Kernel


def prim_func(params: Sequence[Any], code: Code, **attributes: Any) -> Any:
    """A function that takes the context and these, and gives 0 unless it gives up."""
    function = tir.function([code.context, *params], code.body())
    return function.with_attr(attributes) if attributes else function


def compile_functions(functions: dict[Any, Any], host: Any) -> Any:
    """A runtime module. The functions are as low as TIR gets, so they go straight to the code generator."""
    return tir.compiled({name: function.with_attr("target", host) for name, function in functions.items()}, host)


class Functions:
    def __init__(self, device: Device, numbers: Iterator[int]) -> None:
        """The `numbers` go into the kernels' names, which must differ throughout a library."""
        self.device = device
        self.by_name: dict[Any, Any] = {}
        self._numbers = numbers
        self._written: dict[Hashable, Any] = {}

    def add(self, name: str, function: Any) -> Any:
        variable = tvm.ir.GlobalVar(name)
        self.by_name[variable] = function
        return variable

    def of_kernel(self, kernel: Kernel) -> Any:
        """It takes the context, the inputs' addresses, the output's, and the symbols' values."""
        key = kernel.key()
        if key not in self._written:
            name = f"{(kernel.anchor or kernel.root).op.name}_{next(self._numbers)}"
            self._written[key] = self.add(name, self._write_kernel(name, kernel))
        return self._written[key]

    def of_foreign(self, function: Any) -> Any:
        from relay_onnx.codegen import packed  # only Relax has them

        if function not in self._written:
            name = f"foreign_{next(self._numbers)}"
            self._written[function] = self.add(name, packed.lowered(function, name, self.device.host))
        return self._written[function]

    def _write_kernel(self, name: str, kernel: Kernel) -> Any:
        code = self.device.new_code()
        values = [*kernel.inputs, kernel.root.output]
        pointers = [tir.variable("address", "handle") for _ in values]
        sizes = [tir.variable("size", "int64") for _ in kernel.symbols]
        with code.kernel_scope(name):
            for symbol, size in zip(kernel.symbols, sizes, strict=True):
                code.define(symbol, Term(code, size, INT64))
            *inputs, output = [code.memory(at, value.dtype) for at, value in zip(pointers, values, strict=True)]
            reader = Reader(code, kernel, dict(zip(kernel.inputs, inputs, strict=True)), output)
            if kernel.anchor and (template := self.device.template_of(kernel.anchor.op)):
                template.write(reader, kernel.anchor)
            else:
                write_elementwise(reader)
        return tir.without_aliasing(prim_func([*pointers, *sizes], code))
