"""What building a module takes on either dialect."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relay_onnx.core import dtypes
from relay_onnx.core.dtypes import Array
from relay_onnx.errors import InputError, UnsupportedError
from relay_onnx.signature import Signature

MAX_CALL_DEPTH = 100


class NeedsTvm(UnsupportedError):
    """The module holds something that cannot be lifted to the core."""

    def __init__(self, name: str) -> None:
        super().__init__(f"a pass has added {name}, which needs TVM's runtime")


def checked_params(mod: Any, params: Mapping[str, Any]) -> dict[str, Array]:
    """The weights by the names of the main function's parameters. A pass may have bound some already."""
    wanted = {port.name: port for port in Signature.of(mod).params}
    names = (getattr(variable, "name", None) or variable.name_hint for variable in mod["main"].params)
    unbound = [name for name in names if name in wanted]
    if unknown := set(params) - set(wanted):
        raise InputError(f"`params` names {min(unknown)!r}, which is not a param of the module")
    if missing := set(unbound) - set(params):
        raise InputError(f"the param {min(missing)!r} is missing; pass the params that from_onnx returned")
    arrays = {}
    for name in unbound:
        array = np.asarray(params[name].numpy() if hasattr(params[name], "numpy") else params[name])
        stored = dtypes.storage(np.dtype(wanted[name].dtype))
        if array.shape != wanted[name].shape or dtypes.storage(array.dtype) != stored:
            expected, given = (f"{item.dtype}{list(item.shape)}" for item in (wanted[name], array))
            raise InputError(f"the param {name!r} must be {expected}, not {given}")
        arrays[name] = array.view(stored)
    return arrays
