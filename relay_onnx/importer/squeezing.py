"""Outputs whose rank depends only on whether some of their dims are 1.

Compiled code gives such an output with all of its axes, and the runtime drops those of them that are 1.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from relay_onnx.core import Dim, Shape, Value, dims, ops
from relay_onnx.importer.assumptions import Case, assumed, assuming


@dataclass(frozen=True)
class SqueezedOutput:
    tensor: Value
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Squeeze:
    """How the tensors of several cases are one."""

    shape: Shape
    """That of the case with the highest rank."""
    axes: tuple[int, ...]
    dropped: Mapping[Case, tuple[int, ...]]
    """Those of the axes that each case lacks."""

    def undo(self, x: Value, case: Case) -> Value:
        sizes = iter(x.shape)
        shape: list[Dim] = []
        for axis, size in enumerate(self.shape):
            if axis in self.dropped[case]:
                shape.append(size if _is_one(size, case) else 1)
                continue
            shape.append(next(sizes))
            if axis in self.axes and _is_one(shape[-1], case) is not False:
                ops.require(1 - dims.equal(shape[-1], 1), "an output of ", x.shape, " cannot keep its dim of 1")
        return ops.retyped(x, tuple(shape))


def find_squeeze(variants: Mapping[Case, Value], declared_rank: int | None) -> Squeeze | None:
    shape = max((x.shape for x in variants.values()), key=len)
    open_axes = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]

    # Usually the axes are the very ones that the cases are about.
    asked = [axis for axis in open_axes if all(_is_one(shape[axis], case) is not None for case in variants)]
    for axes in (axes for count in range(len(asked)) for axes in itertools.combinations(asked, count + 1)):
        dropped = {case: tuple(axis for axis in axes if _is_one(shape[axis], case)) for case in variants}
        if all(x.rank + len(dropped[case]) == len(shape) for case, x in variants.items()):
            return Squeeze(shape, axes, dropped)

    # Later nodes may have resized them. That is worth a check at run time if the model is meant for the lower rank.
    lower = {x.rank for x in variants.values()} - {len(shape)}
    if declared_rank is None or lower != {declared_rank} or len(shape) - declared_rank > len(open_axes):
        return None
    axes = tuple(open_axes[: len(shape) - declared_rank])
    return Squeeze(shape, axes, {case: axes if x.rank == declared_rank else () for case, x in variants.items()})


def _is_one(size: Dim, case: Case) -> bool | None:
    """None unless the case says."""
    with assuming(case):
        return assumed(ops.as_truth(dims.equal(size, 1)))
