"""Writing into the memory of a value that is dead afterwards.

A scatter works on a copy of its operand. Where nothing needs the original, the copy is left out: for certain if a
kernel here has made the original, and otherwise if nothing else turns out to hold its block.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from relay_onnx.core import Value, ops
from relay_onnx.schedule.fusion import Kernel, Step


def spare_copies(
    steps: Sequence[Step], given: Collection[Value], owner: Callable[[Value], Value], last_use: Mapping[Value, int]
) -> list[Step]:
    """The steps, with aliases in place of copies, and with each `extend` told whether it `may_take` its operand.

    `given` are the graph's own inputs.
    """
    nodes = [step.root if isinstance(step, Kernel) else step for step in steps]
    with_blocks = {*given, *(value for node in nodes if node.subgraphs for value in node.outputs)}
    made = {value for node in nodes for value in node.outputs}
    with_blocks |= made & {owner(value) for node in nodes if node.subgraphs for value in node.operands}

    def spared(position: int, step: Step) -> Step:
        node = nodes[position]
        if not (_is_plain_copy(step) or node.op is ops.EXTEND):
            return step
        x = step.inputs[0]
        if last_use.get(owner(x)) != position:
            return step
        if node.op is ops.EXTEND:
            is_own_tail = owner(node.inputs[1]) is owner(x)  # it would be copied over itself
            return replace(node, params=node.params | {"may_take": owner(x) in with_blocks and not is_own_tail})
        if owner(x) in with_blocks:
            return replace(node, op=ops.EXTEND, inputs=(x,), params={"may_take": True})
        return replace(node, op=ops.RESHAPE, inputs=(x,)) if owner(x) in made else step

    return [spared(position, step) for position, step in enumerate(steps)]


def _is_plain_copy(step: Step) -> bool:
    if not isinstance(step, Kernel) or step.root.op is not ops.COPY or len(step.inputs) != 1:
        return False
    return all(node.op is ops.RESHAPE for node in step.members[:-1])
