"""Outputs whose rank depends only on whether some of their dims are 1.

Compiled code gives such an output with all of its axes, and the runtime drops those of them that are 1.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from relay_onnx.core import Dim, Shape, Value, dims, ops
from relay_onnx.importer.assumptions import Case, assumed, assuming


@dataclass(frozen=True)
class Squeeze:
    """How the tensors of several cases are one."""

    shape: Shape
    """That of the case with the highest rank."""
    axes: tuple[int, ...]

    @staticmethod
    def of(variants: Mapping[Case, Value]) -> "Squeeze | None":
        shape = max((x.shape for x in variants.values()), key=len)
        asked = [axis for axis, size in enumerate(shape) if all(_is_one(size, case) is not None for case in variants)]
        choices = (axes for count in range(len(asked)) for axes in itertools.combinations(asked, count + 1))
        squeezes = (Squeeze(shape, axes) for axes in choices)
        return next((s for s in squeezes if all(s._full_shape(x, case) for case, x in variants.items())), None)

    def undo(self, x: Value, case: Case) -> Value:
        return ops.retyped(x, self._full_shape(x, case))

    def _full_shape(self, x: Value, case: Case) -> Shape:
        """Empty if dropping those of `axes` that are 1 would not give x."""
        dropped = [axis for axis in self.axes if _is_one(self.shape[axis], case)]
        if x.rank + len(dropped) != len(self.shape):
            return ()
        sizes = iter(x.shape)
        full = tuple(size if axis in dropped else next(sizes) for axis, size in enumerate(self.shape))
        return full if all(full[axis] == self.shape[axis] for axis in self.axes) else ()


@dataclass(frozen=True)
class SqueezedOutput:
    tensor: Value
    axes: tuple[int, ...]


def _is_one(size: Dim, case: Case) -> bool | None:
    """None unless the case says."""
    if isinstance(size, int):
        return None
    with assuming(case):
        return assumed(ops.as_truth(dims.equal(size, 1)))
