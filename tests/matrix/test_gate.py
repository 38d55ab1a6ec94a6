import json
from dataclasses import replace

import pytest

from tests.matrix import render
from tests.matrix.gate import complaints
from tests.matrix.results import Log, Result, operators_in, read
from tests.matrix.table import summarise, with_hardware_results
from tests.support.checking import parse

OPERATORS = {"Add": "converter", "Mish": "function body", "ImageDecoder": None}


def own(operator, outcome="pass", column="relax/llvm", reason=""):
    return Result(column, "own", f"test_{operator}", operator.split(), outcome, "onnxruntime", reason)


def node(name, outcome="pass", operator="Add"):
    return Result("relax/llvm", "node", name, [operator], outcome, "official", "why")


RELAX = [own("Add"), own("Mish")]
RELAY = [own("Add", column="relay/llvm"), own("Mish", "refused", "relay/llvm", "no | softplus")]
OFFICIAL = [node("a"), node("b", "frozen"), node("c", "refused")]
PUBLISHED = json.loads(render.as_json(summarise(RELAX + RELAY + OFFICIAL, OPERATORS)))


@pytest.mark.parametrize("results", [RELAX + RELAY + OFFICIAL, RELAX, RELAY, [*RELAX, node("a"), node("b"), node("c")]])
def test_the_gate_judges_only_what_ran(results):
    assert complaints(results, OPERATORS, PUBLISHED) == []


@pytest.mark.parametrize(
    ("results", "complaint"),
    [
        ([], "there are no results"),
        ([own("Mish"), *OFFICIAL], "Add has a converter, but no cross-check on relax/llvm"),
        ([own("Add")], "Mish has a function body, but no cross-check on relax/llvm"),
        ([own("Mish"), own("Add", "refused"), *OFFICIAL], "Add has a converter, but no cross-check on relax/llvm"),
        ([*RELAX, RELAY[0]], "Mish has a function body, but no cross-check on relay/llvm"),
        ([own("Add", "refused", "relay/llvm", "gone"), RELAY[1]], "Add no longer passes any own case on relay/llvm"),
        ([*RELAX, own("Add", "wrong", reason="1 != 2")], "test_Add on relax/llvm: wrong: 1 != 2"),
        ([*OFFICIAL, node("d", "crash")], "d on relax/llvm: crash"),
        ([node("a"), node("b", "refused")], "1 official node cases pass on relax/llvm, down from 2"),
        ([node("a", "frozen"), node("b", "frozen")], "0 official node cases pass without frozen operands"),
    ],
)
def test_the_gate_complains(results, complaint):
    assert complaint in "\n".join(complaints(results, OPERATORS, PUBLISHED))


def test_a_replay_and_no_official_cases_hold_against_a_full_matrix():
    baseline = [replace(result, column="relay/baseline") for result in RELAY]
    official = [replace(result, column=column) for result in OFFICIAL for column in ("relay/llvm", "relay/baseline")]
    published = json.loads(render.as_json(summarise(RELAX + RELAY + baseline + official, OPERATORS)))
    assert complaints([*RELAY, baseline[0]], OPERATORS, published) == []
    (complaint,) = complaints([*RELAY, own("Mish", column="relay/baseline")], OPERATORS, published)
    assert complaint.startswith("Add no longer passes any own case on relay/baseline")


def test_the_page_has_every_row_and_column():
    page = render.markdown(PUBLISHED).splitlines()
    assert "| Relax, llvm | node | 3 | 1 | 1 | 1 | 0 | 0 | 0 |" in page
    assert f"| Add | 2S 1O* |{' not run |' * 6} 1O |{' not run |' * 7}" in page
    assert f"| Mish | 1O |{' not run |' * 6} refused |{' not run |' * 7}" in page
    assert f"| ImageDecoder |{' not run |' * 15}" in page
    assert "| Mish | Relay, llvm | no &#124; softplus |" in page


def test_a_result_in_a_new_column_adds_it():
    matrix = summarise([own("Add", column="relax/emulated")], OPERATORS)
    assert matrix["operators"]["Add"]["relax/emulated"]["status"] == "pass"
    assert "| relax/emulated |" in render.markdown(matrix)


@pytest.mark.parametrize(
    ("results", "blamed"),
    [
        ([own("Add Mish", "refused", reason="node 'y' (Add, opset 14): no")], ["Add"]),
        ([own("Add Mish", "refused", reason="no"), own("Add")], ["Mish"]),
    ],
)
def test_a_refusal_falls_on_the_operator_at_fault(results, blamed):
    rows = summarise(results, OPERATORS)["operators"]
    assert [name for name, row in rows.items() if "reason" in row["relax/llvm"]] == blamed


def test_runs_merge_and_the_latest_wins(tmp_path):
    for run in ([node("a", "wrong"), node("b"), own("Add", "wrong")], [node("a")], [own("Add"), own("Add")]):
        log = Log(tmp_path)
        for result in run:
            log.add(result)
    assert read(tmp_path) == [node("a"), node("b"), own("Add"), own("Add")]


def test_only_operators_that_reach_an_output_count():
    text = """
        g (bool c, float x) => (float y) {
            unused = Sin(x)
            y = If<then_branch = t () => (float a) { a = Neg(x) }, else_branch = e () => (float b) { b = my.F(x) }>(c)
        }
        <domain: "my", opset_import: ["": 21]> F (x) => (y) { y = other.Abs(x) }"""
    assert operators_in(parse(text, my=1)) == ["If", "Neg", "other.Abs"]


def test_results_from_a_gpu_stay_until_there_are_new_ones():
    old, new = (summarise([replace(own(name, column="relax/cuda"), gpu=name)], OPERATORS) for name in ("Add", "Mish"))
    kept = with_hardware_results(summarise(RELAX, OPERATORS), old)
    assert (kept["gpus"], kept["operators"]["Add"]["relax/cuda"]["status"]) == (["Add"], "pass")
    assert kept["operators"]["Mish"]["relax/llvm"]["status"] == "pass"
    assert with_hardware_results(new, old) == new
