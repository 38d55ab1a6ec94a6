"""Reading a pattern in RE2's syntax, by respelling it for the parser of Python's `re`."""

import importlib
import re
import sys
from collections.abc import Iterable
from typing import Any

from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.text import characters

_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

_SURROGATES = range(0xD800, 0xE000)
"""No text holds them, so they can stand for the named classes, which Python lacks or defines otherwise."""

_ESCAPE = r"\\(?:[pPx]\{[^}]*\}|[pP].|x[0-9a-fA-F]{2}|0[0-7]{0,2}|[1-7][0-7]{1,2}|.)"
_POSIX = r"\[:\^?[a-z]+:\]"
_MEMBER = rf"{_POSIX}|{_ESCAPE}|."
_TOKEN = re.compile(
    rf"""
    \\Q(?P<quoted>.*?)(?:\\E|\Z)
    | \[(?P<negation>\^|(?!\^))(?P<members>(?:\]|(?!\]))(?:{_POSIX}|\\.|(?!{_POSIX})[^]\\])*)\]
    | \(\?(?P<flags>[a-zA-Z-]*)(?P<scope>[:)])
    | (?P<group>\(\?P?<\w+>|\((?:\?(?:<?[=!]|>))?)
    | (?P<syntax>\{{\d+(?:,\d*)?\}}|[*+?.[])
    | (?P<assertion>[$^]|\\[AbBz])
    | {_ESCAPE}
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v", strict=True))


class Pattern:
    def __init__(self, text: str) -> None:
        self._named: dict[tuple[int, bool], int] = {}
        """The stand-in for each set, and whether it is negated."""
        try:
            self.tree: Iterable[tuple[Any, Any]] = _parser.parse(self._respelled(text))
        except (re.error, OverflowError, RecursionError, ValueError) as error:
            raise ModelError(f"it is not a regular expression: {getattr(error, 'msg', error)}") from None

    def set_of(self, name: str, argument: Any, flags: int) -> int:
        """What a leaf of the tree matches. Case is ignored before anything is negated."""

        def cased(members: int, is_negated: bool = False) -> int:
            members = characters.in_any_case(members) if flags & re.IGNORECASE else members
            return characters.ALL ^ members if is_negated else members

        match name:
            case "ANY":
                return characters.ALL if flags & re.DOTALL else characters.ALL ^ characters.NEWLINE
            case "RANGE":
                return cased(characters.between(*argument))
            case "LITERAL" if argument in _SURROGATES:
                return cased(*list(self._named)[argument - _SURROGATES.start])
            case "LITERAL":
                return cased(1 << argument)
            case "NOT_LITERAL":
                return characters.ALL ^ self.set_of("LITERAL", argument, flags)
        union = 0
        for code, member in argument:
            union |= 0 if code.name == "NEGATE" else self.set_of(code.name, member, flags)
        return characters.ALL ^ union if argument[0][0].name == "NEGATE" else union

    def _respelled(self, text: str) -> str:
        """Python takes flags only for a whole group, so a group is opened for them, and again in each alternative."""
        settings: list[list[str]] = [[]]
        pieces = []
        for token in _TOKEN.finditer(text):
            if token["quoted"] is not None:
                pieces.append(re.escape(token["quoted"]))
            elif token["members"]:
                pieces.append(f"[{token['negation']}{self._members(token['members'])}]")
            elif token["scope"]:
                if unknown := set(token["flags"]) - set("imsU-"):
                    raise UnsupportedError(f"RE2's syntax has no flag {min(unknown)!r}")
                pieces.append(f"(?{token['flags'].replace('U', '').rstrip('-')}:")  # greed changes no longest match
                if token["scope"] == ":":
                    settings.append([])
                else:
                    settings[-1].append(pieces[-1])
            elif token["group"]:
                pieces.append("(" if re.search(r"\w", token["group"]) else token["group"])
                settings.append([])
            elif token[0] == "|":
                pieces += [")" * len(settings[-1]), "|", *settings[-1]]
            elif token[0] == ")":
                if len(settings) == 1:
                    raise ValueError("unbalanced parenthesis")
                pieces.append(")" * (len(settings.pop()) + 1))
            elif token["assertion"]:
                pieces.append(f"(?:{token[0].replace('z', 'Z')})")
            else:
                pieces.append(token["syntax"] or _escaped(self._code_point(token[0])))
        return "".join(pieces) + ")" * len(settings[-1])

    def _members(self, text: str) -> str:
        """A hyphen makes a range only between two characters."""
        tokens = re.findall(_MEMBER, text, re.DOTALL)
        points = list(map(self._code_point, tokens))
        pieces = []
        while points:
            is_range = len(points) > 2 and tokens[-len(points) + 1] == "-"
            is_range = is_range and points[0] not in _SURROGATES and points[2] not in _SURROGATES
            pieces.append("-".join(map(_escaped, points[:3:2] if is_range else points[:1])))
            del points[: 3 if is_range else 1]
        return "".join(pieces)

    def _code_point(self, token: str) -> int:
        if len(token) == 1:
            if token == "\\":
                raise ValueError("it ends in a backslash")
            return ord(token)
        if token.startswith("[:"):
            if (name := token.strip("[:^]")) not in characters.POSIX_CLASSES:
                raise ValueError(f"there is no class {token}")
            return self._stand_in(characters.POSIX_CLASSES[name], "^" in token)
        letter = token[1]
        rest = token[2:].strip("{}")
        if letter in "dDsSwW":
            return self._stand_in(characters.PERL_CLASSES[letter.lower()], letter.isupper())
        if letter in "pP" and rest.lstrip("^"):
            return self._stand_in(characters.unicode_class(rest.lstrip("^")), (letter == "P") != ("^" in rest))
        if letter == "x" or letter == "0" or (letter.isdigit() and rest):
            point = int(rest, 16) if letter == "x" else int(token[1:], 8)
            return self._stand_in(0, False) if point in _SURROGATES else point
        if letter in "123456789":
            raise UnsupportedError(f"no automaton can match the backreference {token}")
        if letter.isalnum() and letter not in _CONTROLS:
            raise UnsupportedError(f"the escape {token} is not supported")
        return ord(_CONTROLS.get(letter, letter))

    def _stand_in(self, members: int, is_negated: bool) -> int:
        return _SURROGATES[self._named.setdefault((members, is_negated), len(self._named))]


def _escaped(code_point: int) -> str:
    return f"\\U{code_point:08x}"


def is_one_character(pattern: str) -> bool:
    """Whether it is plainly a character, or a class of them."""
    token = _TOKEN.match(pattern)
    return token is not None and token[0] == pattern and (token.lastgroup in (None, "members") and pattern not in "|)")


def quoted(text: str) -> str:
    """A pattern for just this text."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)
