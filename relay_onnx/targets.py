"""Targets as users give them, as the dict that either version of TVM accepts."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

import tvm

from relay_onnx.errors import InputError, UnsupportedError

_LIST_OPTIONS = {"keys", "libs", "mattr"}


def parse_target(target: Any) -> Any:
    """A `tvm.target.Target` from one, from a dict, or from a string such as `llvm -mcpu=x86-64-v3`."""
    options = _options(target)
    if options.get("kind") not in ("llvm", "cuda"):
        raise UnsupportedError(f"the target {target!r} is not supported; use llvm or cuda")
    if options["kind"] == "llvm" and not {"mcpu", "mtriple", "mattr"} & set(options):
        options["mcpu"] = str(tvm.target.codegen.llvm_get_system_cpu())
    try:
        return tvm.target.Target(options)
    except Exception as error:  # the type differs between versions of TVM
        raise InputError(f"the target {target!r} is not valid: {str(error).strip().splitlines()[-1]}") from None


def _options(target: Any) -> dict[str, Any]:
    if isinstance(target, tvm.target.Target):
        return dict(target.export())
    if isinstance(target, Mapping):
        return dict(target)
    try:
        if target.lstrip().startswith("{"):
            return dict(json.loads(target))
        kind, *flags = shlex.split(target)
    except (AttributeError, ValueError):
        raise InputError(f"{target!r} is not a target; try 'llvm' or 'cuda'") from None
    options: dict[str, Any] = {"kind": kind}
    for flag in flags:
        name, _, text = flag.lstrip("-").partition("=")
        options[name] = text.split(",") if name in _LIST_OPTIONS else int(text) if text.isdigit() else text or True
    return options
