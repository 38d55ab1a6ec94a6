import itertools

import numpy as np
import pytest

from relay_onnx import ModelError, UnsupportedError
from tests.support.checking import assert_same, cross_check, interpreter, oracle
from tests.support.graphs import graph, ints, texts

TABLE = texts(["a", "", "straße"], ["日本語", "🙂", "with\0nul"])
SENTENCES = texts("Ein  Straßen-Café, bitte!", "", " a ", "x,,y;z ,", "日本語 の 🙂text", ",", "no_gaps")


def agrees(model, *datasets):
    run = interpreter(model)
    for inputs in datasets:
        assert_same(run(inputs), oracle(model, inputs))


def test_strings_move_compare_and_join():
    model = graph(
        "string[n, 3] x, string[n, 1] y, int64[k] i",
        """
        same = Identity(x)
        picked = Gather(labels, i)
        both = Concat<axis=1>(x, y)
        is_equal = Equal(x, y)
        _chosen = Where(is_equal, label, x)
        joined = StringConcat(_chosen, y)
        """,
        'string[3] labels = {"é", "", "no"}, string label = {"a"}',
    )
    cross_check(model, [TABLE, texts(["straße"], ["🙃"]), ints(2, 0, 1, -1)], [TABLE[:0], TABLE[:0, :1], ints()])


def test_every_way_of_moving_strings():
    model = graph(
        "string[n, 3] x, bool[2] keep",
        """
        turned = Transpose(x)
        flat = Flatten<axis=0>(x)
        tiled = Tile(x, twice)
        _row = Slice(x, zero, one)
        spread = Expand(_row, shape)
        left, right = Split<axis=1, num_outputs=2>(x)
        kept = Compress<axis=0>(x, keep)
        elements = GatherElements(x, rows)
        changed = ScatterElements(x, rows, words)
        sizes = Shape(x)
        _many = Concat<axis=0>(x, words, x)
        distinct, first, inverse, counts = Unique(_many)
        """,
        """int64[2] twice = {2, 2}, int64[1] zero = {0}, int64[1] one = {1}, int64[2] shape = {4, 3},
        int64[1, 3] rows = {1, 0, 1}, string[1, 3] words = {"straßenbahn", "straßenbahnen", "straßenbahm"}""",
    )
    agrees(model, [TABLE, np.array([False, True])])


def test_strings_are_padded_with_empty_ones():
    model = graph("string[n] x", "y = Pad(x, pads)", "int64[2] pads = {1, 2}")
    assert_same(interpreter(model)([texts("a")]), [texts("", "a", "", "")])


def test_strings_cross_branches_loops_and_sequences():
    model = graph(
        "string[n] x, bool flag, seq(string[m]) given",
        """
        chosen = If(flag) <then_branch = a () => (string[n] t) { t = StringConcat(x, x) },
                           else_branch = b () => (string[1] e) { e = Identity(seed) }>
        total, steps = Scan(start, x) <num_scan_inputs = 1, body = c (string sum, string item) => (string s, string r) {
            s = StringConcat(sum, item)
            r = StringConcat(item, s) }>
        longer = SequenceInsert(given, x)
        """,
        'string[1] seed = {"none"}, string start = {">"}',
    )
    datasets = [SENTENCES, np.array(True), [TABLE[0], TABLE[1, :1]]], [TABLE[1], np.array(False), []]

    def answer(x, flag, given):
        sums = list(itertools.accumulate(x, initial=">"))
        return [x + x if flag else texts("none"), np.array(sums[-1], object), x + texts(*sums[1:]), [*given, x]]

    cross_check(model, *datasets, expected=[answer(*inputs) for inputs in datasets])


def test_arithmetic_on_strings_is_an_error():
    for node in ("Add(x, x)", "ReduceMax(x)", "Softmax(x)", "MatMul(x, x)"):
        with pytest.raises(ModelError, match="string"):
            interpreter(graph("string[2, 2] x", f"y = {node}"))


def test_split():
    model = graph(
        "string[n] x",
        """
        words, word_count = StringSplit<maxsplit=1>(x)
        fields, field_count = StringSplit<delimiter=",">(x)
        """,
    )
    cross_check(model, [SENTENCES], [texts("", " ")])


def test_split_at_longer_delimiters_and_with_limits():
    settings = ['delimiter="aa"', 'delimiter="a", maxsplit=2', 'delimiter="é.", maxsplit=0', "maxsplit=0", "maxsplit=9"]
    nodes = "\n".join(f"y{n}, z{n} = StringSplit<{setting}>(x)" for n, setting in enumerate(settings))
    agrees(graph("string[n, 2] x", nodes), [texts(["aaa", "baab"], [" é.a é. ", "éxaaaa"])])


def test_split_knows_all_white_space_as_the_specification_says():
    """onnxruntime splits only at spaces."""
    text = "a" + "a".join(character for character in map(chr, range(0x3001)) if character.isspace()) + "\u200b"
    assert interpreter(graph("string x", "y, z = StringSplit(x)"))([np.array(text)])[0].tolist() == text.split()


def tokenizers(*settings, shape="n"):
    nodes = (f'y{n} = com.microsoft.Tokenizer<pad_value="#", {setting}>(x)' for n, setting in enumerate(settings))
    return graph(f"string[{shape}] x", "\n".join(nodes), com_microsoft=1)


def test_tokenizer():
    model = tokenizers(r'mark=1, mincharnum=2, tokenexp="\\b[a-z]+|\\pL"', 'mark=0, mincharnum=1, separators=["[ ,]"]')
    cross_check(model, [SENTENCES], [texts("", ",")])


def test_other_tokenizers():
    model = tokenizers(
        'mark=1, mincharnum=1, tokenexp="."',
        'mark=0, mincharnum=1, separators=[""]',
        'mark=0, mincharnum=1, tokenexp="a|a.|e*"',
        'mark=1, mincharnum=2, separators=["-", ", ?", " ", "^x"]',
        shape="n, 1",
    )
    agrees(model, [texts(["é-bee, xy"], [""], ["xab\na🙂"])])
    with pytest.raises(UnsupportedError, match=r"the separator ' \*' can match an empty string"):
        interpreter(tokenizers('mark=0, mincharnum=1, separators=[" *"]'))


def normalizers(*settings, shape="n", locale="C.UTF-8"):
    nodes = (f'y{n} = StringNormalizer<locale="{locale}", {setting}>(x)' for n, setting in enumerate(settings))
    return graph(f"string[{shape}] x", "\n".join(nodes))


def test_normalizer():
    """The answers are stated, since onnxruntime needs the system to have the locale."""
    model = normalizers('case_change_action="LOWER", stopwords=["THE", "Été"]')
    datasets = [texts("The", "İẞȺЖ 𐐀", "", "éTÉ", "A b")], [texts("the", "Q[@Z", "")], [texts("tHe")]
    expected = [texts("ißⱥж 𐐨", "", "a b")], [texts("q[@z", "")], [texts("")]
    cross_check(model, *datasets, expected=expected)


@pytest.mark.parametrize(("locale", "expected"), [("en_US", "IÀßǄᾼI"), ("C", "Iàßǅᾳ\u0131"), ("tr_TR.UTF-8", "İÀßǄᾼI")])
def test_case_follows_the_locale(locale, expected):
    model = normalizers('case_change_action="UPPER", is_case_sensitive=1, stopwords=["a"]', shape="1, n", locale=locale)
    assert_same(interpreter(model)([texts(["a", "iàßǅᾳ\u0131", "A"])]), [texts([expected, "A"])])
