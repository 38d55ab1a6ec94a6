"""If, Loop and Scan."""

from collections import Counter
from collections.abc import Sequence

import onnx

from relay_onnx.core import Value, dims, dtypes, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer import flow, ordering
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.containers import Item
from relay_onnx.importer.registry import converter
from relay_onnx.importer.tensors import dtype_of
from relay_onnx.importer.walk import Subgraph


@converter("If", widen=False)
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Item]:
    counts = [len(branch.proto.output) for branch in (then_branch, else_branch)]
    if counts[0] != counts[1]:
        raise ModelError(f"the branches give {counts[0]} and {counts[1]} results")
    return flow.cond(condition, then_branch, else_branch)


class _Dataflow:
    """What a loop's body does with its inputs, as far as their names show."""

    def __init__(self, subgraph: Subgraph) -> None:
        body = subgraph.proto
        self.inputs: list[str] = [info.name for info in subgraph.inputs]
        self.outputs: list[str] = [info.name for info in body.output]
        self.makers = {name: node for node in body.node for name in node.output if node.domain in ("", "ai.onnx")}
        self.uses = Counter([*self.outputs, *(name for node in body.node for name in ordering.reads(node))])

    def _copies(self, name: str) -> list[str]:
        """The name, and those that it is a copy of, back to the original."""
        names = [name]
        while (node := self.makers.get(names[-1])) and node.op_type == "Identity" and node.input[0] not in names:
            names.append(node.input[0])
        return names

    def keeps(self, slot: int) -> bool:
        return self._copies(self.outputs[1 + slot])[-1] == self.inputs[2 + slot]

    def updates_condition(self) -> bool:
        """Whether the body reads its condition, and gives back another."""
        return self.uses[self.inputs[1]] > 0 and self._copies(self.outputs[0])[-1] != self.inputs[1]

    def only_appends_to(self, slot: int) -> bool:
        after = self._copies(self.outputs[1 + slot])
        node = self.makers.get(after[-1])
        if node is None or node.op_type != "SequenceInsert" or any(node.input[2:]):
            return False
        before = self._copies(node.input[0])
        return before[-1] == self.inputs[2 + slot] and all(self.uses[name] == 1 for name in before + after)


@converter("Loop", widen=False)
def loop(
    count: Value | None = None, condition: Value | None = None, *state: Item, body: Subgraph, node: NodeInfo
) -> list[Item | None]:
    if len(body.inputs) != 2 + len(state) or len(body.proto.output) < 1 + len(state):
        raise ModelError(
            f"the body must take an index, a condition and {len(state)} values, and give all but the index"
        )
    dataflow = _Dataflow(body)
    changing = [slot for slot in range(len(state)) if not dataflow.keeps(slot)]
    scanned = [slot for slot in range(len(state), len(body.proto.output) - 1) if node.wants(slot)]
    if not scanned and count is not None and count.const is not None and count.const <= 0:
        return list(state)  # the body need not even be valid for this state
    # With a count and no condition the body's condition stops nothing, but the next iteration may still read it.
    ignores_condition = condition is None and count is not None
    carries_condition = ignores_condition and dataflow.updates_condition()

    def step(index: Value, *carried: Item) -> tuple[Value | bool, list[Item], list[Value]]:
        if count is not None and dataflow.uses[dataflow.inputs[0]]:
            index = ops.index_below(index, count)
        previous = _tensor(carried[-1]) if carries_condition else ops.constant(True)
        current = dict(enumerate(state)) | dict(zip(changing, carried, strict=False))
        first, *results = body(*map(_as_declared, (index, previous), body.inputs), *current.values())
        proceed = ops.as_condition(_tensor(first))
        if count is None and (condition is None or condition.const) and proceed.const and index.const is None:
            raise ModelError("the loop never ends")
        following = [results[slot] for slot in changing] + [proceed] * carries_condition
        return ignores_condition or proceed, following, [_tensor(results[slot]) for slot in scanned]

    initial = [state[slot] for slot in changing] + [ops.constant(True)] * carries_condition
    lists = [place for place, slot in enumerate(changing) if dataflow.only_appends_to(slot)]
    final, stacks = flow.loop(count, initial, step, True if condition is None else condition, lists)
    outputs = dict(enumerate(state)) | dict(zip(changing, final, strict=False))
    outputs |= dict(zip(scanned, stacks, strict=True))
    return [outputs.get(slot) for slot in range(len(body.proto.output) - 1)]


def _tensor(item: Item) -> Value:
    if not isinstance(item, Value):
        raise ModelError("the body gives a sequence or an optional where only a tensor is allowed")
    return item


def _as_declared(scalar: Value, info: onnx.ValueInfoProto) -> Value:
    """Bodies declare the index and the condition as scalars or as vectors of one, and some the index as int32."""
    declared = info.type.tensor_type
    if scalar.dtype == dtypes.INT64 and declared.elem_type and dtypes.is_integer(dtype_of(declared.elem_type)):
        scalar = scalar.astype(dtype_of(declared.elem_type))
    return scalar.reshape(1) if len(declared.shape.dim) == 1 else scalar


@converter("Scan", since=9, widen=False)
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    state, scanned = _state_and_scanned(inputs, num_scan_inputs, body)
    axes = _one_each(scan_input_axes, len(scanned), "scan_input_axes")
    scanned = [ops.moveaxis(x, axis, 0) for x, axis in zip(scanned, axes, strict=True)]
    state, stacks = _scan(body, state, _directed(scanned, scan_input_directions, "scan_input_directions"))
    stacks = _directed(stacks, scan_output_directions, "scan_output_directions")
    axes = _one_each(scan_output_axes, len(stacks), "scan_output_axes")
    return state + [ops.moveaxis(x, 0, axis) for x, axis in zip(stacks, axes, strict=True)]


@converter("Scan", until=9, widen=False)
def batched_scan(
    lengths: Value | None = None, *inputs: Value, body: Subgraph, num_scan_inputs: int, directions: Sequence[int] = ()
) -> list[Value]:
    state, scanned = _state_and_scanned(inputs, num_scan_inputs, body)
    batch, longest = scanned[0].shape[:2]
    for x in [*inputs, *([] if lengths is None else [lengths])]:
        ops.require_equal(x.shape[0], batch, "the batch sizes")
    scanned = [ops.with_dim(x, 1, longest, "the lengths of the scan inputs") for x in scanned]

    def one_of_batch(index: Value) -> tuple[list[Value], list[Value]]:
        length = longest if lengths is None else ops.as_size(ops.take(lengths, index), "each of sequence_lens")
        ops.require(dims.less(length, longest + 1), "sequence_lens must not exceed the length of the scan inputs")
        own = _directed([ops.take(x, index)[:length] for x in scanned], directions, "directions")
        final, stacks = _scan(body, [ops.take(x, index) for x in state], own)
        widths = [(0, longest - own[0].shape[0])]
        return [], final + [ops.pad(x, widths + [(0, 0)] * (x.rank - 1)) for x in stacks]

    return flow.scan([], batch, one_of_batch)[1]


def _state_and_scanned(inputs: Sequence[Value], count: int, body: Subgraph) -> tuple[list[Value], list[Value]]:
    if not 0 < count <= len(inputs):
        raise ModelError(f"num_scan_inputs must be between 1 and {len(inputs)}, but is {count}")
    if len(body.proto.output) < len(inputs) - count:
        raise ModelError(f"the body must give back its {len(inputs) - count} state values")
    return list(inputs[:-count]), list(inputs[-count:])


def _one_each(values: Sequence[int], count: int, name: str) -> Sequence[int]:
    if values and len(values) != count:
        raise ModelError(f"{name} must have {count} entries, but has {len(values)}")
    return values or [0] * count


def _directed(tensors: Sequence[Value], directions: Sequence[int], name: str) -> list[Value]:
    pairs = zip(tensors, _one_each(directions, len(tensors), name), strict=True)
    return [ops.flip(x, 0) if is_reversed else x for x, is_reversed in pairs]


def _scan(body: Subgraph, state: Sequence[Value], scanned: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    length = ops.common_dim(x.shape[0] for x in scanned)
    scanned = [ops.with_dim(x, 0, length, "the lengths of the scan inputs") for x in scanned]

    def step(index: Value, *carried: Value) -> tuple[list[Value], list[Value]]:
        results = [_tensor(item) for item in body(*carried, *(ops.take(x, index) for x in scanned))]
        return results[: len(state)], results[len(state) :]

    return flow.scan(state, length, step)
