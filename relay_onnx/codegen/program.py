"""A schedule as one TIR function, with its branches, its loops, its sizes and its memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from relay_onnx.codegen import blocks, calls, foreign, tir
from relay_onnx.codegen.arithmetic import RULES
from relay_onnx.codegen.blocks import HeapBlock
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.functions import Functions, prim_func
from relay_onnx.codegen.terms import Term, Variable
from relay_onnx.codegen.timing import PROGRAM, Stopwatch
from relay_onnx.codegen.weights import WeightBlock
from relay_onnx.core import Dim, Node, Value, dims, ops
from relay_onnx.core.dtypes import BOOL, INT32, INT64, UINT64
from relay_onnx.passes.scalars import SET_SYMBOL
from relay_onnx.schedule.arena import byte_size
from relay_onnx.schedule.fusion import Kernel, Step
from relay_onnx.schedule.segments import Schedule, Segment

MAIN = "relay_onnx_main"
"""It takes the context, the blocks of the inputs and then of the outputs, all their sizes, and the weights."""


def write_program(
    name: str,
    schedule: Schedule,
    functions: Functions,
    weights: WeightBlock,
    timed: Sequence[Hashable],
    state_count: int,
) -> None:
    """If there are slots to be `timed`, one more output holds their nanoseconds. It comes before the state's."""
    main = _ProgramWriter(functions, weights).write_main(schedule, timed, state_count)
    functions.add(name, main.with_attr("global_symbol", name))


def dispatcher(programs: Sequence[str]) -> Any:
    """A `MAIN` that calls the program of the CPU level that the runtime has chosen."""
    code = Code()
    params = [tir.variable(name, "handle") for name in ("blocks", "shapes", "weights")]
    chosen = code.let(calls.runtime_call(code.context, "level", "int32"), INT32)
    for level, name in enumerate(programs):
        with code.when(chosen.equals(level)):
            calls.succeed(code, tir.call_extern("int32", name, code.context, *params))
    return prim_func(params, code, global_symbol=MAIN)


class _Carried:
    """Variables that take tensors out of a branch, or from one iteration to the next."""

    def __init__(self, code: Code, shapes: Sequence[Sequence[Dim]]) -> None:
        self._code = code
        self._handles = [code.variable(code.literal(0, UINT64)) for _ in shapes]
        self._sizes: dict[tuple[int, int], Variable] = {
            (position, axis): code.variable(code.index(0))
            for position, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
            if self._is_new(size)
        }

    def _is_new(self, size: Dim) -> bool:
        symbol = dims.as_symbol(size)
        return symbol is not None and not self._code.knows(symbol)

    def put(self, values: Sequence[Value], held: Sequence[HeapBlock]) -> None:
        for variable, block in zip(self._handles, held, strict=True):
            variable.set(block.handle)
        for (position, axis), variable in self._sizes.items():
            variable.set(self._code.index(values[position].shape[axis]))

    def take(self, values: Sequence[Value]) -> dict[Value, HeapBlock]:
        for (position, axis), variable in self._sizes.items():
            if symbol := dims.as_symbol(values[position].shape[axis]):
                self._code.define(symbol, variable.get())
        return {value: HeapBlock.at(handle.get()) for value, handle in zip(values, self._handles, strict=True)}


class _ProgramWriter:
    def __init__(self, functions: Functions, weights: WeightBlock) -> None:
        self._code = Code()
        self._functions = functions
        self._weights = weights
        self._weights_address = tir.variable("weights", "handle")
        self._blocks: dict[Value, HeapBlock] = {}
        self._in_arena: dict[Value, Any] = {}
        self._owner: Callable[[Value], Value] = lambda value: value
        self._extended: set[Value] = set()
        """The values whose blocks may be a state's."""
        self._stopwatch: Stopwatch | None = None

    def write_main(self, schedule: Schedule, timed: Sequence[Hashable], state_count: int) -> Any:
        code = self._code
        graph = schedule.graph
        self._owner = schedule.owner
        pointers = [tir.variable(name, "handle") for name in ("blocks", "shapes")]
        handles = code.memory(pointers[0], self._functions.device.address_dtype)
        sizes = code.memory(pointers[1], INT64)
        given_sizes = [size for value in graph.inputs for size in value.shape]
        for position, symbol in enumerate(map(dims.as_symbol, given_sizes)):
            if symbol and not code.knows(symbol):
                code.define(symbol, sizes[position])
        for position, value in enumerate(graph.inputs):
            self._blocks[value] = HeapBlock.at(handles[position].astype(UINT64))
        times = [blocks.allocate(code, INT64.itemsize * len(timed), ())] if timed else []
        self._stopwatch = Stopwatch(code, timed, times[0].address) if timed else None

        results = self._write(schedule)
        shapes = [value.shape for value in graph.outputs]
        place = len(results) - state_count
        results[place:place] = times
        shapes[place:place] = [(len(timed),)] * len(times)
        result_sizes = [size for shape in shapes for size in shape]
        for position, block in enumerate(results, len(graph.inputs)):
            handles[position] = block.handle.astype(handles.dtype)
        for position, size in enumerate(result_sizes, len(given_sizes)):
            sizes[position] = code.index(size)
        self._charge(PROGRAM)
        return prim_func([*pointers, self._weights_address], code)

    def _write(self, schedule: Schedule) -> list[HeapBlock]:
        """Gives a reference to each output."""
        for segment in schedule.segments:
            self._write_segment(schedule, segment)
        unclaimed = dict.fromkeys(schedule.survivors)
        results = []
        for value in map(schedule.owner, schedule.graph.outputs):
            results.append(self._blocks[value])
            if value in unclaimed:
                del unclaimed[value]
            else:
                results[-1].retain()
        for value in unclaimed:
            self._blocks[value].release()
        return results

    def _write_segment(self, schedule: Schedule, segment: Segment) -> None:
        code = self._code
        arena = None
        if segment.offsets:  # it comes first, so that it gets the block that it had last time, and a CUDA graph fits
            arena = blocks.allocate(code, segment.arena_bytes, (value.shape for value in segment.offsets))
            self._in_arena |= {value: self._shifted(arena.address, at) for value, at in segment.offsets.items()}
        for value in segment.kept:
            self._blocks[value] = blocks.allocate(code, byte_size(value), [value.shape])
        if segment.offsets or segment.kept:
            self._charge(PROGRAM)
        for step in segment.steps:
            self._write_step(schedule, step)
        if arena:
            arena.release()
        for value in segment.dead:
            self._blocks[value].release()

    def _write_step(self, schedule: Schedule, step: Step) -> None:
        code = self._code
        if isinstance(step, Kernel):
            if step.anchor and (target := self._owner(step.root.output)) in self._extended:
                (x, rows, *_) = step.anchor.inputs
                row_bytes = dims.product(x.shape[1:]) * x.dtype.itemsize
                self._blocks[target].save_rows(self._address(rows), rows.size, row_bytes)
            addresses = map(self._address, [*step.inputs, step.root.output])
            arguments = [code.context, *addresses, *(code.index(symbol.dim).expr for symbol in step.symbols)]
            calls.succeed(code, tir.call(self._functions.of_kernel(step), arguments))
            self._charge(step)
        elif step.op is foreign.FOREIGN:
            function = self._functions.of_foreign(step.params["function"])
            foreign.write_call(code, function, step, list(map(self._address, (*step.inputs, *step.outputs))))
            self._charge(step)
        elif step.op is ops.COND:
            self._write_cond(schedule, step)
        elif step.op is ops.WHILE:
            self._write_loop(schedule, step)
        elif step.op is ops.EXTEND:
            self._write_extend(step)
        elif step.op is ops.CHECK:
            calls.require(code, self._scalar(step.inputs[0]), step.params["message"])
        elif step.op is ops.BIND_DIM:
            (symbol,) = dims.symbols(step.params["dim"])
            code.define(symbol, self._scalar(step.inputs[0]))
        elif step.op is SET_SYMBOL:
            result = RULES[step.params["rule"]](*map(self._scalar, step.inputs), **step.params["params"])
            code.define(step.params["symbol"], code.let(result.astype(INT64).expr, INT64))
        elif step.op is ops.ENTROPY:
            self._write_entropy(step.output)

    def _write_cond(self, schedule: Schedule, node: Node) -> None:
        code = self._code
        results = _Carried(code, [value.shape for value in node.outputs])
        holds = code.index(node.params["condition"].dim).astype(BOOL)
        for arm, is_taken in ((node.params["then"], holds), (node.params["otherwise"], ~holds)):
            with code.when(is_taken), code.symbol_scope():
                results.put(arm.outputs, self._write(schedule.nested[arm]))
        self._blocks |= results.take(node.outputs)

    def _write_loop(self, schedule: Schedule, node: Node) -> None:
        code = self._code
        body = node.params["body"]
        state = _Carried(code, [value.shape for value in body.inputs])
        initial = [self._blocks[schedule.owner(value)] for value in node.inputs]
        for block in initial:
            block.retain()
        state.put(node.inputs, initial)
        counters = {symbol: code.variable(code.index(first.dim)) for symbol, first, _ in node.params["counters"]}
        condition = counters[node.params["condition"]]
        proceeds = code.variable(condition.get().astype(BOOL))

        def take(values: Sequence[Value]) -> None:
            self._blocks |= state.take(values)
            for symbol, counter in counters.items():
                code.define(symbol, counter.get())

        with code.while_(proceeds), code.symbol_scope():
            take(body.inputs)
            state.put(body.outputs, self._write(schedule.nested[body]))
            for symbol, _, following in node.params["counters"]:
                counters[symbol].set(code.index(following.dim))
            proceeds.set(condition.get().astype(BOOL))
        take(node.outputs)

    def _write_extend(self, node: Node) -> None:
        """Without a tail, it is a copy."""
        (x, *tails) = node.inputs
        old = self._blocks[self._owner(x)] if node.params.get("may_take") else None
        tail_bytes = sum(map(byte_size, tails))
        head = self._address(x), byte_size(node.output) - tail_bytes
        tail = self._address(node.inputs[-1]), tail_bytes
        self._blocks[node.output] = blocks.extend(self._code, old, head, tail, node.output.shape)
        self._extended.add(node.output)
        self._charge(PROGRAM)

    def _write_entropy(self, seed: Value) -> None:
        code = self._code
        size = code.index(seed.dtype.itemsize).expr
        has_own_memory = self._functions.device.has_own_memory
        address = code.local(1, seed.dtype).address() if has_own_memory else self._address(seed)
        calls.perform(code, "entropy", address, size)
        if has_own_memory:
            calls.succeed(code, calls.runtime_call(code.context, "upload", "int32", self._address(seed), address, size))

    def _scalar(self, value: Value) -> Term:
        code = self._code
        if value.dims is not None:
            return code.index(value.dims.item()).astype(value.dtype)
        if value.const is not None:
            return code.literal(value.const.item(), value.dtype)
        if not self._functions.device.has_own_memory:
            return code.memory(self._address(value), value.dtype)[0]
        copy = code.local(1, value.dtype)
        arguments = copy.address(), self._address(value), code.index(value.dtype.itemsize).expr
        calls.succeed(code, calls.runtime_call(code.context, "download", "int32", *arguments))
        return copy[0]

    def _address(self, value: Value) -> Any:
        value = self._owner(value)
        if value.const is not None:
            return self._shifted(self._weights_address, self._weights.offset(value))
        return self._in_arena[value] if value in self._in_arena else self._blocks[value].address

    def _shifted(self, address: Any, offset: Dim) -> Any:
        return tir.advanced(address, self._code.index(offset).expr)

    def _charge(self, slot: Hashable) -> None:
        if self._stopwatch:
            self._stopwatch.charge(slot)
