import itertools

import onnx
import pytest

from relay_onnx import ModelError, UnsupportedError
from tests.support.checking import cross_check, interpreter, oracle
from tests.support.graphs import graph, texts

_WRITTEN = r"""
    a|b*  (a|ab)(b|)+  a{2}  a{1,2}?b{1,}  a{,2}  a{  (?:)  (a*)*b  .  (?s).+  .é
    [^a]  []a]  [^]a]+  [a-]  [-a]  [a\-k]  [\w-.]+  [+--]  [[a]  [a-b-k]
    \d\D  \s  \S  \w+  \W  [^\W1]  [[:upper:][:digit:]]+  [[:^alpha:]]  \pL+  \p{Lu}  \PL  [\p{^L}a]  \p{Any}
    (?i)k  (?i)\W  (?i)[^k]  (?i)É  (?i)\p{Lu}  a(?i)k|a  (a(?i)k)k?  (?i:a)k  (?i)a(?-i)k  (?U)a+
    (?P<x>a)(?<y>b)  ^a$  a$\n  (?m)a$\n^  \Aa\z  a\b.  a\B.  \b*a  \B
    \x61\142  \x{1F642}  \n|\v|\0  \Q.]\E  \Qa\E+  \.\]
"""
PATTERNS = _WRITTEN.split()
ALPHABET = "abkAK\u212a1 \n\v\0-.]{é🙂É"
STRINGS = texts(
    "", "a{,2}", "aab", "akk", "aKk", "aKK", *ALPHABET, *map("".join, itertools.product(ALPHABET, repeat=2))
)


def matching(*patterns):
    model = graph("string[n] x", "")
    for number, pattern in enumerate(patterns):
        model.graph.node.append(onnx.helper.make_node("RegexFullMatch", ["x"], [f"y{number}"], pattern=pattern))
        model.graph.output.add(name=f"y{number}")
    return model


def test_full_match():
    cross_check(matching(r"(?i)\b[^\d ]k?|🙂*"), [STRINGS], [texts()])


def test_the_syntax_is_that_of_re2():
    model = matching(*PATTERNS)
    for pattern, got, want in zip(PATTERNS, interpreter(model)([STRINGS]), oracle(model, [STRINGS]), strict=True):
        assert STRINGS[got].tolist() == STRINGS[want].tolist(), pattern


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        (r"(a)\1", UnsupportedError, "backreference"),
        ("a(?=b)", UnsupportedError, "lookahead"),
        ("(?<!b)a", UnsupportedError, "lookbehind"),
        (r"\p{Greek}", UnsupportedError, "Greek"),
        (r"\C", UnsupportedError, "escape"),
        (r"(?u)\w", UnsupportedError, "flag 'u'"),
        ("[ab]*a[ab]{30}", UnsupportedError, "too large"),
        ("((a{1000}){1000}){1000}", UnsupportedError, "too large"),
        *(
            (pattern, ModelError, "not a regular")
            for pattern in ("(a", "a)", "[a", "[]", "*", "[b-a]", "a\\", "(" * 5000)
        ),
    ],
    ids=lambda item: item[:24] if isinstance(item, str) else "",
)
def test_patterns_that_are_refused(pattern, error, message):
    with pytest.raises(error, match=f"RegexFullMatch.*the pattern .*{message}"):
        interpreter(matching(pattern))
