"""onnxruntime's exceptions. Each is also the error of ours that means the same."""

from relay_onnx.errors import Error, InputError, ModelError, UnsupportedError

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class Fail(Error):
    """A run was told to stop."""


class InvalidArgument(InputError):
    """A feed, a name or an option is wrong."""


class NoSuchFile(ModelError):
    """The model's file cannot be read."""


class InvalidProtobuf(ModelError):
    """The data is not an ONNX model."""


class InvalidGraph(ModelError):
    """The model breaks the specification, or lacks its external data."""


class NotImplemented(UnsupportedError):
    """The model or the call needs something that relay_onnx lacks."""


def _never_raised(name: str) -> type[Error]:
    return type(name, (Error,), {"__doc__": "Programs catch this, and nothing here raises it.", "__module__": __name__})


EPFail = _never_raised("EPFail")
EngineError = _never_raised("EngineError")
ModelLoaded = _never_raised("ModelLoaded")
NoModel = _never_raised("NoModel")
NotFound = _never_raised("NotFound")
RuntimeException = _never_raised("RuntimeException")

_COUNTERPARTS = {InputError: InvalidArgument, ModelError: InvalidGraph, UnsupportedError: NotImplemented}


def translated(error: Error) -> Error:
    for ours, theirs in _COUNTERPARTS.items():
        if isinstance(error, ours) and type(error).__module__ != __name__:
            return theirs(*error.args).with_traceback(error.__traceback__)
    return error


def lacking(what: str, advice: str = "") -> NotImplemented:
    return NotImplemented(f"relay_onnx.ort does not support {what}" + (f"; {advice}" if advice else ""))
