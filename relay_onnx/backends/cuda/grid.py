"""Writing for a GPU. A kernel's function runs on the host, and each of its parallel nests is one launch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from relay_onnx.backends.cuda.source import KernelSource, print_kernel
from relay_onnx.codegen import arithmetic, calls, tir
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.reader import Index, Reader, unflatten
from relay_onnx.codegen.terms import Memory, Number, Term, int32, prim_type
from relay_onnx.core import Dim, dims
from relay_onnx.core.dtypes import BOOL, FLOAT32, INT64, UINT32, UINT64, DType

WARP = 32
THREADS = 256
"""In a block, unless its kernel asks for another number."""

MOST_THREADS = 1024
SHARED_BYTES = 48 << 10
"""What a block can have on every GPU."""

MULTIPROCESSORS = 132
"""Those of an H100 or an H200, for which the kernels are sized. With fewer blocks than this, some stay idle."""

MAX_BLOCKS = 1 << 20
"""More work than this many blocks do at once takes each of them several turns."""


class CudaCode(Code):
    def __init__(self, kernels: dict[KernelSource, int]) -> None:
        """`kernels` collects the device code of a model. The host launches a kernel by its number there."""
        super().__init__()
        self._kernels = kernels
        self._launches: set[int] = set()
        self._name = ""
        self.threads = THREADS
        self.thread: Dim = 0
        """The position within the block."""

    @contextlib.contextmanager
    def kernel_scope(self, name: str) -> Iterator[None]:
        self._name = name.rpartition("_")[0]
        yield

    @contextlib.contextmanager
    def blocks(self, extents: Sequence[Dim], threads: int = THREADS) -> Iterator[Index]:
        """A launch, in which all threads of a block share the work of each index. No branch or loop may hold it."""
        count = dims.product(extents)
        self.threads = threads
        grid = dims.minimum(count, MAX_BLOCKS)
        launched = self.index(grid)
        has_work = launched > 0
        # What the host has done besides launching, such as declaring arrays, the device does again.
        prologue = [statement for place, statement in enumerate(self._statements) if place not in self._launches]
        with self.block(lambda body: body):
            self.thread = self.opaque(self._builtin("threadIdx.x"), threads)
            block = self.opaque(self._builtin("blockIdx.x"), grid)
            with self.loop(1 if dims.le(count, MAX_BLOCKS) else dims.ceildiv(count - block, MAX_BLOCKS)) as turn:
                task = self.opaque(block + turn * MAX_BLOCKS, count)
                yield tuple(map(self.opaque, unflatten(task, extents), extents))
        statements = [*prologue, self._statements.pop()]
        source, variables = print_kernel(self._name, statements, threads)
        self._launches.add(len(self._statements))
        with self.when(has_work):
            self._launch(self._kernels.setdefault(source, len(self._kernels)), launched, variables)

    def _launch(self, number: int, blocks: Term, variables: Sequence[Any]) -> None:
        arguments = self.local(max(len(variables), 1), UINT64)
        for position, variable in enumerate(variables):
            word = tir.as_number(variable) if tir.type_name_of(variable) == "handle" else tir.Cast("uint64", variable)
            arguments[position] = Term(self, word, UINT64)
        launch = int32(number), blocks.expr, int32(self.threads), arguments.address(), int32(len(variables))
        calls.succeed(self, calls.runtime_call(self.context, "launch", "int32", *launch))

    @contextlib.contextmanager
    def teams(self, extents: Sequence[Dim], size: int) -> Iterator[tuple[Index, Dim]]:
        """A launch with `size` neighbouring threads for each index. It gives the index, and the place in the team."""
        tasks = dims.product(extents)
        per_block = THREADS // size if size <= WARP else 1
        with self.blocks([dims.ceildiv(tasks, per_block)], per_block * size) as (block,):
            task = block * per_block + self.thread // size
            with self.when(per_block == 1 or self.within([task], [tasks])):
                yield unflatten(self.opaque(task, tasks), extents), self.opaque(self.thread % size, size)

    @contextlib.contextmanager
    def parallel(self, extents: Sequence[Dim], work: Dim) -> Iterator[Index]:
        with self.teams(extents, 1) as (index, _):
            yield index

    def strided(self, extent: Dim, first: Dim, step: int) -> Iterator[Dim]:
        """`first`, which is below `step`, and every `step`th position after it."""
        with self.loop(dims.ceildiv(extent - first, step)) as turn:
            yield self.opaque(turn * step + first, extent)

    def clamped(self, position: Dim, extent: Dim) -> Dim:
        """The position, or the last one if it is past the end. Unlike a branch, this lets loads overlap."""
        if dims.le(position + 1, extent):
            return position
        return self.opaque(arithmetic.at_most(self.index(position), self.index(extent - 1)), extent)

    def unrolled(self, extent: int) -> contextlib.AbstractContextManager[Dim]:
        """Arrays stay in registers only if every loop over them is unrolled."""
        return self.loop(extent, kind=tir.ForKind.UNROLLED)

    def registers(self, size: int, dtype: DType, initial: Number) -> Memory:
        array = self.local(size, dtype)
        with self.unrolled(size) as place:
            array[place] = initial
        return array

    def call(self, name: str, *arguments: Any) -> None:
        """A function of CUDA or of intrinsics.cuh, for its effect."""
        self.emit(tir.Evaluate(tir.call_extern("void", name, *arguments)))

    def barrier(self) -> None:
        """Every thread of the block must get here."""
        self.call("__syncthreads")

    def start_copy(self, to: Memory, source: Memory, count: int, exists: Term | bool) -> None:
        """Into shared memory. The elements are one aligned vector, and count as zeros unless they exist."""
        flag = exists if isinstance(exists, Term) else self.literal(exists, BOOL)
        self.call(f"start_copy<{count * to.dtype.itemsize}>", to.address(), source.address(), flag.expr)

    def kept(self, value: Term) -> Term:
        """Computed here, rather than at each use."""
        return self.let(value.expr, value.dtype)

    def exchanged(self, value: Term, distance: int) -> Term:
        """The value in the lane whose number differs by this bit. Every thread of the warp must get here."""
        arguments = self.literal(2**WARP - 1, UINT32).expr, value.expr, int32(distance)
        return self.let(tir.call_extern(prim_type(value.dtype), "__shfl_xor_sync", *arguments), value.dtype)

    def across_lanes(self, combine: Callable[[Term, Term], Term], value: Term, count: int, step: int = 1) -> Term:
        """Combine the values of `count` lanes that are `step` apart, and give each of them the result."""
        for bit in reversed(range(count.bit_length() - 1)):
            value = self.kept(combine(value, self.exchanged(value, step << bit)))
        return value

    def across_team(self, combine: Callable[[Term, Term], Term], value: Term, size: int) -> Term:
        """The same for a team, which is a whole block or up to a warp."""
        value = self.across_lanes(combine, value, min(size, WARP))
        warps = size // WARP
        if warps <= 1:
            return value
        totals = self.local(warps, value.dtype, "shared")
        with self.when(self.index(self.thread % WARP).equals(0)):
            totals[self.thread // WARP] = value
        self.barrier()
        value = totals[self.thread % warps]
        self.barrier()
        return self.across_lanes(combine, value, warps)

    def function(self, name: str, *operands: Term) -> Term:
        dtype = operands[0].dtype
        symbol = name + "f" * (dtype == FLOAT32)
        return self.let(tir.call_pure_extern(prim_type(dtype), symbol, *(term.expr for term in operands)), dtype)

    def wrapping(self, combine: Callable[[Term, Term], Term], a: Term, b: Term) -> Term:
        """C defines overflow for unsigned types only."""
        unsigned = UINT64 if a.dtype.itemsize == 8 else UINT32
        return combine(a.astype(unsigned), b.astype(unsigned)).astype(a.dtype)

    def _builtin(self, name: str) -> Term:
        return Term(self, tir.call_pure_extern("uint32", name), UINT32).astype(INT64)

    def _atom(self, atom: dims.Atom) -> Term:
        """A GPU divides 64-bit numbers in software, so use 32 bits where the bounds allow."""
        if isinstance(atom, dims.Apply) and atom.op == "floordiv" and atom not in self.computed:
            a, b = atom.args
            if isinstance(b, int) and b < dims.MAX_SIZE and dims.bounds(a)[1] < dims.MAX_SIZE and dims.le(0, a):
                self.computed[atom] = self.kept((self.index(a).astype(UINT32) / b).astype(INT64))
        return super()._atom(atom)


def on_gpu(reader: Reader) -> CudaCode:
    assert isinstance(reader.code, CudaCode)
    return reader.code
