import itertools

import onnx
import pytest

from relay_onnx import ModelError, UnsupportedError
from tests.support.checking import cross_check, interpreter, oracle
from tests.support.graphs import graph, texts

PATTERNS = [r"a|b*", r"(a|ab)(b|)+", r"a{2}", r"a{1,2}?b{1,}", r"a{,2}", r"a{", r"(?:)", r"(a*)*b", r".", r"(?s).+", r".é", r"[^a]", r"[]a]", r"[^]a]+", r"[a-]", r"[-a]", r"[a\-k]", r"[\w-.]+", r"[+--]", r"[[a]", r"[a-b-k]", r"\d\D", r"\s", r"\S", r"\w+", r"\W", r"[^\W1]", r"[[:upper:][:digit:]]+", r"[[:^alpha:]]", r"\pL+", r"\p{Lu}", r"\PL", r"[\p{^L}a]", r"\p{Any}", r"(?i)k", r"(?i)\W", r"(?i)[^k]", r"(?i)É", r"(?i)\p{Lu}", r"a(?i)k|a", r"(a(?i)k)k?", r"(?i:a)k", r"(?i)a(?-i)k", r"(?U)a+", r"(?P<x>a)(?<y>b)", r"^a$", r"a$\n", r"(?m)a$\n^", r"\Aa\z", r"a\b.", r"a\B.", r"\b*a", r"\B", r"\x61\142", r"\x{1F642}", r"\n|\v|\0", r"\Q.]\E", r"\Qa\E+", r"\.\]"]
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
