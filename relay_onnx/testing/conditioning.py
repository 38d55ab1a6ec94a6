"""How far the oracle is from itself. Each run that this takes is made once, and only when it is needed."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx

from relay_onnx.core.dtypes import Array
from relay_onnx.errors import Error, UnsupportedError
from relay_onnx.importer.folder import Folder
from relay_onnx.importer.stored import stored_tensors
from relay_onnx.runtime.containers import as_tables
from relay_onnx.testing.oracle import OnnxRuntime, run_reference
from relay_onnx.testing.variants import in_float64, nudged, with_nudged_weights

_NUDGED_RUNS = 16

Place: TypeAlias = tuple[str, int]
"""An output's name, and a position if it is a sequence. Maps have their keys at 0 and their values at 1."""

Tensors: TypeAlias = dict[Place, Array]


@dataclass(frozen=True)
class Gap:
    """Between two arrays. The sizes leave out what is not finite."""

    norm: float = 0
    largest: float = 0
    count: int = 0

    @staticmethod
    def between(got: Array | None, want: Array | None) -> "Gap":
        if got is None or want is None or got.shape != want.shape or want.dtype.kind in "OSU":
            return Gap()
        with np.errstate(all="ignore"):
            gaps = np.abs(got.astype(np.float64) - want.astype(np.float64))
        gaps = np.where(np.isfinite(gaps), gaps, 0)
        largest = float(gaps.max(initial=0))
        norm = largest and largest * float(np.linalg.norm(gaps.ravel() / largest))  # or squares overflow
        return Gap(norm, largest, int(np.count_nonzero(got != want)))

    def widened(self, other: "Gap") -> "Gap":
        return Gap(max(self.norm, other.norm), max(self.largest, other.largest), max(self.count, other.count))


def tensors_of(name: str, value: Any) -> Tensors:
    items = [] if value is None else as_tables(value) or (value if isinstance(value, list) else [value])
    return {(name, position): np.asarray(item) for position, item in enumerate(items)}


class Conditioning:
    """Other answers than `usual`, the oracle's outputs for a model and its inputs."""

    def __init__(
        self, model: onnx.ModelProto, feeds: Mapping[str, Any], usual: list[Any], folder: Folder | None = None
    ) -> None:
        self._model = model
        self._feeds = feeds
        self._folder = folder
        self.usual = self._placed(usual)
        self._spreads: dict[Place, Gap] = {}
        self._pending = self._variations()

    @functools.cached_property
    def as_written(self) -> Tensors:
        """onnxruntime's answer without its optimiser."""
        try:
            return self._placed(OnnxRuntime(self._model, folder=self._folder, optimise=False).run(self._feeds))
        except Error:
            return self.usual

    @functools.cached_property
    def second_opinion(self) -> Tensors:
        """The answer of onnx's evaluator, if it has one, and in float64 if it can. That is slow on large models."""
        with contextlib.suppress(Exception):  # the evaluator fails with whatever NumPy raised
            wide = self._placed(run_reference(*in_float64(self._model, self._feeds, self._folder), self._folder))
            return {place: tensor.astype(self.usual[place].dtype) for place, tensor in wide.items()}
        with contextlib.suppress(Exception):
            return self._placed(run_reference(self._model, self._feeds, self._folder))
        return {}

    def spread(self, place: Place) -> Gap:
        """The most that rounding has been seen to move a tensor."""
        return self._spreads.get(place, Gap())

    def growing_spread(self, place: Place) -> Iterator[Gap]:
        """`spread` now, and after each further run."""
        yield self.spread(place)
        for varied, baseline in self._pending:
            for where, tensor in varied.items():
                self._spreads[where] = self.spread(where).widened(Gap.between(tensor, baseline.get(where)))
            yield self.spread(place)

    def _variations(self) -> Iterator[tuple[Tensors, Tensors]]:
        for seed in range(_NUDGED_RUNS):
            with contextlib.suppress(Exception):  # a moved value may be an invalid one
                yield self._nudged_answer(seed), self.as_written
        if any(tensor.data_type == onnx.TensorProto.INT8 for tensor in stored_tensors(self._model)):
            with contextlib.suppress(Error):
                exact_products = OnnxRuntime(self._model, folder=self._folder, saturate=False)
                yield self._placed(exact_products.run(self._feeds)), self.usual

    def _nudged_answer(self, seed: int) -> Tensors:
        random = np.random.default_rng(seed)
        feeds = {name: nudged(value, random) for name, value in self._feeds.items()}
        # Weights matter where the inputs are integers, or are quantised at once. Some runs leave them alone, since
        # a constant may also decide a shape.
        model = self._model if seed % 4 == 3 else with_nudged_weights(self._model, self._folder, random)
        try:
            return self._placed(OnnxRuntime(model, folder=self._folder, optimise=False).run(feeds))
        except UnsupportedError:
            return self._placed(run_reference(model, feeds, self._folder))

    def _placed(self, outputs: list[Any]) -> Tensors:
        return {
            place: tensor
            for info, value in zip(self._model.graph.output, outputs, strict=True)
            for place, tensor in tensors_of(info.name, value).items()
        }
