"""Host functions: each runs a stretch of kernels, with their intermediate values planned into one arena."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import tirx

from relay_onnx.core import Dim, Node, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT64, INT32, INT64, UINT8, UINT64
from relay_onnx.kernels.arithmetic import RULES, at_least
from relay_onnx.kernels.code import Code
from relay_onnx.kernels.device import Device
from relay_onnx.kernels.fusion import Kernel, estimate
from relay_onnx.kernels.portable import write_elementwise
from relay_onnx.kernels.reader import Reader
from relay_onnx.kernels.scalars import SET_SYMBOL
from relay_onnx.kernels.terms import Memory, Term, int32, pointer_type, prim_type
from relay_onnx.kernels.weights import ALIGNMENT, Weights

MAX_BYTES = 2**46
"""No allocation may be larger. Checking it keeps sizes from overflowing."""

# Fields of TVM's packed arguments and of DLTensor, for tvm_struct_get.
_TYPE_INDEX, _PAYLOAD, _DATA, _BYTE_OFFSET = 13, 15, 1, 8
_TENSOR_OBJECT, _OBJECT_HEADER = 70, 24
_PACKED_CALL = 1

_DECIMAL_BYTES = len(str(-(2**63))) + 1


def byte_size(value: Value) -> Dim:
    return value.size * value.dtype.itemsize


def _aligned(size: Dim) -> Dim:
    return dims.ceildiv(size, ALIGNMENT) * ALIGNMENT


@dataclass
class Library:
    """The TIR functions of one model, and what they share."""

    device: Device
    functions: dict[Any, Any] = field(default_factory=dict)
    weights: Weights = field(default_factory=Weights)
    slots: dict[dims.Symbol, int] = field(default_factory=dict)
    """Where each symbol's value is in the int64 array of sizes that host functions pass around."""
    timed: list[Kernel] | None = None
    """When profiling: the kernels, in the order of the nanosecond totals that they add to."""
    numbers: Iterator[int] = field(default_factory=itertools.count)
    _kernels: dict[Hashable, Any] = field(default_factory=dict)

    def slot(self, symbol: dims.Symbol) -> int:
        return self.slots.setdefault(symbol, len(self.slots))

    def add(self, name: str, params: Sequence[Any], code: Code, **attributes: Any) -> Any:
        code.emit(tirx.Return(int32(0)))
        variable = tvm.ir.GlobalVar(name)
        function = tirx.PrimFunc(list(params), code.body(), prim_type(INT32))
        self.functions[variable] = function.with_attr(attributes)
        return variable

    def compile(self) -> Any:
        """A runtime module. The functions are as low as TIR gets, so they go straight to the code generator."""
        host = self.device.host
        module = tvm.IRModule({name: function.with_attr("target", host) for name, function in self.functions.items()})
        return tvm.get_global_func("target.build.llvm")(module, host)

    @functools.cached_property
    def decimal(self) -> Any:
        """The function that writes an int64 as a C string."""
        code = Code()
        params = tvm.ir.Var("number", prim_type(INT64)), tvm.ir.Var("text", pointer_type(None))
        number = Term(code, params[0], INT64)
        text = code.memory(params[1], UINT8)
        text[0] = ord("-")
        end = code.variable((number < 0).astype(INT64))
        magnitude = (number < 0).select(0 - number, number).astype(UINT64)
        power = code.variable(code.literal(10**18, UINT64))
        with code.loop(19):
            with code.when((magnitude >= power.get()) | power.get().equals(1)):
                text[code.opaque(end.get())] = (magnitude / power.get() % 10).astype(UINT8) + ord("0")
                end.set(end.get() + 1)
            power.set(power.get() / 10)
        text[code.opaque(end.get())] = 0
        return self.add("decimal", params, code)

    def clear_times(self) -> HostFunction:
        host = HostFunction(self, "clear")
        times = host.code.memory(host.address("times"), INT64)
        with host.code.loop(len(self.timed or ())) as position:
            times[position] = 0
        return host

    def add_clock(self, sign: int) -> HostFunction:
        """Adds the time of day to the next total, or takes it away."""
        host = HostFunction(self, "clock")
        times = host.code.memory(host.address("times"), INT64)
        times[len(self.timed or ())] += _clock(host.code) * sign
        return host

    def kernel(self, kernel: Kernel) -> Any:
        """The function of a kernel. It takes the inputs' addresses, the output's, and the symbols' values."""
        key = kernel.key()
        if key not in self._kernels:
            name = f"{(kernel.anchor or kernel.root).op.name}_{next(self.numbers)}"
            self._kernels[key] = self._write_kernel(name, kernel)
        return self._kernels[key]

    def _write_kernel(self, name: str, kernel: Kernel) -> Any:
        code = self.device.new_code()
        values = [*kernel.inputs, kernel.root.output]
        pointers = [tvm.ir.Var("address", pointer_type(None)) for _ in values]
        sizes = [tvm.ir.Var("size", prim_type(INT64)) for _ in kernel.symbols]
        with code.kernel_scope(name):
            for symbol, size in zip(kernel.symbols, sizes, strict=True):
                code.define(symbol, Term(code, size, INT64))
            *inputs, output = (
                code.memory(pointer, value.dtype) for pointer, value in zip(pointers, values, strict=True)
            )
            reader = Reader(code, kernel, dict(zip(kernel.inputs, inputs, strict=True)), output)
            if kernel.anchor:
                self.device.templates[kernel.anchor.op.name].write(reader, kernel.anchor)
            else:
                write_elementwise(reader)
        return self.add(name, [*pointers, *sizes], code, **{"tirx.noalias": True})


class HostFunction:
    """A function that the virtual machine calls with tensors. It trusts them, so it has none of TVM's checks."""

    def __init__(self, library: Library, prefix: str) -> None:
        self.library, self.code = library, Code()
        self.name = f"{prefix}_{next(library.numbers)}"
        self.arguments: list[Hashable] = []
        """What the caller must pass: values, and the names "sizes", "weights", "arena" and "times"."""
        self._packed = tvm.ir.Var("arguments", pointer_type(None))
        self._addresses: dict[Hashable, Any] = {}
        self._loaded: set[dims.Symbol] = set()

    def address(self, argument: Hashable, offset: Dim = 0) -> Any:
        if argument not in self._addresses:
            self._addresses[argument] = self._unpack(len(self.arguments))
            self.arguments.append(argument)
        return tirx.handle_add_byte_offset(self._addresses[argument], self.size(offset).expr)

    def _unpack(self, position: int) -> Any:
        def field(struct: Any, index: int, kind: int, result: Any) -> Any:
            return tirx.tvm_struct_get(struct, index, kind, result)

        is_object = tirx.EQ(field(self._packed, position, _TYPE_INDEX, "int32"), int32(_TENSOR_OBJECT))
        header = tirx.Select(is_object, int32(_OBJECT_HEADER), int32(0))
        tensor = tirx.handle_add_byte_offset(field(self._packed, position, _PAYLOAD, pointer_type(None)), header)
        offset = tirx.Cast("int64", field(tensor, 0, _BYTE_OFFSET, "uint64"))
        address = tvm.ir.Var("address", pointer_type(None))
        self.code.emit(
            tirx.Bind(address, tirx.handle_add_byte_offset(field(tensor, 0, _DATA, pointer_type(None)), offset))
        )
        return address

    def sizes(self) -> Memory:
        return self.code.memory(self.address("sizes"), INT64)

    def size(self, dim: Dim) -> Term:
        for symbol in dims.symbols(dim):
            if symbol not in self._loaded:
                self._loaded.add(symbol)
                self.code.define(symbol, self.sizes()[self.library.slot(symbol)])
        return self.code.index(dim)

    def set(self, symbol: dims.Symbol, value: Term) -> None:
        """Give a value to a symbol that this function has not used yet."""
        self.sizes()[self.library.slot(symbol)] = value
        self._loaded.add(symbol)
        self.code.define(symbol, value)

    def assign(self, assignments: dict[dims.Symbol, Dim]) -> None:
        """Give values to symbols, all at once."""
        for symbol, term in [(symbol, self.size(dim)) for symbol, dim in assignments.items()]:
            self.sizes()[self.library.slot(symbol)] = term

    def require(self, condition: Term, message: ops.Message) -> None:
        """Fail with a ValueError."""
        code = self.code
        pieces = [piece if isinstance(piece, str) else self.size(piece) for piece in message]
        with code.when(~condition):
            text = code.local(1 + sum(len(p.encode()) if isinstance(p, str) else _DECIMAL_BYTES for p in pieces), UINT8)
            text[0] = 0
            for piece in pieces:
                part = tvm.ir.StringImm(piece) if isinstance(piece, str) else self._decimal(piece)
                code.emit(tirx.Evaluate(tirx.call_extern("handle", "strcat", text.address(), part)))
            # Not ...FromCStrParts: TVM would declare that again, under a name that nothing defines.
            arguments = tvm.ir.StringImm("ValueError"), text.address()
            code.emit(tirx.Evaluate(tirx.call_extern("void", "TVMFFIErrorSetRaisedFromCStr", *arguments)))
            code.emit(tirx.Evaluate(tirx.tvm_throw_last_error()))

    def _decimal(self, number: Term) -> Any:
        text = self.code.local(_DECIMAL_BYTES, UINT8)
        call = tvm.ir.Call(self.library.decimal, [number.expr, text.address()], ret_ty=prim_type(INT32))
        self.code.let(call, INT32)
        return text.address()

    def reserve(self, symbol: dims.Symbol, size: Dim, values: Sequence[Value], itemsize: int) -> None:
        """Give a symbol the number of items to allocate for `size` bytes, which the values make up.

        TVM's pool reuses only blocks of exactly the size asked for, so powers of two keep it from growing for ever.
        """
        code = self.code
        for shape in {value.shape for value in values if not dims.is_static(value.shape)}:
            elements = code.literal(1, FLOAT64)
            for dim in shape:
                elements *= self.size(dim).astype(FLOAT64)
            message = ops.message_of("a tensor of shape ", shape, " would be too large")
            self.require(elements < float(MAX_BYTES // 8), message)
        bits = at_least(self.size(size), ALIGNMENT) - 1
        for shift in (1, 2, 4, 8, 16, 32):
            bits |= bits >> shift
        self.sizes()[self.library.slot(symbol)] = (bits + 1) / itemsize

    def close(self) -> str:
        void = pointer_type(None)
        params = [
            tvm.ir.Var("self", void),
            self._packed,
            tvm.ir.Var("count", prim_type(INT32)),
            tvm.ir.Var("result", void),
        ]
        self.library.add(
            self.name, params, self.code, calling_conv=_PACKED_CALL, global_symbol=f"__tvm_ffi_{self.name}"
        )
        return self.name


def reads(step: Kernel | Node) -> list[Value]:
    return [value for value in (step.inputs if isinstance(step, Kernel) else step.operands) if not value.is_known]


def plan_arena(lifetimes: dict[Value, tuple[int, int]]) -> tuple[dict[Value, Dim], Dim]:
    """Offsets for values that live from one step to another, given in order of birth, and the total size.

    A value takes over the free slot that is nearest to it in size.
    """
    slots: list[list[Value]] = []
    for value, (birth, _) in lifetimes.items():
        wanted = estimate(byte_size(value))

        def misfit(slot: list[Value], wanted: int = wanted) -> tuple[bool, int]:
            size = max(estimate(byte_size(other)) for other in slot[-8:])
            return size < wanted, abs(size - wanted)

        free = [slot for slot in slots if lifetimes[slot[-1]][1] < birth]
        if not free:
            slots.append([])
        (min(free, key=misfit) if free else slots[-1]).append(value)
    offsets: dict[Value, Dim] = {}
    total: Dim = 0
    for slot in slots:
        offsets |= dict.fromkeys(slot, total)
        total += _aligned(dims.maximum(*{byte_size(value) for value in slot}))
    return offsets, total


def write_steps(
    host: HostFunction, steps: Sequence[Kernel | Node], owner: Callable[[Value], Value], offsets: dict[Value, Dim]
) -> None:
    """`owner` maps a value to the one whose memory it uses; `offsets` places those that are in the arena."""
    code, library = host.code, host.library

    def address(value: Value) -> Any:
        value = owner(value)
        if value.const is not None:
            return host.address("weights", library.weights.offset(value))
        return host.address("arena", offsets[value]) if value in offsets else host.address(value)

    def scalar(value: Value) -> Term:
        if value.dims is not None:
            return host.size(value.dims.item()).astype(value.dtype)
        if value.const is not None:
            return code.literal(value.const.item(), value.dtype)
        if not library.device.has_own_memory:
            return code.memory(address(value), value.dtype)[0]
        copy = code.local(1, value.dtype)
        _transfer(code, "device_read", copy.address(), address(value), value.dtype.itemsize)
        return copy[0]

    for step in steps:
        if isinstance(step, Kernel):
            arguments = [
                *map(address, [*step.inputs, step.root.output]),
                *(host.size(s.dim).expr for s in step.symbols),
            ]
            started = _clock(code) if library.timed is not None else None
            status = code.let(tvm.ir.Call(library.kernel(step), arguments, ret_ty=prim_type(INT32)), INT32)
            code.require(status.equals(0), "a kernel could not be started")
            if library.timed is not None and started:
                times = code.memory(host.address("times"), INT64)
                times[len(library.timed)] += _clock(code) - started
                library.timed.append(step)
        elif step.op is ops.CHECK:
            host.require(scalar(step.inputs[0]), step.params["message"])
        elif step.op is ops.BIND_DIM:
            (symbol,) = dims.symbols(step.params["dim"])
            host.set(symbol, scalar(step.inputs[0]))
        elif step.op is SET_SYMBOL:
            result = RULES[step.params["rule"]](*map(scalar, step.inputs), **step.params["params"])
            host.set(step.params["symbol"], code.let(result.astype(INT64).expr, INT64))
        elif step.op is ops.ENTROPY:
            seed = code.local(1, INT64).address() if library.device.has_own_memory else address(step.output)
            code.let(tirx.call_extern("int32", "getentropy", seed, code.index(8).expr), INT32)
            if library.device.has_own_memory:
                _transfer(code, "device_write", address(step.output), seed, 8)


def _transfer(code: Code, function: str, to: Any, source: Any, size: int) -> None:
    status = code.let(tirx.call_extern("int32", function, to, source, code.index(size).expr), INT32)
    code.require(status.equals(0), "a value could not be copied")


def _clock(code: Code) -> Term:
    monotonic, now = 1, code.local(2, INT64)
    code.let(tirx.call_extern("int32", "clock_gettime", int32(monotonic), now.address()), INT32)
    return now[0] * 1_000_000_000 + now[1]
