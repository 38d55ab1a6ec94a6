"""A graph as segments: runs of steps whose memory can be planned at once.

A segment ends at a branch or a loop, and where a size becomes known that what follows may need.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from relay_onnx.core import Dim, Graph, Node, Value, ops
from relay_onnx.schedule.arena import plan_arena
from relay_onnx.schedule.fusion import ALIASES, Kernel, Step, fuse
from relay_onnx.schedule.in_place import spare_copies
from relay_onnx.schedule.templates import TemplateOf


@dataclass(frozen=True)
class Segment:
    steps: Sequence[Step]
    offsets: dict[Value, Dim]
    """Of the values that are in its arena, which lasts as long as it runs."""
    arena_bytes: Dim
    kept: Sequence[Value]
    """The results of its kernels that outlive it, each in a block of its own."""
    dead: Sequence[Value]
    """The values with blocks of their own that nothing needs after it."""


@dataclass(frozen=True)
class Schedule:
    graph: Graph
    owners: dict[Value, Value]
    """For a value that uses another's memory, that other. Nested schedules share this."""
    segments: list[Segment] = field(default_factory=list)
    nested: dict[Graph, Schedule] = field(default_factory=dict)
    survivors: list[Value] = field(default_factory=list)
    """The values whose blocks it still holds at its end."""

    def owner(self, value: Value) -> Value:
        while value in self.owners:
            value = self.owners[value]
        return value

    def walk(self, is_nested: bool = False) -> Iterator[tuple[Step, bool]]:
        """Every step in order, and whether it is within a branch or a loop."""
        for segment in self.segments:
            for step in segment.steps:
                yield step, is_nested
                for subgraph in node_of(step).subgraphs:
                    yield from self.nested[subgraph].walk(is_nested=True)


def node_of(step: Step) -> Node:
    return step.root if isinstance(step, Kernel) else step


def _reads(step: Step) -> list[Value]:
    return [value for value in (step.inputs if isinstance(step, Kernel) else step.operands) if not value.is_known]


def schedule_graph(graph: Graph, template_of: TemplateOf, has_vectors: bool, outer: Schedule | None = None) -> Schedule:
    """A loop's body holds the blocks of its inputs, and the whole graph does not."""
    schedule = Schedule(graph, outer.owners if outer else {})
    steps = fuse(graph, template_of, has_vectors)
    last_use = _note_owners(schedule, steps, template_of)
    steps = spare_copies(steps, graph.inputs, schedule.owner, last_use)
    last_use = _note_owners(schedule, steps, template_of)
    for subgraph in (subgraph for step in steps for subgraph in node_of(step).subgraphs):
        schedule.nested[subgraph] = schedule_graph(subgraph, template_of, has_vectors, schedule)

    alive = list(graph.inputs) if outer else []
    for positions in _runs(steps):
        births: dict[Value, int] = {}
        for position in positions:
            node = node_of(steps[position])
            own = [value for value in node.outputs if schedule.owner(value) is value]
            if node.subgraphs or node.op is ops.EXTEND:  # they bring their own blocks
                alive += own
            else:
                births |= dict.fromkeys(own, position)
        kept = [value for value in births if last_use.get(value, -1) >= positions.stop]
        brief = {
            v: (birth, last_use.get(v, birth)) for v, birth in births.items() if last_use.get(v, -1) < positions.stop
        }
        dead = [value for value in alive if last_use.get(value, -1) < positions.stop]
        alive = [value for value in alive if last_use.get(value, -1) >= positions.stop] + kept
        schedule.segments.append(Segment(steps[positions.start : positions.stop], *plan_arena(brief), kept, dead))
    schedule.survivors.extend(alive)
    return schedule


def _note_owners(schedule: Schedule, steps: Sequence[Step], template_of: TemplateOf) -> dict[Value, int]:
    """Gives the last step that reads each owner's memory."""
    for step in steps:
        node = node_of(step)
        template = template_of(node.op)
        if (template and template.is_in_place) or (step is node and node.op in ALIASES):
            schedule.owners[node.output] = schedule.owner(node.inputs[0])
    last_use = {schedule.owner(value): position for position, step in enumerate(steps) for value in _reads(step)}
    return last_use | {schedule.owner(value): len(steps) for value in schedule.graph.outputs}


def _runs(steps: Sequence[Step]) -> Iterator[range]:
    """A branch or a loop is a segment by itself, so that the arena before it is free for its use."""
    start = 0
    for position, node in enumerate(map(node_of, steps)):
        if node.subgraphs and start < position:
            yield range(start, position)
            start = position
        if node.subgraphs or node.op is ops.BIND_DIM:
            yield range(start, position + 1)
            start = position + 1
    if start < len(steps):
        yield range(start, len(steps))
