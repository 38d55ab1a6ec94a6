"""From a module to a model: with our kernels, or with TVM's own pipeline."""

import importlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Literal, TypeAlias, get_args

import tvm

from relay_onnx.backends.building import Compilation, compile_graph
from relay_onnx.backends.choices import OWN_KERNELS, Choice, Choices
from relay_onnx.codegen import linking
from relay_onnx.codegen.artifact import TvmArtifact
from relay_onnx.dialects.modules import NeedsTvm, checked_params
from relay_onnx.errors import InputError
from relay_onnx.pairing import Pairs, with_state
from relay_onnx.passes.precision import Precision
from relay_onnx.records import Paths, Records, RecordScope, as_paths, kernels_named_in
from relay_onnx.runtime import Model
from relay_onnx.runtime.installed import installed_dialect
from relay_onnx.runtime.model import executable_of
from relay_onnx.signature import ATTRIBUTE, Signature
from relay_onnx.targets import parse_target, target_options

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
        return has_its_records or bool(dialect().is_set_up_for_tvm(mod, parse_target(self.target)))


def build(mod: Any, params: Mapping[str, Any], options: BuildOptions) -> Model:
    if options.are_for_tvm(mod):
        return _built_by_tvm(mod, params, options)
    tuned = options.tuned(OWN_KERNELS)
    choices = Choices(tuned)
    try:
        compilation = compile_module(
            mod, options.target, params, choices, precision=options.precision, state=options.state
        )
    except NeedsTvm as error:
        if options.kernels == "own" or not dialect().can_build(parse_target(options.target)):
            raise
        warnings.warn(f"{error}, so TVM builds the whole module, with its own slower kernels", stacklevel=3)
        return _built_by_tvm(mod, params, options)
    if choices.unscheduled_names:
        names = ", ".join(sorted(choices.unscheduled_names))
        warnings.warn(f"a pass has left operators that run unscheduled, and so slowly: {names}", stacklevel=3)
    if tuned and tuned.keys().isdisjoint(choices.made):
        warnings.warn("no tuning record is for a kernel of this model; was it tuned with other shapes?", stacklevel=3)
    for kernel, knobs in choices.made.items():
        if knobs.is_misfit:
            warnings.warn(f"ignoring what does not fit its kernel in the tuning record for {kernel}", stacklevel=3)
    return Model(compilation.artifact)


def listing(mod: Any, stage: str, options: BuildOptions) -> str:
    """What `build` makes of a module, as "tir", "asm" or "cuda"."""
    if stage == "cuda" and parse_target(options.target).kind.name != "cuda":
        raise InputError("there is CUDA source only for the target cuda")
    if options.are_for_tvm(mod):
        return str(dialect().listing(mod, options.target, options.tuned(dialect().KERNELS), stage))
    return compile_as_built(mod, options).listing(stage)


def compile_as_built(mod: Any, options: BuildOptions, *, profile: bool = False) -> Compilation:
    """With our kernels, for a module that holds its weights."""
    choices = Choices(options.tuned(OWN_KERNELS))
    return compile_module(
        mod, options.target, {}, choices, precision=options.precision, state=options.state, profile=profile
    )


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
    """With our kernels."""
    signature = with_state(Signature.of(mod), state)
    target = parse_target(target)
    choices = choices or Choices()
    linking.prepare_runtime(target_options(target))
    graph = dialect().lift(mod, checked_params(mod, params), target, choices)
    return compile_graph(graph, signature, installed_dialect(), target, choices, precision, profile=profile)


def _built_by_tvm(mod: Any, params: Mapping[str, Any], options: BuildOptions) -> Model:
    signature = with_state(Signature.of(mod), options.state)
    artifact = executable_of(dialect().build(mod, options.target, dict(params), options.tuned(dialect().KERNELS)))
    assert isinstance(artifact, TvmArtifact)
    return Model(replace(artifact, signature=signature))
