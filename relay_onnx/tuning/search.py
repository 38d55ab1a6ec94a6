"""Which choice to measure next for a kernel. All that it goes by is in the records, so it resumes from them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from relay_onnx.backends.choices import Choice
from relay_onnx.records import CONFIRMATIONS, LEAST_SPEEDUP, Records, identity

Options: TypeAlias = Mapping[str, Sequence[Any]]
"""The settings of each knob, the default first."""


class Search:
    """It turns one knob at a time, starting from the few best choices so far."""

    def __init__(self, records: Records, kernel: str, options: Options, breadth: int) -> None:
        """`breadth` is how many choices to start from."""
        self._records = records
        self._kernel = kernel
        self._breadth = breadth
        self._options = {identity({}): options}
        self._proposed = {identity({})}

    def propose(self) -> Choice | None:
        if (again := self._in_doubt()) is not None:
            return again
        evidence = self._records.evidence[self._kernel]
        best = self._records.best(self._kernel)
        ranked = sorted((item for item in evidence.values() if not item.is_rejected), key=lambda item: -item.speedup)
        starts = [*([best.choice] if best else []), {}, *(item.choice for item in ranked if item is not best)]
        for start in starts[: self._breadth]:
            for choice in self._neighbours(start):
                if (name := identity(choice)) not in self._proposed and name not in evidence:
                    self._proposed.add(name)
                    return choice
        return None

    def learn_options(self, choice: Choice, options: Options) -> None:
        """A choice may have other knobs than the default has."""
        if options:
            self._options[identity(choice)] = options

    def _in_doubt(self) -> Choice | None:
        """A choice that may beat the best, or the best while it may still be luck."""
        best = self._records.best(self._kernel)
        if best and len(best.speedups) < CONFIRMATIONS + 2:
            return best.choice
        bar = best.speedup * 1.01 if best else LEAST_SPEEDUP
        evidence = self._records.evidence[self._kernel].values()
        rivals = [item for item in evidence if item.speedup >= bar and len(item.speedups) < CONFIRMATIONS]
        return max(rivals, key=lambda item: item.speedup).choice if rivals else None

    def _neighbours(self, start: Choice) -> Iterator[Choice]:
        options = self._options.get(identity(start), self._options[identity({})])
        for rank in range(max(map(len, options.values()), default=0)):
            for knob, settings in options.items():
                if rank < len(settings):
                    others = {name: setting for name, setting in start.items() if name != knob}
                    yield others | {knob: settings[rank]} if rank else others
