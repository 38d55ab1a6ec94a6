"""Which of a model's outputs are fed back to which inputs, and how large these are at first."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, TypeAlias

from relay_onnx.errors import InputError
from relay_onnx.signature import FIXED, UNNAMED, Axis, Feedback, Port, Signature

Pairs: TypeAlias = Literal["auto"] | Mapping[str, str]

_PREFIXES = ("past_key_values", "past")


def with_state(signature: Signature, state: Pairs | None) -> Signature:
    if state is None:
        return signature
    pairs = _by_name(signature) if isinstance(state, str) and state == "auto" else state
    if not isinstance(pairs, Mapping) or not all(isinstance(name, str) for pair in pairs.items() for name in pair):
        raise InputError(f'`state` is "auto" or a dict from the names of inputs to those of outputs, not {state!r}')
    places = [
        (_place(signature.inputs, taken, "input"), _place(signature.outputs, given, "output"))
        for taken, given in pairs.items()
    ]
    if len({output for _, output in places}) < len(places):
        raise InputError("`state` feeds one output back to two inputs")
    fed_back = {place for place, _ in places}
    inputs = signature.input_tensors
    outputs = signature.output_tensors
    for taken, given in places:
        _check_fit(inputs[taken], outputs[given])

    def initial(place: int, output: Port) -> tuple[Axis, ...]:
        return tuple(
            _initial_size(signature, (place, axis), after, fed_back) for axis, after in enumerate(output.shape)
        )

    feedback = (Feedback(taken, given, initial(taken, outputs[given])) for taken, given in sorted(places))
    return replace(signature, state=tuple(feedback))


def _by_name(signature: Signature) -> dict[str, str]:
    outputs = {port.name for port in signature.outputs}
    pairs = {
        port.name: name
        for port in signature.inputs
        for prefix in _PREFIXES
        if port.name.startswith(prefix) and (name := "present" + port.name.removeprefix(prefix)) in outputs
    }
    if not pairs:
        raise InputError(
            'state="auto" finds no input past* that has an output present*; name the pairs, as {"input": "output"}'
        )
    return pairs


def _place(ports: tuple[Port, ...], name: str, side: str) -> int:
    """Among the ports' tensors."""
    names = [port.name for port in ports]
    if name not in names:
        raise InputError(f"`state` names {name!r}, which is not an {side}; those are {', '.join(map(repr, names))}")
    position = names.index(name)
    if not ports[position].is_plain:
        raise InputError(f"a state holds only tensors of numbers, and the {side} {name!r} is none")
    return sum(len(port.tensors) for port in ports[:position])


def _check_fit(taken: Port, given: Port) -> None:
    pairs = zip(taken.shape, given.shape, strict=False)
    differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    if differs or (taken.dtype, len(taken.shape)) != (given.dtype, len(given.shape)):
        types = [f"{port.name!r}, which is {port.dtype}[{', '.join(map(str, port.shape))}]" for port in (given, taken)]
        raise InputError(f"the output {types[0]}, cannot be fed back to the input {types[1]}")


def _initial_size(signature: Signature, own: Axis, after: int | str, fed_back: set[int]) -> Axis:
    """What the graph or the dim's name says that it must be. A dim of which nothing says so is one that grows."""
    inputs = signature.input_tensors
    size = inputs[own[0]].shape[own[1]]
    if isinstance(size, int):
        return FIXED, size
    equal = next((group for group in signature.equal_axes if own in group), ())
    if size == after and size not in UNNAMED:
        axes = ((place, axis) for place, port in enumerate(inputs) for axis in range(len(port.shape)))
        equal += tuple((place, axis) for place, axis in axes if inputs[place].shape[axis] == size)
    unknown = FIXED, after if isinstance(after, int) else 0
    return next((axis for axis in equal if axis[0] not in fed_back), unknown)
