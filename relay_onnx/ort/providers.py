"""Execution providers, which are our targets."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

from relay_onnx.errors import ToolchainError
from relay_onnx.ort import errors
from relay_onnx.runtime import gpu

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, dict[Any, Any]]]


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CPU] if _why_no_cuda() else [CUDA, CPU]


def get_device() -> str:
    return "CPU" if _why_no_cuda() else "GPU"


@functools.cache
def _why_no_cuda() -> str | None:
    from relay_onnx.backends.cuda import nvcc

    try:
        gpu.require()
        nvcc.find()
    except ToolchainError as error:
        return str(error)
    return None


def choose_providers(
    providers: Providers | None, options: Sequence[dict[Any, Any]] | None
) -> dict[str, dict[str, str]]:
    """With their options. The first runs the whole model, and the CPU is always among them."""
    chosen: dict[str, dict[str, str]] = {}
    for name, settings in _paired(providers or [], options):
        obstacle = None if name == CPU else _why_no_cuda() if name == CUDA else f"relay_onnx has {CPU} and {CUDA}"
        if obstacle:
            warnings.warn(f"the provider {name!r} is not available, and is passed over: {obstacle}", stacklevel=3)
        elif name == CUDA:
            chosen.setdefault(name, {"device_id": "0"} | {str(key): str(value) for key, value in settings.items()})
        else:
            chosen.setdefault(name, {})
    if CUDA in chosen and chosen[CUDA]["device_id"] != "0":
        raise errors.lacking("a device_id other than 0", "choose the GPU with CUDA_VISIBLE_DEVICES")
    return chosen | {CPU: {}}


def _paired(providers: Providers, options: Sequence[dict[Any, Any]] | None) -> list[Any]:
    providers = [providers] if isinstance(providers, str) else providers
    if providers and options is not None:
        if len(options) != len(providers):
            raise ValueError(f"there are {len(providers)} providers, but {len(options)} dicts in provider_options")
        pairs: list[Any] = list(zip(providers, options, strict=True))
    else:
        pairs = [(provider, {}) if isinstance(provider, str) else provider for provider in providers]
    for pair in pairs:
        match pair:
            case (str(), dict() | None):
                continue
        raise ValueError(f"a provider is a name, or a name and a dict of options, not {pair!r}")
    return [(name, settings or {}) for name, settings in pairs]
