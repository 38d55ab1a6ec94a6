import pytest

from relay_onnx import InputError
from relay_onnx.cli.shapes import parse_shapes

INPUTS, DIMS = ["x", "x:0", "11", "my mask", "a=b"], ["batch", "seq-len", "11"]
IMAGE = {"x": [1, 3, 224, 224]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x:1,3,224,224", IMAGE),
        ("x:[1,3,224,224]", IMAGE),
        ("x=1x3x224x224", IMAGE),
        ("x: (1, 3, 224, 224,) ", IMAGE),
        ("x=1\u00d73\u00d7224\u00d7224", IMAGE),
        ("x:0x3", {"x": [0, 3]}),
        ("x:5", {"x": [5]}),
        ("x:[]", {"x": []}),
        ("x:-1,?,3", {"x": [None, None, 3]}),
        ("x:[max_rows, None, 3]", {"x": ["max_rows", None, 3]}),
        ("x:0:1,3", {"x:0": [1, 3]}),
        ("a=b=2x2", {"a=b": [2, 2]}),
        ("batch=1", {"batch": 1}),
        ("batch:1,seq-len=128", {"batch": 1, "seq-len": 128}),
        ("11=4", {"11": 4}),
        ("x:1,2,11:3", {"x": [1, 2], "11": [3]}),
        ("x:[1,2] my mask:[3]; batch=4", {"x": [1, 2], "my mask": [3], "batch": 4}),
    ],
)
def test_what_people_type(text, expected):
    assert parse_shapes([text], INPUTS, DIMS) == expected


def test_an_only_input_needs_no_name():
    assert parse_shapes(["1,3,224,224"], ["x"], []) == IMAGE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y:1,3", "The inputs are 'x', .* open dims are 'batch'"),
        ("1,3", "write it like x:1,3,224,224 or batch=1"),
        ("", "cannot read"),
        ("x:1,,3", "cannot read"),
        ("x:1.5", "cannot read"),
        ("x:-2", "cannot read"),
        ("x:[1 3]", "'1 3' in .* is not a size"),
        ("batch=1,2", "takes one size"),
        ("x:1 x:2", "twice"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(InputError, match=message):
        parse_shapes([text], INPUTS, DIMS)
