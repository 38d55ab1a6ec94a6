"""Checks as Relax's `assert_op`, and back. It formats its text as Python does, but only if it has arguments."""

import string
from typing import Any

import tvm
from tvm import relax

from relay_onnx.core import ops
from relay_onnx.dialects.relax.sizes import SizeReader, SizeWriter


def write(ok: Any, message: ops.Message, size: SizeWriter) -> Any:
    sizes = [size(piece) for piece in message if not isinstance(piece, str)]
    if not sizes:
        return relax.op.assert_op(ok, format="".join(map(str, message)))
    pieces = (piece.replace("{", "{{").replace("}", "}}") if isinstance(piece, str) else "{}" for piece in message)
    return relax.op.assert_op(ok, sizes, "".join(pieces))


def read_message(call: Any, size: SizeReader) -> ops.Message:
    """A pass may have added an assertion that prints tensors. Those are left out."""
    text = str(call.args[1].value)
    arguments = list(call.args[2:])
    if not arguments or not all(isinstance(argument.ty, tvm.ir.PrimType) for argument in arguments):
        return (text,)
    wording: list[ops.Wording] = []
    for literal, field, *_ in string.Formatter().parse(text):
        wording += [literal] if field is None else [literal, size(arguments.pop(0))]
    return ops.message_of(*wording)
