"""Tensors that are written out on the command line, such as `16000`, `true` or `[0.5, 1e-3]`."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from relay_onnx.elements import Array
from relay_onnx.runtime.inputs import from_numbers

_TRUTHS = {"true": True, "false": False}


@dataclass(frozen=True)
class Numbers:
    """Numbers, which have no dtype until their input gives them one."""

    numbers: Any

    @staticmethod
    def parse(text: str) -> "Numbers | None":
        if "," in text and not text.lstrip().startswith("["):
            text = f"[{text}]"
        try:
            return Numbers(json.loads(re.sub(r"[^\[\],\s]+", lambda word: json.dumps(_number(word[0])), text)))
        except (RecursionError, ValueError):
            return None

    @property
    def shape(self) -> tuple[int, ...]:
        return np.array(self.numbers, object).shape

    def as_input(self, name: str, dtype: Any, rank: int) -> Array:
        """It gains leading dims of 1, since exporters often declare a flag or a length as `[1]`."""
        return np.array(from_numbers(self.numbers, np.dtype(dtype), name), ndmin=rank)


def _number(word: str) -> int | float:
    if word.lower() in _TRUTHS:
        return _TRUTHS[word.lower()]
    return int(word) if word.lstrip("+-").isdecimal() else float(word)
