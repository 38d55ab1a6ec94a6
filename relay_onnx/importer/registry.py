"""Which function converts which operator at which opset."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx.defs

F = TypeVar("F", bound=Callable[..., Any])

_converters: defaultdict[tuple[str, str], list["Converter"]] = defaultdict(list)
_hidden: ContextVar[tuple[Callable[..., Any], ...]] = ContextVar("hidden", default=())


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    since: int
    until: int | None
    widen: bool

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)


def converter(
    *names: str, since: int = 1, until: int | None = None, domain: str = "", widen: bool = True
) -> Callable[[F], F]:
    """Register a function for the named operators, from opset `since` up to but not including `until`.

    The node's inputs arrive as positional arguments, None where one is omitted. Its attributes arrive as keywords,
    with the schema's defaults; an attribute that the function does not name is an error. An attribute that names a
    positional parameter arrives as a constant tensor, so one function serves the opsets before and after an attribute
    became an input. A keyword `node` receives the `NodeInfo`. The result is one value, or a tuple or list of them.

    With `widen`, float16 and bfloat16 inputs arrive as float32, and outputs that the schema gives the same type are
    rounded back. Operators that only move data, or that care about the exact type, turn it off.
    """

    def register(function: F) -> F:
        for name in names:
            _converters[canonical_domain(domain), name].insert(0, Converter(function, since, until, widen))
        return function

    return register


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def qualified(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain else name


@functools.cache
def load_builtins() -> None:
    package = importlib.import_module("relay_onnx.importer.ops")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


@contextlib.contextmanager
def hiding(function: Callable[..., Any]) -> Iterator[None]:
    """Within this, look-ups pass over the given converter."""
    token = _hidden.set((*_hidden.get(), function))
    try:
        yield
    finally:
        _hidden.reset(token)


def find_converter(domain: str, name: str, opset: int) -> Converter | None:
    """The most recently registered converter that covers the opset."""
    load_builtins()
    for candidate in _converters.get((domain, name), ()):
        covers = candidate.since <= opset and (candidate.until is None or opset < candidate.until)
        if covers and candidate.function not in _hidden.get():
            return candidate
    return None


def registered_operators() -> list[tuple[str, str]]:
    """Each (domain, name) that has a converter."""
    load_builtins()
    return sorted(_converters)


def has_users_converters() -> bool:
    """Whether `register_op` has added any."""
    modules = (candidate.function.__module__ for candidates in _converters.values() for candidate in candidates)
    return "relay_onnx.importer.custom" in modules


@functools.cache
def find_schema(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    """The schema in force at an opset. An operator used before it was introduced has its first schema."""
    for version in range(opset, max(opset, onnx.defs.onnx_opset_version()) + 1):
        if onnx.defs.has(name, version, domain):
            return onnx.defs.get_schema(name, version, domain)
    return None
