"""What a kernel may do in more than one way. A heuristic decides, unless tuning has found something better."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from relay_onnx.core import Value
from relay_onnx.core.primitive import originating

OWN_KERNELS = "relax-1"
"""What tuning records call our kernels, on either dialect. Raise the number when a change outdates the records."""

TRACE = "trace"
"""The one knob of a kernel that a pass has added: the steps that schedule it, as MetaSchedule records them."""

Choice: TypeAlias = Mapping[str, Any]
"""Settings, as JSON, for the knobs that depart from their heuristics."""

T = TypeVar("T")


@dataclass
class Knobs:
    """Those of one kernel. Which there are may depend on how the earlier ones are set."""

    wanted: Choice = field(default_factory=dict)
    taken: dict[str, Any] = field(default_factory=dict)
    """As much of what is wanted as was possible, and not the default anyway."""
    options: dict[str, list[Any]] = field(default_factory=dict)
    """The settings that each knob could have, the default first and then the most promising."""

    def choose(self, name: str, default: T, others: Iterable[T]) -> T:
        options = self.options[name] = list(dict.fromkeys([default, *others]))
        if self.wanted.get(name) not in options[1:]:
            return default
        setting: T = options[options.index(self.wanted[name])]
        self.taken[name] = setting
        return setting

    @property
    def is_misfit(self) -> bool:
        """Whether something is wanted that the kernel cannot do."""
        made = {name: settings[0] for name, settings in self.options.items()} | self.taken
        return any(made.get(name) != setting for name, setting in self.wanted.items())

    def switch(self, name: str, default: bool) -> bool:
        return self.choose(name, default, [not default])


@dataclass
class Choices:
    """Those of one build, by kernel. Kernels that do the same work on the same sizes have one name."""

    wanted: Mapping[str, Choice] = field(default_factory=dict)
    is_trial: bool = False
    """Nodes get their kernel's name as their origin, so that a profile shows what each choice costs."""
    made: dict[str, Knobs] = field(default_factory=dict)
    unscheduled: dict[str, Any] = field(default_factory=dict)
    """The PrimFuncs of those kernels that are TVM's and not ours."""
    unscheduled_names: set[str] = field(default_factory=set)
    """What the module calls those of them that nothing has scheduled."""

    @contextlib.contextmanager
    def of(self, operation: str, *operands: Value, **params: Any) -> Iterator[Knobs]:
        settings = (f"{name}={value}".replace(" ", "") for name, value in sorted(params.items()))
        kernel = " ".join([operation, *map(_described, operands), *settings])
        with originating(kernel) if self.is_trial else contextlib.nullcontext():
            yield self.made.setdefault(kernel, Knobs(self.wanted.get(kernel, {})))


def _described(x: Value) -> str:
    sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in x.shape)
    return f"{'const:' * (x.const is not None)}{x.dtype.name}[{sizes}]"
