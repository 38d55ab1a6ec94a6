"""Relay's operators as the core's. Importing the modules fills the table."""

from relay_onnx.dialects.relay.readers import elementwise, layers, movement, reductions  # noqa: F401
from relay_onnx.dialects.relay.readers.table import READERS, dim_of

__all__ = ["READERS", "dim_of"]
