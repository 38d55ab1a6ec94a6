import numpy as np
import pytest

import relay_onnx
from relay_onnx import InputError, ModelError
from tests.support.checking import assert_same, cross_check, interpreter, parse, runner
from tests.support.graphs import graph, ints, texts

TABLE = texts(["a", "", "straße"], ["日本語", "🙂", "with\0nul"])


def test_strings_move():
    nodes = """
        same = Identity(x)
        turned = Transpose(x)
        picked = Gather(labels, i)
        both = Concat<axis=1>(x, y)
        is_equal = Equal(x, y)
        is_label = Equal(x, label)
        chosen = Where(is_equal, label, x)
    """
    model = graph(
        "string[n, 3] x, string[n, 1] y, int64[k] i", nodes, 'string[3] labels = {"é", "", "no"}, string label = {"a"}'
    )
    cross_check(model, [TABLE, texts(["straße"], ["🙃"]), ints(2, 0, 1, -1)], [TABLE[:0], TABLE[:0, :1], ints()])
