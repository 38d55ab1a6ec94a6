"""--shape, as people type it and as tvmc and trtexec take it."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from relay_onnx.errors import InputError

_SIZE = r"(?:-1|[0-9]+|\?)"
_BETWEEN_SIZES = r"\s*[,xX\u00d7*]\s*"
_BARE = rf"{_SIZE}(?:{_BETWEEN_SIZES}{_SIZE})*"
_SIZES = rf"\[[^\]]*\]|\([^)]*\)|{_BARE}"


def parse_shapes(texts: Iterable[str], inputs: Collection[str], dims: Collection[str]) -> dict[str, Any]:
    """The `shape` argument of `from_onnx`. Any character may be part of a name, so this looks for the known names."""
    names = "|".join(map(re.escape, sorted({*inputs, *dims}, key=len, reverse=True))) or "(?!)"
    entry = re.compile(rf"[\s,;]*({names})\s*([:=])\s*({_SIZES})(?=[\s,;]*\Z|[\s,;]+(?:{names})\s*[:=])")
    shapes: dict[str, Any] = {}
    for text in texts:
        if len(inputs) == 1 and re.fullmatch(_SIZES, text.strip()):
            text = f"{min(inputs)}:{text}"
        position = 0
        while text[position:].strip(" \t\n,;") or position == 0:
            match = entry.match(text, position)
            if match is None:
                raise InputError(_advice(text, inputs, dims))
            name, sign, sizes = match.groups()
            is_dim = name in dims and sizes.isdigit() and (sign == "=" or name not in inputs)
            if not is_dim and name not in inputs:
                raise InputError(f"--shape {text}: {name!r} is a dim, so it takes one size, as in {name}=1")
            value = int(sizes) if is_dim else _sizes(sizes)
            if shapes.setdefault(name, value) != value:
                raise InputError(f"--shape gives {name!r} twice, as {shapes[name]} and as {value}")
            position = match.end()
    return shapes


def _sizes(text: str) -> list[int | str | None]:
    """Within brackets a size may also be a name, which leaves the dim open."""
    inner = text[1:-1].strip().removesuffix(",") if text[0] in "[(" else text
    words = re.split(_BETWEEN_SIZES if re.fullmatch(_BARE, inner) else r"\s*,\s*", inner) if inner else []
    for word in words:
        if not re.fullmatch(rf"{_SIZE}|[^\W\d].*", word):
            raise InputError(f"--shape: {word!r} in {text} is not a size, a name, or ? for an open dim")
    return [None if word in ("?", "-1", "None") else int(word) if word.isdecimal() else word for word in words]


def _advice(text: str, inputs: Collection[str], dims: Collection[str]) -> str:
    forms = [f"{name}:1,3,224,224" for name in list(inputs)[:1]] + [f"{name}=1" for name in list(dims)[:1]]
    return (
        f"cannot read --shape {text!r}; write it like {' or '.join(forms) or 'x:1,3'}. "
        f"The inputs are {', '.join(map(repr, inputs)) or 'none'}, "
        f"and the open dims are {', '.join(map(repr, dims)) or 'none'}"
    )
