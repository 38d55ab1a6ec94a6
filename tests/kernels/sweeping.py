"""One kernel over many sizes: compiled once with its dims open, and again for odd sizes that are fixed."""

from dataclasses import dataclass

import numpy as np
import onnx

import relay_onnx
from relay_onnx.building import compile_module
from relay_onnx.runtime import Model
from relay_onnx.runtime.installed import installed_dialect
from tests.fuzz.draft import Dice
from tests.support.checking import assert_same

_OPEN_DRAWS = 25


class Numbers(Dice):
    def whole(self, *shape, dtype=np.float32):
        """Floats are small integers, whose sums are exact in any order. Bytes are often the ends of their range."""
        if np.dtype(dtype).itemsize > 1:
            return np.asarray(self.rng.integers(-4, 5, shape), dtype)
        info = np.iinfo(dtype)
        return np.asarray(self.rng.integers(info.min - 100, info.max + 100, shape).clip(info.min, info.max), dtype)

    def real(self, *shape, dtype=np.float32):
        return np.asarray(2 * self.normal(*shape), dtype)

    def several(self, count, least, most):
        return [self.between(least, most) for _ in range(count)]


@dataclass(frozen=True)
class Sweep:
    target: str
    numbers: Numbers
    precision: str = "float32"

    def check(self, kernels, model, reference, ranges, *, weights=None, tolerance=0):
        """`ranges` has the least and the greatest size of each open dim.

        The reference takes the inputs and weights by name, as float64 or int64. The tolerance is relative to the
        largest result. Without one, the inputs are whole numbers and the results must be exact.
        """
        weights = weights or {}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
        odd = self._odd_sizes(ranges)
        builds = [({}, self._draws(ranges)), (odd, [odd])] if ranges else [({}, [{}])]
        for fixed, draws in builds:
            compiled = self._compile(model, fixed, kernels)
            for sizes in draws:
                feeds = {port.name: self._input(port, sizes, tolerance) for port in compiled.inputs}
                expected = reference(**{name: _widened(x) for name, x in (feeds | weights).items()})
                try:
                    _compare(compiled.run(feeds), expected if isinstance(expected, list) else [expected], tolerance)
                except AssertionError as error:
                    raise AssertionError(f"with {'fixed' if fixed else 'open'} dims of {sizes}: {error}") from None

    def _draws(self, ranges):
        """Each dim at its least, alone and with all the others, and then sizes from anywhere."""
        least = {name: low for name, (low, _) in ranges.items()}
        draws = [{name: self.numbers.between(*ends) for name, ends in ranges.items()} for _ in range(_OPEN_DRAWS)]
        return [least, *(draw | {name: least[name]} for name, draw in zip(ranges, draws, strict=False)), *draws]

    def _odd_sizes(self, ranges):
        """Not tiny, since those may do without the kernel."""
        return {
            name: self.numbers.pick(range((low + high) // 3 | 1, high + 1, 2)) for name, (low, high) in ranges.items()
        }

    def _compile(self, model, fixed, kernels):
        compilation = compile_module(relay_onnx.from_onnx(model, fixed)[0], self.target, {}, precision=self.precision)
        written = {function.name_hint.rpartition("_")[0] for function in compilation.functions.by_name}
        assert kernels <= written, f"the dims {fixed} do not reach the kernel"
        return Model(compilation.artifact)

    def _input(self, port, sizes, tolerance):
        shape = [sizes.get(dim, dim) for dim in port.shape]
        return (self.numbers.real if tolerance else self.numbers.whole)(*shape, dtype=port.dtype)


def _widened(x):
    return x.astype(np.float64 if x.dtype.kind == "f" else np.int64)


def _compare(actual, expected, tolerance):
    for got, want in zip(actual, expected, strict=True):
        assert_same([_widened(got)], [want], 0, tolerance * np.abs(want).max(initial=1) if tolerance else 0)


def on_relax(kernels):
    """For an operation that a Relay module of fixed sizes spells out."""
    return kernels if installed_dialect() == "relax" else set()
