"""The core's `cond` and `loop`, for strings, sequences and optionals as well as plain tensors.

Each is traced with the narrowest layouts that fit what has been seen so far, and again if they prove too narrow.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar, cast

from relay_onnx.core import Dim, TensorType, Value, dtypes, ops
from relay_onnx.core.primitive import tracing
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.assumptions import assumed, decide
from relay_onnx.importer.containers import Item, ItemLayout, unwrapped
from relay_onnx.importer.sequences import Listed, Packed, extended

T = TypeVar("T")
Branch = Callable[[], Sequence[Item]]
Step = Callable[..., tuple[Value | bool, Sequence[Item], Sequence[Value]]]

_MOST_PEELED = 2
"""How many steps a loop's state may take to reach its rank."""


class _Retrace(Exception):
    """What was assumed while tracing has been revised."""


class _TypesDiffer(Exception):
    """Items that should have one type do not. As a ModelError, it would pass for the fault of one branch."""


class _RanksDiffer(Exception):
    """Tensors that should have one rank do not."""


def _flattened(layouts: Iterable[ItemLayout], items: Iterable[Item]) -> list[Value]:
    return [tensor for layout, item in zip(layouts, items, strict=True) for tensor in layout.flatten(item)]


def _unflattened(layouts: Iterable[ItemLayout], tensors: Iterable[Value]) -> list[Item]:
    remaining = iter(tensors)
    return [layout.unflatten(remaining) for layout in layouts]


def _widen(layouts: list[ItemLayout], others: Sequence[ItemLayout], what: str) -> None:
    """Make the layouts fit the others too. If that changes them, what was traced with them is void."""
    joined = []
    for a, b in zip(layouts, others, strict=True):
        if a.is_sequence != b.is_sequence or (a.dtype != b.dtype and () not in (a.ranks, b.ranks)):
            raise _TypesDiffer(f"{what} must have one type, but have {a} and {b}")
        if a.kind == b.kind == "tensor" and a.ranks and b.ranks and a.ranks != b.ranks:
            raise _RanksDiffer(f"{what} have the ranks {a.ranks[0]} and {b.ranks[0]}")
        joined.append(a.joined(b))
    if joined != layouts:
        layouts[:] = joined
        raise _Retrace


def cond(condition: Value, then: Branch, otherwise: Branch) -> list[Item]:
    condition = ops.as_condition(condition)
    if (is_taken := assumed(condition)) is not None:
        return list(then() if is_taken else otherwise())
    is_outside = ops.existing_so_far()
    layouts: list[ItemLayout] = []

    def flat(branch: Branch) -> list[Value]:
        items = branch()
        found = [ItemLayout.of(item, is_outside) for item in items]
        layouts[:] = layouts or found
        _widen(layouts, found, "the results of the branches")
        return _flattened(layouts, items)

    while True:
        try:
            tensors = ops.cond(condition, lambda: flat(then), lambda: flat(otherwise))
            return _unflattened(layouts, tensors)
        except _Retrace:
            continue
        except _TypesDiffer as error:
            raise ModelError(str(error)) from None
        except _RanksDiffer as error:
            return list(then() if decide(condition, f"{error}, so the condition") else otherwise())


def loop(
    count: Value | None, state: Sequence[Item], step: Step, condition: Value | bool = True, lists: Collection[int] = ()
) -> tuple[list[Item], list[Value]]:
    """`ops.loop`. `lists` are places in the state of sequences that a step appends one tensor to, and never reads.

    Those are stacked like scan outputs where their shapes allow it, which saves copying them in every iteration.
    """
    is_outside = ops.existing_so_far()
    initial = {slot: item for slot in sorted(lists) if isinstance(item := state[slot], Listed | Packed)}
    layouts = [ItemLayout.of(item) for item in state]
    returned: list[ItemLayout] = []
    store: list[Value] = []
    """If some rows are strings, the last of the state: room for their bytes, and how much of it is used."""
    texts: list[int] = []

    def carried(items: Sequence[T]) -> list[T]:
        return [item for slot, item in enumerate(items) if slot not in initial]

    def flat_step(index: Value, *tensors: Value) -> tuple[Value | bool, list[Value], list[Value]]:
        items = _unflattened(carried(layouts), tensors)
        for slot in initial:
            items.insert(slot, Listed((), initial[slot].dtype))
        proceed, results, rows = step(index, *items)
        appended = {slot: _only_element(results[slot]) for slot in initial}
        for slot, tensor in appended.items():
            if not all(map(is_outside, tensor.shape)):
                del initial[slot]
                raise _Retrace
        returned[:] = [
            layouts[s] if s in initial else ItemLayout.of(item, is_outside) for s, item in enumerate(results)
        ]
        _widen(layouts, returned, "a loop's state before and after a step")
        rows = [*appended.values(), *rows]
        texts[:] = [place for place, row in enumerate(rows) if row.dtype == dtypes.STRING]
        if texts and not store:
            store[:] = ops.full([0], 0, dtypes.UINT8), ops.constant(0)
            raise _Retrace
        following = list(tensors[len(tensors) - len(store) :])
        for place in texts:
            rows[place], *following = ops.stored(rows[place], *following)
        return proceed, [*_flattened(carried(layouts), carried(results)), *following], rows

    while True:
        try:
            tensors, stacks = ops.loop(
                count, _flattened(carried(layouts), carried(state)) + store, flat_step, condition
            )
            break
        except _Retrace:
            continue
        except _TypesDiffer as error:
            raise ModelError(str(error)) from None
        except _RanksDiffer as error:
            if not _ranks_settle(state, step):
                raise UnsupportedError(f"{error}, and ranks must be known when compiling") from None
            question = f"{error}, so whether the loop runs"
            return _with_first_step_apart(count, state, step, condition, lists, question)
    items = _unflattened(carried(layouts), tensors)
    for place in texts:
        stacks[place] = ops.Strings.over(tensors[-2], stacks[place])
    for slot, stack in zip(initial, stacks, strict=False):
        items.insert(slot, extended(initial[slot], Packed.unstacked(stack)))
    final = [item if layout.is_optional else unwrapped(item) for item, layout in zip(items, returned, strict=True)]
    return final, stacks[len(initial) :]


def scan(
    state: Sequence[Value], length: Dim, step: Callable[..., tuple[Sequence[Value], Sequence[Value]]]
) -> tuple[list[Value], list[Value]]:
    """`ops.scan`, for strings too."""
    final, stacks = loop(ops.constant(length), state, lambda *inputs: (True, *step(*inputs)))
    return cast(list[Value], final), stacks


def _any_index() -> Value:
    """For a step that is traced only for its types, and that may never run."""
    return Value(TensorType((), dtypes.INT64))


def _ranks_settle(state: Sequence[Item], step: Step) -> bool:
    def ranks(items: Sequence[Item]) -> list[int]:
        return [item.rank for item in items if isinstance(item, Value)]

    with tracing(nested=True):
        for steps in range(_MOST_PEELED + 1):
            _, following, _ = step(_any_index(), *state)
            if ranks(following) == ranks(state):
                return steps > 0
            state = following
    return False


def _with_first_step_apart(
    count: Value | None,
    state: Sequence[Item],
    step: Step,
    condition: Value | bool,
    lists: Collection[int],
    question: str,
) -> tuple[list[Item], list[Value]]:
    """`loop` for a state that gets its rank in the first steps, as a total that starts at the scalar 0 does."""
    zero = ops.constant(0)
    limit = None if count is None else count.reshape().astype(zero.dtype)
    if not decide(ops.enters_loop(limit, condition), question, usual=True):
        is_outside = ops.existing_so_far()
        with tracing(nested=True):
            *_, rows = step(_any_index(), *state)
        return list(state), [ops.no_rows(row, is_outside) for row in rows]
    proceed, state, rows = step(zero, *state)
    rest = None if limit is None else limit - 1
    final, stacks = loop(rest, state, lambda index, *items: step(index + 1, *items), proceed, lists)
    return final, [_prepended(row, stack) for row, stack in zip(rows, stacks, strict=True)]


def _prepended(row: Value, stack: Value) -> Value:
    """An empty stack has 0 for the dims that only a step decides."""
    if stack.rank == 1 + row.rank:
        ops.require_same_rows(stack, row.shape)
        stack = ops.retyped(stack, (stack.shape[0], *row.shape))
    return ops.concat([row[None], stack])


def _only_element(sequence: Item) -> Value:
    assert isinstance(sequence, Listed)
    (tensor,) = sequence.items
    return tensor
