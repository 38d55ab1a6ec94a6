"""A lowered core graph as a program for Relax's virtual machine.

The machine only allocates and jumps. Each stretch of kernels between two such events is one call of a host function.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import tvm
from tvm import relax

from relay_onnx.core import Dim, Graph, Node, Value, dims, dtypes, ops
from relay_onnx.kernels.fusion import ALIASES, Kernel, fuse
from relay_onnx.kernels.segment import HostFunction, Library, byte_size, plan_arena, reads, write_steps
from relay_onnx.relax.lift import FOREIGN

_IMMEDIATE, _FROM_SIZES = 0, 1  # how vm.builtin.make_shape and make_prim_value get a number
_STORE, _IGNORE = 1, 2  # what vm.builtin.match_shape does with one


@dataclass(frozen=True)
class _Register:
    number: int


class _Label:
    """A place in the program to jump to."""


_VM = object()

_Block: TypeAlias = tuple[Hashable, Dim, Sequence[Value]]
"""Memory to allocate: its holder, its size in bytes, and the values that it is for."""


def _node_of(step: Kernel | Node) -> Node:
    return step.root if isinstance(step, Kernel) else step


def _keeps_nothing_for_long(body: Graph) -> bool:
    """Whether a loop's body is one stretch, whose results are dead once the next iteration is over."""

    def source(value: Value) -> Value:
        while node := value.made_by("reshape", "write_row"):
            value = node.inputs[0]
        return value

    is_straight = not any(node.subgraphs or node.op in (ops.BIND_DIM, FOREIGN) for node in body.nodes)
    pairs = zip(body.inputs, map(source, body.outputs), strict=True)
    return is_straight and all(after is before or after not in body.inputs for before, after in pairs)


class Program:
    """The function `main`. It takes the graph's inputs and an array with the block of weights, and gives a tuple."""

    def __init__(self, graph: Graph, library: Library) -> None:
        self.library = library
        self.foreign: dict[str, Node] = {}
        """The nodes whose Relax functions the program calls by these names, for TVM to compile."""
        self._instructions: list[tuple[Any, ...]] = []
        self._numbers = itertools.count()
        self._registers: dict[Hashable, _Register] = {}
        self._owners: dict[Value, Value] = {}
        self._recycled: list[_Block] | None = None
        """Within a loop that allocates only once, what its body needs."""
        self._parameters = [self._register(item) for item in (*graph.inputs, "all weights")]

        self._call("ffi.ArrayGetItem", self._register("all weights"), 0, to="weights")
        for value in graph.inputs:
            self._learn_sizes(value)
        self._write(graph, is_nested=False)
        outputs = [self._shaped(value) for value in graph.outputs]
        outputs += [] if library.timed is None else [self._register("times")]
        self._instructions.append(("return", self._call("vm.builtin.make_tuple", *outputs)))

    def emit(self, builder: Any) -> None:
        body, self._instructions = self._instructions, []
        if self.library.slots:
            self._call("vm.builtin.alloc_shape_heap", _VM, len(self.library.slots), to="sizes")
        if self.library.timed is not None:
            self._call("vm.builtin.alloc_shape_heap", _VM, len(self.library.timed), to="times")
            self._run(self.library.clear_times())

        instructions: list[tuple[Any, ...]] = []
        positions: dict[_Label, int] = {}
        for instruction in (*self._instructions, *body):
            if instruction[0] == "label":
                positions[instruction[1]] = len(instructions)
            else:
                instructions.append(instruction)

        def encode(argument: Any) -> Any:
            if argument is _VM:
                return builder.vm_state()
            if isinstance(argument, _Register):
                return builder.r(argument.number)
            if isinstance(argument, int) and abs(argument) < 2**40:
                return builder.imm(argument)
            return argument if isinstance(argument, tuple) else builder.convert_constant(argument)

        for name in self.foreign:
            builder.declare_function(name, relax.exec_builder.VMFuncKind.VM_FUNC)
        with builder.function("main", num_inputs=len(self._parameters)):
            for position, (kind, *fields) in enumerate(instructions):
                if kind == "call":
                    builder.emit_call(
                        fields[0], [encode(argument) for argument in fields[1]], fields[2] and encode(fields[2])
                    )
                elif kind == "unless":
                    builder.emit_if(encode(fields[0]), positions[fields[1]] - position)
                elif kind == "goto":
                    builder.emit_goto(positions[fields[0]] - position)
                else:
                    builder.emit_ret(encode(fields[0]))

    def _register(self, holder: Hashable) -> _Register:
        holder = self._owner(holder) if isinstance(holder, Value) else holder
        if holder not in self._registers:
            self._registers[holder] = _Register(next(self._numbers))
        return self._registers[holder]

    def _owner(self, value: Value) -> Value:
        """The value whose memory this one uses."""
        return self._owners.get(value, value)

    def _call(self, function: str, *arguments: Any, to: Hashable = None) -> _Register:
        result = self._register(object() if to is None else to)
        self._instructions.append(("call", function, arguments, result))
        return result

    def _run(self, host: HostFunction) -> None:
        arguments = [self._register(argument) for argument in host.arguments]
        self._instructions.append(("call", host.close(), arguments, None))

    def _mark(self, label: _Label) -> None:
        self._instructions.append(("label", label))

    def _assign(self, assignments: dict[dims.Symbol, Dim]) -> None:
        if assignments:
            host = HostFunction(self.library, "assign")
            host.assign(assignments)
            self._run(host)

    def _shape(self, shape: Sequence[Dim]) -> Any:
        if dims.is_static(shape):
            return tuple(shape)
        symbols = {size: dims.as_symbol(size) or dims.Symbol("extent") for size in shape if not isinstance(size, int)}
        self._assign({symbol: size for size, symbol in symbols.items() if symbol.dim != size})
        pairs = [
            (_IMMEDIATE, size) if isinstance(size, int) else (_FROM_SIZES, self.library.slot(symbols[size]))
            for size in shape
        ]
        return self._call("vm.builtin.make_shape", self._register("sizes"), len(shape), *itertools.chain(*pairs))

    def _shaped(self, value: Value) -> _Register:
        """Tensors in registers are just memory, until a caller or TVM's own code gets to see one."""
        return self._call("vm.builtin.reshape", self._register(value), self._shape(value.shape))

    def _learn_sizes(self, value: Value) -> None:
        symbols = [dims.as_symbol(size) for size in value.shape]
        if any(symbols):
            pairs = [(_STORE, self.library.slot(symbol)) if symbol else (_IGNORE, 0) for symbol in symbols]
            self._call(
                "vm.builtin.match_shape",
                self._register(value),
                self._register("sizes"),
                value.rank,
                *itertools.chain(*pairs),
                "",
            )

    def _write(self, graph: Graph, is_nested: bool = True) -> None:
        steps = fuse(graph, self.library.device.templates)
        for step in steps:
            if isinstance(step, Kernel):
                step.is_nested = is_nested
            node = _node_of(step)
            if node.op is ops.WRITE_ROW or (step is node and node.op in ALIASES):
                self._owners[node.output] = self._owner(node.inputs[0])
        last_use = {self._owner(value): position for position, step in enumerate(steps) for value in reads(step)}
        last_use |= {self._owner(value): len(steps) for value in graph.outputs}

        control = {ops.COND: self._write_cond, ops.WHILE: self._write_loop, FOREIGN: self._write_foreign}
        alive: list[Value] = []
        start = 0
        for position, node in enumerate(map(_node_of, steps)):
            if node.op in control:
                alive += self._write_stretch(steps, range(start, position), last_use)
                control[node.op](node)
                alive += node.outputs
            elif node.op is ops.BIND_DIM:  # what follows may need its size to be allocated
                alive += self._write_stretch(steps, range(start, position + 1), last_use)
            else:
                continue
            start = position + 1
            for value in alive:
                if last_use.get(value, -1) <= position:
                    self._call("vm.builtin.null_value", to=value)
            alive = [value for value in alive if last_use.get(value, -1) > position]
        self._write_stretch(steps, range(start, len(steps)), last_use)

    def _write_stretch(
        self, steps: Sequence[Kernel | Node], positions: range, last_use: dict[Value, int]
    ) -> list[Value]:
        """Gives the values that outlive the stretch."""
        nodes = {position: _node_of(steps[position]) for position in positions}
        births = {v: position for position, node in nodes.items() for v in node.outputs if self._owner(v) is v}
        kept = [value for value in births if last_use.get(value, -1) >= positions.stop]
        lifetimes = {value: (birth, last_use.get(value, birth)) for value, birth in births.items() if value not in kept}
        offsets, total = plan_arena(lifetimes)
        # The arena comes first, so that it gets the block that it had last time, and a CUDA graph still fits.
        blocks: list[_Block] = [("arena", total, list(offsets))] if offsets else []
        blocks += [(value, byte_size(value), [value]) for value in kept]
        is_recycled = self._recycled is not None and all(isinstance(size, int) for _, size, _ in blocks)
        if self._recycled is not None and is_recycled:
            self._recycled += blocks
        else:
            self._allocate(blocks)
        if any(isinstance(steps[position], Kernel) or node.op not in ALIASES for position, node in nodes.items()):
            host = HostFunction(self.library, "run")
            write_steps(host, steps[positions.start : positions.stop], self._owner, offsets)
            self._run(host)
        if offsets and not is_recycled:
            self._call("vm.builtin.null_value", to="arena")
        return kept

    def _allocate(self, blocks: Sequence[_Block]) -> None:
        reserved = {holder: dims.Symbol("capacity") for holder, size, _ in blocks if not isinstance(size, int)}
        if reserved:
            host = HostFunction(self.library, "measure")
            for holder, size, values in blocks:
                if holder in reserved:
                    host.reserve(
                        reserved[holder], size, values, holder.dtype.itemsize if isinstance(holder, Value) else 1
                    )
            self._run(host)
        for holder, size, _ in blocks:
            dtype = holder.dtype if isinstance(holder, Value) else dtypes.UINT8
            capacity = self._shape(
                [reserved[holder].dim if holder in reserved else dims.maximum(size // dtype.itemsize, 1)]
            )
            if self.library.device.has_own_memory:
                self._call("device_allocate", capacity, tvm.DataType(dtype.name), to=holder)
                continue
            storage = self._call(
                "vm.builtin.alloc_storage", _VM, capacity, 0, tvm.DataType(dtype.name), "global", to=holder
            )
            self._call("vm.builtin.alloc_tensor", storage, 0, capacity, tvm.DataType(dtype.name), to=holder)

    def _hand_over(
        self,
        sources: Sequence[Value],
        targets: Sequence[Value],
        bound: Sequence[dims.Symbol],
        counters: Mapping[dims.Symbol, Dim] | None = None,
    ) -> None:
        """Give the targets the memory and the sizes of the sources, and any counters their values, all at once."""
        pairs = list(zip(sources, targets, strict=True))
        sizes = ((dims.as_symbol(new), old) for a, b in pairs for old, new in zip(a.shape, b.shape, strict=True))
        self._assign({symbol: size for symbol, size in sizes if symbol and symbol in bound} | dict(counters or {}))
        overwritten = {self._register(target) for target in targets}
        moves = [(self._register(a), b) for a, b in pairs if self._register(a) != self._register(b)]
        moves = [(self._call("vm.builtin.copy", a) if a in overwritten else a, b) for a, b in moves]
        for register, target in moves:
            self._call("vm.builtin.copy", register, to=target)

    def _unless(self, node: Node, state: Sequence[Value], label: _Label) -> None:
        """The condition is the first of the state, unless `keep_scalars_on_host` has made a symbol of it."""
        if symbol := node.params.get("condition"):
            slot = self.library.slot(symbol)
            truth = self._call("vm.builtin.make_prim_value", self._register("sizes"), _FROM_SIZES, slot)
        else:
            truth = self._call("vm.builtin.read_if_cond", self._register(state[0]))
        self._instructions.append(("unless", truth, label))

    def _write_cond(self, node: Node) -> None:
        otherwise, end, bound = _Label(), _Label(), ops.symbols_bound_by(node)
        self._unless(node, node.inputs, otherwise)
        self._write(node.params["then"])
        self._hand_over(node.params["then"].outputs, node.outputs, bound)
        self._instructions.append(("goto", end))
        self._mark(otherwise)
        self._write(node.params["otherwise"])
        self._hand_over(node.params["otherwise"].outputs, node.outputs, bound)
        self._mark(end)

    def _write_loop(self, node: Node) -> None:
        """Where it can, a loop allocates before it starts, and alternates between two blocks for each result."""
        body, bound = node.params["body"], ops.symbols_bound_by(node)
        start, end, counters = _Label(), _Label(), node.params.get("counters", ())
        self._hand_over(node.inputs, body.inputs, bound, {symbol: first.dim for symbol, first, _ in counters})
        before, self._instructions = self._instructions, []
        self._mark(start)
        self._unless(node, body.inputs, end)
        self._recycled = [] if _keeps_nothing_for_long(body) else None
        self._write(body)
        blocks, self._recycled = self._recycled or [], None
        self._hand_over(body.outputs, body.inputs, bound, {symbol: after.dim for symbol, _, after in counters})
        results = [holder for holder, _, _ in blocks if holder != "arena"]
        for holder in results:
            used = self._call("vm.builtin.copy", self._register(holder))
            self._call("vm.builtin.copy", self._register(("spare", holder)), to=holder)
            self._call("vm.builtin.copy", used, to=("spare", holder))
        self._instructions.append(("goto", start))

        iteration, self._instructions = self._instructions, before
        self._allocate([block for block in blocks if block[0] != "arena"])
        for holder in results:
            self._call("vm.builtin.copy", self._register(holder), to=("spare", holder))
        self._allocate(blocks)
        self._instructions += iteration
        self._mark(end)
        self._hand_over(body.inputs, node.outputs, bound)

    @contextlib.contextmanager
    def _timing(self, node: Node) -> Iterator[None]:
        if self.library.timed is not None:
            self._run(self.library.add_clock(-1))
        yield
        if self.library.timed is not None:
            self._run(self.library.add_clock(1))
            self.library.timed.append(Kernel(node, members=[node]))

    def _write_foreign(self, node: Node) -> None:
        name = f"foreign_{len(self.foreign)}"
        self.foreign[name] = node
        with self._timing(node):
            results = self._call(name, self._shape(node.params["sizes"]), *map(self._shaped, node.inputs))
        for position, value in enumerate(node.outputs):
            self._call("vm.builtin.tuple_getitem", results, position, to=value)
