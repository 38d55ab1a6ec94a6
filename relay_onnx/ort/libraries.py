"""The compiled forms of one model: one for each way in which it is fed, from the cache if that has it."""

import functools
import sys
import threading
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from relay_onnx.errors import InputError
from relay_onnx.ort.cache import Cache, Label
from relay_onnx.ort.declarations import Declarations
from relay_onnx.ort.digests import digest_of_value, key_of, package_digest
from relay_onnx.ort.options import SessionOptions
from relay_onnx.ort.source import Source
from relay_onnx.runtime import Model, cpu, gpu
from relay_onnx.runtime.platforms import host_platform
from relay_onnx.specializing import DeclaredInput, Shapes, Specializer, Unsettled, try_compiling

_VERSION = package_digest()
"""Taken now, since the files may be upgraded while this process runs."""

_compiling = threading.Lock()
"""TVM's contexts and the filters of warnings are the whole process's."""


class Feeding(NamedTuple):
    """How a run departs from what the model declares."""

    overridden: tuple[str, ...] = ()
    """The initializers that are fed."""
    unranked: tuple[str, ...] = ()
    """The scalars that are fed with dims, as onnxruntime allows."""


class _Variant(NamedTuple):
    specializer: Specializer
    usual: Model | None
    """Where no library serves all inputs, one that serves those that lead to the usual ranks."""


class Libraries:
    def __init__(self, model: str | bytes, options: SessionOptions, target: str, threads: int | None) -> None:
        self._cache = Cache()
        self._cache.open()
        self.source = Source(model, options, self._cache.digests)
        self._target = target
        self._threads = threads
        self._label = Label(self.source.name, target)
        self._variants: dict[Feeding, _Variant] = {}

        fields = self._cache.fetch(key_of(_VERSION, self.source.key), self._label, self._read_declarations)
        self.declarations = Declarations.from_fields(fields)
        data = self.source.add_data_files(self.declarations.data_files)
        self._key = key_of(_VERSION, self.source.key, data, _machine(target))

        self.general = self._variant(Feeding()).specializer.general
        """The library for all runs that keep to what the model declares, if one can serve them."""
        if self.general is None or self.declarations.overridable:
            self.source.hold()

    def run(self, feeds: Mapping[str, Any], feeding: Feeding) -> list[Any]:
        specializer, usual = self._variant(feeding)
        if usual:
            try:
                return usual.run(feeds)
            except InputError:
                pass
        return specializer.run(feeds)

    def _variant(self, feeding: Feeding) -> _Variant:
        if feeding not in self._variants:
            names = [*(port.name for port in self.declarations.inputs), *feeding.overridden]
            inputs = {name: self.declarations.feedable[name] for name in names}
            inputs |= dict.fromkeys(feeding.unranked, DeclaredInput("tensor", has_rank=False, is_fixed=False))
            specializer = Specializer(inputs, functools.partial(self._fetch, feeding))
            usual = None
            if specializer.general is None and all(declared.has_rank for declared in inputs.values()):
                usual = self._fetch(feeding, {}, {}, keeps_every_case=False)
            self._variants[feeding] = _Variant(specializer, usual if isinstance(usual, Model) else None)
        return self._variants[feeding]

    def _fetch(
        self, feeding: Feeding, shapes: Shapes, constants: Mapping[str, Any], keeps_every_case: bool = True
    ) -> Model | Unsettled:
        def compile() -> Any:
            from relay_onnx.ort import reading

            with _compiling, warnings.catch_warnings():
                loaded = reading.load(self.source, *feeding)
                warnings.filterwarnings("ignore", "some inputs will be refused")  # they get libraries of their own
                outcome = try_compiling(loaded, self._target, shapes, constants, keeps_every_case=keeps_every_case)
            self.source.check_data_files()
            return outcome if isinstance(outcome, Model) else asdict(outcome)

        values = {name: digest_of_value(value) for name, value in constants.items()}
        key = None if _has_users_converters() else key_of(self._key, feeding, shapes, values, keeps_every_case)
        found = self._cache.fetch(key, self._label, compile, self._threads)
        return found if isinstance(found, Model) else Unsettled(found["reason"], tuple(found["inputs"]))

    def _read_declarations(self) -> Any:
        from relay_onnx.ort import reading

        return asdict(reading.declarations_of(reading.load(self.source)))


def _machine(target: str) -> object:
    """What a target stands for here. Machines may share a home folder."""
    card = gpu.require().architecture if target == "cuda" else None
    return target, card, str(host_platform()), sorted(cpu.host_features() or ())


def _has_users_converters() -> bool:
    """No key can cover what they do."""
    registry = sys.modules.get("relay_onnx.importer.registry")
    return bool(registry and registry.has_users_converters())
