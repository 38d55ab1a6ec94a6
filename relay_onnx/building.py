"""From a module to a model: with our kernels, or with TVM's own pipeline."""

import importlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Literal, TypeAlias, get_args

import tvm

from relay_onnx.backends.building import Compilation, Level, compile_graph, products_in
from relay_onnx.backends.choices import OWN_KERNELS, Choice, Choices
from relay_onnx.codegen import linking
from relay_onnx.codegen.artifact import TvmArtifact
from relay_onnx.core import Graph
from relay_onnx.dialects.modules import NeedsTvm, checked_params
from relay_onnx.errors import InputError
from relay_onnx.pairing import Pairs, with_state
from relay_onnx.passes.precision import Precision
from relay_onnx.records import Paths, Records, RecordScope, as_paths, kernels_named_in
from relay_onnx.runtime import Model
from relay_onnx.runtime.installed import installed_dialect
from relay_onnx.runtime.model import executable_of
from relay_onnx.signature import ATTRIBUTE, Signature
from relay_onnx.targets import Products, lowest_level, parse_levels, parse_target, target_options

Kernels: TypeAlias = Literal["auto", "own", "tvm"]


def dialect() -> ModuleType:
    return importlib.import_module(f"relay_onnx.dialects.{installed_dialect()}")


def records_for(target: Any, kernels: str = OWN_KERNELS) -> Records:
    """None yet, but with the scope of this target and these kernels."""
    return Records(RecordScope.of(kernels, target_options(parse_target(target))))


@dataclass(frozen=True)
class BuildOptions:
    target: Any = "llvm"
    tuning_records: Paths | None = None
    precision: Precision = "float32"
    kernels: Kernels = "auto"
    state: Pairs | None = None

    def __post_init__(self) -> None:
        for name, settings in (("precision", get_args(Precision)), ("kernels", get_args(Kernels))):
            if getattr(self, name) not in settings:
                raise InputError(f"`{name}` is one of {', '.join(settings)}, not {getattr(self, name)!r}")
        object.__setattr__(self, "tuning_records", as_paths(self.tuning_records))

    def tuned(self, kernels: str) -> dict[str, Choice]:
        return records_for(self.target, kernels).read(self.tuning_records or ()).chosen()

    def are_for_tvm(self, mod: Any) -> bool:
        """Whether TVM's pipeline is wanted, or needed for what the user has set up."""
        if not isinstance(mod, tvm.IRModule) or ATTRIBUTE not in (mod.attrs or {}):
            raise InputError("`build` takes a module that from_onnx has made, with the attributes that it was given")
        if self.kernels != "auto":
            return self.kernels == "tvm"
        has_its_records = dialect().KERNELS in kernels_named_in(self.tuning_records or ())
        return has_its_records or bool(dialect().is_set_up_for_tvm(mod, lowest_level(self.target)))


def build(mod: Any, params: Mapping[str, Any], options: BuildOptions) -> Model:
    if options.are_for_tvm(mod):
        return _built_by_tvm(mod, params, options)
    try:
        graph, levels = _lifted(mod, params, options)
    except NeedsTvm as error:
        if options.kernels == "own" or not dialect().can_build(lowest_level(options.target)):
            raise
        warnings.warn(f"{error}, so TVM builds the whole module, with its own slower kernels", stacklevel=3)
        return _built_by_tvm(mod, params, options)
    compilation = _compiled(mod, graph, levels, options)
    for message in dict.fromkeys(message for level in levels for message in _doubts(level.choices)):
        warnings.warn(message, stacklevel=3)
    return Model(compilation.artifact)


def _doubts(choices: Choices) -> Iterator[str]:
    if choices.unscheduled_names:
        names = ", ".join(sorted(choices.unscheduled_names))
        yield f"a pass has left operators that run unscheduled, and so slowly: {names}"
    if choices.wanted and choices.wanted.keys().isdisjoint(choices.made):
        yield "no tuning record is for a kernel of this model; was it tuned with other shapes?"
    for kernel, knobs in choices.made.items():
        if knobs.is_misfit:
            yield f"ignoring what does not fit its kernel in the tuning record for {kernel}"


def listing(mod: Any, stage: str, options: BuildOptions) -> str:
    """What `build` makes of a module, as "tir", "asm" or "cuda"."""
    if stage == "cuda" and lowest_level(options.target).kind.name != "cuda":
        raise InputError("there is CUDA source only for the target cuda")
    if options.are_for_tvm(mod):
        return str(dialect().listing(mod, options.target, options.tuned(dialect().KERNELS), stage))
    return compile_as_built(mod, options).listing(stage)


def compile_as_built(mod: Any, options: BuildOptions, *, profile: bool = False) -> Compilation:
    """With our kernels, for a module that holds its weights."""
    if profile:
        parse_target(options.target)
    return _compiled(mod, *_lifted(mod, {}, options), options, profile)


def compile_module(
    mod: Any,
    target: Any,
    params: Mapping[str, Any],
    choices: Choices | None = None,
    *,
    precision: Precision = "float32",
    state: Pairs | None = None,
    profile: bool = False,
) -> Compilation:
    """With our kernels, for one CPU level and with these choices."""
    level = Level(parse_target(target), choices or Choices())
    graph = _lift(mod, params, level)
    return _compiled(mod, graph, [level], BuildOptions(target, None, precision, "own", state), profile)


def _lifted(mod: Any, params: Mapping[str, Any], options: BuildOptions) -> tuple[Graph, list[Level]]:
    """Which levels `portable` has depends on the graph. What a pass has added is compiled for the lowest."""
    targets = parse_levels(options.target)
    scopes = [records_for(target).scope for target in parse_levels(options.target, get_args(Products))]

    def level_of(target: Any) -> Level:
        records = records_for(target)
        others = scopes[1:] if target is targets[0] else None
        return Level(target, Choices(records.read(options.tuning_records or (), others).chosen()))

    lowest = level_of(targets[0])
    graph = _lift(mod, params, lowest)
    if len(scopes) == 1:
        return graph, [lowest]
    higher = parse_levels(options.target, products_in(graph, options.precision))[1:]
    return graph, [lowest, *map(level_of, higher)]


def _lift(mod: Any, params: Mapping[str, Any], level: Level) -> Graph:
    linking.prepare_runtime(target_options(level.target))
    graph: Graph = dialect().lift(mod, checked_params(mod, params), *level)
    return graph


def _compiled(mod: Any, graph: Graph, levels: list[Level], options: BuildOptions, profile: bool = False) -> Compilation:
    signature = with_state(Signature.of(mod), options.state)
    return compile_graph(graph, signature, installed_dialect(), levels, options.precision, profile=profile)


def _built_by_tvm(mod: Any, params: Mapping[str, Any], options: BuildOptions) -> Model:
    signature = with_state(Signature.of(mod), options.state)
    artifact = executable_of(dialect().build(mod, options.target, dict(params), options.tuned(dialect().KERNELS)))
    assert isinstance(artifact, TvmArtifact)
    return Model(replace(artifact, signature=signature))
