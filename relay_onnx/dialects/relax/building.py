"""Compiling a Relax module with TVM's own pipeline."""

from collections.abc import Mapping
from typing import Any

import tvm

from relay_onnx.backends.choices import Choice
from relay_onnx.codegen.artifact import TvmArtifact
from relay_onnx.dialects.modules import checked_params
from relay_onnx.errors import UnsupportedError
from relay_onnx.runtime import Model
from relay_onnx.signature import Signature
from relay_onnx.targets import parse_target, target_options

KERNELS = f"relax-tvm-{tvm.__version__}"
"""What tuning records would call them. Nothing tunes them."""

_DISABLED_PASSES = [
    # This gives one branch of an If the storage that only the other allocates, and the VM then crashes.
    "StaticPlanBlockMemory",
    # This fails on some products of open dims.
    "RewriteDataflowReshape",
]


def can_build(target: Any) -> bool:
    """For a GPU, TVM leaves source code that it compiles when the library is loaded."""
    return bool(target.kind.name == "llvm")


def is_set_up_for_tvm(_mod: Any, _target: Any) -> bool:
    """`lift` finds what a partitioner has left."""
    return False


def build(mod: Any, target: Any, params: Mapping[str, Any], _tuned: Mapping[str, Choice]) -> Model:
    target = parse_target(target)
    if not can_build(target):
        raise UnsupportedError("on Relax, TVM's own kernels are supported only on the CPU")
    weights = {name: tvm.runtime.tensor(array) for name, array in checked_params(mod, params).items()}
    try:
        with tvm.transform.PassContext(disabled_pass=_DISABLED_PASSES):
            executable = tvm.compile(tvm.relax.transform.BindParams("main", weights)(mod), target)
    except Exception as error:  # the type depends on the pass that fails
        raise UnsupportedError(f"TVM cannot compile this module: {str(error).strip().splitlines()[-1]}") from error
    return Model(TvmArtifact("relax", executable.mod, Signature.of(mod), target_options(target)))


def listing(_mod: Any, _target: Any, _tuned: Mapping[str, Choice], stage: str) -> str:
    raise UnsupportedError(f"on Relax, the stage {stage} is shown only for our own kernels")
