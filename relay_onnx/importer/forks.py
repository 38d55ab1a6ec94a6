"""Converting nodes in order, where a rank may depend on what happens at run time.

A node that asks such a question starts a fork. It and the nodes after it are tried once for each case, ever further,
until what they leave has the same ranks in all. Each case then becomes an arm of a `cond`. A case that cannot be
converted becomes a check, so it fails only if it comes about.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import warnings
from collections import ChainMap, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx

from relay_onnx.core import Dim, Value, ops
from relay_onnx.core.primitive import checkpoint, identity_of, originating, setting, tracing
from relay_onnx.errors import Error, ModelError, UnsupportedError
from relay_onnx.importer import flow, ordering
from relay_onnx.importer.assumptions import Assumption, Case, Question, Undecided, assuming
from relay_onnx.importer.containers import Item, ItemLayout
from relay_onnx.importer.operands import ConstantRequired, constant_required
from relay_onnx.importer.squeezing import Squeeze, SqueezedOutput, find_squeeze

MAX_CASES = 32
"""Of a fork, times those of the forks around it."""

MAX_COPIED_NODES = 1000
"""Of one fork, in all its cases together."""

_MOST_TRIALS = 1500
"""Of a fork and those within it. Cases that fail make room for others, so MAX_CASES does not bound them."""

Items: TypeAlias = Mapping[str, Any]

_is_insisting: ContextVar[bool] = ContextVar("is_insisting", default=False)
_copies: ContextVar[int] = ContextVar("copies", default=1)
_takes_usual_answers: ContextVar[bool] = ContextVar("takes_usual_answers", default=False)
_trials: ContextVar[Iterator[int]] = ContextVar("trials")
_is_trying: ContextVar[bool] = ContextVar("is_trying", default=False)
_refusals: ContextVar[list[Error]] = ContextVar("refusals")
_keeps_every_case: ContextVar[bool] = ContextVar("keeps_every_case", default=False)


class _TooManyTrials(UnsupportedError):
    """It is the fault of no single case."""


class Names(Protocol):
    """What is needed here of `walk.Scope`."""

    @property
    def values(self) -> ChainMap[str, Any]: ...
    def define(self, node: onnx.NodeProto) -> None: ...
    def child(self) -> Names: ...
    def origin(self, node: onnx.NodeProto) -> str: ...
    def located(self, error: Error, node: onnx.NodeProto) -> Error: ...


@dataclass(frozen=True)
class _Goal:
    outputs: Collection[str]
    ranks: Mapping[str, int]
    are_ports: bool
    is_final: bool
    """No graph around this one can take over its questions."""


def _insisting(is_insisting: bool) -> contextlib.AbstractContextManager[None]:
    """Whether the next graph to be converted `is_final`."""
    return setting(_is_insisting, is_insisting)


def keeping_every_case() -> contextlib.AbstractContextManager[None]:
    """Within this, ranks that never agree raise ConstantRequired, instead of compiling for some of the cases."""
    return setting(_keeps_every_case, True)


def taking_usual_answers() -> contextlib.AbstractContextManager[None]:
    """Within this, a question that has a usual answer starts no fork."""
    return setting(_takes_usual_answers, True)


@contextlib.contextmanager
def warning_of_refusals() -> Iterator[None]:
    """If the import within succeeds, this warns of each case that it has left out."""
    refusals: list[Error] = []
    with setting(_refusals, refusals):
        yield
    for refusal in refusals:
        warnings.warn(f"some inputs will be refused: {refusal}", stacklevel=1)


def convert_in_order(
    scope: Names,
    nodes: Sequence[onnx.NodeProto],
    outputs: Collection[str],
    ranks: Mapping[str, int],
    are_ports: bool = False,
) -> None:
    """Define the nodes' results, or at least the `outputs`. Raises Undecided if their ranks depend on a question.

    `ranks` are those that the graph declares. If the outputs `are_ports`, some may become a `SqueezedOutput`.
    """
    goal = _Goal(outputs, ranks, are_ports, is_final=are_ports or _is_insisting.get())
    pending = deque(nodes)
    postponed: set[int] = set()
    with _insisting(False), contextlib.ExitStack() as checked:
        while pending:
            question = _define_or_ask(scope, pending[0])
            if question is None:
                pending.popleft()
            elif id(pending[0]) not in postponed:
                postponed.add(id(pending[0]))
                pending = deque(_independent_first(pending))
            else:
                case, converted = _Fork(scope, list(pending), goal, question).settle()
                checked.enter_context(assuming(case))
                pending = deque(list(pending)[converted:])


def _define_or_ask(scope: Names, node: onnx.NodeProto) -> Question | None:
    is_outside = ops.existing_so_far()
    take_back = checkpoint()
    try:
        scope.define(node)
        return None
    except Undecided as undecided:
        if undecided.is_nested:  # or a loop that came before the question would run once more
            take_back()
        if not undecided.is_nested or _is_about_sizes(undecided.question, is_outside):
            return undecided.question
    try:
        with _insisting(True):
            scope.define(node)
        return None
    except Undecided as undecided:  # the node's own, now that its subgraphs have ranks
        return undecided.question


def _is_about_sizes(question: Question, is_outside: Callable[[Dim], bool]) -> bool:
    """Whether it can be answered before the code that asks it."""
    return question.condition.dims is not None and is_outside(question.condition.dims.item())


def _independent_first(nodes: Collection[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """What does not depend on the first node moves in front of it, and so need not be copied."""
    first, *rest = nodes
    dependent_names = set(first.output)
    independent = []
    dependent = [first]
    for node in rest:
        if dependent_names.isdisjoint(ordering.reads(node)):
            independent.append(node)
        else:
            dependent.append(node)
            dependent_names.update(node.output)
    return independent + dependent


class _Fork:
    """The cases of the first of some nodes."""

    def __init__(self, scope: Names, nodes: Sequence[onnx.NodeProto], goal: _Goal, question: Question) -> None:
        self._scope = scope
        self._nodes = nodes
        self._goal = goal
        self._question = question
        self._is_outside = ops.existing_so_far()
        self._cases: list[Case] = [(Assumption(question, holds),) for holds in (True, False)]
        self._most_cases = MAX_CASES // _copies.get()
        self._failures: dict[Case, Error] = {}
        self._length = 1
        """How many nodes each case has a copy of."""
        self._is_insisting = False

    def settle(self) -> tuple[Case, int]:
        """Gives what holds from here on, and how many nodes have been converted."""
        if self._question.usual is not None and _takes_usual_answers.get():
            self._narrow({})
            results = None
        else:
            with setting(_trials, _trials.get(itertools.count())):
                results = self._extend()
        with originating(self._scope.origin(self._nodes[0])):
            self._rule_out_failures()
            if len(self._cases) == 1:
                return self._cases[0], 0
            assert results
            self._branch(results)
        return (), self._length

    def _extend(self) -> dict[Case, Items] | None:
        """Take in more nodes, until the cases that are left can be joined."""
        while True:
            results = self._try_cases()
            if len(self._cases) == 1 or (results and len(self._cases) <= self._most_cases and self._agree(results)):
                return results
            longer = min(self._length + 1 + self._length // 2, len(self._nodes))
            is_affordable = longer * len(self._cases) <= MAX_COPIED_NODES
            if longer > self._length and is_affordable:
                self._length = longer
            elif not self._goal.is_final and self._length == len(self._nodes):
                raise Undecided(self._question, is_nested=True)
            elif results is None and not self._is_insisting:
                self._is_insisting = True
            else:
                self._narrow(results or {})
                return results

    def _read_later(self) -> set[str]:
        return set().union(*map(ordering.reads, self._nodes[self._length :]))

    def _live_names(self) -> list[str]:
        """What the copied nodes leave for the others."""
        wanted = self._read_later().union(self._goal.outputs)
        return [name for node in self._nodes[: self._length] for name in node.output if name in wanted]

    def _convert(self, case: Case, names: Collection[str]) -> Items:
        scope = self._scope.child()
        nodes = self._nodes[: self._length]
        with assuming(case), setting(_copies, _copies.get() * len(self._cases)):
            question = _define_or_ask(scope, nodes[0])
            if question is None:
                nodes = nodes[1:]
            elif not self._is_insisting and _is_about_sizes(question, self._is_outside):
                raise Undecided(question)  # one fork of many cases takes less trying than forks within forks
            with _insisting(self._is_insisting):
                convert_in_order(scope, nodes, names, self._goal.ranks)
        return scope.values.maps[0]

    def _try_cases(self) -> dict[Case, Items] | None:
        """What each case gives. None if a later fork among these nodes is still open at their end."""
        results: dict[Case, Items] = {}
        names = self._live_names()
        while untried := [case for case in self._cases if case not in results]:
            if next(_trials.get()) > _MOST_TRIALS:
                raise self._scope.located(
                    _TooManyTrials(f"{self._question.text} decides a rank in too many ways"), self._nodes[0]
                )
            case = untried[0]
            position = self._cases.index(case)
            try:
                with tracing(nested=True), setting(_is_trying, True):
                    results[case] = self._convert(case, names)
            except Undecided as undecided:
                if len(self._cases) >= self._most_cases or not _is_about_sizes(undecided.question, self._is_outside):
                    return None
                split = [(*case, Assumption(undecided.question, holds)) for holds in (True, False)]
                self._cases[position : position + 1] = split
            except (ModelError, UnsupportedError) as error:
                can_be_remedied = isinstance(error, ConstantRequired) and error.inputs
                if can_be_remedied or isinstance(error, _TooManyTrials):
                    raise
                self._failures[self._cases.pop(position)] = error
        if not results:
            raise self._failures[max(self._failures, key=_is_usual)]
        return results

    def _agree(self, results: Mapping[Case, Items]) -> bool:
        """Joining known values that differ would hide them, and with them any rank that later nodes take from them."""
        read_later = self._read_later()
        for name in self._live_names():
            items = [result[name] for result in results.values()]
            is_finished = self._goal.is_final and name not in read_later
            if len(set(map(_kind, items))) > 1 and not (is_finished and self._squeeze(name, results)):
                return False
            if not is_finished and all(map(_is_known, items)) and not self._is_shared(items):
                return False
        return True

    def _squeeze(self, name: str, results: Mapping[Case, Items]) -> Squeeze | None:
        """For a port whose ranks differ."""
        tensors = {case: x for case in self._cases if isinstance(x := results[case][name], Value)}
        if not self._goal.are_ports or len(tensors) < len(self._cases) or len({x.rank for x in tensors.values()}) == 1:
            return None
        return find_squeeze(tensors, self._goal.ranks.get(name))

    def _is_shared(self, items: Sequence[Item]) -> bool:
        """Whether they are one known value, which therefore need not pass through the `cond`."""
        first = items[0]
        if not isinstance(first, Value) or not first.is_known:
            return False
        if first.dims is not None and not all(map(self._is_outside, first.dims.flat)):
            return False
        return all(isinstance(item, Value) and _is_same_known(first, item) for item in items)

    def _narrow(self, results: Mapping[Case, Items]) -> None:
        """The ranks never agree. Keep the usual case, or else the one that the model declares, and those like it."""

        def misfits(case: Case) -> int:
            tensors = {name: item for name, item in results.get(case, {}).items() if isinstance(item, Value)}
            return sum(tensor.rank != self._goal.ranks.get(name, tensor.rank) for name, tensor in tensors.items())

        fewest = min(map(misfits, self._cases))
        usual = [case for case in self._cases if _is_usual(case)]
        chosen = usual or [case for case in self._cases if misfits(case) == fewest]
        names = self._live_names()
        kinds = {case: [_kind(items[name]) for name in names] for case, items in results.items()}
        alike = [case for case in self._cases if case == chosen[0] or (kinds and kinds[case] == kinds[chosen[0]])]
        if _keeps_every_case.get() or not set(chosen) <= set(alike):
            raise self._scope.located(constant_required(self._question.condition, self._question.text), self._nodes[0])
        error: Error = ModelError(f"{self._question.text} leads to another rank than the model declares")
        if usual:
            error = UnsupportedError(f"{self._question.text} changes the rank of what follows")
        alike = alike if len(alike) <= self._most_cases else chosen[:1]
        dropped = [case for case in self._cases if case not in alike]
        self._failures |= dict.fromkeys(dropped, self._scope.located(error, self._nodes[0]))
        self._cases = alike

    def _rule_out_failures(self) -> None:
        for case, error in self._failures.items():
            with originating("") if hasattr(error, "node") else contextlib.nullcontext():
                ops.check(~_holds(case), str(error))
            if isinstance(error, UnsupportedError) and not _is_trying.get():
                _refusals.get([]).append(error)

    def _branch(self, results: Mapping[Case, Items]) -> None:
        live = {name: [results[case][name] for case in self._cases] for name in self._live_names()}
        shared = {name: items[0] for name, items in live.items() if self._is_shared(items)}
        joined = [name for name in live if name not in shared]
        squeezes = {name: squeeze for name in joined if (squeeze := self._squeeze(name, results))}

        def arms(cases: Sequence[Case]) -> list[Item]:
            if len(cases) > 1:
                return flow.cond(_holds(cases[0]), lambda: arms(cases[:1]), lambda: arms(cases[1:]))
            items = self._convert(cases[0], live)
            return [squeezes[name].undo(items[name], cases[0]) if name in squeezes else items[name] for name in joined]

        values = self._scope.values
        values.update(shared | dict(zip(joined, arms(self._cases), strict=True)))
        values.update({name: SqueezedOutput(values[name], squeeze.axes) for name, squeeze in squeezes.items()})


def _holds(case: Case) -> Value:
    return functools.reduce(operator.and_, (q.condition if holds else ~q.condition for q, holds in case))


def _is_usual(case: Case) -> bool:
    return all(question.usual == holds for question, holds in case)


def _kind(item: Item) -> Hashable:
    """Equal for items that can be the results of one `cond` and keep their ranks."""
    layout = ItemLayout.of(item)
    return layout.kind, layout.dtype, None if layout.element is None else len(layout.element)


def _is_known(item: Item) -> bool:
    return isinstance(item, Value) and item.is_known


def _is_same_known(a: Value, b: Value) -> bool:
    if a.const is not None and b.const is not None:
        return a.type == b.type and np.array_equal(a.const, b.const)
    return identity_of(a) == identity_of(b)
