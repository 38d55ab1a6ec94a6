"""The kernels that Relay's CUDA schedules produce, as CUDA C++. The TVM of the tests was built without its own printer.

A launch has one dimension. Each of TVM's three comes as a last parameter, and the indices are worked out from those.
"""

import hashlib
import math

import numpy as np

from relay_onnx.backends.cuda.source import _TYPES, KernelSource, _KernelPrinter, _literal
from relay_onnx.codegen import tir

DYNAMIC_SHARED = "tir.use_dyn_shared_memory"
_SHARED_BYTES = 48 << 10


def dimensions(function):
    """The names of the numbers that the host passes after the kernel's own arguments."""
    return list(map(str, function.attrs["tir.kernel_launch_params"]))


def print_kernel(function):
    printer = _Printer(dimensions(function))
    parameters = [f"{_TYPES[x.dtype]} {printer._declare(x, 'p')}" for x in function.params]
    parameters += [f"long long extent_{position}" for position in range(len(dimensions(function)))]
    body = "".join(f"  {line}\n" for line in printer.lines(function.body))
    rest = f"({', '.join(parameters)}) {{\n{body}}}\n"
    name = f"relay_{hashlib.sha256(rest.encode()).hexdigest()[:16]}"
    return KernelSource(name, f'extern "C" __global__ void __launch_bounds__(1024) {name}{rest}')


class _Printer(_KernelPrinter):
    def __init__(self, dimensions):
        super().__init__(())
        self._dimensions = dimensions

    def extent(self, dimension):
        return f"extent_{self._dimensions.index(dimension)}"

    def _position(self, dimension):
        kind = dimension.partition(".")[0]
        inner = sorted({name for name in self._dimensions if name.startswith(kind) and name < dimension})
        return " / ".join([f"{kind}.x", *map(self.extent, inner)]) + f" % {self.extent(dimension)}"

    def _defined(self, variable, text, body):
        yield "{"
        yield f"{_TYPES[variable.dtype]} {self._declare(variable, 'v')} = {text};"
        yield from self.lines(body)
        yield "}"

    def lines(self, statement):
        match type(statement).__name__:
            case "AttrStmt" if statement.attr_key == "thread_extent":
                variable = statement.node.var  # which TVM may use beyond this statement
                position = self._position(str(statement.node.thread_tag))
                self._names[tir.identity(variable)] = f"({_TYPES[variable.dtype]})({position})"
                yield from self.lines(statement.body)
            case "AttrStmt" | "DeclBuffer":
                yield from self.lines(statement.body)
            case "LetStmt":
                yield from self._defined(statement.var, self.expression(statement.value), statement.body)
            case "Allocate":
                yield from self._allocated(statement)
            case "BufferStore":
                yield f"{self._place(statement)} = {self.expression(statement.value)};"
            case "For":
                counter = self._declare(statement.loop_var, "i")
                start, extent = map(self.expression, (statement.min, statement.extent))
                head = f"{_TYPES[statement.loop_var.dtype]} {counter} = {start}; {counter} < {start} + {extent}"
                yield from self._block(f"for ({head}; {counter}++)", statement.body)
            case "IfThenElse" if statement.else_case is not None:
                yield from self._block(f"if ({self.expression(statement.condition)})", statement.then_case)
                yield from self._block("else", statement.else_case)
            case _:
                yield from super().lines(statement)

    def _allocated(self, statement):
        scope = statement.buffer_var.type_annotation.storage_scope
        element = _TYPES[statement.dtype]
        size = (
            f"{_SHARED_BYTES} / sizeof({element})" if scope == "shared.dyn" else math.prod(map(int, statement.extents))
        )
        name = self._declare(statement.buffer_var, "t")
        yield "{"
        yield f"{'__shared__ ' * scope.startswith('shared')}__align__(16) {element} {name}[{size}];"
        yield from self.lines(statement.body)
        yield "}"

    def _place(self, access):
        """Storage may have been reused for another type."""
        array = self._names[tir.identity(access.buffer.data)]
        return f"(({_TYPES[access.buffer.dtype]} *){array})[{self.expression(access.indices[0])}]"

    def expression(self, expr):
        kind, parts = tir.parts(expr)
        match kind:
            case "BufferLoad":
                return self._place(expr)
            case "Var" | "SizeVar" | "start_of":
                return self._names[tir.identity(expr)]
            case "FloatImm" if not math.isfinite(expr.value):
                bits = int(np.array(expr.value, expr.dtype).view(unsigned := expr.dtype.replace("float", "uint")))
                return f"bit_cast<{_TYPES[expr.dtype]}>({_literal(bits, unsigned)})"
            case "Min" | "Max":
                return f"({_TYPES[expr.dtype]}){kind.lower()}({', '.join(map(self._widened, parts))})"
            case "Mod" if expr.dtype.startswith("float"):
                return f"fmod{'f' * (expr.dtype == 'float32')}({', '.join(map(self.expression, parts))})"
            case "Let":
                definition = f"{_TYPES[expr.var.dtype]} {self._declare(expr.var, 'v')} = {self.expression(expr.value)};"
                return f"[&] {{ {definition} return {self.expression(expr.body)}; }}()"
            case "if_then_else":
                return "({} ? {} : {})".format(*map(self.expression, parts))
            case "likely":
                return self.expression(*parts)
            case "isnan":
                return "({0} != {0})".format(self._number(*parts))
            case "bitwise_not":
                return f"({_TYPES[expr.dtype]})~{self.expression(*parts)}"
            case "large_uint_imm":
                return _literal(int(parts[0]) | int(parts[1]) << 32, expr.dtype)
            case "address_of":
                return f"&{self._place(*parts)}"
            case "tvm_storage_sync":
                # TVM prints nothing for a warp, and trusts its lanes to keep step.
                return "__syncwarp()" if parts[0].value == "warp" else "__syncthreads()"
            case _ if kind.startswith("cuda."):
                return f"{kind.removeprefix('cuda.')}({', '.join(map(self.expression, parts))})"
        return super().expression(expr)

    def _widened(self, expr):
        """CUDA has min and max only for int and wider types."""
        is_narrow = expr.dtype in ("bool", "int8", "uint8", "int16", "uint16")
        return f"({'int' if is_narrow else _TYPES[expr.dtype]}){self.expression(expr)}"
