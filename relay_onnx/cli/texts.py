"""Strings and maps that are written out on the command line, or in a .txt or .json file."""

import ast
import codecs
import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from relay_onnx.elements import STRING
from relay_onnx.errors import InputError
from relay_onnx.signature import Port

SUFFIXES = (".txt", ".json")


@dataclass(frozen=True)
class Text:
    """A string, nested lists of them, or a dict. Only its input gives it a rank."""

    content: Any
    is_from_file: bool = False

    @staticmethod
    def parse(text: str) -> "Text":
        """A list or a dict as JSON or Python writes it. Anything else is one string."""
        if text.lstrip().startswith(("[", "{")):
            for read in (json.loads, ast.literal_eval):
                with contextlib.suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                    if isinstance(content := read(text), list | dict):
                        return Text(content)
        return Text(text)

    @staticmethod
    def read(path: Path) -> "Text":
        data = path.read_bytes()
        try:
            text = data.decode("utf-16" if data.startswith((codecs.BOM_LE, codecs.BOM_BE)) else "utf-8-sig")
            if path.suffix.lower() == ".json":
                return Text(json.loads(text), is_from_file=True)
        except UnicodeDecodeError as error:
            raise InputError(f"it is not valid {error.encoding.upper()} at byte {error.start}") from None
        except (RecursionError, ValueError) as error:
            raise InputError(f"it is not JSON: {error}") from None
        lines = re.split(r"\r\n|\r|\n", text)
        return Text(lines if lines[-1] else lines[:-1], is_from_file=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return np.array(self.content, STRING).shape

    def as_input(self, port: Port) -> Any:
        """Strings gain leading dims of 1, except that a list becomes a column where the input is one."""
        if port.key_dtype == "int64" and isinstance(self.content, dict):
            try:
                return {int(key): value for key, value in self.content.items()}
            except (TypeError, ValueError):
                raise InputError(f"the keys of the input {port.name!r} must be integers") from None
        if port.is_plain and any(isinstance(item, str) for item in np.array(self.content, STRING).flat):
            raise InputError(f"the input {port.name!r} takes numbers, not text; pass a .npy, .npz, .pb or .json file")
        if port.kind != "tensor" or port.dtype != "string":
            return self.content
        if isinstance(self.content, dict):
            raise InputError(f"the input {port.name!r} must be strings, but is a dict")
        texts = np.array(self.content, STRING)
        return texts[:, None] if texts.ndim == 1 and port.shape[1:] == (1,) else np.array(texts, ndmin=len(port.shape))
