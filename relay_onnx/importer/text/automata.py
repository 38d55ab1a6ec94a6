"""From a pattern to a deterministic automaton, by Thompson's construction and then that of subsets."""

import enum
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from relay_onnx.core import ops
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.text import characters
from relay_onnx.importer.text.patterns import Pattern

MAX_STATES = 50_000
_MOST_STEPS = 5_000_000
"""Of the construction. A few states may each stand for a great many positions in the pattern."""

_MOST_SHOWN = 200


class _Side(enum.IntEnum):
    """All that an assertion asks about what is on one side of a position."""

    EDGE = 0
    NEWLINE = 1
    WORD = 2
    OTHER = 3


_Assertion = Callable[[_Side, _Side], bool]

_ASSERTIONS: dict[str, _Assertion] = {
    "AT_BEGINNING_STRING": lambda before, _: before == _Side.EDGE,
    "AT_END_STRING": lambda _, after: after == _Side.EDGE,
    "AT_BEGINNING": lambda before, _: before <= _Side.NEWLINE,
    "AT_END": lambda _, after: after <= _Side.NEWLINE,
    "AT_BOUNDARY": lambda before, after: (before == _Side.WORD) != (after == _Side.WORD),
    "AT_NON_BOUNDARY": lambda before, after: (before == _Side.WORD) == (after == _Side.WORD),
}

_BEYOND_AUTOMATA = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repetition",
}


@dataclass(eq=False)
class _Position:
    """A state of the nondeterministic automaton. It reads a character of a set, asserts something, or only branches."""

    following: list["_Position"] = field(default_factory=list)
    reads: int | None = None
    asserts: _Assertion | None = None


class _Positions:
    def __init__(self, pattern: Pattern, is_whole: bool) -> None:
        self._pattern = pattern
        self._count = 0
        self.sets: dict[int, int] = {}
        """The number of each set of characters."""
        self._leaves: dict[tuple[str, str, int], int] = {}
        self.sees_sides = False
        self.last = _Position()
        end = _Position([self.last], asserts=_ASSERTIONS["AT_END_STRING"]) if is_whole else self.last
        self.first = self._sequence(pattern.tree, end, 0)
        if is_whole:
            self.first = _Position([self.first], asserts=_ASSERTIONS["AT_BEGINNING_STRING"])

    def _sequence(self, items: Iterable[tuple[Any, Any]], end: _Position, flags: int) -> _Position:
        self._count += 1
        for code, argument in reversed(list(items)):
            end = self._item(code.name, argument, end, flags)
            self._count += 1
        if self._count > 5 * MAX_STATES:
            raise _too_large()
        return end

    def _item(self, name: str, argument: Any, end: _Position, flags: int) -> _Position:
        match name:
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                if (leaf := (name, repr(argument), flags)) not in self._leaves:
                    self._leaves[leaf] = self.sets.setdefault(
                        self._pattern.set_of(name, argument, flags), len(self.sets)
                    )
                return _Position([end], reads=self._leaves[leaf])
            case "BRANCH":
                return _Position([self._sequence(branch, end, flags) for branch in argument[1]])
            case "SUBPATTERN":
                _, added, removed, items = argument
                return self._sequence(items, end, (flags | added) & ~removed)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items = argument
                return self._repetition(least, most, items, end, flags)
            case "AT":
                is_of_text = argument.name in ("AT_BEGINNING", "AT_END") and not flags & re.MULTILINE
                self.sees_sides = True
                return _Position([end], asserts=_ASSERTIONS[argument.name + "_STRING" * is_of_text])
        raise UnsupportedError(f"no automaton is made for {_BEYOND_AUTOMATA.get(name, name.lower())}")

    def _repetition(self, least: int, most: Any, items: Any, end: _Position, flags: int) -> _Position:
        start = end
        if getattr(most, "name", "") == "MAXREPEAT":
            start = _Position([end])
            start.following.append(self._sequence(items, start, flags))
        else:
            for _ in range(most - least):
                start = _Position([self._sequence(items, start, flags), end])
        for _ in range(least):
            start = self._sequence(items, start, flags)
        return start


def _too_large() -> UnsupportedError:
    return UnsupportedError(f"its automaton is too large; the limit is {MAX_STATES:,} states, or fewer large ones")


def _partition(sets: Iterable[int]) -> list[int]:
    """The classes of characters that none of the sets tells apart. The first has the last code point."""
    classes = [characters.ALL]
    for members in sets:
        for place, whole in enumerate(classes[:]):
            if (inside := whole & members) and inside != whole:
                classes[place] = whole ^ inside
                classes.append(inside)
    return sorted(classes, reverse=True)


class _State(NamedTuple):
    positions: frozenset[_Position]
    before: _Side
    missing: int
    """How many more characters a match needs."""


def _reachable(positions: Iterable[_Position], before: _Side, after: _Side) -> set[_Position]:
    """Without reading a character."""
    found = set()
    pending = list(positions)
    while pending:
        position = pending.pop()
        if position not in found:
            found.add(position)
            if position.reads is None and (position.asserts is None or position.asserts(before, after)):
                pending += position.following
    return found


def _determinised(positions: _Positions, least_length: int) -> ops.Automaton:
    sides = {_Side.NEWLINE: characters.NEWLINE, _Side.WORD: characters.WORD} if positions.sees_sides else {}
    classes = [0, *_partition([*positions.sets, *sides.values()])]
    side_of = [next((side for side in sides if sides[side] & members), _Side.OTHER) for members in classes]
    side_of[0] = _Side.EDGE
    within = [[kind for kind, members in enumerate(classes) if members & whole] for whole in positions.sets]
    states: list[_State] = []
    rows: dict[_State, int] = {}

    def row_of(state: _State) -> int:
        if state not in rows:
            states.append(state)
            rows[state] = len(states) * len(classes)
        return rows[state]

    table = [row_of(_State(frozenset([positions.first]), side, least_length)) for side in side_of]
    steps = 0
    for state in states:
        ends = {}
        targets: defaultdict[int, list[_Position]] = defaultdict(list)
        for after in set(side_of):
            reached = _reachable(state.positions, state.before, after)
            ends[after] = positions.last in reached and not state.missing
            steps += len(reached)
            for position in reached:
                for kind in () if position.reads is None else within[position.reads]:
                    if side_of[kind] == after:
                        targets[kind] += position.following
        for kind, side in enumerate(side_of):
            row = kind in targets and row_of(_State(frozenset(targets[kind]), side, max(state.missing - 1, 0)))
            table.append(2 * row + ends[side])
        steps += len(classes) + sum(map(len, targets.values()))
        if len(states) > MAX_STATES or steps > _MOST_STEPS:
            raise _too_large()
    by_code_point = np.ones(max([256, *(members.bit_length() for members in classes[2:])]) + 1, np.uint16)
    for kind, members in enumerate(classes[2:], 2):
        by_code_point[characters.members(members)] = kind
    return ops.Automaton(by_code_point, np.array(table, np.int32))


def automaton(pattern: str, *, is_whole: bool = False, least_length: int = 0) -> ops.Automaton:
    """For the matches that have at least so many characters, and perhaps only for those that are the whole string."""
    try:
        return _determinised(_Positions(Pattern(pattern), is_whole), least_length)
    except (ModelError, UnsupportedError) as error:
        shown = pattern[:_MOST_SHOWN] + "..." * (len(pattern) > _MOST_SHOWN)
        raise type(error)(f"the pattern {shown!r}: {error}") from None
