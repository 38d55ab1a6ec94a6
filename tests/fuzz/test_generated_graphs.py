"""A minute of what `make fuzz` does."""

import pytest

from tests.fuzz.net import FOLDER
from tests.fuzz.trial import PASS, Compiler

SEEDS = range(100)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_graph(net, seed):
    verdict = net.judge_seed(seed, Compiler())
    if verdict.is_failure:
        pytest.fail(net.report(seed, verdict, Compiler(), FOLDER), pytrace=False)
    assert verdict.outcome == PASS, verdict
