"""Long sums on the emulated GPU."""

import pytest

from tests.support import sums
from tests.support.checking import runner


@pytest.mark.parametrize("make", sums.CASES)
def test_long_sums(emulated, make):
    is_tiled = make in (sums.in_products, sums.in_attention)  # the emulator takes long over a tile
    case = make(100_000 if is_tiled else 2_000_000)
    sums.assert_accurate(runner(case.model, "cuda")(case.inputs), case.expected)
