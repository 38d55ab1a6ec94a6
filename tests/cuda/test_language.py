"""Packed weights and state, on the emulated GPU."""

import numpy as np
import pytest

import relay_onnx
from tests.cuda.checking import agrees
from tests.support.blocks import Blocks
from tests.support.checking import assert_same, oracle, parse, random, runner
from tests.support.decoding import BUILT, ByHand, assert_follows, in_turn, tokens


@pytest.mark.parametrize(
    "blocks", [Blocks(4, 32, 300, 37, "packed"), Blocks(2, 16, 50, 5), Blocks(8, 64, 64, 3, "float")]
)
def test_blocks_stay_packed_for_few_rows_and_for_many(emulated, sources, blocks):
    datasets = [[random(rows, blocks.depth)] for rows in (1, 4, 5, 70)]
    agrees(blocks.model(), *datasets, expected=[[blocks.product(x).astype(np.float32)] for (x,) in datasets])
    assert sources[0].count(" block_gemm_") == 2


def test_a_decoder_keeps_its_state_on_the_gpu(emulated):
    decoder = relay_onnx.compile(BUILT.model(), "cuda", state="auto")
    reference = ByHand(BUILT.model())
    state = assert_follows(decoder, reference, in_turn(tokens, 6, 1, 3))
    assert_follows(decoder, reference, [tokens(10, 1)], state.copy())


def test_a_run_that_fails_leaves_what_it_has_scattered_undone(emulated):
    model = parse("""g (float[5, 2] past, int64[1, 1] row, float[1, 2] x, int64 index) => (present, y)
        { present = ScatterND(past, row, x) y = Gather(present, index) }""")
    compiled = relay_onnx.compile(model, "cuda", state="auto")
    state = compiled.new_state({"past": random(5, 2)})
    with pytest.raises(relay_onnx.InputError, match="out of range"):
        compiled.run({"row": [[2]], "x": [[1, 2]], "index": 9}, state)
    assert_same([state.to_dict()["past"]], [random(5, 2)], 0, 0)
    assert compiled.run({"row": [[3]], "x": [[1, 2]], "index": 3}, state)[0].tolist() == [1, 2]


def test_tiles_of_keys_that_a_mask_hides_are_left_out(emulated):
    model = parse("""g (float[2, m, 8] q, float[2, 8, n] k, float[2, n, 8] v, float[m, n] bias) => (y)
        { scores = MatMul(q, k) biased = Add(scores, bias) weights = Softmax(biased) y = MatMul(weights, v) }""")
    behind = 200 + np.arange(70)[:, None] - np.arange(400)
    bias = np.where((behind >= 0) & (behind < 100), 0, -np.inf).astype(np.float32)
    inputs = [random(2, 70, 8), random(2, 8, 400), random(2, 400, 8), bias]
    expected = oracle(model, inputs)
    inputs[2][:, :64] = inputs[2][:, 320:] = np.nan  # so that reading them would show
    assert_same(runner(model, "cuda")(inputs), expected, 1e-5, 1e-5)
