"""The net can fail, says where, and leaves a graph small enough to read."""

import pytest

from tests.fuzz import faults
from tests.fuzz.__main__ import main
from tests.fuzz.case import Case, count, walk
from tests.fuzz.generator import generate
from tests.fuzz.net import Net
from tests.fuzz.test_generated_graphs import SEEDS
from tests.fuzz.trial import PASS, Compiler


def operators(case):
    return [node.op_type for node in walk(case.model.graph.node)]


def seeds_with(op_type):
    return (seed for seed in SEEDS if op_type in operators(generate(seed)))


@pytest.mark.parametrize(
    ("patch", "op_type", "most_nodes"),
    [
        (faults.winograd_weights_off_by_a_thousandth, "Conv", 1),
        (faults.fusion_takes_any_use_for_an_epilogue, "Slice", 3),
        (faults.layout_overlooks_axes_of_two, "Transpose", 1),
        (faults.arena_frees_a_step_early, "Conv", 3),
    ],
)
def test_a_fault_is_caught_and_reduced(net, patch, op_type, most_nodes):
    compiler = faults.Faulty(patch=patch)
    verdicts = ((seed, net.judge_seed(seed, compiler)) for seed in seeds_with(op_type))
    seed, verdict = next((seed, verdict) for seed, verdict in verdicts if verdict.is_failure)
    smallest = net.reduce(generate(seed), verdict, compiler)
    assert count(smallest.model.graph.node) <= most_nodes
    assert net.judge(smallest, compiler).is_failure
    assert net.judge(smallest, Compiler()).outcome == PASS


def test_a_refusal_is_reported_with_its_graph_and_a_way_to_repeat_it(net, tmp_path):
    seed = next(seeds_with("Softmax"))
    compiler = faults.Allergic(op_type="Softmax", reaction=faults.refuse)
    report = net.report(seed, net.judge_seed(seed, compiler), compiler, tmp_path)
    kept = tmp_path / str(seed) / "reduced"
    assert operators(Case.load(kept)) == ["Softmax"]
    for part in ("refused: not this one", "= Softmax", f"--first {seed} --count 1", f"--replay {kept}"):
        assert part in report
    assert main(["--replay", str(kept)]) == 0


def test_a_crash_is_put_down_to_its_seed_alone(net):
    guilty = next(seeds_with("Softmax"))
    innocent = next(seed for seed in SEEDS if "Softmax" not in operators(generate(seed)))
    verdicts = dict(net.cast([guilty, innocent], faults.Allergic(op_type="Softmax", reaction=faults.crash)))
    assert {seed: verdict.outcome for seed, verdict in verdicts.items()} == {guilty: "crash", innocent: "wrong"}


def test_a_hang_ends():
    compiler = faults.Allergic(op_type="Softmax", reaction=faults.hang)
    with Net(timeout=1) as net:
        assert net.judge_seed(next(seeds_with("Softmax")), compiler).outcome == "hang"


def test_the_command_counts_outcomes_and_fails_with_a_graph(capsys):
    assert main(["--count", "2", "--reduce", "0", "--target", "webgpu"]) == 1
    assert (
        "2 graphs: 0 pass, 0 too ill-conditioned to judge, 0 rejected by onnxruntime, 2 refused"
        in capsys.readouterr().out
    )
