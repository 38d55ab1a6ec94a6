"""Every failure that a user can cause."""


class Error(Exception):
    """Base class of all errors that relay_onnx raises."""


class ModelError(Error):
    """The model is unreadable, or breaks the ONNX specification."""


class UnsupportedError(Error):
    """The model is valid, but holds something that cannot be compiled."""


class InputError(Error):
    """An argument, or a tensor given to a compiled model, is wrong."""


class LibraryError(Error):
    """A compiled library cannot be written or loaded."""


class ToolchainError(Error):
    """A compiler, linker or driver is missing or has failed."""
