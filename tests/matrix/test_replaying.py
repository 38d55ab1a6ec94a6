from tests.matrix.official import run_cases
from tests.matrix.replaying import cheapest, replay
from tests.matrix.results import column_of, operators_in
from tests.support.checking import random
from tests.support.graphs import graph
from tests.support.recording import CrossCheck

X = random(3)


def check(name, inputs, nodes, outputs=(X,)):
    model = graph(inputs, nodes)
    return CrossCheck(name, model.SerializeToString(), operators_in(model), {}, [([X], outputs)], "specification", 0, 0)


def test_every_operator_is_covered_by_the_cheaper_models_that_compute_something():
    checks = [
        check("open", "float[n] x", "a = Neg(x) b = Abs(x)"),
        check("static", "float[3] x", "first = Neg(x) second = Abs(x)"),
        check("needless", "float[3] x", "a = Neg(x)"),
        check("empty", "float[0] x", "a = Sin(x)", [X[:0]]),
        check("only", "float[n] x", "a = Sin(x)"),
    ]
    assert [chosen.name for chosen in cheapest(checks)] == ["static", "only"]


def test_a_replay_is_judged_in_the_column_of_its_target():
    checks = [check("pass", "float[3] x", "y = Neg(x)", [-X]), check("wrong", "float[3] x", "y = Neg(x)", [X])]
    results = run_cases(checks, "baseline", workers=1, timeout=300, judge=replay)
    assert sorted((r.column, r.suite, r.outcome, r.case, r.oracle) for r in results) == [
        (column_of("baseline"), "own", outcome, outcome, "specification") for outcome in ("pass", "wrong")
    ]
