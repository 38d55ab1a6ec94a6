import json
import warnings

import pytest

import relay_onnx
from relay_onnx import records as module
from relay_onnx.records import Record, Records, RecordScope

SCOPE = RecordScope("relax-1", "x86_64 znver3 avx2")
WIDE, TALL = {"tile": "4x3"}, {"tile": "6x2", "threads": False}

# As the first release wrote it. Every later one must read it.
FORMAT_1 = "".join(
    '{"format": 1, "kernels": "relax-1", "target": "x86_64 znver3 avx2", "kernel": "k", ' + rest + "}\n"
    for rest in [
        *['"choice": {"tile": "4x3"}, "speedup": 1.25'] * 3,
        *['"choice": {"tile": "3x4"}, "speedup": 2'] * 3,
        '"choice": {"tile": "3x4"}, "rejected": "an output is off by 1.0e+00"',
    ]
)


def written(path, *records, scope=SCOPE):
    Records(scope).append(path, records)
    return path


def thrice(kernel, choice, speedup=1.5):
    return [Record(kernel, choice, speedup)] * 3


def chosen(*paths):
    return Records(SCOPE).read(paths).chosen()


@pytest.mark.parametrize(
    ("speedups", "is_used"),
    [([1.1] * 3, True), ([1.1, 0.9, 1.1], True), ([9, 9], False), ([9, 1, 1], False), ([1.01] * 9, False)],
)
def test_a_choice_is_used_once_it_has_been_clearly_faster_again_and_again(tmp_path, speedups, is_used):
    path = written(tmp_path / "r", *(Record("k", WIDE, speedup) for speedup in speedups))
    assert chosen(path) == ({"k": WIDE} if is_used else {})


def test_files_merge_in_any_order_and_a_rejection_anywhere_holds(tmp_path):
    a = written(tmp_path / "a", *thrice("k", WIDE), *thrice("l", WIDE, 2), Record("m", TALL, 1.2))
    b = written(tmp_path / "b", *thrice("k", TALL, 1.6), Record("l", WIDE, rejected="wrong"), *thrice("m", TALL)[:2])
    (tmp_path / "joined").write_bytes(b.read_bytes() + a.read_bytes())
    assert chosen(a, b) == chosen(b, a) == chosen(tmp_path / "joined") == {"k": TALL, "m": TALL}


SAVED_AS = {
    "as written": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank lines, no last newline": lambda text: ("\n " + text.replace("\n", " \n\n")).rstrip().encode(),
    "joined, with marks": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines()),
    "keys sorted": lambda text: "\n".join(
        json.dumps(json.loads(line), sort_keys=True, separators=",:") for line in text.splitlines()
    ).encode(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_format_1_is_read_and_added_to_however_it_was_saved(tmp_path, save):
    (path := tmp_path / "r").write_bytes(save(FORMAT_1))
    assert chosen(path) == {"k": WIDE}
    assert chosen(written(path, *thrice("l", TALL))) == {"k": WIDE, "l": TALL}


def test_a_torn_line_loses_only_itself(tmp_path):
    whole = written(tmp_path / "whole", *thrice("k", WIDE), Record("k", WIDE, rejected="torn")).read_bytes()
    other = written(tmp_path / "other", *thrice("l", TALL)).read_bytes()
    last = whole.rindex(b'{"format"')
    for end in range(last + 1, len(whole) - 1):
        (appended := tmp_path / "appended").write_bytes(whole[:end])
        (joined := tmp_path / "joined").write_bytes(whole[:end] + other)
        (alone := tmp_path / "alone").write_bytes(whole[last:end])
        for path in (written(appended, *thrice("l", TALL)), joined):
            with pytest.warns(match="ignoring 1 tuning record that is damaged"):
                assert chosen(path) == {"k": WIDE, "l": TALL}
        with pytest.warns(match="damaged"):
            assert chosen(alone) == {}


@pytest.mark.parametrize(
    "other", [RecordScope("relax-0", SCOPE.target), RecordScope(SCOPE.kernels, "aarch64 generic asimd")]
)
def test_records_for_another_cpu_or_other_kernels_are_ignored_with_one_warning(tmp_path, other):
    path = written(written(tmp_path / "r", *thrice("k", WIDE, 9), scope=other), *thrice("k", TALL))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert chosen(path) == {"k": TALL}
    assert [str(warning.message) for warning in caught] == [
        f"{path}: ignoring 3 tuning records that are for {other}, not for {SCOPE}"
    ]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"format": 1', '"format": 2', "in the format 2"),
        ("1.25", "NaN", "damaged"),
        ("1.25", '"fast"', "damaged"),
        ('{"tile": "4x3"}', "7", "damaged"),
    ],
)
def test_records_that_cannot_be_understood_are_ignored_with_a_warning(tmp_path, old, new, reason):
    (path := tmp_path / "r").write_text(FORMAT_1.replace(old, new))
    with pytest.warns(match=reason):
        assert chosen(path) == {}


def test_what_is_no_file_of_records_is_refused(tmp_path, monkeypatch):
    (tmp_path / "model").write_bytes(b"\x08\x07\x12\x07pytorch\xff")
    (tmp_path / "autotvm").write_text('{"input": ["llvm", "dense_pack.x86"], "version": 0.2}\n')
    (tmp_path / "large").write_text(FORMAT_1 * 2)
    monkeypatch.setattr(module, "MAX_BYTES", len(FORMAT_1))
    reasons = {
        "model": "does not hold",
        "autotvm": "does not hold",
        "large": "larger than",
        "none": "No such",
        "": "Is a",
    }
    for name, reason in reasons.items():
        with pytest.raises(relay_onnx.InputError, match=reason):
            chosen(tmp_path / name)
    with pytest.raises(relay_onnx.InputError, match="as paths"):
        Records(SCOPE).read(7)
