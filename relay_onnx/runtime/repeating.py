"""Running a model again and again on the same inputs, as the commands do to check it and to time it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from relay_onnx.runtime.inputs import InputChecker
from relay_onnx.runtime.model import Model, executable_of
from relay_onnx.runtime.state import State, initial_tensor


class Repetition:
    """The inputs may hold tensors of the model's state, which each run starts from."""

    def __init__(self, model: Model, inputs: Mapping[str, Any]) -> None:
        self._model = model
        self._signature = executable_of(model).signature
        names = {port.name for port in self._signature.state_ports}
        self._given = {name: x for name, x in inputs.items() if name in names}
        self._inputs = {name: x for name, x in inputs.items() if name not in names}
        self._first = model.new_state(self._given) if names else None
        self.state: State | None = None
        """That of the latest run."""

    def prepared(self) -> Callable[[], list[Any]]:
        """One run."""
        self.state = self._first and self._first.copy()
        return partial(self._model.run, self._inputs, self.state)

    def all_inputs(self) -> dict[str, Any]:
        """As the model would take them without a state."""
        signature = self._signature
        if not signature.state:
            return self._inputs
        arrays = InputChecker(signature.visible())(self._inputs)
        shapes = {place: x.shape for place, x in zip(signature.visible_inputs, arrays, strict=True)}
        zeros = {
            port.name: _declared(initial_tensor(signature, place, shapes), feedback.axis, port.dtype)
            for place, (port, feedback) in enumerate(zip(signature.state_ports, signature.state, strict=True))
        }
        return self._inputs | zeros | self._given

    def fed_back(self) -> dict[str, Any]:
        """The outputs of the latest run that went into its state, by their own names."""
        arrays = self.state.to_dict().values() if self.state else ()
        outputs = self._signature.output_tensors
        return {outputs[feedback.output].name: x for feedback, x in zip(self._signature.state, arrays, strict=True)}


def _declared(stored: Any, axis: int, dtype: str) -> Any:
    order = (*range(1, axis + 1), 0, *range(axis + 1, stored.ndim))
    return stored.transpose(order[: stored.ndim]).view(dtype)
